"""Offsets that show flat ciphertexts to a program as a matrix, or as patches, with no copy."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._io.limits import check_shape
from .._io.terminal import Progress
from .geometry import ConvGeometry, Shape
from .matrix import Matrix
from .scheme import Cipher, Indices, Layout, Summable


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


def _flat_places(places: list[Indices], sizes: Sequence[int]) -> Indices:
    """Coordinates, which broadcast together, as flat positions in `sizes`; -1 where any is -1."""
    flat, inside = np.array(0), np.array(True)
    for place, size in zip(places, sizes, strict=True):
        flat, inside = flat * size + place, inside & (place >= 0)
    return np.where(inside, flat, -1)


def patch_places(tables: list[Indices], sizes: Sequence[int], outputs: Indices) -> Indices:
    """`Geometry.sources` for all axes at once: flat input places, for some flat output places."""
    coordinates = np.unravel_index(outputs, [len(table) for table in tables]) if tables else ()
    places = [
        np.expand_dims(
            table[rows], tuple(1 + other for other in range(len(sizes)) if other != axis)
        )
        for axis, (table, rows) in enumerate(zip(tables, coordinates, strict=True))
    ]
    return _flat_places(places, sizes).reshape(len(outputs), -1)


def _padded(geometry: ConvGeometry, scheme: Summable, cipher: Cipher, shape: Shape) -> Cipher:
    if not any(map(any, geometry.padding)):
        return cipher
    planes, sizes = math.prod(shape[: -geometry.dims]), shape[-geometry.dims :]
    places = np.ix_(np.arange(planes), *itertools.starmap(geometry.padded_places, enumerate(sizes)))
    return scheme.gather(cipher, _flat_places(list(places), (planes, *sizes)))


def convolve(
    geometry: ConvGeometry,
    matrix: Matrix,
    scheme: Summable,
    cipher: Cipher,
    shape: Shape,
    progress: Progress | None,
) -> Cipher:
    batch = math.prod(shape[: -geometry.sample_dims])
    outputs = geometry.output_shape(shape)[-geometry.dims :]
    sample, channel, *steps = strides_of(
        (batch, geometry.in_channels, *geometry.padded_sizes(shape))
    )
    taps = grid(
        (geometry.in_channels, *geometry.kernel_size),
        (channel, *np.multiply(steps, geometry.dilation)),
    )
    corners = grid((batch, *outputs), (sample, *np.multiply(steps, geometry.stride)))
    padded = _padded(geometry, scheme, cipher, shape)
    product = (batch, geometry.out_channels, math.prod(outputs))
    return run_matrix(scheme, matrix, padded, (taps, corners), product, (1,), progress)


class _Overlap(NamedTuple):
    """The output places along one axis of a transposed convolution that the same taps reach."""

    outputs: Indices
    taps: Indices  # rising
    inputs: Indices  # for each output, the input place that reaches it through the first tap
    shifts: Indices  # for each tap, how far before that its own input lies


def _overlaps(geometry: ConvGeometry, axis: int, size: int, outputs: int) -> list[_Overlap]:
    stride, dilation = geometry.stride[axis], geometry.dilation[axis]
    tap, place = np.indices((geometry.kernel_size[axis], size))
    target = tap * dilation + place * stride - geometry.padding[axis][0]
    inside = (target >= 0) & (target < outputs)
    # Taps come in rising order, so each output's first appearance is through its first tap.
    reached, first, counts = np.unique(target[inside], return_index=True, return_counts=True)
    first_taps, first_places = tap[inside][first], place[inside][first]
    period = stride // math.gcd(stride, dilation)  # between two taps that meet in an output
    kinds = first_taps * (geometry.kernel_size[axis] + 1) + counts
    order = np.argsort(kinds, kind="stable")
    overlaps = []
    for alike in filter(len, np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1)):
        offsets = np.arange(counts[alike[0]]) * period
        taps, shifts = first_taps[alike[0]] + offsets, offsets * dilation // stride
        overlaps.append(_Overlap(reached[alike], taps, first_places[alike], shifts))
    return overlaps


def _overlaps_by_axis(geometry: ConvGeometry, shape: Sequence[int]) -> list[list[_Overlap]]:
    outputs = geometry.output_shape(shape)[-geometry.dims :]
    sizes = zip(shape[-geometry.dims :], outputs, strict=True)
    return [_overlaps(geometry, axis, *pair) for axis, pair in enumerate(sizes)]


def overlap_additions(geometry: ConvGeometry, shape: Sequence[int]) -> int:
    """The additions with which `convolve_transposed` sums the values that overlap."""
    axes = _overlaps_by_axis(geometry, shape)
    terms = math.prod(sum(len(o.outputs) * len(o.taps) for o in axis) for axis in axes)
    sums = math.prod(sum(len(o.outputs) for o in axis) for axis in axes)
    return (terms - sums) * math.prod(geometry.output_shape(shape)[: -geometry.dims])


def convolve_transposed(
    geometry: ConvGeometry,
    matrix: Matrix,
    scheme: Summable,
    cipher: Cipher,
    shape: Shape,
    progress: Progress | None,
) -> Cipher:
    """Each input place gives a value for every tap, and the values that overlap are summed."""
    dims = geometry.dims
    batch, sizes = math.prod(shape[: -dims - 1]), shape[-dims:]
    layout = layout_along((batch, geometry.in_channels, math.prod(sizes)), (1,))
    product = (batch, matrix.shape[0], math.prod(sizes))
    terms = run_matrix(scheme, matrix, cipher, layout, product, (1,), progress)

    planes = np.arange(batch * geometry.out_channels)
    outputs = (len(planes), *geometry.output_shape(shape)[-dims:])
    plane_step, *steps = strides_of((len(planes), *geometry.kernel_size, *sizes))
    result = scheme.zeros(math.prod(outputs))
    for region in itertools.product(*_overlaps_by_axis(geometry, shape)):
        axes = list(zip(region, steps[:dims], steps[dims:], strict=True))
        rows = outer_sum(o.taps * tap_step - o.shifts * step for o, tap_step, step in axes)
        columns = outer_sum([planes * plane_step, *(o.inputs * step for o, _, step in axes)])
        targets = _flat_places(list(np.ix_(planes, *(o.outputs for o in region))), outputs).ravel()
        program, _ = row_of_ones(len(rows)).compiled()
        scheme.run(program, terms, (rows, columns), result, (np.zeros(1, np.int64), targets), None)
    return result
