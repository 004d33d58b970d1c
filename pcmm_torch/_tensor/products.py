"""An integer matrix applied along axes of an encrypted tensor: `@`, sums, pooling and `Plan`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from .._errors import UnsupportedError
from .._io.container import pack, read_container, unpack, write_container
from .._io.extras import is_tensor, torch_for
from .._io.files import StrPath
from .._io.plain import Floats
from .._io.terminal import Progress
from .._native import Program
from .._pickles import pickled
from .._plan.geometry import ConvGeometry, Geometry
from .._plan.kernel import Kernel
from .._plan.matrix import (
    FORMAT,
    VERSION,
    DenseMatrix,
    Matrix,
    SparseMatrix,
    integer_weights,
    is_sparse_tensor,
    restore_plan,
    store_plan,
)
from .._plan.patches import layout_along, row_of_ones, run_matrix
from .arithmetic import aligned, rescale, try_aligning
from .rearrange import joined, torch_rule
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


Windows = tuple[tuple[int, int], ...]
"""The start and the stop of each window along one axis."""

Sizes = int | Sequence[int]


@functools.lru_cache(maxsize=16)
def _window_sums(sizes: tuple[int, ...], windows: tuple[Windows, ...]) -> Matrix:
    """The Kronecker product of each axis's windows, with a row for each output position."""
    rows = columns = np.zeros(1, np.int64)
    for size, spans in zip(sizes, windows, strict=True):
        pairs = [(row, column) for row, span in enumerate(spans) for column in range(*span)]
        axis_rows, axis_columns = np.array(pairs, np.int64).reshape(-1, 2).T
        rows = np.add.outer(rows * len(spans), axis_rows).ravel()
        columns = np.add.outer(columns * size, axis_columns).ravel()
    shape = (math.prod(map(len, windows)), math.prod(sizes))
    return SparseMatrix.of_entries(shape, rows, columns, np.ones_like(rows), "schoolbook")


def _pool(
    x: EncryptedTensor, windows: list[Windows], divided_by: list[Windows], divisor: int | None
) -> EncryptedTensor:
    axes = tuple(range(x.ndim - len(windows), x.ndim))
    matrix = _window_sums(tuple(x.shape[axes[0] :]), tuple(windows))
    sums = apply_along(matrix, x, axes, [len(spans) for spans in windows], "this pooling")
    if divisor is not None or not sums.numel():
        return sums / (divisor or 1)
    lengths = [np.array([stop - start for start, stop in spans]) for spans in divided_by]
    means = rescale(sums, sums._scale / functools.reduce(np.multiply.outer, lengths))
    # Unequal windows give unequal scales. One scale serves the next step better, if it is exact.
    single = try_aligning(means, axes)
    return means if single is None else single


def _output_sizes(name: str, dims: int, x: EncryptedTensor, *args: Any) -> tuple[int, ...]:
    """The pooled sizes, from torch's checks and rules on a single channel."""
    if x.ndim not in (dims + 1, dims + 2):
        raise ValueError(f"{name} needs {dims + 1} or {dims + 2} axes, not shape {tuple(x.shape)}")
    torch = torch_for(name)
    channel = torch.zeros(1, 1, *x.shape[-dims:], device="cpu")
    return tuple(torch_rule(name, getattr(torch.nn.functional, name), channel, *args).shape[2:])


def _each_axis(value: Sizes, dims: int) -> list[int]:
    return [int(item) for item in np.broadcast_to(value, dims)]


