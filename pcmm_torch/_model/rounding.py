"""From a draft's float weights to integer kernels and the client's layers, and back."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._client.layers import Layer
from .._client.links import Link
from .._client.noise import FLOAT32_BITS, drowning_share, noise_share
from .._client.splitting import cheapest_split
from .._errors import RangeError
from .._io.plain import Floats, peak
from .._io.terminal import ProgressBar, escape
from .._plan.geometry import Array
from .._plan.kernel import Kernel
from .._plan.matrix import check_method, row_blocks
from .._plan.quantize import (
    WHOLE,
    at_each_weight,
    balanced,
    largest_integer,
    quantize_weights,
)
from .balancing import Balance, balance_for, check_balance
from .draft import Draft, DraftLayer, Quantized, Rounding
from .selection import Bits, Names, bits_for

# What rounding took from each weight is kept, so that `summary` can compare with the float model.
# It counts in steps of the weight's scale over this, as it does in users' pickles.
_RESIDUAL_STEPS = 254
_SINGLE_PRECISION_UP_TO = 2**20  # weights, past which half is enough

_FEW_WEIGHTS = 2**18
_FEW_FEATURES = 32
_LARGE_WEIGHT_BITS, _LARGE_ACTIVATION_BITS = 12, 16
_SEQUENCE_BITS = 22  # a whole sequence has one scale, and its quiet stretches may count as much


@dataclasses.dataclass(frozen=True)
class Options:
    """How to round a model. `convert` describes each."""

    weight_bits: Bits = "auto"
    activation_bits: Bits = "auto"
    balance: Balance = "auto"
    method: str = "auto"

    def __post_init__(self) -> None:
        check_balance(self.balance)
        check_method(self.method)


def _automatic_bits(layers: Sequence[DraftLayer]) -> list[tuple[int, int]]:
    """Float32's own width where it is cheap, or where inputs may be far from zero.

    A later step often magnifies rounding, which no layer can see, so these must simply be enough.
    """
    sizes = [math.prod(layer.geometry.weight_shape) for layer in layers]
    is_small_model, bits = sum(sizes) <= _FEW_WEIGHTS, []
    for layer, size in zip(layers, sizes, strict=True):
        geometry = layer.geometry
        is_narrow = min(geometry.input_features, geometry.output_features) < _FEW_FEATURES
        meets_offsets = layer.has_offsets or (layer is layers[0] and size <= _FEW_WEIGHTS)
        if is_small_model or is_narrow or meets_offsets:
            bits.append((FLOAT32_BITS, FLOAT32_BITS))
        elif geometry.sample_dims == 2:
            bits.append((_LARGE_WEIGHT_BITS, _SEQUENCE_BITS))
        else:
            bits.append((_LARGE_WEIGHT_BITS, _LARGE_ACTIVATION_BITS))
    return bits


def _beside(automatic: int, other: int | None) -> int:
    """Where one width was set, the other gains nothing from being much wider."""
    return automatic if other is None else min(automatic, max(other + 4, 12))


def _factors(layer: DraftLayer, weight_bits: int | None, balance: Balance) -> Floats | None:
    if layer.exact or layer.weights is None or _keeps_its_integers(layer, weight_bits):
        return None
    if layer.trained is not None and balance == "auto":
        return layer.trained.balance
    return balance_for(layer.geometry, layer.weights, balance)


def _keeps_its_integers(layer: DraftLayer, weight_bits: int | None) -> bool:
    """It does unless the user has asked for fewer bits, and there are floats to round again."""
    if layer.quantized is None:
        return False
    return layer.weights is None or weight_bits is None or weight_bits >= layer.quantized.bits


def choose_roundings(
    layers: Sequence[DraftLayer], left_out: Sequence[Names], options: Options
) -> list[Rounding]:
    """For each layer: the user's bits, or else the model's own, or else the automatic ones."""
    names = [*(layer.names for layer in layers), *left_out]
    for_weights = bits_for("weight_bits", options.weight_bits, names)
    for_inputs = bits_for("activation_bits", options.activation_bits, names)
    factors = [_factors(layer, for_weights[i], options.balance) for i, layer in enumerate(layers)]
    automatic = _automatic_bits(layers)
    roundings = []
    for index, layer in enumerate(layers):
        weight_bits = for_weights[index] or layer.weight_bits
        activation_bits = layer.input_bits or for_inputs[index]
        if layer.trained is not None:
            weight_bits = weight_bits or layer.trained.weight_bits
            activation_bits = activation_bits or layer.trained.activation_bits
        is_automatic = weight_bits is None and activation_bits is None
        bits = [
            weight_bits or _beside(automatic[index][0], activation_bits),
            activation_bits or _beside(automatic[index][1], weight_bits),
        ]
        if layer.quantized is not None and _keeps_its_integers(layer, weight_bits):
            bits[0] = layer.quantized.bits
        roundings.append(Rounding(bits[0], bits[1], factors[index], is_automatic))
    return roundings


def round_layers(draft: Draft[Any], options: Options, link: Link) -> list[Layer]:
    """The draft's layers, with their integer weights behind `link`. Tied ones share a plan."""
    layers: list[Layer] = []
    firsts: dict[Hashable, Layer] = {}
    sizes = [math.prod(layer.geometry.weight_shape) for layer in draft.layers]
    roundings = choose_roundings(draft.layers, draft.left_out, options)
    with ProgressBar("Converting", sum(sizes)) as bar:
        for unrounded, rounding, size in zip(draft.layers, roundings, sizes, strict=True):
            bar.note(unrounded.name)
            layer = round_layer(unrounded, rounding, options.method, link)
            integers = layer.geometry, layer.weight_bits, layer.weight_limbs, layer.balance is None
            first = firsts.setdefault((unrounded.tie, integers), layer)
            kernel = link.kernels[layer.name] = link.kernels[first.name]
            if not link.simulate:
                kernel.matrix.compiled()  # now, under the bar
            layers.append(dataclasses.replace(layer, residual=first.residual, is_first=not layers))
            bar.advance(size)
    return layers


