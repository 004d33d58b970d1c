"""Compact ciphertexts: one point for each value. docs/compact.md derives them.

The secrets live in native objects, which Python cannot read, copy or pickle.
"""

import math
from typing import Self

import numpy as np

from .. import _native
from .._display.progress import Progress
from .._io.container import Container
from .._io.limits import check_shape
from .._io.message import Content, Message
from .._io.plain import Integers
from .._pickles import pickled
from .._plan.geometry import Shape
from .._plan.kernel import Kernel
from .._scheme.scheme import EC_ELGAMAL, Cipher, Indices, Summable
from . import points
from .points import BabySteps, current_backend, job

FORMAT = "pcmm.compact"
POINT_BYTES = 33


class _Points(Summable):
    """Single points, in arrays of the shape (count, 1, 8)."""

    name = EC_ELGAMAL
    key_bits = 256

    run = staticmethod(points.run)

    def zeros(self, count: int) -> Cipher:
        return np.zeros((count, 1, 8), np.uint64)


POINTS = _Points()


@pickled
class CompactTensor(Message):
    """What a layer that has been set up sends to its evaluator, and gets back.

    Only the model that made it can read it, and only one product may be applied to it, so it has no
    operations. Pass it to an `Evaluator`, as it is or through bytes.
    """

    _FORMAT = FORMAT
    _scheme = POINTS

    def __init__(self, cipher: Cipher, shape: Shape) -> None:
        self._cipher, self._shape = cipher.reshape(-1, 1, 8), shape

    @property
    def shape(self) -> Shape:
        return self._shape

    def numel(self) -> int:
        return math.prod(self._shape)

    def _through(self, kernel: Kernel, progress: Progress | None = None) -> "CompactTensor":
        shape = kernel.geometry.output_shape(self._shape)
        check_shape(shape, "the product")
        return CompactTensor(kernel.apply(POINTS, self._cipher, self._shape, progress), shape)

    def _picked(self, positions: Indices) -> "CompactTensor":
        return CompactTensor(POINTS.gather(self._cipher, positions), positions.shape)

    def _store(self) -> Content:
        return {}, {"points": points.encode(self._cipher).reshape(*self._shape, POINT_BYTES)}

    @classmethod
    def _restore(cls, container: Container) -> Self:
        shape = stored_shape(container)
        data = container.array("points", np.uint8, (*shape, POINT_BYTES))
        return cls(points.decode(data.reshape(-1, POINT_BYTES)), shape)

    def __repr__(self) -> str:
        return f"CompactTensor(shape={self._shape})"


def stored_shape(container: Container) -> Shape:
    """The shape of a stored tensor, from its header alone, and within the limits."""
    check_shape(shape := container.shape("points")[:-1], container.origin)
    return shape


class SecretBase:
    """The point H of one model, with its tables for each backend that has been used."""

    def __init__(self) -> None:
        self._key = _native.CompactKey()
        self._steps: dict[str, BabySteps] = {}

    def _current(self) -> BabySteps:
        if (backend := current_backend()) not in self._steps:
            self._steps.setdefault(backend, BabySteps(self._key.table(backend)))
        return self._steps[backend]

    def mask(
        self, key: _native.LayerKey, integers: Integers, bound: int
    ) -> tuple[CompactTensor, _native.Nonces]:
        """Encrypt a batch of shape (samples, channels, ...), under fresh randomness."""
        values = np.ascontiguousarray(integers).reshape(*integers.shape[:2], -1)
        cipher, nonces = _native.mask(job(), self._current().base, key, values, bound)
        return CompactTensor(cipher, integers.shape), nonces

    def unmask(
        self,
        key: _native.LayerKey,
        nonces: _native.Nonces,
        reply: CompactTensor,
        sources: Indices,
        bound: int,
    ) -> Integers:
        """`sources` gives the input place that each output place read through each tap."""
        steps, cipher = self._current(), reply._cipher.reshape(*reply.shape[:2], -1, 8)
        logs = steps.table_for(len(reply._cipher), bound)
        values = _native.unmask(job(), steps.base, logs, key, nonces, cipher, sources, bound)
        return values.reshape(reply.shape)

    def wipe(self) -> None:
        self._key.wipe()
