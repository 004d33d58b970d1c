"""A layer's product on plain numbers: what a simulation computes, and a float layer too."""

import math

import numpy as np

from .._io.plain import Floats, Integers
from .geometry import Array, ConvGeometry, Geometry
from .matrix import row_blocks
from .patches import patch_places

EXACT_IN_FLOAT64 = 2**53
_AT_ONCE = 2**21  # values in one copy of patches


def float_product(geometry: Geometry, x: Array, weight: Array) -> Floats:
    """In float64, with no bias, and in pieces, so that weights and patches stay small."""
    y = np.empty(geometry.output_shape(x.shape))
    if not y.size:
        return y
    if not isinstance(geometry, ConvGeometry):
        rows = x.reshape(-1, x.shape[-1]).astype(np.float64, copy=False)
        for block in row_blocks(*weight.shape):
            y.reshape(len(rows), -1)[:, block] = rows @ weight[block].astype(np.float64).T
        return y
    sizes, tables, groups = x.shape[-geometry.dims :], geometry.sources(x.shape), geometry.groups
    samples = x.reshape(-1, geometry.in_channels, math.prod(sizes))
    results = y.reshape(len(samples), geometry.out_channels, -1)
    blocks = geometry.by_output(weight).reshape(groups, geometry.out_channels // groups, -1)
    blocks = blocks.astype(np.float64)
    places = results.shape[-1]
    columns = max(_AT_ONCE // (groups * blocks.shape[-1]), 1)
    for first in range(0, len(samples), step := max(columns // places, 1)):
        part = samples[first : first + step]
        part = np.concatenate([part, np.zeros((*part.shape[:2], 1))], -1)  # what -1 reads
        for start in range(0, places, columns):
            outputs = np.arange(start, min(start + columns, places))
            patches = part.take(patch_places(tables, sizes, outputs).T, axis=-1)
            product = blocks @ patches.reshape(len(part), groups, -1, len(outputs))
            results[first : first + step, :, start : start + columns] = product.reshape(
                len(part), -1, len(outputs)
            )
    return y


def exact_product(
    geometry: Geometry, x: Integers, weight: Array, gain: int, bound: int
) -> Integers:
    """As int64. Inputs within ±`bound` are cut in halves until float64 holds every sum."""
    if gain * bound <= EXACT_IN_FLOAT64:
        return float_product(geometry, x, weight).astype(np.int64)
    shift = bound.bit_length() // 2
    high = exact_product(geometry, x >> shift, weight, gain, (bound >> shift) + 1)
    low = exact_product(geometry, x & (2**shift - 1), weight, gain, 2**shift - 1)
    return np.asarray((high << shift) + low)
