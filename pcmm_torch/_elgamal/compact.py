"""Compact ciphertexts, one point for each value, and commitments. docs/compact.md derives them.

The secrets live in native objects, which Python cannot read, copy or pickle.
"""

import functools
import math
from collections.abc import Iterable
from hashlib import sha256
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._io.container import Container, Content, Message
from .._io.limits import check_shape
from .._io.plain import Integers
from .._io.terminal import Progress
from .._pickles import pickled
from .._plan.geometry import Shape
from .._plan.kernel import Kernel
from .._plan.matrix import Matrix, block_diagonal
from .._plan.patches import layout_along, run_matrix
from .._plan.scheme import EC_ELGAMAL, Cipher, Indices, Summable
from . import points
from .points import BabySteps, current_backend, job

_PRIME = 2**256 - 2**224 + 2**192 + 2**96 - 1
_MAX_TAG_BYTES = 255
_UNIFORM_BYTES = 48  # for one element of the field, so that reducing it leaves no bias


def _expand(message: bytes, tag: bytes) -> bytes:
    """The bytes for two elements, by `expand_message_xmd` of section 5.3.1."""
    suffix = tag + bytes([len(tag)])
    length = (2 * _UNIFORM_BYTES).to_bytes(2, "big")
    seed = int.from_bytes(sha256(bytes(64) + message + length + b"\0" + suffix).digest(), "big")
    blocks = [b""]
    for index in (b"\1", b"\2", b"\3"):
        chained = seed ^ int.from_bytes(blocks[-1], "big")
        blocks.append(sha256(chained.to_bytes(32, "big") + index + suffix).digest())
    return b"".join(blocks)


def hash_to_curve(messages: Iterable[bytes], tag: bytes) -> NDArray[np.uint64]:
    """One point for each public message, as (count, 8). `tag` separates one use from another."""
    if not 0 < len(tag) <= _MAX_TAG_BYTES:
        raise ValueError(f"a tag has 1 to {_MAX_TAG_BYTES} bytes, not {len(tag)}")
    elements = bytearray()
    for message in messages:
        uniform = _expand(message, tag)
        for half in (uniform[:_UNIFORM_BYTES], uniform[_UNIFORM_BYTES:]):
            elements += (int.from_bytes(half, "big") % _PRIME).to_bytes(32, "big")
    return _native.map_to_curve(job(), np.frombuffer(elements, np.uint8).reshape(-1, 2, 32))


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


_TAG = b"PCMM-TORCH-V01-CS01-with-P256_XMD:SHA-256_SSWU_RO_"


@functools.lru_cache(maxsize=4)
def _bases(count: int) -> NDArray[np.uint64]:
    """A point for each output. Nobody knows a relation between them."""
    return hash_to_curve((index.to_bytes(8) for index in range(count)), _TAG)


def commit(kernel: Kernel) -> NDArray[np.uint8]:
    """For each input channel and tap, the sum over outputs of weight × base, as bytes."""
    geometry = kernel.geometry
    rows, groups = geometry.by_output(kernel.weights), getattr(geometry, "groups", 1)
    blocks = rows.reshape(groups, -1, rows.shape[1]).swapaxes(1, 2)
    matrix: Matrix = block_diagonal(blocks, "auto")
    bases, layout = _bases(len(rows))[:, None], layout_along((len(rows),), (0,))
    sums = run_matrix(POINTS, matrix, bases, layout, matrix.shape[:1], (0,))
    return points.encode(sums).reshape(-1, geometry.taps, POINT_BYTES)


def matches(key: _native.LayerKey, outputs: int, commitments: NDArray[np.uint8]) -> bool:
    """Whether a key that has been set up was answered with the weights that were committed to."""
    return key.matches(points.job(), _bases(outputs), points.decode(commitments))
