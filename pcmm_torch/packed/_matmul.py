"""The job for a product of two dense encrypted matrices, and a layer with encrypted weights."""

import json
import math
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch

from .._errors import FormatError, KeyMismatchError, RangeError
from .._io.container import Container, Content, Message
from .._io.limits import LimitError, check_shape
from .._io.plain import first_index
from .._pickles import pickled
from ._bicyclic import Shape, Sizes, face, switch_steps
from ._job import Job, read_max_abs
from ._keys import EvaluationKey, PublicKey, SecretKey
from ._matrix import (
    MOST_DEPTH,
    EncryptedMatrix,
    Ranges,
    as_array,
    check_switchable,
    open_layout,
    parse_max_abs,
)
from ._methods import METHODS, DenseCircuit, choose
from ._slots import ROLES, SLOTS, Index, Packed, Role, read_sizes

# CKKS has 24 bits above a product's scale: enough for a signed sum of this many terms.
_LARGEST_SIZE = 2**22


def _parse_sizes(sizes: Iterable[Any], name: str) -> Sizes:
    try:
        n, m, p = map(operator.index, sizes)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be three integers; got {sizes!r}") from None
    most = _LARGEST_SIZE * (2 if name == "block" else 1)
    if not all(1 <= size <= most for size in (n, m, p)):
        raise ValueError(f"{name} must each be from 1 to {most}; got {(n, m, p)}")
    return n, m, p


