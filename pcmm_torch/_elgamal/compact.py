"""Compact ciphertexts: one point for each value. docs/security.md derives them.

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
from .._plan.geometry import Geometry, LinearGeometry, Shape
from .._plan.kernel import Kernel
from .._plan.matrix import row_blocks
from .._plan.quantize import Limbs
from .._plan.scheme import Cipher, Indices
from .._tensor.tensor import COMPACT_FORMAT, compact_curve, header_of
from .points import CURVES, P256, BabySteps, Curve, Points

_TAG = "PCMM-TORCH-V02-generators-{curve}"
_CANDIDATE_BYTES = 32
_MOST_TABLED = 2**14  # points in all of a process's comb tables, at about 2.5 kB each
_WIDEST_DIGIT = 8


@pickled
class CompactTensor(Message):
    """What a model sends to its evaluator, and gets back.

    Only the model that made it can read it, and only one product may be applied to it, so it has no
    operations. Pass it to an `Evaluator`, as it is or through bytes.
    """

    _FORMAT = COMPACT_FORMAT

    def __init__(self, cipher: Cipher, shape: Shape, curve: Curve = P256) -> None:
        self._curve, self._cipher, self._shape = curve, cipher.reshape(-1, 1, 8), shape

    @property
    def curve(self) -> str:
        """The name of the curve that the points are on."""
        return self._curve.name

    @property
    def shape(self) -> Shape:
        return self._shape

    def numel(self) -> int:
        return math.prod(self._shape)

    def _through(self, kernel: Kernel, progress: Progress | None = None) -> "CompactTensor":
        shape = kernel.geometry.output_shape(self._shape)
        check_shape(shape, "the product")
        cipher = kernel.apply(self._curve, self._cipher, self._shape, progress)
        return CompactTensor(cipher, shape, self._curve)

    def _picked(self, positions: Indices) -> "CompactTensor":
        cipher = self._curve.gather(self._cipher, positions)
        return CompactTensor(cipher, positions.shape, self._curve)

    def _store(self) -> Content:
        curve = self._curve
        data = curve.encode(self._cipher).reshape(*self._shape, curve.point_bytes)
        return {} if curve is P256 else {"curve": curve.name}, {"points": data}

    @classmethod
    def _restore(cls, container: Container) -> Self:
        shape, curve = header_of(container).shape, CURVES[compact_curve(container)]
        data = container.array("points", np.uint8, (*shape, curve.point_bytes))
        return cls(curve.decode(data.reshape(-1, curve.point_bytes)), shape, curve)

    def __repr__(self) -> str:
        return f"CompactTensor(shape={self._shape}, curve={self.curve!r})"


@functools.lru_cache(maxsize=32)
def generators(curve: Curve, count: int) -> Points:
    """g_1 to g_count: the first strings in a hash's output that name points of the curve.

    Nobody knows a relation between them. The array is shared, so do not modify it.
    """
    candidates = 2 * count + 8 * math.isqrt(count) + 8  # every other one names a point
    stream = hashlib.shake_256(_TAG.format(curve=curve.name.upper()).encode())
    while True:
        found = _native.sift(curve.job(), stream.digest(candidates * _CANDIDATE_BYTES))
        if len(found) >= count:
            return found[:count]
        candidates *= 2


def image_request(curve: Curve, geometry: Geometry) -> CompactTensor:
    """g as one sample. The reply is the layer's image, with a point for each output and tap."""
    shape = geometry.set_up_shape(1)
    return CompactTensor(generators(curve, math.prod(shape)), shape, curve)


def is_image_request(geometry: Geometry, request: object) -> bool:
    if not isinstance(request, CompactTensor) or request.shape != geometry.set_up_shape(1):
        return False
    return np.array_equal(request._cipher, image_request(request._curve, geometry)._cipher)


def image_of(curve: Curve, kernel: Kernel) -> CompactTensor:
    """The reply to `image_request`."""
    geometry, request = kernel.geometry, image_request(curve, kernel.geometry)
    if geometry.taps == 1 or geometry.transposed:
        return request._through(kernel.for_request(request.shape))
    # By taps, the weights would need a plan of their own, which one column does not repay.
    by_tap = kernel.weights.reshape(*geometry.weight_shape[:2], -1).swapaxes(1, 2)
    channels = geometry.weight_shape[1]
    groups = request._cipher.reshape(-1, channels, 8)
    image = _unplanned_product(curve, by_tap.reshape(len(groups), -1, channels), groups)
    shape = geometry.for_request(request.shape).output_shape(request.shape)
    return CompactTensor(image, shape, curve)


def _unplanned_product(curve: Curve, blocks: NDArray[np.integer], columns: Points) -> Points:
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
        return kernel.apply(curve, cipher, (len(cipher) // weights.shape[1], weights.shape[1]))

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
    return image._curve.encode(image._cipher).tobytes()


def image_hashes(kernel: Kernel) -> dict[str, str]:
    """What a manifest holds of a layer: the SHA-256 of its image, for each curve by name."""
    return {
        name: hashlib.sha256(image_bytes(image_of(curve, kernel))).hexdigest()
        for name, curve in CURVES.items()
    }


class PublicPoints:
    """Points that each sample multiplies by its own secret: the g of a width, or an image.

    From the second sample on they keep comb tables, while the process has room for those.
    """

    def __init__(self, curve: Curve, plain: Points) -> None:
        self._curve = curve
        self._points = np.ascontiguousarray(plain.reshape(-1, 8))
        self._fixed = _native.FixedPoints(self._curve.job(), self._points, tables=False)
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
                self._fixed = _native.FixedPoints(self._curve.job(), self._points, tables=True)
        return self._fixed


_tabled: weakref.WeakValueDictionary[int, PublicPoints] = weakref.WeakValueDictionary()
_generators_in_use: weakref.WeakValueDictionary[tuple[Curve, int], PublicPoints] = (
    weakref.WeakValueDictionary()
)


def shared_generators(curve: Curve, count: int) -> PublicPoints:
    """All layers of one width share their g, and so its tables, until the last is set up."""
    if (found := _generators_in_use.get((curve, count))) is None:
        found = _generators_in_use[curve, count] = PublicPoints(curve, generators(curve, count))
    return found


_SECRET_BASES = {curve: _native.CompactKey(curve.name) for curve in CURVES.values()}


def secret_steps(curve: Curve) -> BabySteps:
    """The table of H, and the logarithms to it. A process's models share one H on each curve."""
    return _secret_steps(curve, curve.backend())


@functools.cache
def _secret_steps(curve: Curve, backend: str) -> BabySteps:
    return BabySteps(backend, _SECRET_BASES[curve].table(backend))
