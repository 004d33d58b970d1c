"""The key holder's way to the weights: encrypt, ask an evaluator, check its reply, decrypt."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from .._display.terminal import inert
from .._elgamal.keys import BasePublicKey, BaseSecretKey, SecretKey
from .._errors import KeyMismatchError, ServerError
from .._io.plain import INT64_MAX
from .._plan.kernel import Kernel
from .._tensor.tensor import EncryptedTensor
from .._tensor.wire import written_bound
from .watch import current_pass

Evaluate = Callable[[str, EncryptedTensor], EncryptedTensor]


class _InProcess:
    """The evaluator of a model whose weights are at hand."""

    def __init__(self, kernels: Mapping[str, Kernel]) -> None:
        self._kernels = kernels

    def __call__(self, name: str, request: EncryptedTensor) -> EncryptedTensor:
        return self._kernels[name](request, progress=current_pass.get())


class Link:
    """What the layers of one model share: the key, the evaluator and any weights at hand.

    A call changes nothing here, so any number of threads may use one link.
    """

    def __init__(
        self,
        *,
        key: BaseSecretKey | None = None,
        evaluator: Evaluate | None = None,
        kernels: Mapping[str, Kernel] | None = None,
        simulate: bool = False,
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
        self.kernels = dict(kernels or {})
        self.residuals: dict[str, torch.Tensor] = {}  # see rounding.py
        self.evaluator: Evaluate = _InProcess(self.kernels) if evaluator is None else evaluator
        self.simulate = simulate
        self.timer: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    @property
    def max_bound(self) -> int:
        return min(self.key.public_key._scheme.max_bound, INT64_MAX)

    def simulated(self, name: str, integers: torch.Tensor, bound: int) -> torch.Tensor:
        return self.kernels[name].simulate(integers, bound, max_bound=self.max_bound)

    def product(
        self, name: str, integers: torch.Tensor, bound: int, *, shape: tuple[int, ...], gain: int
    ) -> torch.Tensor:
        """A layer's integer weights applied to `integers`, whose result must have `shape`.

        The evaluator sees `bound`, so it must be a public fact and never read off the data.
        """
        if self.simulate:
            return self.simulated(name, integers, bound)
        with self.timer("encrypt"):
            request = self.key.public_key.encrypt(integers, max_abs=bound)
        with self.timer("evaluate"):
            reply = self.evaluator(name, request)
        self._check(name, reply, shape, gain * bound)
        with self.timer("decrypt"):
            result: torch.Tensor = self.key.decrypt(reply)
        return result

    def _check(self, name: str, reply: object, shape: tuple[int, ...], bound: int) -> None:
        """Refuse a reply that cannot be this layer's, before any time goes into decrypting it."""
        subject = f"the evaluator's reply for layer '{inert(name)}'"
        remedy = "Check that the evaluator holds the server half of this same model."
        if not isinstance(reply, EncryptedTensor):
            raise ServerError(f"{subject} is a {type(reply).__name__}, not an EncryptedTensor.")
        if reply.public_key != self.key.public_key:
            raise KeyMismatchError(f"{subject} is under another key than the request. {remedy}")
        if tuple(reply.shape) != shape:
            raise ServerError(f"{subject} has shape {tuple(reply.shape)}, not {shape}. {remedy}")
        if reply.bound > (allowed := written_bound(bound, self.max_bound)):
            raise ServerError(f"{subject} has the bound {reply.bound}, over {allowed}. {remedy}")
        if reply.dtype != torch.int64:
            raise ServerError(f"{subject} holds scaled values, not integers. {remedy}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle gets the kind of key and not the key: results are the same under any."""
        return vars(self) | {"key": type(self.key), "timer": contextlib.nullcontext}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, key=state["key"].generate())