@pickled
class Matmul(Job):
    """The product of an encrypted (n, m) matrix and an encrypted (m, p) matrix.

    Args:
        max_abs: The largest size of a value in the left and in the right operand. It is public.
            On BFV an int declares whole numbers, and a float allows reals, in fixed point.
        method: "auto" takes the cheapest of "bmm1", "bmm2", "bmm3", "seglks", "block-bmm1",
            "block-bmm2", "strassen-bmm1" and "strassen-bmm2".
        block: The pairwise coprime sizes to pad to, or to cut into. By default, the cheapest.
        tiled: Whether senders lay their operands out for this job, which saves the server work.
            If not, matrices are in plain bicyclic encoding, and have `.T` and `to_rows`.
    """

    _FORMAT = "pcmm.packed.matmul"
    _circuit: DenseCircuit

    def __init__(
        self,
        n: int,
        m: int,
        p: int,
        *,
        max_abs: tuple[float, float],
        method: str = "auto",
        block: Sizes | None = None,
        tiled: bool = True,
    ) -> None:
        sizes = _parse_sizes((n, m, p), "n, m and p")
        for role in ROLES:
            check_shape(face(sizes, role), f"the {role} matrix")
        block = None if block is None else _parse_sizes(block, "block")
        self._ranges = Ranges(parse_max_abs(max_abs), sizes[1])
        self._tiled = bool(tiled)
        self._method, self._circuit = choose(sizes, method, block, self._tiled, SLOTS)
        self._check_size("Leave out method and block, split the matrices")

    @property
    def sizes(self) -> Sizes:
        return self._circuit.sizes

    @property
    def method(self) -> str:
        return self._method

    @property
    def block(self) -> Sizes:
        return self._circuit.block

    @property
    def tiled(self) -> bool:
        return self._tiled

    def encrypt_left(
        self, a: Any, public_key: PublicKey, *, encoding: Literal["rows"] | None = None
    ) -> EncryptedMatrix:
        """Encrypts the (n, m) matrix, a tensor or an array. "rows" needs `tiled=False`."""
        return self._encrypt_dense(a, "left", public_key, encoding)

    def encrypt_right(
        self, b: Any, public_key: PublicKey, *, encoding: Literal["rows"] | None = None
    ) -> EncryptedMatrix:
        """Encrypts the (m, p) matrix, a tensor or an array. "rows" needs `tiled=False`."""
        return self._encrypt_dense(b, "right", public_key, encoding)

    def __repr__(self) -> str:
        n, m, p = self.sizes
        return (
            f"Matmul({n}, {m}, {p}, max_abs={self.max_abs}, method={self.method!r}, "
            f"block={self.block}{'' if self.tiled else ', tiled=False'})"
        )

    def _identity(self) -> str:
        return json.dumps(self._store()[0])

    def _layout(self, role: Role) -> Iterable[Index]:
        return self._circuit.layout(role)

    def _shape(self, role: Role) -> Shape:
        return face(self.sizes, role)

    @property
    def _rotation_steps(self) -> frozenset[int]:
        steps = super()._rotation_steps
        if not self.tiled:
            for role in ROLES:
                if (span := math.prod(face(self.block, role))) <= SLOTS:
                    steps |= switch_steps(span, SLOTS)
        return steps

    def _encrypt_dense(
        self, values: Any, role: Role, public_key: PublicKey, encoding: Literal["rows"] | None
    ) -> EncryptedMatrix:
        array, shape = as_array(values, f"the {role} operand"), self._shape(role)
        if array.shape != shape:
            raise ValueError(f"the {role} operand has shape {array.shape}; {self!r} needs {shape}")
        if encoding not in (None, "rows") or (encoding and self.tiled):
            raise ValueError(f"encoding must be None, or 'rows' with tiled=False; got {encoding!r}")
        if self.tiled:
            return self._encrypt(array, role, public_key)
        padded = face(self.block, role)
        if encoding:
            check_switchable(padded)
        x = self._encrypt(
            array, role, public_key, open_layout(encoding or "bicyclic", shape, padded)
        )
        return replace(x, encoding=encoding or "bicyclic", _padded=padded)

    def _check_belongs(self, x: EncryptedMatrix, role: Role) -> None:
        if self.tiled or x.encoding == "job":
            super()._check_belongs(x, role)
            return
        if x.encoding == "rows":
            raise ValueError(f"the {role} operand is in row encoding; call its to_bicyclic first")
        if x.shape != self._shape(role):
            raise ValueError(
                f"the {role} operand has shape {x.shape}; {self!r} needs {self._shape(role)}"
            )
        if x._padded != face(self.block, role):
            raise KeyMismatchError(
                f"the {role} operand comes from another job, which padded it to {x._padded}, and "
                f"{self!r} needs {face(self.block, role)}. Give both jobs a block that agrees"
            )
        if x._role == "product" or x._depth + 1 + self._circuit.mask_depth > MOST_DEPTH:
            raise RangeError(
                f"the {role} operand has no modulus left for {self!r}. A matrix can take one "
                "product, after at most one switch, or none if job.cost.mask_depth is 1"
            )

    def _product_fields(self, left: EncryptedMatrix, right: EncryptedMatrix) -> dict[str, Any]:
        fields = super()._product_fields(left, right)
        if not self.tiled:
            fields["_padded"] = face(self.block, "product")
            fields["_depth"] = max(left._depth, right._depth) + 1 + self._circuit.mask_depth
        return fields

    def _seal_up(self, product: EncryptedMatrix, parts: list[Packed]) -> Iterable[Packed]:
        if product._scheme.exact:
            layout = zip(parts, self._layout("product"), strict=True)
            parts = [product._scheme.blind(x, index >= 0) for x, index in layout]
        return super()._seal_up(product, parts) if self.tiled else parts

    def _decrypt(self, product: EncryptedMatrix, key: SecretKey) -> torch.Tensor:
        if self.tiled or product.encoding == "job":
            return super()._decrypt(product, key)
        return product._decrypt(key, product._open_layout(product.encoding), product.shape)

    def _store(self) -> Content:
        # The choice is stored, not made again, so that releases may tune "auto".
        fields = {
            "sizes": json.dumps(self.sizes),
            "max_abs": json.dumps(self.max_abs),
            "method": self.method,
            "block": json.dumps(self.block),
            "tiled": json.dumps(self.tiled),
        }
        return fields, {}

    @classmethod
    def _restore(cls, container: Container) -> Self:
        sizes, block = read_sizes(container, "sizes"), read_sizes(container, "block")
        options: dict[str, Any] = {
            "max_abs": read_max_abs(container),
            "method": container.choice("method", METHODS),
            "tiled": container.choice("tiled", ("true", "false")) == "true",
            "block": block,
        }
        job = cls.__new__(cls)
        try:
            Matmul.__init__(job, *_parse_sizes(sizes, "sizes"), **options)
        except LimitError:
            raise
        except (TypeError, ValueError) as error:
            raise container.error("sizes", f"and its options make no job: {error}") from None
        return job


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
        if (outside := np.abs(rows) > np.array(self.max_abs[1], rows.dtype)).any():
            row, output = first_index(outside)
            what = f"bias[{output}]" if row == self.in_features else f"weight[{output}, {row}]"
            raise RangeError(
                f"the layer's {what} is over its max_abs of {self.max_abs[1]}, which must cover "
                f"each weight, and each bias / {self._constant:g}"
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
