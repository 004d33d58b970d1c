"""Float weights as symmetric t-bit integers and scales, and wide integers as a few narrow limbs."""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np

from .._errors import RangeError
from .._io.plain import Floats, Integers, check_integer
from .._pickles import pickled
from .geometry import Array, ConvGeometry, Geometry, LinearGeometry
from .matrix import row_blocks


def check_weight_bits(bits: object) -> int:
    """For a layer that has no client to join limbs."""
    return check_integer("weight_bits", bits, 2, 16)


def largest_integer(bits: int) -> int:
    return (1 << (bits - 1)) - 1


def at_each_weight(geometry: Geometry, factors: Floats) -> Floats:
    """A number for each input feature, in a shape that broadcasts over the weights."""
    taps = (1,) * (geometry.sample_dims - 1)
    if geometry.transposed:
        return factors.reshape(-1, 1, *taps)
    by_group = factors.reshape(geometry.groups, -1, *taps)
    if len(by_group) == 1:
        return by_group
    return by_group.repeat(geometry.weight_shape[0] // len(by_group), 0)


def balanced(geometry: Geometry, weight: Array, factors: Floats | None) -> Array:
    """The weights for inputs that have been multiplied by `factors`."""
    if factors is None:
        return weight
    return np.asarray(weight / at_each_weight(geometry, np.where(factors > 0, factors, 1)))


def quantize_weights(
    geometry: Geometry,
    weight: Array,
    bits: int,
    per_channel: bool = True,
    least_scale: Floats | None = None,
    *,
    keep_sums: bool = False,
) -> tuple[Array, Floats]:
    """Integers within ±(2**(bits - 1) - 1), and a float64 scale for each output feature.

    A row of zeros takes the largest scale of the others. If all are zero it takes `least_scale`,
    which is otherwise a floor on each scale, or failing that 1. With `keep_sums`, the errors of
    each filter's taps cancel, or else those of each row, so what inputs share adds no error.
    """
    largest = largest_integer(bits)
    rows = geometry.by_output(weight)
    with np.errstate(invalid="ignore"):
        peaks = np.maximum(rows.max(1), -rows.min(1)).astype(np.float64)
    if not (finite := np.isfinite(peaks)).all():
        raise RangeError(
            f"the weights of output {finite.argmin()} hold {peaks[finite.argmin()]}, and only "
            "finite weights can be rounded. Check the checkpoint, or the training that made it."
        )
    scale = peaks / largest
    scale = np.where((scale > 0) & per_channel, scale, scale.max())
    if least_scale is not None:
        scale = np.maximum(scale, least_scale if per_channel else least_scale.max())
    scale = np.where(scale > 0, scale, scale.max() if scale.any() else 1.0)
    integers = np.empty(rows.shape, np.min_scalar_type(-largest))
    for block in row_blocks(*rows.shape):
        steps = rows[block] / scale[block, None]
        if keep_sums:
            runs = steps.reshape(-1, geometry.taps) if geometry.taps > 1 else steps
            steps = _by_largest_remainders(runs).reshape(steps.shape)
        integers[block] = np.rint(steps).clip(-largest, largest)
    return geometry.from_output(integers), scale


def _by_largest_remainders(rows: Floats) -> Floats:
    """Each value rounded up or down, so that a row's sum is the nearest to what it was."""
    floors = np.floor(rows)
    remainders = (rows - floors).astype(np.float32)
    raised = np.arange(rows.shape[1]) < np.rint(remainders.sum(1, keepdims=True))
    ones = np.empty(rows.shape, bool)
    np.put_along_axis(ones, np.argsort(-remainders), raised, 1)
    return floors + ones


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
        return _with_outputs(geometry, geometry.output_features * self.count)

    def narrowed(self, geometry: Geometry) -> Geometry:
        """The inverse of `widened`."""
        return _with_outputs(geometry, geometry.output_features // self.count)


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
