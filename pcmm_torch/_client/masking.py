"""The compact product: when a layer is set up, how, and the end of a model after a bad reply.

Costs are in additions of ordinary ciphertexts. Their ratios are much the same on every backend.
"""

import functools
import math
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from .. import _native
from .._bundle.manifest import COMPILING_COLUMNS
from .._elgamal import compact
from .._elgamal.compact import CompactTensor, SecretBase
from .._elgamal.keys import PublicKey
from .._elgamal.points import (
    MAX_BOUND,
    check_search,
    current_backend,
    generator_steps,
    job,
    search_cost,
)
from .._errors import DecryptionError, FormatError, RangeError
from .._io.limits import check_shape
from .._io.plain import Integers
from .._io.terminal import escape
from .._pickles import pickled
from .._plan.geometry import Geometry, Shape
from .._plan.patches import patch_places
from .._tensor.scales import UNIT
from .._tensor.tensor import EncryptedTensor
from .forward import current_pass
from .product import BadReply, Layer, Product, Transport

_INPUT = 140  # to encrypt a value, and to decode it
_OUTPUT = 380  # to re-randomise a result, and to decode and decrypt it
_REQUEST = 10_000
_WIDEST_LIMB = 16


class SetUp(NamedTuple):
    """A secret of 256 bits goes through the layer as `limbs` numbers of `limb_bits` bits."""

    cost: int
    limb_bits: int
    limbs: int


@functools.lru_cache(maxsize=1024)
def cheapest_set_up(geometry: Geometry, gain: int) -> SetUp | None:
    """Wider limbs are fewer, and their logarithms dearer. None if none could be decrypted."""
    shape, weights = geometry.set_up_shape(1), math.prod(geometry.weight_shape)
    outputs = math.prod(geometry.for_request(shape).output_shape(shape))
    column = weights + math.prod(shape) * _INPUT + outputs * _OUTPUT
    fixed = _REQUEST + COMPILING_COLUMNS * weights * (geometry.taps > 1)
    options = []
    for bits in range(2, _WIDEST_LIMB + 1):
        limbs, bound = 256 // bits + 1, gain << (bits - 1)
        if bound <= MAX_BOUND:
            cost = fixed + limbs * column + search_cost(limbs * outputs, bound) // 2
            options.append(SetUp(cost, bits, limbs))
    return min(options, default=None)


@functools.lru_cache(maxsize=1024)
def saving(geometry: Geometry, shape: Shape) -> int:
    """What compact ciphertexts save on an input of `shape`."""
    outputs = math.prod(geometry.output_shape(shape))
    return (geometry.work(shape) + math.prod(shape) * _INPUT) // 2 + outputs * _OUTPUT * 3 // 4


def calls_to_repay(set_up_seconds: float, seconds_saved: float) -> int | None:
    """None if a call saves nothing."""
    return max(math.ceil(set_up_seconds / seconds_saved), 1) if seconds_saved > 0 else None


_Result = TypeVar("_Result")
_ONE_TAP = np.zeros((1, 1), np.int64)


class _Discarded(BadReply, DecryptionError):
    """One error for every fault, so that nothing that follows can depend on which it was."""


class Asker(Protocol):
    """The link, as far as it is needed here."""

    transport: Transport

    def ask(self, layer: Layer, request: EncryptedTensor) -> EncryptedTensor: ...

    def in_requests(
        self, layer: Layer, shape: Shape, most: int, ask: Callable[[slice], None]
    ) -> None: ...


def _check_limits(reply: Shape, bound: int) -> None:
    """Before the request, so that an error about a limit after it is the reply's fault."""
    check_shape(reply, "the product")
    check_search(math.prod(reply), bound)


