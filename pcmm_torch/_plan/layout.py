"""Offsets that show a flat array of ciphertexts to a program as a matrix, with no copy."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from .._display.progress import Progress
from .._io.limits import check_shape
from .._scheme.scheme import Cipher, Indices, Layout, Summable
from .matrix import Matrix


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
    scheme: Summable,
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


@functools.lru_cache(maxsize=32)
def row_of_ones(count: int) -> Matrix:
    return Matrix.of(np.ones((1, count), np.int8), "schoolbook")
