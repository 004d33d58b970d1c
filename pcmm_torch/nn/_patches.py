"""A convolution as its kernel's plan run over patches, which offsets describe without a copy."""

import functools
import math

import numpy as np

from .._backend import Progress
from .._matrix import Indices, Matrix, SparseMatrix
from .._scheme import Cipher
from .._tensor import EncryptedTensor
from .._tensor.products import grid, layout_along, run_matrix, strides_of
from ._geometry import ConvGeometry, Shape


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


@functools.lru_cache(maxsize=16)
def overlap_sums(geometry: ConvGeometry, sizes: Shape) -> Matrix:
    """The 0/1 matrix that sends each (tap, input place) of one channel to its output place."""
    dims = geometry.dims
    outputs = geometry.output_shape((geometry.in_channels, *sizes))[1:]
    axes = np.indices((*geometry.kernel_size, *sizes), sparse=True)
    places = [
        axes[i] * geometry.dilation[i]
        + axes[dims + i] * geometry.stride[i]
        - geometry.padding[i][0]
        for i in range(dims)
    ]
    targets = _flat_places(places, outputs)
    (kept,) = np.nonzero(targets >= 0)
    shape = (math.prod(outputs), len(targets))
    return SparseMatrix.of_entries(shape, targets[kept], kept, np.ones_like(kept), "schoolbook")


def convolve_transposed(
    geometry: ConvGeometry, matrix: Matrix, x: EncryptedTensor, progress: Progress | None
) -> Cipher:
    """Each input place gives a value for every tap, and the values that overlap are summed."""
    batch, sizes = math.prod(x.shape[: -geometry.sample_dims]), tuple(x.shape[-geometry.dims :])
    layout = layout_along((batch, geometry.in_channels, math.prod(sizes)), (1,))
    shape = (batch, matrix.shape[0], math.prod(sizes))
    taps = run_matrix(x._scheme, matrix, x._cipher, layout, shape, (1,), progress)
    sums, planes = overlap_sums(geometry, sizes), batch * geometry.out_channels
    layout = layout_along((planes, sums.shape[1]), (1,))
    return run_matrix(x._scheme, sums, taps, layout, (planes, sums.shape[0]), (1,))
