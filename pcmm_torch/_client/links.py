"""The key holder's way to the weights: it chooses each call's product, and makes the requests."""

import copy
import functools
import mmap
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from .._elgamal.compact import CompactTensor, image_of, is_image_request
from .._elgamal.keys import SecretKey, curve_of
from .._elgamal.points import Curve, curve_named
from .._errors import DecryptionError, FormatError, UnsupportedError
from .._io.container import LayoutError
from .._io.limits import LimitError, check_bound, check_shape, power_of_two
from .._io.plain import INT64_MAX, Integers
from .._io.terminal import escape
from .._pickles import find, name_of, pickled
from .._plan.geometry import Shape
from .._plan.kernel import Kernel
from .._plan.scheme import DEFAULT_CURVE
from .._tensor.keys import BasePublicKey, BaseSecretKey
from .._tensor.scales import UNIT
from .._tensor.tensor import EncryptedTensor
from .forward import current_pass
from .masking import Compact
from .product import BadReply, Compactness, Fit, Product, Resize, ServedLayer, Transport
from .quota import Demand, Quota


class StoppedError(BadReply, DecryptionError):
    """One error for every fault, so that nothing that follows can depend on which it was."""


class Fuse:
    """Stops a model for good after a reply that fails, and all its copies and forks with it.

    A server can craft a reply that fails only if a guess about a secret is right, and any reaction
    would answer it. So a pass that is under way goes on to its end, and only then raises.
    """

    def __init__(self, blown: bool = False) -> None:
        self._flag = mmap.mmap(-1, 1)  # memory that a fork shares
        self._flag[0] = blown
        self.holders: weakref.WeakSet[Compact] = weakref.WeakSet()

    @property
    def blown(self) -> bool:
        return self._flag[0] != 0

    def blow(self) -> None:
        self._flag[0] = 1

    def check(self) -> None:
        if not self.blown:
            return
        for holder in list(self.holders):
            holder.discard_keys()
        raise StoppedError(
            "a reply was not the product that was asked for: it was altered, or made with other "
            "weights. This model and its copies have stopped for good. Check that the server has "
            "this same bundle, and load it again only if you still trust the server, which learns "
            "a little from each try."
        ) from None

    def guard(self) -> None:
        """Check now, unless the running pass began in time. That one checks at its end."""
        running = current_pass.get()
        if running is None or self.check not in running.afterwards:
            self.check()
            if running is not None:
                running.afterwards.insert(0, self.check)


@pickled
class InProcess:
    """The transport of a model whose weights are at hand."""

    def __init__(self, kernels: Mapping[str, Kernel]) -> None:
        self._kernels = kernels

    def __call__(self, name: str, request: Any) -> Any:
        kernel = self._kernels[name]
        if is_image_request(kernel.geometry, request):
            return image_of(request._curve, kernel)
        return request._through(kernel.for_request(request._shape), current_pass.get())


