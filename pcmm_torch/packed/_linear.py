"""A linear layer whose weights and bias are encrypted, like its input."""

import math
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch

from .._errors import FormatError, RangeError
from .._io.container import Container
from .._io.message import Content, Message
from .._pickles import pickled
from ._keys import EvaluationKey, PublicKey, SecretKey
from ._matmul import Matmul
from ._matrix import EncryptedMatrix
from ._numbers import as_array, parse_max_abs


@pickled
class LinearJob(Matmul):
    """The public half of an `EncryptedLinear`: all that a client needs, and none of the weights.

    The bias is one more row of the weights, which meets a constant that the client appends.
    """

    _FORMAT = "pcmm.packed.linear-job"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        max_abs: tuple[float, float],
        batch: int = 1,
        method: str = "auto",
    ) -> None:
        inputs, weights = parse_max_abs(max_abs)
        if not inputs or not weights:
            raise ValueError(f"a layer's max_abs must both be above zero; got {max_abs}")
        limits = (float(inputs), float(weights))
        super().__init__(batch, in_features + 1, out_features, max_abs=limits, method=method)

    @property
    def batch(self) -> int:
        return self.sizes[0]

    @property
    def in_features(self) -> int:
        return self.sizes[1] - 1

    @property
    def out_features(self) -> int:
        return self.sizes[2]

    def encrypt_left(
        self, a: Any, public_key: PublicKey, *, encoding: Literal["rows"] | None = None
    ) -> EncryptedMatrix:
        """Encrypts an input of shape (..., in_features), with at most `batch` samples."""
        x = as_array(a, "the input")
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"the input has shape {x.shape}, not (..., {self.in_features})")
        if (samples := x.size // self.in_features) > self.batch:
            raise ValueError(
                f"the input has {samples} samples, and the layer was made for batch={self.batch}; "
                "split the input, or make the layer with a larger batch"
            )
        rows = np.zeros(self._shape("left"), np.float32 if x.dtype == np.float32 else np.float64)
        rows[:samples, :-1] = x.reshape(samples, self.in_features)
        rows[:samples, -1] = self._constant
        return replace(super().encrypt_left(rows, public_key, encoding=encoding), shape=x.shape)

    def __repr__(self) -> str:
        return (
            f"LinearJob({self.in_features}, {self.out_features}, max_abs={self.max_abs}, "
            f"batch={self.batch}, method={self.method!r})"
        )

    @property
    def _constant(self) -> float:
        """The largest power of two within the input's limit: fixed point holds it exactly."""
        return math.ldexp(0.5, math.frexp(self.max_abs[0])[1])

    def _encrypt_weights(self, linear: torch.nn.Linear, public_key: PublicKey) -> EncryptedMatrix:
        weight = as_array(linear.weight, "the weight")
        bias = np.zeros(self.out_features, weight.dtype)
        if linear.bias is not None:
            bias = as_array(linear.bias, "the bias") / self._constant
        rows = np.vstack([weight.T, bias])
        if (needed := np.abs(rows).max()) > np.array(self.max_abs[1], rows.dtype):
            raise RangeError(
                f"the layer needs a max_abs of {needed:.6g} for its weights, and has "
                f"{self.max_abs[1]}. It must cover each weight, and each bias / {self._constant:g}"
            )
        return self.encrypt_right(rows, public_key)

    def _product_fields(self, left: EncryptedMatrix, right: EncryptedMatrix) -> dict[str, Any]:
        return {"shape": (*left.shape[:-1], self.out_features)}

    def _decrypt(self, product: EncryptedMatrix, key: SecretKey) -> torch.Tensor:
        rows, samples = super()._decrypt(product, key), math.prod(product.shape[:-1])
        if samples > self.batch or product.shape[-1:] != (self.out_features,):
            raise FormatError(f"{product!r} is not an output of {self!r}; get it again")
        return rows[:samples].reshape(product.shape)


@pickled
class EncryptedLinear(Message, torch.nn.Module):
    """`nn.Linear` for a server that sees neither the weights nor the input. See `from_float`.

    Whoever has the secret key can read the weights from this object, so a client gets only `job`.
    """

    _FORMAT = "pcmm.packed.linear"

    def __init__(self, job: LinearJob, weight: EncryptedMatrix) -> None:
        super().__init__()
        job._check_belongs(weight, "right")
        self.job = job
        self.weight = weight

    @classmethod
    def from_float(
        cls,
        linear: torch.nn.Linear,
        public_key: PublicKey,
        *,
        max_abs: tuple[float, float],
        batch: int = 1,
        method: str = "auto",
    ) -> Self:
        """Encrypts a layer. `max_abs` limits the input and the weights, and `batch` the samples."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"from_float takes an nn.Linear, not {type(linear).__name__}")
        job = LinearJob(
            linear.in_features, linear.out_features, max_abs=max_abs, batch=batch, method=method
        )
        return cls(job, job._encrypt_weights(linear, public_key))

    def forward(self, x: EncryptedMatrix, evaluation_key: EvaluationKey) -> EncryptedMatrix:
        """Takes what `job.encrypt_left` gives, and gives what `job.decrypt` takes."""
        return self.job.multiply(x, self.weight, evaluation_key)

    def get_extra_state(self) -> torch.Tensor:
        """Puts the ciphertexts in `state_dict`, which would otherwise be empty."""
        return torch.frombuffer(bytearray(self.to_bytes()), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        layer = self.from_bytes(state.cpu().numpy().tobytes())
        if layer.job != self.job:
            raise ValueError(f"the state is of {layer.job!r}, and this layer has {self.job!r}")
        self.weight = layer.weight

    def extra_repr(self) -> str:
        return f"{self.job!r}, scheme={self.weight.scheme}"

    def _store(self) -> Content:
        fields, arrays = self.weight._store()
        return fields | self.job._store()[0], arrays

    @classmethod
    def _restore(cls, container: Container) -> Self:
        return cls(LinearJob._restore(container), EncryptedMatrix._restore(container))