@pickled
class Compact:
    """One model's secrets for compact ciphertexts. Threads may share it, and a copy has none.

    If `eager`, a layer is set up at its first use, and otherwise once that would have paid.
    """

    def __init__(self, eager: bool, verify: bool = False) -> None:
        self.eager, self.verify = eager, verify
        self.keys: dict[str, _native.LayerKey] = {}
        self._base = SecretBase()
        self.saved: Counter[str] = Counter()  # by each layer so far, had it been compact
        self._locks: dict[tuple[int, str], threading.Lock] = {}
        self.failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Compact, (self.eager, self.verify)

    def product_for(self, link: Asker, layer: Layer) -> Product:
        """The compact product, once the layer has been set up, which is done now if need be."""
        self.require_alive()
        if layer.name not in self.keys:
            self._prepare(link, layer)
        product = functools.partial(self._product, link)
        vars(product)["is_compact"] = True  # a server takes more such samples at once
        return product

    def _prepare(self, link: Asker, layer: Layer) -> None:
        plan = cheapest_set_up(layer.geometry, layer.gain)
        if plan is None:
            raise RangeError(
                f"the weights of layer '{escape(layer.name)}' are too large for compact "
                "ciphertexts. Give it fewer weight_bits, or leave out compact=True."
            )
        shape = layer.geometry.set_up_shape(plan.limbs)
        reply = layer.geometry.for_request(shape).output_shape(shape)
        _check_limits(reply, layer.gain << (plan.limb_bits - 1))
        # By process, since a fork may have copied a lock that some other thread held.
        with self._locks.setdefault((os.getpid(), layer.name), threading.Lock()):
            if layer.name not in self.keys:
                self.keys[layer.name] = self._guarded(self._set_up, link, layer, plan.limb_bits)

    def _set_up(self, link: Asker, layer: Layer, limb_bits: int) -> _native.LayerKey:
        """Learn the weights times a secret vector, by an ordinary product under a one-time key."""
        if (running := current_pass.get()) is not None:
            running.begin(layer.name, 0, 0, " (set-up)")
        geometry, steps = layer.geometry, generator_steps(current_backend())
        outputs, limb_bound = geometry.channel_shape[0], 1 << (limb_bits - 1)
        key = _native.LayerKey(math.prod(geometry.set_up_shape(1)))
        point, limbs = key.request(job(), steps.base, limb_bits)
        public, bound = PublicKey._from_key_bytes(point), layer.gain * limb_bound
        logs = steps.table_for(len(limbs) * outputs * geometry.taps, bound)
        replies = np.empty((len(limbs), outputs, geometry.taps, 2, 8), np.uint64)

        def ask(part: slice) -> None:
            cipher, shape = limbs[part].reshape(-1, 2, 8), geometry.set_up_shape(len(limbs[part]))
            request = EncryptedTensor(public, cipher, shape, UNIT, limb_bound, "int64", fresh=True)
            replies[part] = link.ask(layer, request)._cipher.reshape(replies[part].shape)

        link.in_requests(layer, geometry.set_up_shape(len(limbs)), len(limbs), ask)
        key.learn(job(), steps.base, logs, replies, bound)
        if self.verify and not (
            layer.commitments is not None and compact.matches(key, outputs, layer.commitments)
        ):
            key.wipe()
            raise BadReply
        return key

    def _product(self, link: Asker, layer: Layer, integers: Integers, bound: int) -> Integers:
        shape = layer.geometry.output_shape(integers.shape)
        _check_limits(shape, layer.gain * bound)
        return self._guarded(self._exchange, link, layer, integers, bound, shape)

    def _exchange(
        self, link: Asker, layer: Layer, integers: Integers, bound: int, shape: Shape
    ) -> Integers:
        geometry, key, sources = layer.geometry, self.keys[layer.name], _ONE_TAP
        if tables := geometry.sources(integers.shape):
            sources = patch_places(tables, integers.shape[2:], np.arange(math.prod(shape[2:])))
        request, nonces = self._base.mask(key, integers, bound)
        reply = link.transport(layer.name, request)
        if not isinstance(reply, CompactTensor) or reply.shape != shape:
            raise BadReply
        return self._base.unmask(key, nonces, reply, sources, layer.gain * bound)

    def _guarded(self, step: Callable[..., _Result], *arguments: Any) -> _Result:
        """After a reply that fails, any reaction but stopping would tell the server something."""
        self.require_alive()
        try:
            results = [step(*arguments)]
        except (FormatError, _native.NoLogarithmError, _native.WipedError):
            self.discard()
        if self.failed:
            results = []  # another thread may have failed, and a new key must not outlive that
        self.require_alive()  # outside the handler, so that the error has no cause
        return results[0]

    def discard(self) -> None:
        self.failed = True
        self._base.wipe()
        for key in list(self.keys.values()):
            key.wipe()

    def require_alive(self) -> None:
        if self.failed:
            raise _Discarded(
                "a reply from the evaluator was not the product that was asked for: it was "
                "altered, or made with other weights. This model has discarded its keys. Load it "
                "again only if you still trust the server, which learns a little from each try."
            )
