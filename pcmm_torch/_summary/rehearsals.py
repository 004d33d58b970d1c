"""The rehearsal in which `summary` learns what each layer is asked for, and how well it does."""

import dataclasses
from collections import defaultdict

from .._client.closeness import Closeness
from .._client.layer import ClientLayer
from .._client.product import Layer, Rehearsal
from .._client.replay import in_float
from .._client.rounding import float_weight
from .._display.terminal import inert
from .._errors import UnsupportedError
from .._io.plain import Integers
from .._plan.geometry import Array, Shape


@dataclasses.dataclass
class Use:
    """All that one layer was asked for in the pass. `closeness` is None if it cannot be known."""

    shape: Shape = ()
    requests: list[tuple[Shape, int]] = dataclasses.field(default_factory=list)
    closeness: Closeness | None = None


class Counting(Rehearsal):
    """Simulates each product, and notes its size and its distance from the float layer's."""

    def __init__(self) -> None:
        self.uses: defaultdict[ClientLayer, Use] = defaultdict(Use)
        self.encrypted_macs = self.plain_macs = 0
        self.unknown: set[str] = set()

    def __call__(self, layer: ClientLayer, x: Array, bias: Array | None, exact: bool) -> Array:
        if layer.name not in layer.link.kernels:
            raise UnsupportedError(
                f"summary simulates the model, but only the evaluator has the weights of layer "
                f"'{inert(layer.name)}'. Run it on the converted model, or on one loaded from a "
                "folder with both halves."
            )

        def product(served: Layer, integers: Integers, bound: int) -> Integers:
            use.requests.append((integers.shape, bound))
            return layer.link.simulated(served, integers, bound)

        use = self.uses[layer]
        use.shape = use.shape or x.shape
        self.encrypted_macs += layer.geometry.work(x.shape)
        y = layer.through(product, x, bias, exact)
        if (weight := float_weight(layer)) is not None:
            expected = in_float(layer, x, bias, weight)
            use.closeness = (use.closeness or Closeness()).add(y.ravel(), expected.ravel())
        return y

    def count_plain(self, macs: int) -> None:
        self.plain_macs += macs

    def count_encrypted(self, macs: int) -> None:
        self.encrypted_macs += macs

    def count_unknown(self, kind: str) -> None:
        self.unknown.add(kind)
