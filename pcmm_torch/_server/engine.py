"""Turns the bytes of a request into the bytes of its reply, in this process."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from .._bundle.evaluator import Evaluator
from .._bundle.protocol import is_compact
from .._elgamal.compact import CompactTensor
from .._io.container import peek
from .._tensor.tensor import EncryptedTensor

_Tensor = TypeVar("_Tensor", EncryptedTensor, CompactTensor)

Heed = Callable[..., None]
"""Called now and then during the work, and raises once nobody waits for the result."""


class Engine(Protocol):
    """Any number of threads may call one. `work` is the request's, as the limits count it."""

    def __call__(self, name: str, request: bytes, work: int, heed: Heed) -> bytes: ...


class LocalEngine:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator

    def __call__(self, name: str, request: bytes, work: int, heed: Heed) -> bytes:
        return self.answer(name, request, heed=heed)

    def answer(
        self, name: str, request: bytes, rows: range | None = None, *, heed: Heed | None = None
    ) -> bytes:
        """Multiply by all the weights' rows or some. An ordinary reply is re-randomised."""
        if is_compact(peek(request)):
            return self._product(name, CompactTensor.from_bytes(request), rows, heed).to_bytes()
        y = self._product(name, x := EncryptedTensor.from_bytes(request), rows, heed)
        # The manifest's gain and not the weights' own, which a search over bounds would find.
        gain = self._evaluator._manifest.layers[name].gain
        return y._with(y._cipher, bound=gain * x.bound).to_bytes()

    def _product(self, name: str, x: _Tensor, rows: range | None, heed: Heed | None) -> _Tensor:
        if rows is None:
            return self._evaluator(name, x, progress=heed)
        return self._evaluator._block(name, rows, x)
