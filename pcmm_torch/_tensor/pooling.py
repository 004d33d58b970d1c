"""Average pooling: a sparse plan sums each window, and the division goes into the scale."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._io.extras import torch_for
from .._plan.matrix import Matrix, SparseMatrix
from .arithmetic import rescale, try_aligning
from .products import apply_along
from .rearrange import torch_rule
from .tensor import EncryptedTensor, implements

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
