"""What a layer's set-up costs and saves, from public counts alone, and so when it should be done.

Costs are in additions of ordinary ciphertexts. Their ratios are much the same on every backend.
"""

import functools
import math
from typing import NamedTuple

from .._bundle.manifest import COMPILING_COLUMNS
from .._elgamal.points import MAX_BOUND, search_cost
from .._plan.geometry import Geometry, Shape

_INPUT = 140  # to encrypt a value, and to decode it
_OUTPUT = 380  # to re-randomise a result, and to decode and decrypt it
_REQUEST = 10_000
_WIDEST_LIMB = 16


class SetUp(NamedTuple):
    """A secret of 256 bits goes through the layer as `limbs` numbers of `limb_bits` bits."""

    cost: int
    limb_bits: int
    limbs: int


@functools.lru_cache(maxsize=1024)
def cheapest_set_up(geometry: Geometry, gain: int) -> SetUp | None:
    """Wider limbs are fewer, and their logarithms dearer. None if none could be decrypted."""
    shape, weights = geometry.set_up_shape(1), math.prod(geometry.weight_shape)
    outputs = math.prod(geometry.for_request(shape).output_shape(shape))
    column = weights + math.prod(shape) * _INPUT + outputs * _OUTPUT
    fixed = _REQUEST + COMPILING_COLUMNS * weights * (geometry.taps > 1)
    options = []
    for bits in range(2, _WIDEST_LIMB + 1):
        limbs, bound = 256 // bits + 1, gain << (bits - 1)
        if bound <= MAX_BOUND:
            cost = fixed + limbs * column + search_cost(limbs * outputs, bound) // 2
            options.append(SetUp(cost, bits, limbs))
    return min(options, default=None)


@functools.lru_cache(maxsize=1024)
def saving(geometry: Geometry, shape: Shape) -> int:
    """What compact ciphertexts save on an input of `shape`."""
    outputs = math.prod(geometry.output_shape(shape))
    return (geometry.work(shape) + math.prod(shape) * _INPUT) // 2 + outputs * _OUTPUT * 3 // 4


def calls_to_repay(set_up_seconds: float, seconds_saved: float) -> int | None:
    """None if a call saves nothing."""
    return max(math.ceil(set_up_seconds / seconds_saved), 1) if seconds_saved > 0 else None
