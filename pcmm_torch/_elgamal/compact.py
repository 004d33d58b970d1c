"""Compact ciphertexts: one point for each value. docs/compact.md derives them.

The secrets live in native objects, which Python cannot read, copy or pickle.
"""

import functools
import hashlib
import math
import weakref
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._io.container import Container, Content, Message
from .._io.limits import check_shape
from .._io.terminal import Progress
from .._pickles import pickled
from .._plan.geometry import ConvGeometry, Geometry, LinearGeometry, Shape
from .._plan.kernel import Kernel
from .._plan.matrix import row_blocks
from .._plan.quantize import Limbs
from .._plan.scheme import EC_ELGAMAL, Cipher, Indices, Summable
from .._tensor.tensor import COMPACT_FORMAT, header_of
from . import points
from .points import BabySteps, job

Points = NDArray[np.uint64]

CURVE = "p256"
POINT_BYTES = 33

_TAG = b"PCMM-TORCH-V02-generators-P256"
_CANDIDATE_BYTES = 32
_MOST_TABLED = 2**14  # points in all of a process's comb tables, at about 2.5 kB each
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
    """What a model sends to its evaluator, and gets back.

    Only the model that made it can read it, and only one product may be applied to it, so it has no
    operations. Pass it to an `Evaluator`, as it is or through bytes.
    """

    _FORMAT = COMPACT_FORMAT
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
        shape = header_of(container).shape
        data = container.array("points", np.uint8, (*shape, POINT_BYTES))
        return cls(points.decode(data.reshape(-1, POINT_BYTES)), shape)

    def __repr__(self) -> str:
        return f"CompactTensor(shape={self._shape})"


@functools.lru_cache(maxsize=32)
def generators(count: int) -> Points:
    """g_1 to g_count: the first strings in a hash's output that name points of the curve.

    Nobody knows a relation between them. The array is shared, so do not modify it.
    """
    candidates = 2 * count + 8 * math.isqrt(count) + 8  # every other one names a point
    while True:
        found = _native.sift(job(), hashlib.shake_256(_TAG).digest(candidates * _CANDIDATE_BYTES))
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


class PublicPoints:
    """Points that each sample multiplies by its own secret: the g of a width, or an image.

    From the second sample on they keep comb tables, while the process has room for those.
    """

    def __init__(self, plain: Points) -> None:
        self._points = np.ascontiguousarray(plain.reshape(-1, 8))
        self._fixed = _native.FixedPoints(job(), self._points, tables=False)
        self._samples = 0

    def __len__(self) -> int:
        return len(self._points)

    def for_samples(self, count: int) -> _native.FixedPoints:
        """The points, ready for that many more secrets."""
        self._samples += count
        if self._samples > 1 and id(self) not in _tabled:
            others = (reference() for reference in _tabled.valuerefs())
            if len(self) + sum(len(other) for other in others if other) <= _MOST_TABLED:
                _tabled[id(self)] = self
                self._fixed = _native.FixedPoints(job(), self._points, tables=True)
        return self._fixed


_tabled: weakref.WeakValueDictionary[int, PublicPoints] = weakref.WeakValueDictionary()
_generators_in_use: weakref.WeakValueDictionary[int, PublicPoints] = weakref.WeakValueDictionary()


def shared_generators(count: int) -> PublicPoints:
    """All layers of one width share their g, and so its tables, until the last is set up."""
    if (found := _generators_in_use.get(count)) is None:
        found = _generators_in_use[count] = PublicPoints(generators(count))
    return found


_SECRET_BASE = _native.CompactKey()


@functools.cache
def secret_steps(backend: str) -> BabySteps:
    """The table of H, and the logarithms to it. All the models of a process share one H."""
    return BabySteps(_SECRET_BASE.table(backend))