@pickled
class Link:
    """What the layers of one model share: the key, the transport, and any weights at hand.

    Any number of threads may use one.
    """

    def __init__(
        self,
        *,
        key: BaseSecretKey | None = None,
        transport: Transport | None = None,
        fit: Fit | None = None,
        simulate: bool = False,
        compact: Compactness = "auto",
        curve: str = DEFAULT_CURVE,
    ) -> None:
        if not isinstance(compact, bool) and compact != "auto":
            raise ValueError(f'compact must be "auto", True or False, not {compact!r}.')
        if isinstance(key, BasePublicKey):
            raise TypeError(
                "key= is a public key, but the model decrypts after each layer. Pass the secret "
                "key, or leave key= out for a fresh one."
            )
        if key is not None and not isinstance(key, BaseSecretKey):
            kind = f"{type(key).__module__}.{type(key).__name__}".removeprefix("builtins.")
            raise TypeError(
                f"key= must be a pcmm_torch.SecretKey or a paillier.SecretKey, not a {kind}. Read "
                "a key file with SecretKey.load(path)."
            )
        self.key = SecretKey.generate(curve=curve) if key is None else key
        self._scheme = self.key.public_key._scheme
        if curve is not DEFAULT_CURVE and curve_named(curve).scheme != self._scheme.name:
            raise ValueError(
                f'curve is "{curve}", but the key is of {self._scheme.name}. A key brings its own '
                "curve, so leave out curve= (--curve)."
            )
        self.kernels: dict[str, Kernel] = {}
        self.transport = InProcess(self.kernels) if transport is None else transport
        self.fit, self.simulate = fit, simulate
        self.quota: Quota | None = None
        on_curve = isinstance(self.key, SecretKey)
        if compact is True and not on_curve:
            raise UnsupportedError(
                f"compact ciphertexts are EC-ElGamal's, but the key is {self._scheme.name}'s. "
                "Leave out key= or compact=True."
            )
        self.compact = Compact(eager=compact is True) if compact and on_curve else None
        self._wire(Fuse())

    def _wire(self, fuse: Fuse) -> None:
        self.fuse = fuse
        if self.compact is not None:
            fuse.holders.add(self.compact)

    @property
    def curve(self) -> Curve:
        """For a key of EC-ElGamal."""
        assert isinstance(self.key, SecretKey)
        return curve_of(self.key)

    @property
    def max_bound(self) -> int:
        return min(self._scheme.max_bound, INT64_MAX)

    def product_for(self, layer: ServedLayer, shape: Shape) -> Product:
        """The product for a whole call on a batch of `shape`."""
        if self.simulate:
            return self.simulated
        self.fuse.guard()
        if self.quota is not None:
            self.quota.admit(self.demand(layer, shape))
        product = (
            self._ordinary if self.compact is None else self.compact.product_for(self, layer, shape)
        )
        return functools.partial(self._guarded, product)

    def demand(self, layer: ServedLayer, shape: Shape) -> Demand:
        set_up = 0 if self.compact is None else self.compact.samples_to_set_up(layer, shape)
        return Demand(layer.name, shape[0], set_up)

    def _guarded(
        self, product: Product, layer: ServedLayer, integers: Integers, bound: int
    ) -> Integers:
        """After a reply that failed, each request is still made, and each result is zero."""
        result = product(layer, integers, bound)
        self.fuse.guard()
        return np.zeros_like(result) if self.fuse.blown else result

    def in_requests(
        self,
        layer: ServedLayer,
        shape: Shape,
        most: int,
        ask: Callable[[slice], None],
    ) -> None:
        """Call `ask` on the samples of a batch, `most` at a time or as many as the server takes."""
        done, key_bits, compact = 0, self._scheme.key_bits, self.compact is not None
        if self.compact is not None and not self.simulate:
            most = min(most, self.compact.most_samples(layer, shape))
        while count := min(shape[0] - done, most):
            if self.fit is not None:
                count = self.fit(layer.name, (count, *shape[1:]), key_bits, compact)
            try:
                ask(slice(done, done + count))
            except Resize:
                continue
            done += count

    def simulated(self, layer: ServedLayer, integers: Integers, bound: int) -> Integers:
        kernel = self.kernels[layer.name]
        check_bound(kernel.gain * bound, self.max_bound, "this layer")
        return kernel.simulate(integers, bound)

    def _ordinary(self, layer: ServedLayer, integers: Integers, bound: int) -> Integers:
        """Anyone with the public key can make a reply that decrypts, so nothing is checked."""
        public, shape = self.key.public_key, layer.geometry.output_shape(integers.shape)
        check_shape(shape, "the product")
        cipher = self._scheme.encrypt(integers.ravel(), bound)
        request = EncryptedTensor(public, cipher, integers.shape, UNIT, bound, "int64", fresh=True)
        if (reply := self.ask(layer, request)) is not None:
            try:
                values = self.key._decrypt(reply._cipher, min(reply.bound, layer.gain * bound))
            except DecryptionError:
                self.stop()
            else:
                return values.astype(np.int64, copy=False).reshape(shape)
        return np.zeros(shape, np.int64)

    def ask(self, layer: ServedLayer, request: Any) -> Any:
        """The reply. One that cannot be the layer's stops the model, and None takes its place.

        One that did not come whole is never decrypted, so it is safe to raise at once and go on.
        """
        try:
            reply = self.transport(layer.name, request)
        except LimitError:  # of this process, and no fault of a server's
            raise
        except LayoutError as error:
            raise BadReply(
                f"the reply for layer '{escape(layer.name)}' did not come whole, so check the way "
                f"to the server: {error}"
            ) from None
        except FormatError:
            reply = None
        if self._fits(layer, request, reply):
            return reply
        self.stop()
        return None

    def _fits(self, layer: ServedLayer, request: Any, reply: Any) -> bool:
        shape = layer.geometry.for_request(request._shape).output_shape(request._shape)
        if isinstance(request, CompactTensor):
            same_curve = isinstance(reply, CompactTensor) and reply.curve == request.curve
            return same_curve and reply.shape == shape
        return (
            isinstance(reply, EncryptedTensor)
            and reply.public_key == request.public_key
            and (reply._shape, reply._dtype) == (shape, "int64")
            and reply.bound <= min(power_of_two(layer.gain * request.bound), self.max_bound)
        )

    def stop(self) -> None:
        """A reply has failed."""
        self.fuse.blow()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), compact=copy.copy(self.compact))
        twin._wire(self.fuse)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle gets the kind of key and not the key: results are the same under any."""
        kept: dict[str, Any] = {"key": name_of(type(self.key)), "fuse": self.fuse.blown}
        if isinstance(self.key, SecretKey):
            kept["key_options"] = {"curve": self.curve.name}
        return vars(self) | kept | {"_scheme": None, "quota": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        key = find(state["key"]).generate(**state.pop("key_options", {}))
        vars(self).update(state, key=key)
        self._scheme = self.key.public_key._scheme
        self._wire(Fuse(state["fuse"]))
