"""Turns the bytes of a request into the bytes of its reply, in this process."""

from collections.abc import Callable
from typing import Protocol

from .._bundle.evaluator import Evaluator
from .._tensor.tensor import EncryptedTensor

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
        """Check the ciphertexts, multiply by all the weights' rows or some, and re-randomise."""
        x = EncryptedTensor.from_bytes(request)
        if rows is None:
            y = self._evaluator(name, x, progress=heed)
        else:
            y = self._evaluator._block(name, rows, x)
        # The manifest's gain and not the weights' own, which a search over bounds would find.
        gain = self._evaluator._manifest.layers[name].gain
        return y._with(y._cipher, bound=gain * x.bound).to_bytes()
