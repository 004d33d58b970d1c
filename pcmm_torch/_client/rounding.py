"""From a layer's float weights to its integer kernel and its client side, and back."""

import numpy as np

from .._display.terminal import inert
from .._errors import RangeError
from .._io.plain import Floats
from .._plan.geometry import Array, Geometry
from .._plan.kernel import Kernel
from .._plan.matrix import row_blocks
from .._plan.quantize import quantize_weights
from .layer import ClientLayer
from .link import Link

# What rounding took from each weight is kept in one byte, in steps of 1/254 of the weight's scale.
# `summary` can then measure the error against float with no float copy of the model.
_RESIDUAL_STEPS = 254


def largest_integer(bits: int) -> int:
    return (1 << (bits - 1)) - 1


def round_layer(
    name: str,
    geometry: Geometry,
    weight: Array,
    link: Link,
    *,
    weight_bits: int,
    activation_bits: int,
    method: str,
    input_bound: int | None = None,
) -> ClientLayer:
    """Round `weight`, which is in torch's layout, and put its kernel behind `link`.

    `input_bound` is for a layer whose inputs come already rounded, to a range of their own.
    """
    try:
        integers, scale = quantize_weights(geometry, weight, weight_bits, per_channel=True)
    except RangeError as error:
        raise RangeError(f"layer '{inert(name)}': {error}") from None
    kernel = link.kernels[name] = Kernel(geometry, integers, method=method)
    rows, integers = geometry.by_output(weight), geometry.by_output(integers)
    residual = link.residuals[name] = np.empty(rows.shape, np.int8)
    for block in row_blocks(*rows.shape):
        lost = rows[block] / scale[block, None] - integers[block]
        residual[block] = np.rint(lost.clip(-0.5, 0.5) * _RESIDUAL_STEPS)
    bound = input_bound or largest_integer(activation_bits)
    return ClientLayer(
        name, geometry, kernel.gain, scale, weight_bits, activation_bits, bound, link
    )


def rounded_weight(layer: ClientLayer) -> Floats:
    """The weights that the layer computes with, in torch's layout."""
    rows = layer.geometry.by_output(layer.link.kernels[layer.name].weights)
    return layer.geometry.from_output(rows * layer.scale[:, None])


def float_weight(layer: ClientLayer) -> Floats | None:
    """Those that they were rounded from, if that can be known."""
    if (residual := layer.link.residuals.get(layer.name)) is None:
        return None
    rows = residual / _RESIDUAL_STEPS
    rows += layer.geometry.by_output(layer.link.kernels[layer.name].weights)
    rows *= layer.scale[:, None]
    return layer.geometry.from_output(rows)
