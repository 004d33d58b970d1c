"""The compact product: a layer's image, its samples, and its set-up once that pays.

Costs are in additions of points. Their ratios are much the same on every backend.
"""

import functools
import hashlib
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from .. import _native
from .._bundle.manifest import COMPILING_COLUMNS
from .._elgamal.compact import (
    CompactTensor,
    PublicPoints,
    image_bytes,
    image_request,
    secret_steps,
    shared_generators,
)
from .._elgamal.points import MAX_BOUND, Curve, Points, check_search, search_cost
from .._errors import RangeError
from .._io.limits import check_shape
from .._io.plain import Integers
from .._io.terminal import escape
from .._pickles import pickled
from .._plan.geometry import Geometry, Shape
from .._plan.patches import patch_places
from .cache import Cache
from .forward import current_pass
from .product import Product, ServedLayer
from .quota import Quota

_PUBLIC_MASK = 110  # a multiple of a point of g or of the image, by its comb table
_SECRET_MASK = 50  # a multiple of H
_VALUE = 70  # to decode a point, and to put a value in it or to confirm the one found
_REQUEST = 20_000
_WIDEST_LIMB = 16
_MOST_MASKS = 2**21  # multiples of an image that one request may need, at 64 bytes each

_ONE_TAP = np.zeros((1, 1), np.int64)


class SetUp(NamedTuple):
    """A secret of 256 bits goes through the layer as `limbs` numbers of `limb_bits` bits."""

    cost: int
    limb_bits: int
    limbs: int


@functools.lru_cache(maxsize=1024)
def cheapest_set_up(geometry: Geometry, gain: int) -> SetUp | None:
    """Wider limbs are fewer, and their logarithms dearer. None if none could be decrypted."""
    inputs, outputs = math.prod(geometry.set_up_shape(1)), geometry.image_size
    weights = math.prod(geometry.weight_shape)
    sample = weights + (inputs + outputs) * (_PUBLIC_MASK + _VALUE)
    fixed = _REQUEST
    if geometry.taps > 1:
        fixed += 2 * COMPILING_COLUMNS * weights
    options = []
    for bits in range(2, _WIDEST_LIMB + 1):
        limbs, bound = 256 // bits + 1, gain << (bits - 1)
        if bound <= MAX_BOUND:
            cost = fixed + limbs * sample + search_cost(limbs * outputs, bound)
            options.append(SetUp(cost, bits, limbs))
    return min(options, default=None)


@functools.lru_cache(maxsize=1024)
def saving(geometry: Geometry, shape: Shape) -> int:
    """What being set up saves on a batch of `shape`."""
    inputs, outputs = math.prod(shape), math.prod(geometry.output_shape(shape))
    before = (inputs + geometry.image_multiples(shape)) * _PUBLIC_MASK
    return max(before - (inputs + outputs) * _SECRET_MASK, 0)


def calls_to_repay(set_up_seconds: float, seconds_saved: float) -> int | None:
    """None if a call saves nothing."""
    return max(math.ceil(set_up_seconds / seconds_saved), 1) if seconds_saved > 0 else None


class Asker(Protocol):
    """The link, as far as it is needed here."""

    quota: Quota | None

    @property
    def curve(self) -> Curve: ...

    def ask(self, layer: ServedLayer, request: Any) -> Any: ...

    def stop(self) -> None: ...

    def in_requests(
        self, layer: ServedLayer, shape: Shape, most: int, ask: Callable[[slice], None]
    ) -> None: ...


class _Public(NamedTuple):
    """What masks a layer's samples, and takes the masks off its replies, until it is set up."""

    generators: PublicPoints
    image: PublicPoints


_Masks = _Public | _native.LayerKey


def _check_limits(reply: Shape, bound: int) -> None:
    """Before the request, so that an error about a limit after it is the reply's fault."""
    check_shape(reply, "the product")
    check_search(math.prod(reply), bound)


def _reply_points(link: Asker, layer: ServedLayer, request: CompactTensor) -> Points:
    """As (samples, the rest, 8). Infinite points stand in for a reply that is refused."""
    if (reply := link.ask(layer, request)) is not None:
        cipher: Points = reply._cipher
    else:
        shape = layer.geometry.for_request(request.shape).output_shape(request.shape)
        cipher = np.zeros((math.prod(shape), 8), np.uint64)
    return cipher.reshape(request.shape[0], -1, 8)


