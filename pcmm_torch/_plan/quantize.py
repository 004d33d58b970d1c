"""Float weights as symmetric t-bit integers and scales."""

import torch

from .._errors import RangeError
from .._io.plain import check_integer
from .geometry import Geometry
from .matrix import row_blocks


def check_weight_bits(bits: object) -> int:
    return check_integer("weight_bits", bits, 2, 16)


def quantize_weights(
    geometry: Geometry,
    weight: torch.Tensor,
    bits: int,
    per_channel: bool = True,
    least_scale: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Integers within ±(2**(bits - 1) - 1), and a float64 scale for each output feature.

    A row of zeros takes the largest scale of the others. If all are zero it takes `least_scale`,
    which is otherwise a floor on each scale, or failing that 1.
    """
    largest = 2 ** (check_weight_bits(bits) - 1) - 1
    if weight.is_meta:
        raise ValueError("the weights are on the meta device and have no values; load them first")
    rows = geometry.by_output(weight.detach().cpu())
    peaks = torch.maximum(rows.amax(1), -rows.amin(1)).double()
    if not peaks.isfinite().all():
        feature = int(peaks.isfinite().logical_not().nonzero()[0])
        raise RangeError(
            f"the weights of output {feature} hold {peaks[feature].item()}, and only finite "
            "weights can be rounded. Check the checkpoint, or the training that made it."
        )
    scale = peaks / largest
    scale = torch.where((scale > 0) & per_channel, scale, scale.max())
    if least_scale is not None:
        scale = torch.maximum(scale, least_scale if per_channel else least_scale.max())
    scale = torch.where(scale > 0, scale, scale.max() if scale.any() else 1.0)
    integers = torch.empty_like(rows, dtype=torch.int8 if bits <= 8 else torch.int16)
    for block in row_blocks(rows.shape[0], rows.shape[1]):
        integers[block] = (
            (rows[block].double() / scale[block, None]).round_().clamp_(-largest, largest)
        )
    return geometry.from_output(integers), scale
