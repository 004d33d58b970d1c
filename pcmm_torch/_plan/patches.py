"""A convolution as its kernel's plan run over patches, which offsets describe without a copy."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._elgamal.backend import Progress
from .._scheme.scheme import Cipher
from .._tensor.products import grid, layout_along, outer_sum, row_of_ones, run_matrix, strides_of
from .._tensor.tensor import EncryptedTensor
from .geometry import ConvGeometry, Shape
from .matrix import Indices, Matrix


def _sources(size: int, padding: tuple[int, int], mode: str) -> Indices:
    """For each place along a padded axis, the place that it copies; outside the axis for zeros."""
    places = np.arange(-padding[0], size + padding[1])
    if mode == "reflect":
        return np.minimum(np.abs(places), 2 * (size - 1) - places)
    if mode == "replicate":
        return places.clip(0, size - 1)
    return places % size if mode == "circular" else places


def _flat_places(places: list[Indices], sizes: Shape) -> Indices:
    """Coordinates, which broadcast together, as flat positions in `sizes`; -1 where outside."""
    flat, inside = np.array(0), np.array(True)
    for place, size in zip(places, sizes, strict=True):
        flat, inside = flat * size + place, inside & (place >= 0) & (place < size)
    return np.where(inside, flat, -1).ravel()


def _padded(geometry: ConvGeometry, x: EncryptedTensor) -> Cipher:
    if not any(map(any, geometry.padding)):
        return x._cipher
    sizes = (math.prod(x.shape[: -geometry.dims]), *x.shape[-geometry.dims :])
    sources = [
        _sources(size, padding, geometry.padding_mode)
        for size, padding in zip(sizes, ((0, 0), *geometry.padding), strict=True)
    ]
    return x._scheme.gather(x._cipher, _flat_places(list(np.ix_(*sources)), sizes))


def convolve(
    geometry: ConvGeometry, matrix: Matrix, x: EncryptedTensor, progress: Progress | None
) -> Cipher:
    if not x.numel():
        return x._cipher
    batch = math.prod(x.shape[: -geometry.sample_dims])
    outputs = geometry.output_shape(x.shape)[-geometry.dims :]
    sample, channel, *steps = strides_of(
        (batch, geometry.in_channels, *geometry.padded_sizes(x.shape))
    )
    taps = grid(
        (geometry.in_channels, *geometry.kernel_size),
        (channel, *np.multiply(steps, geometry.dilation)),
    )
    corners = grid((batch, *outputs), (sample, *np.multiply(steps, geometry.stride)))
    shape = (batch, geometry.out_channels, math.prod(outputs))
    return run_matrix(
        x._scheme, matrix, _padded(geometry, x), (taps, corners), shape, (1,), progress
    )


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
    geometry: ConvGeometry, matrix: Matrix, x: EncryptedTensor, progress: Progress | None
) -> Cipher:
    """Each input place gives a value for every tap, and the values that overlap are summed."""
    if not x.numel():
        return x._cipher
    dims, scheme = geometry.dims, x._scheme
    batch, sizes = math.prod(x.shape[: -dims - 1]), x.shape[-dims:]
    layout = layout_along((batch, geometry.in_channels, math.prod(sizes)), (1,))
    shape = (batch, matrix.shape[0], math.prod(sizes))
    terms = run_matrix(scheme, matrix, x._cipher, layout, shape, (1,), progress)

    planes = np.arange(batch * geometry.out_channels)
    outputs = (len(planes), *geometry.output_shape(x.shape)[-dims:])
    plane_step, *steps = strides_of((len(planes), *geometry.kernel_size, *sizes))
    result = scheme.zeros(math.prod(outputs))
    for region in itertools.product(*_overlaps_by_axis(geometry, x.shape)):
        axes = list(zip(region, steps[:dims], steps[dims:], strict=True))
        rows = outer_sum(o.taps * tap_step - o.shifts * step for o, tap_step, step in axes)
        columns = outer_sum([planes * plane_step, *(o.inputs * step for o, _, step in axes)])
        targets = _flat_places(list(np.ix_(planes, *(o.outputs for o in region))), outputs)
        program, _ = row_of_ones(len(rows)).compiled()
        scheme.run(program, terms, (rows, columns), result, (np.zeros(1, np.int64), targets), None)
    return result