def round_layer(layer: DraftLayer, rounding: Rounding, method: str, link: Link) -> Layer:
    """Put the layer's kernel behind `link`, in limbs where that is cheaper."""
    geometry, regrouped = layer.geometry, layer.regrouped
    if layer.quantized is not None and _keeps_its_integers(layer, rounding.weight_bits):
        quantized = layer.quantized
        residual = np.broadcast_to(np.int8(0), geometry.by_output(quantized.integers).shape)
    else:
        quantized, residual = _quantized(layer, rounding)
        regrouped = regrouped or layer.quantized is not None
    bound = largest_integer(rounding.activation_bits)
    if layer.input_bits:
        bound = 2**layer.input_bits - 1

    kernel = Kernel(geometry, quantized.integers, method)
    rows = geometry.by_output(quantized.integers)
    width = max(peak(rows), 1).bit_length() + 1
    split = cheapest_split(geometry, width, kernel.gain * bound, bound, link.max_bound)
    if (limbs := split.weights) != WHOLE:  # the inputs' limbs must suit the limbs' true gain
        served = limbs.widened(geometry)
        kernel = Kernel(served, served.from_output(limbs.split(rows)), method)
        bounds = kernel.gain * bound, bound, link.max_bound
        split = cheapest_split(served, limbs.bits, *bounds, weights_too=False)
    link.kernels[layer.name] = kernel

    bits = quantized.bits, rounding.activation_bits
    limit = drowning_share(min(bits), rounding.automatic)
    is_fitted = layer.trained is not None and layer.trained[:2] == bits
    return Layer(
        layer.name,
        geometry,
        kernel.gain,
        scale=quantized.scale,
        weight_bits=quantized.bits,
        activation_bits=rounding.activation_bits,
        input_bound=bound,
        link=link,
        balance=rounding.balance,
        weight_limbs=limbs,
        input_limbs=split.inputs,
        regrouped=regrouped,
        noise_share=0.0 if is_fitted else noise_share(rows, residual, _RESIDUAL_STEPS, limit),
        automatic=rounding.automatic,
        later_bias=layer.later_bias,
        residual=residual,
        exposed_as=layer.exposed_as,
    )


def _quantized(layer: DraftLayer, rounding: Rounding) -> tuple[Quantized, Array]:
    """The layer's floats as integers, and what that took from each."""
    geometry = layer.geometry
    assert layer.weights is not None
    weights = balanced(geometry, layer.weights, rounding.balance)
    bits = rounding.weight_bits
    keep_sums = rounding.automatic and bits < FLOAT32_BITS
    try:
        integers, scale = quantize_weights(geometry, weights, bits, keep_sums=keep_sums)
    except RangeError as error:
        raise RangeError(f"layer '{escape(layer.name)}': {error}") from None
    rows, rounded = geometry.by_output(weights), geometry.by_output(integers)
    residual = np.empty(rows.shape, "f4" if rows.size <= _SINGLE_PRECISION_UP_TO else "f2")
    for block in row_blocks(*rows.shape):
        residual[block] = (rows[block] / scale[block, None] - rounded[block]) * _RESIDUAL_STEPS
    if rounding.automatic:  # a row of zeros is exact at any scale, and at this one shows no noise
        scale[~rounded.any(1)] *= 2.0**-600
    return Quantized(integers, scale, bits), residual


def _weight(layer: Layer, residual: Array | None) -> Floats:
    kernel = layer.kernel
    assert kernel is not None
    rows = layer.weight_limbs.join(kernel.geometry.by_output(kernel.weights)).astype(np.float64)
    if residual is not None:
        rows += residual / _RESIDUAL_STEPS
    rows *= layer.scale[:, None]
    weight = layer.geometry.from_output(rows)
    if layer.balance is None:
        return weight
    return weight * at_each_weight(layer.geometry, layer.balance)


def rounded_weight(layer: Layer) -> Floats:
    """The weights that the layer computes with, in torch's layout. They must be at hand."""
    return _weight(layer, None)


def float_weight(layer: Layer) -> Floats | None:
    """Those that they were rounded from, which a bundle does not keep."""
    return None if layer.residual is None else _weight(layer, layer.residual)
