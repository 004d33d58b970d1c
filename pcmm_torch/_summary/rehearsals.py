"""The two products that `summary` puts in the place of the encrypted one."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import cast

import numpy as np

from .._client.closeness import Closeness
from .._client.layer import ClientLayer
from .._client.product import Layer
from .._client.rounding import float_weight
from .._display.terminal import inert
from .._errors import UnsupportedError
from .._io.plain import Floats, Integers
from .._plan.clear import float_product
from .._plan.geometry import Array, Shape


def _in_floats(layer: ClientLayer, x: Array, bias: Array | None) -> Floats | None:
    if (weight := float_weight(layer)) is None:
        return None
    with np.errstate(all="ignore"):
        return float_product(layer.geometry, x, weight) + (0 if bias is None else bias)


@dataclasses.dataclass
class Use:
    """All that one layer was asked for in the pass. `closeness` is None if it cannot be known."""

    shape: Shape = ()
    requests: list[tuple[Shape, int]] = dataclasses.field(default_factory=list)
    macs: int = 0
    closeness: Closeness | None = None


class Counting:
    """Simulates each product, and notes its size and its distance from the float layer's."""

    def __init__(self, layers: Iterable[ClientLayer]) -> None:
        self._owners = {layer.served: layer for layer in layers}
        self.uses: defaultdict[ClientLayer, Use] = defaultdict(Use)
        self.plain_macs = 0
        self.unknown: set[str] = set()

    def __call__(self, served: Layer, integers: Integers, bound: int) -> Integers:
        layer = self._owners.get(served) or cast(ClientLayer, served)
        if layer.name not in layer.link.kernels:
            raise UnsupportedError(
                f"summary simulates the model, but only the evaluator has the weights of layer "
                f"'{inert(layer.name)}'. Run it on the converted model, or on one loaded from a "
                "folder with both halves."
            )
        self.uses[layer].requests.append((integers.shape, bound))
        return layer.link.simulated(served, integers, bound)

    def count_plain(self, macs: int) -> None:
        self.plain_macs += macs

    def count_unknown(self, kind: str) -> None:
        self.unknown.add(kind)

    def observe(self, layer: ClientLayer, x: Array, y: Array, bias: Array | None) -> None:
        use = self.uses[layer]
        use.shape, use.macs = use.shape or x.shape, use.macs + layer.geometry.work(x.shape)
        if (exact := _in_floats(layer, x, bias)) is not None:
            use.closeness = (use.closeness or Closeness()).add(y.ravel(), exact.ravel())


class Unrounded(Counting):
    """Gives each layer's float result, so that a pass is the float model's."""

    def __call__(self, served: Layer, integers: Integers, bound: int) -> Integers:
        return np.zeros(served.geometry.output_shape(integers.shape), np.int64)

    def observe(self, layer: ClientLayer, x: Array, y: Array, bias: Array | None) -> None:
        exact = _in_floats(layer, x, bias)
        y[...] = math.nan if exact is None else exact
