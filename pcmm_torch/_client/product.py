"""The seam. All that lies above a layer asks for one thing: its integer weights times integers."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from .._errors import FormatError, ServerError
from .._io.plain import Integers
from .._plan.geometry import Array, Geometry, Shape


@dataclass(frozen=True, eq=False)
class ServedLayer:
    """The public facts of a layer. `gain` bounds the L1 norm of each output's weights."""

    name: str
    geometry: Geometry
    gain: int


Product = Callable[[ServedLayer, Integers, int], Integers]
"""`product(layer, integers, bound)`: the exact int64 result for a batch of samples within ±`bound`.

The server sees `bound`, so it must be a public fact, and never read off the data.
"""

Compactness = bool | Literal["auto"]
Verify = bool | Literal["auto"]

Transport = Callable[[str, Any], Any]
"""Below an encrypted product: from a layer's name and a request to the unchecked reply."""

Fit = Callable[[str, Shape, int, bool], int]
"""The samples that a request may have, by layer name, batch shape, key bits and compactness."""


class Resize(ServerError):
    """A request was refused as too large, and `Fit` now answers with fewer samples."""


class BadReply(ServerError, FormatError):
    """What a server sent is damaged, or is not what was asked for."""


class Rehearsal:
    """Answers for every layer while `summary` or `choose_bits` runs a model. It may also count."""

    def __call__(self, layer: Any, x: Array, bias: Array | None, exact: bool) -> Array:
        """A `Layer`'s output. If `exact`, its input holds whole numbers already."""
        simulated: Array = layer.through(layer.link.simulated, x, bias, exact)
        return simulated

    def count_plain(self, macs: int) -> None:
        """Correct the count of multiply-accumulates in the clear that torch has shown."""

    def count_encrypted(self, macs: int) -> None:
        """Correct that of the layers, as when the model uses only a part of a result."""

    def count_unknown(self, kind: str) -> None:
        """Note work in the clear that cannot be counted. `kind` is an operator, such as Loop."""


rehearsal: ContextVar[Rehearsal | None] = ContextVar("pcmm_rehearsal", default=None)


@contextlib.contextmanager
def rehearsing(other: Rehearsal) -> Iterator[None]:
    token = rehearsal.set(other)
    try:
        yield
    finally:
        rehearsal.reset(token)
