"""Float weights as symmetric t-bit integers and scales."""

import numpy as np

from .._errors import RangeError
from .._io.plain import Floats, check_integer
from .geometry import Array, ConvGeometry, Geometry
from .matrix import row_blocks


def check_weight_bits(bits: object) -> int:
    """For a layer that has no client to join limbs."""
    return check_integer("weight_bits", bits, 2, 16)


def largest_integer(bits: int) -> int:
    return (1 << (bits - 1)) - 1


def group_count(geometry: Geometry) -> int:
    return geometry.groups if isinstance(geometry, ConvGeometry) else 1


def input_features(geometry: Geometry) -> int:
    return geometry.in_channels if isinstance(geometry, ConvGeometry) else geometry.weight_shape[1]


def at_each_weight(geometry: Geometry, factors: Floats) -> Floats:
    """A number for each input feature, in a shape that broadcasts over the weights."""
    taps = (1,) * (geometry.sample_dims - 1)
    if isinstance(geometry, ConvGeometry) and geometry.transposed:
        return factors.reshape(-1, 1, *taps)
    by_group = factors.reshape(group_count(geometry), -1, *taps)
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
) -> tuple[Array, Floats]:
    """Integers within ±(2**(bits - 1) - 1), and a float64 scale for each output feature.

    A row of zeros takes the largest scale of the others. If all are zero it takes `least_scale`,
    which is otherwise a floor on each scale, or failing that 1.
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
        integers[block] = np.rint(rows[block] / scale[block, None]).clip(-largest, largest)
    return geometry.from_output(integers), scale
