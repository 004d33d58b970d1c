"""From a layer's float weights to its integer kernel and its client side, and back."""

import torch
from torch import Tensor

from .._display.terminal import inert
from .._errors import RangeError
from .._plan.geometry import Geometry
from .._plan.kernel import Kernel
from .._plan.quantize import quantize_weights
from .layer import ClientLayer
from .link import Link

# What rounding took from each weight is kept in one byte, in steps of 1/254 of the weight's scale.
# `summary` can then measure the error against float with no float copy of the model.
_RESIDUAL_STEPS = 254
_BLOCK_WEIGHTS = 2**20


def round_layer(
    name: str,
    geometry: Geometry,
    weight: Tensor,
    link: Link,
    *,
    weight_bits: int,
    activation_bits: int,
    method: str,
) -> ClientLayer:
    """Round `weight`, which is in torch's layout, and put its kernel behind `link`."""
    weight = weight.detach().cpu()
    try:
        integers, scale = quantize_weights(geometry, weight, weight_bits, per_channel=True)
    except RangeError as error:
        raise RangeError(f"layer '{inert(name)}': {error}") from None
    kernel = Kernel(geometry, integers, method=method)
    layer = ClientLayer(name, geometry, kernel.gain, scale, weight_bits, activation_bits, link)
    link.kernels[name] = kernel
    link.residuals[name] = _residual(
        geometry.by_output(weight), geometry.by_output(integers), scale
    )
    return layer


def _residual(rows: Tensor, integers: Tensor, scale: Tensor) -> Tensor:
    residual = torch.empty(rows.shape, dtype=torch.int8)
    step = max(_BLOCK_WEIGHTS // max(rows.shape[1], 1), 1)
    for start in range(0, len(rows), step):
        block = slice(start, start + step)
        lost = rows[block] / scale[block, None] - integers[block]
        residual[block] = lost.mul_(_RESIDUAL_STEPS).round_()
    return residual


def rounded_weight(layer: ClientLayer, dtype: torch.dtype) -> Tensor:
    """The weights that the layer computes with, as floats in torch's layout."""
    rows = layer.geometry.by_output(layer.link.kernels[layer.name].weights)
    return layer.geometry.from_output((rows * layer.scale[:, None]).to(dtype))


def float_product(layer: ClientLayer, x: Tensor) -> Tensor | None:
    """What the float layer gives for the float64 `x` before its bias, if that can be known."""
    if (residual := layer.link.residuals.get(layer.name)) is None:
        return None
    geometry = layer.geometry
    rows = residual.to(torch.float64).div_(_RESIDUAL_STEPS)
    rows.add_(geometry.by_output(layer.link.kernels[layer.name].weights))
    return geometry.forward(x, geometry.from_output(rows.mul_(layer.scale[:, None])))
