"""Wide integers as a few narrow signed digits, and the digits' products put together again."""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np

from .._io.plain import Floats, Integers
from .._pickles import pickled
from .geometry import Array, ConvGeometry, Geometry, LinearGeometry
from .matrix import row_blocks

_LOW_BITS = 40  # a sum is held as two integers, each of which a float64 holds exactly


@pickled
class Limbs(NamedTuple):
    """`count` digits in base 2**`bits`, lowest first, each within ±2**(`bits` - 1)."""

    count: int = 1  # type: ignore[assignment]
    bits: int = 0

    @classmethod
    def of(cls, bound: int, count: int) -> Self:
        """The narrowest `count` limbs that hold the integers within ±`bound`."""
        return cls(count, -(-(bound.bit_length() + 1) // count)) if count > 1 else cls()

    def bound(self, whole: int) -> int:
        """The bound of a limb of integers within ±`whole`."""
        return whole if self.count == 1 else 1 << (self.bits - 1)

    def split(self, values: Array) -> Array:
        """Each entry of the first axis becomes `count` entries in a row."""
        if self.count == 1:
            return values
        half = 1 << (self.bits - 1)
        dtype = np.promote_types(values.dtype, np.int8)  # it holds a value, and so each limb of it
        limbs = np.empty((len(values), self.count, *values.shape[1:]), dtype)
        for rows in row_blocks(len(values), math.prod(values.shape[1:])):
            rest = values[rows].astype(np.int64)
            for place in range(self.count - 1):
                rest += half
                limbs[rows, place] = (rest & (2 * half - 1)) - half
                rest >>= self.bits
            limbs[rows, -1] = rest
        return limbs.reshape(-1, *values.shape[1:])

    def join(self, rows: Array) -> Array:
        """The inverse of `split`, for a matrix."""
        if self.count == 1:
            return rows
        places = range(self.count)
        return np.asarray(
            sum(rows[p :: self.count].astype(np.int64) << p * self.bits for p in places)
        )

    def widened(self, geometry: Geometry) -> Geometry:
        """The geometry with an output for each limb of each output's weights."""
        return _with_outputs(geometry, geometry.channel_shape[0] * self.count)

    def narrowed(self, geometry: Geometry) -> Geometry:
        """The inverse of `widened`."""
        return _with_outputs(geometry, geometry.channel_shape[0] // self.count)


WHOLE = Limbs()


def _with_outputs(geometry: Geometry, outputs: int) -> Geometry:
    if isinstance(geometry, ConvGeometry):
        return dataclasses.replace(geometry, out_channels=outputs)
    return LinearGeometry(geometry.weight_shape[1], outputs)


def join_products(parts: Integers, inputs: Limbs, weights: Limbs) -> Floats:
    """The whole product, from those of the limbs: inputs' on the first axis, weights' on the next.

    The sum is exact until it is rounded once, so the result does not depend on the split.
    """
    high, low = np.zeros((2, *parts[:: inputs.count, :: weights.count].shape), np.int64)
    for row, column in np.ndindex(inputs.count, weights.count):
        part = parts[row :: inputs.count, column :: weights.count]
        shift = row * inputs.bits + column * weights.bits
        if (room := _LOW_BITS - shift) > 0:
            high += part >> room
            low += (part & ((1 << room) - 1)) << shift
        else:
            high += part << -room
    joined: Floats = high * float(1 << _LOW_BITS) + low
    return joined
