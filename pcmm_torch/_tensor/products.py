"""An integer matrix applied along some axes of an encrypted tensor: `@`, `sum` and `mean`."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NoReturn

import numpy as np
import torch

from .._elgamal.backend import Progress
from .._elgamal.points import Layout
from .._errors import UnsupportedError
from .._io.limits import check_shape
from .._plan.matrix import Indices, Matrix, integer_weights
from .._scheme.scheme import Cipher, Scheme
from .arithmetic import aligned
from .rearrange import torch_rule
from .tensor import EncryptedTensor, implements, unsupported


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def outer_sum(axes: Iterable[Indices]) -> Indices:
    """Every sum of one offset from each axis, flat and in row-major order."""
    offsets = np.zeros(1, np.int64)
    for axis in axes:
        offsets = np.add.outer(offsets, axis).ravel()
    return offsets


def grid(sizes: Sequence[int], steps: Sequence[int]) -> Indices:
    """The offsets of an evenly spaced grid."""
    pairs = zip(sizes, steps, strict=True)
    return outer_sum(np.arange(size) * step for size, step in pairs if size != 1)


def layout_along(shape: Sequence[int], axes: Sequence[int]) -> Layout:
    """A tensor as a matrix whose rows run over `axes` and whose columns over all the others."""
    strides = strides_of(shape)
    others = [axis for axis in range(len(shape)) if axis not in axes]
    rows, columns = (
        grid([shape[axis] for axis in part], [strides[axis] for axis in part])
        for part in (axes, others)
    )
    return rows, columns


def run_matrix(
    scheme: Scheme,
    matrix: Matrix,
    source: Cipher,
    layout: Layout,
    shape: Sequence[int],
    axes: Sequence[int],
    progress: Progress | None = None,
) -> Cipher:
    """The product with the matrix at `layout`, as a tensor of `shape` with its rows on `axes`."""
    check_shape(shape, "the product")
    target = scheme.zeros(math.prod(shape))
    if len(target) and len(source):
        program, _ = matrix.compiled()
        scheme.run(program, source, layout, target, layout_along(shape, axes), progress)
    return target


def apply_along(
    matrix: Matrix,
    x: EncryptedTensor,
    axes: tuple[int, ...],
    sizes: Sequence[int],
    operation: str,
    progress: Progress | None = None,
) -> EncryptedTensor:
    """Apply `matrix` to the values along `axes`, which then have `sizes`."""
    x = aligned(x, axes)
    bound = x._checked(matrix.gain * x.bound, operation)
    resized = dict(zip(axes, sizes, strict=True))
    shape = tuple(resized.get(axis, size) for axis, size in enumerate(x.shape))
    layout = layout_along(x.shape, axes)
    cipher = run_matrix(x._scheme, matrix, x._cipher, layout, shape, axes, progress)
    return x._with(cipher, shape=shape, bound=bound)


def matrix_times(
    matrix: Matrix, x: EncryptedTensor, progress: Progress | None = None
) -> EncryptedTensor:
    """`matrix @ x`."""
    rows, columns = matrix.shape
    axis = max(x.ndim - 2, 0)
    if not x.ndim or x.shape[axis] != columns:
        raise ValueError(
            f"a matrix of shape {matrix.shape} cannot multiply a tensor of shape {tuple(x.shape)}: "
            f"it needs ({columns},) or (..., {columns}, l). For samples in rows, transpose them."
        )
    return apply_along(matrix, x, (axis,), (rows,), "this product", progress)


def _weights_times(weights: object, x: EncryptedTensor) -> EncryptedTensor:
    if isinstance(weights, torch.Tensor) and weights.layout != torch.strided:
        return matrix_times(Matrix.of(weights, "auto"), x)
    array = integer_weights(weights)
    if array.ndim == 1:
        return _weights_times(array[None], x).squeeze(max(x.ndim - 2, 0))
    if array.ndim == 2:
        return matrix_times(Matrix.of(array, "auto"), x)
    if x.ndim == 1:
        return _weights_times(array, x.unsqueeze(1)).squeeze(-1)
    batch = np.broadcast_shapes(array.shape[:-2], x.shape[:-2])
    if 0 in batch:
        return _weights_times(np.zeros(array.shape[-2:], np.int8), x.expand(*batch, -1, -1))
    array, x = np.broadcast_to(array, batch + array.shape[-2:]), x.expand(*batch, -1, -1)
    products = [_weights_times(array[index], x[index]) for index in np.ndindex(batch)]
    stacked: EncryptedTensor = EncryptedTensor.__torch_function__(torch.stack, (), (products,))
    return stacked.reshape(*batch, *products[0].shape)


@implements("matmul", "mm", "mv", "bmm", "dot")
def _matmul(input: object, other: object) -> EncryptedTensor:
    if isinstance(input, EncryptedTensor) == isinstance(other, EncryptedTensor):
        raise unsupported("matmul of two encrypted tensors")
    x, weights = (input, other) if isinstance(input, EncryptedTensor) else (other, input)
    assert isinstance(x, EncryptedTensor)
    if not isinstance(weights, torch.Tensor):
        weights = integer_weights(weights)
    left, right = (x.shape, weights.shape) if x is input else (weights.shape, x.shape)
    if not left or not right or left[-1] != right[max(len(right) - 2, 0)]:
        raise ValueError(f"the shapes {tuple(left)} and {tuple(right)} cannot be multiplied")
    if x is other:
        return _weights_times(weights, x)
    # x @ w is the transpose of w' @ x', where a vector is its own transpose.
    flipped = weights.swapaxes(-1, -2) if weights.ndim > 1 else weights
    product = _weights_times(flipped, x.mT if x.ndim > 1 else x)
    return product.mT if x.ndim > 1 and weights.ndim > 1 else product


@implements("linear")
def _linear(input: object, weight: torch.Tensor, bias: object = None) -> EncryptedTensor:
    product = _matmul(input, weight.t())
    return product if bias is None else product + bias


def _convolution(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        f"{name} cannot run on an EncryptedTensor. Use EncryptedConv.from_float(conv), or "
        "pcmm_torch.convert for a whole model."
    )


for _name in (f"{kind}{dims}d" for kind in ("conv", "conv_transpose") for dims in (1, 2, 3)):
    implements(_name)(functools.partial(_convolution, _name))


@functools.lru_cache(maxsize=32)
def row_of_ones(count: int) -> Matrix:
    return Matrix.of(np.ones((1, count), np.int8), "schoolbook")


@implements("sum")
def _sum(
    input: EncryptedTensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
) -> EncryptedTensor:
    dim = dim if axis is None else axis
    # Summing a stand-in with every size 2 shows, by torch's own rules, which axes are meant.
    stand_in = torch.zeros((), device="cpu").expand((2,) * input.ndim)
    kept = torch_rule("sum", stand_in.sum, dim, True).shape
    axes = tuple(index for index, size in enumerate(kept) if size == 1)
    ones = row_of_ones(math.prod(input.shape[index] for index in axes))
    total = apply_along(ones, input, axes, (1,) * len(axes), "this sum")
    return total if keepdim or keepdims else total.squeeze(axes)


@implements("mean")
def _mean(input: EncryptedTensor, *args: object, **kwargs: object) -> EncryptedTensor:
    total = input.sum(*args, **kwargs)
    if total.numel() and not input.numel():
        raise ValueError(f"a mean over an empty axis of shape {tuple(input.shape)} is undefined")
    return total / (input.numel() // total.numel() if total.numel() else 1)
