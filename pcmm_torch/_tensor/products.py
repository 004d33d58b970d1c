"""An integer matrix applied along some axes of an encrypted tensor: `@`, `sum` and `mean`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from .._display.progress import Progress
from .._errors import UnsupportedError
from .._io.extras import is_tensor
from .._io.plain import Floats
from .._plan.geometry import ConvGeometry, Geometry
from .._plan.kernel import Kernel
from .._plan.layout import layout_along, row_of_ones, run_matrix
from .._plan.matrix import Matrix, integer_weights, is_sparse_tensor
from .arithmetic import aligned
from .rearrange import joined
from .tensor import EncryptedTensor, implements, require_encrypted, unsupported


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


def align_for(geometry: Geometry, x: EncryptedTensor) -> tuple[EncryptedTensor, Floats]:
    """`x` with one scale wherever a layer sums, and the scale of the layer's output."""
    axes = tuple(range(x.ndim - geometry.sample_dims, x.ndim))
    if not isinstance(geometry, ConvGeometry) or geometry.groups != geometry.in_channels:
        x = aligned(x, axes)
        return x, x._scale
    x = aligned(x, axes[1:])  # depthwise, so each channel may keep its own scale
    if x._scale.ndim < len(axes) or x._scale.shape[-len(axes)] == 1:
        return x, x._scale
    return x, x._scale.repeat(geometry.out_channels // geometry.groups, -len(axes))


def apply_kernel(
    kernel: Kernel, x: EncryptedTensor, progress: Progress | None = None
) -> EncryptedTensor:
    """A layer's product with a tensor of any scales."""
    kernel.geometry.output_shape(require_encrypted(x, "an encrypted layer")._shape)
    x, scale = align_for(kernel.geometry, x)
    y = x._through(kernel, progress)
    return y._with(y._cipher, scale=scale)


def _squeezed(x: EncryptedTensor, axes: int | tuple[int, ...]) -> EncryptedTensor:
    return x._picked(x._positions.squeeze(axes))


def _transposed(x: EncryptedTensor) -> EncryptedTensor:
    return x._picked(x._positions.swapaxes(-1, -2))


def _weights_times(weights: object, x: EncryptedTensor) -> EncryptedTensor:
    if is_sparse_tensor(weights):
        return matrix_times(Matrix.of(weights, "auto"), x)
    array = integer_weights(weights)
    if array.ndim == 1:
        return _squeezed(_weights_times(array[None], x), max(x.ndim - 2, 0))
    if array.ndim == 2:
        return matrix_times(Matrix.of(array, "auto"), x)
    if x.ndim == 1:
        return _squeezed(_weights_times(array, x._picked(x._positions[:, None])), -1)
    batch = np.broadcast_shapes(array.shape[:-2], x._shape[:-2])
    places = np.broadcast_to(x._positions, batch + x._shape[-2:])
    if 0 in batch:
        return _weights_times(np.zeros(array.shape[-2:], np.int8), x._picked(places))
    array = np.broadcast_to(array, batch + array.shape[-2:])
    products = [_weights_times(array[i], x._picked(places[i])) for i in np.ndindex(batch)]
    return joined(products, lambda each: np.stack(each).reshape(*batch, *each[0].shape))


@implements("matmul", "mm", "mv", "bmm", "dot")
def _matmul(input: object, other: object) -> EncryptedTensor:
    if isinstance(input, EncryptedTensor) == isinstance(other, EncryptedTensor):
        raise unsupported("matmul of two encrypted tensors")
    weights: Any
    x, weights = (input, other) if isinstance(input, EncryptedTensor) else (other, input)
    assert isinstance(x, EncryptedTensor)
    if not is_tensor(weights):
        weights = integer_weights(weights)
    left, right = (x.shape, weights.shape) if x is input else (weights.shape, x.shape)
    if not left or not right or left[-1] != right[max(len(right) - 2, 0)]:
        raise ValueError(f"the shapes {tuple(left)} and {tuple(right)} cannot be multiplied")
    if x is other:
        return _weights_times(weights, x)
    # x @ w is the transpose of w' @ x', where a vector is its own transpose.
    flipped = weights.swapaxes(-1, -2) if weights.ndim > 1 else weights
    product = _weights_times(flipped, _transposed(x) if x.ndim > 1 else x)
    return _transposed(product) if x.ndim > 1 and weights.ndim > 1 else product


@implements("linear")
def _linear(input: object, weight: Any, bias: object = None) -> EncryptedTensor:
    product = _matmul(input, weight.t())
    return product if bias is None else product + bias


def _convolution(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        f"{name} cannot run on an EncryptedTensor. Use EncryptedConv.from_float(conv), or "
        "pcmm_torch.convert for a whole model."
    )


for _name in (f"{kind}{dims}d" for kind in ("conv", "conv_transpose") for dims in (1, 2, 3)):
    implements(_name)(functools.partial(_convolution, _name))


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
    # As in torch, no axes means all, and a tensor with no axes may name axis 0.
    named = tuple(dim) if isinstance(dim, Sequence) else dim
    kept = np.empty((0,) * max(input.ndim, 1)).sum(None if named == () else named, keepdims=True)
    axes = tuple(index for index in range(input.ndim) if kept.shape[index])
    ones = row_of_ones(math.prod(input.shape[index] for index in axes))
    total = apply_along(ones, input, axes, (1,) * len(axes), "this sum")
    return total if keepdim or keepdims else _squeezed(total, axes)


@implements("mean")
def _mean(input: EncryptedTensor, *args: object, **kwargs: object) -> EncryptedTensor:
    total = input.sum(*args, **kwargs)
    if total.numel() and not input.numel():
        raise ValueError(f"a mean over an empty axis of shape {tuple(input.shape)} is undefined")
    return total / (input.numel() // total.numel() if total.numel() else 1)
