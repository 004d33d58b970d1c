"""The key holder's way to the weights: it chooses each call's product, and makes the requests."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from .._elgamal.keys import SecretKey
from .._errors import DecryptionError, KeyMismatchError, UnsupportedError
from .._io.limits import check_bound, power_of_two
from .._io.plain import INT64_MAX, Integers
from .._io.terminal import escape
from .._pickles import find, name_of, pickled
from .._plan.geometry import Array, Shape
from .._plan.kernel import Kernel
from .._tensor.keys import BasePublicKey, BaseSecretKey
from .._tensor.scales import UNIT
from .._tensor.tensor import EncryptedTensor
from .forward import current_pass
from .masking import Compact, cheapest_set_up, saving
from .product import BadReply, Compactness, Fit, Layer, Product, Resize, Transport


class _ForeignReply(BadReply, KeyMismatchError):
    pass


def is_required(compact: Compactness, verify: bool) -> bool:
    """Whether the options, which are checked here, insist on compact ciphertexts."""
    if not isinstance(compact, bool) and compact != "auto":
        raise ValueError(f'compact must be "auto", True or False, not {compact!r}.')
    if not isinstance(verify, bool):
        raise TypeError(f"verify must be True or False, not {verify!r}.")
    if verify and not compact:
        raise ValueError("verify=True checks compact ciphertexts. Leave out compact=False.")
    return verify or compact is True


@pickled
class InProcess:
    """The transport of a model whose weights are at hand."""

    def __init__(self, kernels: Mapping[str, Kernel]) -> None:
        self._kernels = kernels

    def __call__(self, name: str, request: Any) -> Any:
        return request._through(self._kernels[name].for_request(request._shape), current_pass.get())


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
        compact: Compactness = False,
        verify: bool = False,
    ) -> None:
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
        self.key = SecretKey.generate() if key is None else key
        self.kernels: dict[str, Kernel] = {}
        self.residuals: dict[str, Array] = {}  # see rounding.py
        self.transport = InProcess(self.kernels) if transport is None else transport
        self.fit, self.simulate = fit, simulate
        self._scheme = self.key.public_key._scheme
        eager, on_curve = is_required(compact, verify), isinstance(self.key, SecretKey)
        if eager and not on_curve:
            raise UnsupportedError(
                f"compact ciphertexts are EC-ElGamal's, but the key is {self._scheme.name}'s. "
                "Leave out key=, or compact=True and verify=True."
            )
        self.compact = Compact(eager, verify) if compact and on_curve else None

    @property
    def max_bound(self) -> int:
        return min(self._scheme.max_bound, INT64_MAX)

    def product_for(self, layer: Layer, shape: Shape) -> Product:
        """The product for a whole call on a batch of `shape`."""
        if (running := current_pass.get()) is not None:
            running.path.append((layer.name, shape))
        if self.simulate:
            return self.simulated
        if (compact := self.compact) is None:
            return self.encrypted
        if not (compact.eager or compact.failed or layer.name in compact.keys):
            compact.saved[layer.name] += saving(layer.geometry, shape)
            set_up = cheapest_set_up(layer.geometry, layer.gain)
            if set_up is None or compact.saved[layer.name] < set_up.cost:
                return self.encrypted
        return compact.product_for(self, layer)

    def in_requests(
        self,
        layer: Layer,
        shape: Shape,
        most: int,
        ask: Callable[[slice], None],
        product: Product | None = None,
    ) -> None:
        """Call `ask` on the samples of a batch, `most` at a time or as many as the server takes."""
        done, key_bits, compact = 0, self._scheme.key_bits, hasattr(product, "is_compact")
        while count := min(shape[0] - done, most):
            if self.fit is not None:
                count = self.fit(layer.name, (count, *shape[1:]), key_bits, compact)
            try:
                ask(slice(done, done + count))
            except Resize:
                continue
            done += count

    def simulated(self, layer: Layer, integers: Integers, bound: int) -> Integers:
        kernel = self.kernels[layer.name]
        check_bound(kernel.gain * bound, self.max_bound, "this layer")
        return kernel.simulate(integers, bound)

    def encrypted(self, layer: Layer, integers: Integers, bound: int) -> Integers:
        public = self.key.public_key
        cipher = self._scheme.encrypt(integers.ravel(), bound)
        request = EncryptedTensor(public, cipher, integers.shape, UNIT, bound, "int64", fresh=True)
        reply = self.ask(layer, request)
        try:
            values = self.key._decrypt(reply._cipher, min(reply.bound, layer.gain * bound))
        except DecryptionError:  # a server can make this depend on a value, and then ask again
            if self.compact is None:
                raise
            self.compact.discard()
        if self.compact is not None and self.compact.failed:
            self.compact.require_alive()
        return values.astype(np.int64, copy=False).reshape(reply._shape)

    def ask(self, layer: Layer, request: EncryptedTensor) -> EncryptedTensor:
        """The reply. One that cannot be the layer's is refused before any decrypting."""
        reply = self.transport(layer.name, request)
        shape = layer.geometry.for_request(request._shape).output_shape(request._shape)
        allowed = min(power_of_two(layer.gain * request.bound), self.max_bound)
        error = BadReply
        if not isinstance(reply, EncryptedTensor):
            fault = f"is a {type(reply).__name__}, not an EncryptedTensor"
        elif reply.public_key is not request.public_key and reply.public_key != request.public_key:
            error, fault = _ForeignReply, "is under another key than the request"
        elif reply._shape != shape:
            fault = f"has shape {reply._shape}, not {shape}"
        elif reply.bound > allowed:
            fault = f"has the bound {reply.bound}, over {allowed}"
        elif reply._dtype != "int64":
            fault = "holds scaled values, not integers"
        else:
            return reply
        raise error(
            f"the evaluator's reply for layer '{escape(layer.name)}' {fault}. Check that the "
            "evaluator holds the server half of this same model."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), compact=copy.copy(self.compact))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle gets the kind of key and not the key: results are the same under any."""
        return vars(self) | {"key": name_of(type(self.key)), "_scheme": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, key=find(state["key"]).generate())
        self._scheme = self.key.public_key._scheme