def _average(
    dims: int,
    /,
    input: EncryptedTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> EncryptedTensor:
    if divisor_override == 0:
        raise ValueError("divisor_override must not be 0")
    stride = stride or kernel_size
    outputs = _output_sizes(
        f"avg_pool{dims}d", dims, input, kernel_size, stride, padding, ceil_mode
    )
    options = (_each_axis(option, dims) for option in (kernel_size, stride, padding))
    padded, inside = [], []
    for size, count, width, step, pad in zip(input.shape[-dims:], outputs, *options, strict=True):
        starts = range(-pad, count * step - pad, step)
        padded.append(tuple((start, min(start + width, size + pad)) for start in starts))
        inside.append(tuple((max(start, 0), min(stop, size)) for start, stop in padded[-1]))
    return _pool(input, inside, padded if count_include_pad else inside, divisor_override)


def _adaptive(dims: int, /, input: EncryptedTensor, output_size: Any) -> EncryptedTensor:
    outputs = _output_sizes(f"adaptive_avg_pool{dims}d", dims, input, output_size)
    windows = [
        tuple((i * size // count, -(-(i + 1) * size // count)) for i in range(count))
        for size, count in zip(input.shape[-dims:], outputs, strict=True)
    ]
    return _pool(input, windows, windows, None)


for _dims in (1, 2, 3):
    implements(f"avg_pool{_dims}d")(functools.partial(_average, _dims))
    implements(f"adaptive_avg_pool{_dims}d")(functools.partial(_adaptive, _dims))


@pickled
class Plan:
    """An integer matrix, ready to multiply encrypted tensors under any key. It is immutable.

    Make one with `Plan.compile` or `Plan.load`, then use it as `plan @ enc`.
    """

    __slots__ = ("_matrix",)

    def __init__(self, matrix: Matrix) -> None:
        if not isinstance(matrix, Matrix):
            raise TypeError("make a plan with Plan.compile(weights) or Plan.load(path)")
        if 0 in matrix.shape:
            raise ValueError(f"a plan needs a row and a column, but the shape is {matrix.shape}")
        matrix.compiled()
        self._matrix = matrix

    @classmethod
    def compile(cls, weights: object, *, method: str = "auto") -> Self:
        """Compile a dense or sparse matrix of integers within ±2**31.

        `method` is "bitplane", "cussen", "schoolbook", or "auto" for the cheapest of them.
        """
        return cls(Matrix.of(weights, method))

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs)."""
        return self._matrix.shape

    @property
    def method(self) -> str:
        """The planner that made the program; never "auto"."""
        return self._matrix.planner

    @property
    def additions(self) -> int:
        """Ciphertext additions and doublings for each column of the input."""
        return self._matrix.additions

    @property
    def gain(self) -> int:
        """The largest row L1 norm. A product's bound is this times the input's."""
        return self._matrix.gain

    @property
    def weights(self) -> Any:
        """The matrix as a new tensor of the narrowest integer dtype; sparse if it was given so."""
        torch, matrix = torch_for("Plan.weights"), self._matrix
        if isinstance(matrix, DenseMatrix):
            return torch.from_numpy(matrix.weights.copy())
        *places, values = matrix.entries()
        parts = (torch.from_numpy(part) for part in (np.stack(places), values.copy()))
        return torch.sparse_coo_tensor(*parts, self.shape, check_invariants=False).coalesce()

    @property
    def _program(self) -> Program:
        return self._matrix.compiled()[0]

    def matmul(self, x: EncryptedTensor, *, progress: Progress | None = None) -> EncryptedTensor:
        """The product with `x` of shape (n,) or (..., n, l), as in `torch.matmul`.

        `progress(done, total)` is called now and then.
        """
        return matrix_times(self._matrix, require_encrypted(x, "a plan"), progress)

    def __matmul__(self, x: EncryptedTensor) -> EncryptedTensor:
        return self.matmul(x)

    def save(self, path: StrPath) -> None:
        """Write the weights and the program."""
        write_container(path, FORMAT, VERSION, *store_plan(self._matrix))

    @staticmethod
    def load(path: StrPath) -> "Plan":
        """Read a plan, checking its program against its weights."""
        return Plan(restore_plan(read_container(path, FORMAT, VERSION)))

    def __reduce__(self) -> tuple[Callable[[bytes], "Plan"], tuple[bytes]]:
        return self._from_bytes, (pack(FORMAT, VERSION, *store_plan(self._matrix)),)

    @classmethod
    def _from_bytes(cls, data: bytes) -> Self:
        return cls(restore_plan(unpack(data, FORMAT, VERSION)))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Plan(shape={self.shape}, method={self.method!r}, additions={self.additions})"
