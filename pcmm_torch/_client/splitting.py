"""How many limbs a layer's weights and inputs should have, from public facts alone.

A logarithm's time grows with its bound, which limbs lower. A limb of the weights costs one more
output, and a limb of the inputs the whole product again. Costs are in additions of ciphertexts, and
lie between those measured for the ordinary and the compact kind.
"""

import functools
import math
from typing import NamedTuple

from .._bundle.manifest import LayerFacts
from .._elgamal.points import MAX_BOUND
from .._io.limits import power_of_two
from .._plan.geometry import Geometry
from .._plan.quantize import WHOLE, Limbs

_WEIGHT_BIT = 0.08
_INPUT = 100
_OUTPUT = 200
_BOUND_AN_ADDITION = 2**23
_SLOW_BOUND = 2**34  # past this, even a single logarithm waits for the largest table
_WORTHWHILE = 0.9  # limbs must save a tenth, since they also add to the traffic


class Split(NamedTuple):
    """`cost` is that of one row or patch."""

    weights: Limbs
    inputs: Limbs
    cost: float


@functools.lru_cache(maxsize=4096)
def cheapest_split(
    geometry: Geometry,
    weight_bits: int,
    result_bound: int,
    input_bound: int,
    max_bound: int,
    *,
    weights_too: bool = True,
) -> Split:
    """For a layer whose results are within `result_bound`, and a key that reaches `max_bound`.

    A key that reaches past the curve's takes no logarithm, and has limbs only where it must.
    """
    takes_logarithms = max_bound <= MAX_BOUND
    size, outputs = math.prod(geometry.weight_shape), geometry.output_features
    features, gain = geometry.input_features, power_of_two(result_bound) / input_bound
    options = []
    for weights in _choices(2 ** (weight_bits - 1) - 1) if weights_too else [WHOLE]:
        limb_gain = (
            gain if weights == WHOLE else min(gain, size / outputs * 2 ** (weights.bits - 2))
        )
        additions = size * (weight_bits + weights.count - 1) * _WEIGHT_BIT
        for inputs in _choices(input_bound):
            bound = limb_gain * inputs.bound(input_bound)
            output = _OUTPUT + bound / _BOUND_AN_ADDITION * takes_logarithms
            column = additions + features * _INPUT + outputs * weights.count * output
            split = Split(weights, inputs, inputs.count * column)
            excess = max(bound / (_SLOW_BOUND if takes_logarithms else max_bound), 1)
            unsplit = weights == inputs == WHOLE
            options.append((excess, split.cost * (_WORTHWHILE if unsplit else 1), split))
    return min(options)[-1]


def limbs_in_a_row(layer: LayerFacts) -> int:
    """The samples that a server gets for each of the user's rows, as the manifest implies it."""
    limb_bits = layer.input_bound.bit_length()
    if layer.input_bound == 2 ** (limb_bits - 1) and 1 < limb_bits < layer.activation_bits:
        return math.ceil(layer.activation_bits / limb_bits)  # the bound is that of a limb
    bounds = layer.output_bound, layer.input_bound, MAX_BOUND
    split = cheapest_split(layer.geometry, layer.weight_bits, *bounds, weights_too=False)
    return split.inputs.count


def _choices(bound: int) -> list[Limbs]:
    """Down to limbs of two bits, and with no limb that is always zero."""
    bits = bound.bit_length() + 1
    counts = {-(-bits // width) for width in range(2, bits + 1)}
    return [Limbs.of(bound, count) for count in sorted(counts)]
