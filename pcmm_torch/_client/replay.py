"""Runs a private model with each layer in float, or rounded to other bits, in its own place."""

from collections.abc import Mapping

import numpy as np

from .._io.plain import INT64_MAX, Floats
from .._plan.clear import float_product
from .._plan.geometry import Array
from .layer import ClientLayer
from .link import Link
from .product import Rehearsal
from .rounding import Rounding, float_weight, round_layer

Pair = tuple[int, int]
"""The bits of a layer's weights, and of its input."""


class _Roomy(Link):
    """A simulation takes no logarithms, and gives the same results with fewer limbs."""

    max_bound = INT64_MAX


def in_float(layer: ClientLayer, x: Array, bias: Array | None, weight: Array) -> Floats:
    y = float_product(layer.geometry, x, weight)
    return y if bias is None else y + bias


class Replay(Rehearsal):
    """The layers in `bits` are rounded to those bits, and the others not at all.

    Attributes:
        columns: For each layer that has run, how many rows or patches it has been given.
        exact: The layers whose inputs are integers already.
    """

    def __init__(self) -> None:
        self.bits: Mapping[ClientLayer, Pair] = {}
        self.columns: dict[ClientLayer, int] = {}
        self.exact: set[ClientLayer] = set()
        self._weights: dict[ClientLayer, Array] = {}
        self._rounded: dict[ClientLayer, ClientLayer] = {}

    def __call__(self, layer: ClientLayer, x: Array, bias: Array | None, exact: bool) -> Array:
        self.columns[layer] = self.columns.get(layer, 0) + layer.geometry.columns(x.shape)
        if exact:
            self.exact.add(layer)
        if layer not in self.bits:
            return in_float(layer, x, bias, self._weight(layer))
        return super().__call__(self.rounded(layer, self.bits[layer]), x, bias, exact)

    def rounded(self, layer: ClientLayer, bits: Pair) -> ClientLayer:
        known = self._rounded.get(layer)
        if known is None or (known.weight_bits, known.activation_bits) != bits:
            known = self._rounded[layer] = round_layer(
                *(layer.name, layer.geometry, self._weight(layer)),
                _Roomy(key=layer.link.key, simulate=True),
                weight_bits=bits[0],
                activation_bits=bits[1],
                method="auto",
                input_bound=layer.input_bound if layer in self.exact else None,
                trained=Rounding(*bits, layer.balance),
            )
        return known

    def _weight(self, layer: ClientLayer) -> Array:
        if layer not in self._weights:
            weight = float_weight(layer)
            assert weight is not None  # only a loaded bundle has none
            self._weights[layer] = weight if weight.size < 2**20 else weight.astype(np.float32)
        return self._weights[layer]