@pickled
class Compact:
    """One model's side of compact ciphertexts. Threads may share it, and a copy has no secret.

    Attributes:
        eager: Whether a layer is set up at its first use, and not only once that would have paid.
        published: The hash of each layer's image. One that has none is held to its first image.
        cache: Where published images are kept.
    """

    def __init__(self, eager: bool, published: Mapping[str, str] | None = None) -> None:
        self.eager = eager
        self.published = published or {}
        self.cache: Cache | None = None
        self._first_seen: dict[str, str] = {}
        self._masks: dict[str, _Masks] = {}
        self._saved: Counter[str] = Counter()  # by each layer so far, had it been set up
        self._failed: set[str] = set()  # the rest of their pass must not show that by a new set-up
        self._locks: dict[tuple[int, str], threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Compact, (self.eager, self.published)

    def __copy__(self) -> "Compact":
        twin = Compact(self.eager, self.published)
        twin.cache, twin._first_seen = self.cache, self._first_seen
        return twin

    @property
    def keys(self) -> dict[str, _native.LayerKey]:
        """Those of the layers that are set up."""
        masks = self._masks.copy()
        return {name: key for name, key in masks.items() if isinstance(key, _native.LayerKey)}

    def discard_keys(self) -> None:
        """Each wipes itself as soon as no call is using it."""
        self._masks.clear()

    def product_for(self, link: Asker, layer: ServedLayer, shape: Shape) -> Product:
        """The product for a batch of `shape`, after whatever requests must come before it."""
        masks = self._masks.get(layer.name)
        if not isinstance(masks, _native.LayerKey):
            # By process, since a fork may have copied a lock that some other thread held.
            with self._locks.setdefault((os.getpid(), layer.name), threading.Lock()):
                masks = self._prepared(link, layer, shape)
        return functools.partial(_product, link, masks)

    def most_samples(self, layer: ServedLayer, shape: Shape) -> int:
        """How many of a batch one request may have, so that its masks fit in memory."""
        if isinstance(self._masks.get(layer.name), _native.LayerKey):
            return shape[0]
        if shape == layer.geometry.set_up_shape(shape[0]):
            shape = shape[:1]
        return max(_MOST_MASKS * shape[0] // layer.geometry.image_multiples(shape), 1)

    def samples_to_set_up(self, layer: ServedLayer, shape: Shape) -> int:
        """Those that must come before a batch of `shape`, and so are part of its job.

        Only a large convolution has any, as one sample's masks would not fit in memory.
        """
        if len(shape) == 2 or isinstance(self._masks.get(layer.name), _native.LayerKey):
            return 0
        if layer.geometry.image_multiples((1, *shape[1:])) <= _MOST_MASKS:
            return 0
        set_up = cheapest_set_up(layer.geometry, layer.gain)
        return 0 if set_up is None else set_up.limbs

    def _prepared(self, link: Asker, layer: ServedLayer, shape: Shape) -> _Masks:
        masks = self._masks.get(layer.name)
        if isinstance(masks, _native.LayerKey):
            return masks
        set_up = self._due_set_up(link, layer, shape)
        if masks is None:
            image = PublicPoints(link.curve, self._image(link, layer))
            generators = shared_generators(link.curve, shape[1])
            masks = self._masks[layer.name] = _Public(generators, image)
        if set_up is None:
            return masks
        if (key := _set_up(link, layer, masks, set_up)) is None:
            self._failed.add(layer.name)
            return masks
        self._masks[layer.name] = key
        return key

    def _due_set_up(self, link: Asker, layer: ServedLayer, shape: Shape) -> SetUp | None:
        """The server sees a set-up, so whether one is due depends on public counts alone."""
        if layer.name in self._failed:
            return None
        geometry = layer.geometry
        set_up = cheapest_set_up(geometry, layer.gain)
        self._saved[layer.name] += saving(geometry, shape)
        if set_up is None:
            if self.eager:
                raise RangeError(
                    f"the weights of layer '{escape(layer.name)}' are too large to be set up. "
                    "Give it fewer weight_bits, or leave out compact=True."
                )
            return None
        if not self.eager and self._saved[layer.name] < set_up.cost:
            return None
        if link.quota is None or self.samples_to_set_up(layer, shape):
            return set_up
        return set_up if link.quota.allows_set_up(layer.name, set_up.limbs, self.eager) else None

    def _image(self, link: Asker, layer: ServedLayer) -> Points:
        """Nothing is decrypted with an image until it has matched its hash."""
        curve = link.curve
        size, kind = layer.geometry.image_size, f"image-{curve.name}"
        check_shape((size,), "a layer's image, flat,")
        published = self.published.get(layer.name, "")
        cache = self.cache if published else None
        if cache is not None and (data := cache.get(kind, published, size * curve.point_bytes)):
            return curve.decode(np.frombuffer(data, np.uint8).reshape(size, curve.point_bytes))
        if (reply := link.ask(layer, image_request(curve, layer.geometry))) is not None:
            data = image_bytes(reply)
            found = hashlib.sha256(data).hexdigest()
            if found == (published or self._first_seen.setdefault(layer.name, found)):
                if cache is not None:
                    cache.put(kind, published, data)
                image: Points = reply._cipher
                return image
            link.stop()
        return np.zeros((size, 8), np.uint64)


def _set_up(
    link: Asker, layer: ServedLayer, public: _Public, plan: SetUp
) -> _native.LayerKey | None:
    """Learn the weights times a secret vector, whose limbs go as checked samples."""
    geometry, curve = layer.geometry, link.curve
    job, steps = curve.job(), secret_steps(curve)
    outputs, bound = len(public.image), layer.gain << (plan.limb_bits - 1)
    _check_limits((plan.limbs, outputs), bound)
    if (running := current_pass.get()) is not None:
        running.begin(layer.name, 0, 0, " (set-up)")
    key = _native.LayerKey(len(public.generators), curve.name)
    # The tables of a layer that is about to be set up would not be used again.
    limbs = key.mask_limbs(job, steps.base, public.generators.for_samples(0), plan.limb_bits)
    replies = np.empty((plan.limbs, outputs, 8), np.uint64)

    def ask(part: slice) -> None:
        request = CompactTensor(limbs[part], geometry.set_up_shape(len(limbs[part])), curve)
        replies[part] = _reply_points(link, layer, request)

    link.in_requests(layer, geometry.set_up_shape(plan.limbs), plan.limbs, ask)
    logs, image = steps.table_for(plan.limbs * outputs, bound), public.image.for_samples(0)
    by_tap = replies.reshape(plan.limbs, -1, geometry.taps, 8)
    try:
        key.join_limbs(job, steps.base, logs, image, by_tap, bound)
    except _native.NoLogarithmError:
        link.stop()
        return None
    return key


def _product(
    link: Asker, masks: _Masks, layer: ServedLayer, integers: Integers, bound: int
) -> Integers:
    geometry, curve = layer.geometry, link.curve
    job, steps = curve.job(), secret_steps(curve)
    shape, sources = geometry.output_shape(integers.shape), _ONE_TAP
    _check_limits(shape, layer.gain * bound)
    if tables := geometry.sources(integers.shape):
        sources = patch_places(tables, integers.shape[2:], np.arange(math.prod(shape[2:])))
    values = np.ascontiguousarray(integers).reshape(*integers.shape[:2], -1)
    generators: _native.FixedPoints | _native.LayerKey
    image: _native.FixedPoints | _native.LayerKey
    if isinstance(masks, _Public):
        check_shape((geometry.image_multiples(values.shape),), "one request's masks, flat,")
        secrets = values.shape[0] * values.shape[2]
        generators, image = masks.generators.for_samples(secrets), masks.image.for_samples(secrets)
    else:
        generators = image = masks
    cipher, nonces = _native.mask(job, steps.base, generators, values, bound)
    reply = _reply_points(link, layer, CompactTensor(cipher, integers.shape, curve))
    logs = steps.table_for(math.prod(shape), layer.gain * bound)
    by_place = reply.reshape(*shape[:2], -1, 8)
    try:
        found = _native.unmask(
            job, steps.base, logs, image, nonces, by_place, sources, layer.gain * bound
        )
    except _native.NoLogarithmError:
        link.stop()
        return np.zeros(shape, np.int64)
    return found.reshape(shape)
