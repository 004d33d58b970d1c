"""Float weights as symmetric t-bit integers and scales."""

import numpy as np

from .._errors import RangeError
from .._io.plain import Floats, check_integer
from .geometry import Array, Geometry
from .matrix import row_blocks


def check_weight_bits(bits: object) -> int:
    return check_integer("weight_bits", bits, 2, 16)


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
    largest = 2 ** (check_weight_bits(bits) - 1) - 1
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
    integers = np.empty(rows.shape, np.int8 if bits <= 8 else np.int16)
    for block in row_blocks(*rows.shape):
        integers[block] = np.rint(rows[block] / scale[block, None]).clip(-largest, largest)
    return geometry.from_output(integers), scale
