"""Compact ciphertexts, one point for each value, and commitments. docs/compact.md derives them.

The secrets live in native objects, which Python cannot read, copy or pickle.
"""

import functools
import hashlib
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
from .._plan.geometry import ConvGeometry, Geometry, LinearGeometry, Shape
from .._plan.kernel import Kernel
from .._plan.matrix import Matrix, block_diagonal, row_blocks
from .._plan.patches import layout_along, run_matrix
from .._plan.quantize import Limbs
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
CURVE = "p256"

Points = NDArray[np.uint64]

_GENERATORS_TAG = b"PCMM-TORCH-V02-generators-P256"
_CANDIDATE_BYTES = 32
_WIDEST_DIGIT = 8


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


@functools.lru_cache(maxsize=32)
def generators(count: int) -> Points:
    """g_1 to g_count: the first strings in a hash's output that name points of the curve.

    Nobody knows a relation between them. The array is shared, so do not modify it.
    """
    candidates = 2 * count + 8 * math.isqrt(count) + 8  # every other one names a point
    while True:
        found = _native.sift(
            job(), hashlib.shake_256(_GENERATORS_TAG).digest(candidates * _CANDIDATE_BYTES)
        )
        if len(found) >= count:
            return found[:count]
        candidates *= 2


def image_request(geometry: Geometry) -> CompactTensor:
    """g as one sample. The reply is the layer's image, with a point for each output and tap."""
    shape = geometry.set_up_shape(1)
    return CompactTensor(generators(math.prod(shape)), shape)


def is_image_request(geometry: Geometry, request: object) -> bool:
    if not isinstance(request, CompactTensor) or request.shape != geometry.set_up_shape(1):
        return False
    return np.array_equal(request._cipher, image_request(geometry)._cipher)


def image_of(kernel: Kernel) -> CompactTensor:
    """The reply to `image_request`."""
    geometry, request = kernel.geometry, image_request(kernel.geometry)
    if geometry.taps == 1 or (isinstance(geometry, ConvGeometry) and geometry.transposed):
        return request._through(kernel.for_request(request.shape))
    # By taps, the weights would need a plan of their own, which one column does not repay.
    by_tap = kernel.weights.reshape(*geometry.weight_shape[:2], -1).swapaxes(1, 2)
    channels = geometry.weight_shape[1]
    groups = request._cipher.reshape(-1, channels, 8)
    image = _unplanned_product(by_tap.reshape(len(groups), -1, channels), groups)
    shape = geometry.for_request(request.shape).output_shape(request.shape)
    return CompactTensor(image, shape)


def _unplanned_product(blocks: NDArray[np.integer], columns: Points) -> Points:
    """Each block of weights times its own column of points, by Straus's method.

    A weight's digits pick from the small multiples of its point, and one plan sums any row's picks.
    """
    groups, rows, width = blocks.shape
    bound = max(int(blocks.max()), -int(blocks.min()), 1)
    widest = min(max(rows.bit_length() - 1, 2), _WIDEST_DIGIT)  # no more multiples than rows
    digits = Limbs.of(bound, -(-(bound.bit_length() + 1) // widest))
    reach = digits.bound(bound)

    def product(weights: NDArray[np.integer], samples: Points) -> Points:
        kernel = Kernel(LinearGeometry(*weights.shape[::-1]), weights)
        cipher = samples.reshape(-1, 1, 8)
        return kernel.apply(POINTS, cipher, (len(cipher) // weights.shape[1], weights.shape[1]))

    multiples = product(np.arange(-reach, reach + 1)[:, None], columns)
    zeros = (np.arange(groups * width) * (2 * reach + 1) + reach).reshape(groups, 1, width)
    weights, sums = blocks.reshape(-1, width), []
    for part in row_blocks(len(weights), 16 * digits.count * width):
        picks = digits.split(weights[part]).reshape(-1, digits.count, width)
        group = np.arange(len(weights))[part] // rows
        terms = multiples.take(zeros[group] + picks, axis=0)
        sums.append(product(np.ones((1, width), np.int8), terms))
    total = np.concatenate(sums).reshape(-1, digits.count, 8)
    result = total[:, -1]
    for place in reversed(range(digits.count - 1)):
        pairs = np.stack([total[:, place], result], axis=1)
        result = product(np.array([[1, 1 << digits.bits]]), pairs)[:, 0]
    return result


def image_bytes(image: CompactTensor) -> bytes:
    """What an image's hash is taken of: its encoded points, by outputs and then by taps."""
    return points.encode(image._cipher).tobytes()


def image_hashes(kernel: Kernel) -> dict[str, str]:
    """What a manifest holds of a layer: the SHA-256 of its image, for each curve by name."""
    return {CURVE: hashlib.sha256(image_bytes(image_of(kernel))).hexdigest()}
