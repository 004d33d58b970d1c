"""An encrypted operand or product, with the public facts that say how to read its slots."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self, cast, get_args

import numpy as np
import torch

from .._errors import DecryptionError, KeyMismatchError, RangeError, UnsupportedError
from .._io.container import Container
from .._io.limits import check_shape
from .._io.message import Content, Message, read_fingerprint
from .._pickles import pickled
from ._bicyclic import Shape, bicyclic
from ._checks import check_ciphertexts, read_digest, read_sizes, require
from ._keys import EvaluationKey, SecretKey, read_scheme
from ._numbers import LARGEST_RESULT
from ._seal import ALL_PRIMES, CKKS_SCALE, Scheme, serialize
from ._slots import ROLES, SLOTS, Index, Packed, Role, ceil_div, segments
from ._switch import permute, switch_steps

Encoding = Literal["job", "bicyclic", "rows"]

MOST_DEPTH = 2
"""The switches, masks and products in a row that an untiled matrix has the modulus for."""

_MOST_LIMB_BITS = LARGEST_RESULT.bit_length() + 1
_DTYPES = ("int64", "float32", "float64")


def open_layout(encoding: Encoding, shape: Shape, padded: Shape) -> Iterator[Index]:
    """The flat index of each slot's entry, in an encoding that belongs to no job."""
    if encoding == "rows":
        return segments(math.prod(shape), SLOTS)
    return (bicyclic(run, padded, shape) for run in segments(math.prod(padded), SLOTS))


@pickled
@dataclass(frozen=True, eq=False, repr=False)
class EncryptedMatrix(Message):
    """An operand or a product of a job. It is immutable.

    `encoding` is "job" for a layout that only its own job can use. A `Matmul` with `tiled=False`
    gives "bicyclic" or "rows", which can be transposed, switched, and used in other such jobs.
    """

    _FORMAT = "pcmm.packed.matrix"

    shape: tuple[int, ...]
    encoding: Encoding
    fingerprint: str
    _scheme: Scheme
    _job: str
    _role: Role
    _dtype: str
    _scale: float
    _bound: int
    _parts: tuple[Packed, ...]
    _limb_bits: int  # see `Encoded`
    # Only for the encodings that belong to no job: the coprime shape, and the depth spent so far.
    _padded: Shape = (1, 1)
    _depth: int = 0

    @property
    def scheme(self) -> str:
        return self._scheme.name

    @property
    def ciphertexts(self) -> int:
        return len(self._parts)

    @property
    def T(self) -> "EncryptedMatrix":
        """The transpose, for free: in bicyclic encoding it has the same slots."""
        self._require_open("transposed")
        if self.encoding == "rows":
            raise UnsupportedError("rows cannot be transposed in place; call to_bicyclic first")
        return replace(self, shape=self.shape[::-1], _padded=self._padded[::-1])

    def to_rows(self, evaluation_key: EvaluationKey) -> "EncryptedMatrix":
        """The same matrix, row after row from the first slot."""
        return self._switch("rows", evaluation_key)

    def to_bicyclic(self, evaluation_key: EvaluationKey) -> "EncryptedMatrix":
        """The same matrix in bicyclic encoding, ready to multiply or transpose."""
        return self._switch("bicyclic", evaluation_key)

    def __repr__(self) -> str:
        return (
            f"EncryptedMatrix({self._role}, shape={self.shape}, scheme={self.scheme}, "
            f"encoding={self.encoding}, ciphertexts={self.ciphertexts})"
        )

    def _require_open(self, verb: str) -> None:
        if self.encoding == "job":
            raise UnsupportedError(
                f"this matrix is laid out for one job, and cannot be {verb}; make it with "
                "Matmul(..., tiled=False)"
            )

    def _require_key(self, fingerprint: str, holder: str) -> None:
        if fingerprint != self.fingerprint:
            what = "product" if self._role == "product" else f"{self._role} operand"
            raise KeyMismatchError(
                f"the {what} is encrypted for key {self.fingerprint} ({self.scheme}), but "
                f"{holder} is {fingerprint}. Use one key for every step"
            )

    def _open_layout(self, encoding: Encoding) -> Iterator[Index]:
        rows, columns = self.shape
        return open_layout(encoding, (rows, columns), self._padded)

    def _switch(self, encoding: Encoding, key: EvaluationKey) -> "EncryptedMatrix":
        require(key, EvaluationKey, "evaluation_key", "make one with key.evaluation_key(job)")
        self._require_open("switched")
        self._require_key(key.fingerprint, "the evaluation key")
        if encoding == self.encoding:
            return self
        span = math.prod(self._padded)
        check_switchable(self._padded)
        if self._depth >= MOST_DEPTH or self._parts[0].coeff_modulus_size() < ALL_PRIMES:
            raise RangeError(
                "this matrix has no modulus left for a switch. It can take two switches, or one "
                "switch and one product without masks (job.cost.mask_depth == 0); decrypt it first"
            )
        if not switch_steps(span, SLOTS) <= key._steps:
            raise KeyMismatchError(
                f"the evaluation key cannot switch a matrix of shape {self.shape}; make it for "
                "the job that made this matrix"
            )
        (layout,) = self._open_layout("bicyclic")
        cyclic = np.flatnonzero(layout >= 0)
        rows = layout[cyclic]
        source, target = (cyclic, rows) if encoding == "rows" else (rows, cyclic)
        part = permute(key._machine(MOST_DEPTH), self._parts[0], source, target, span, SLOTS)
        return replace(self, encoding=encoding, _parts=(part,), _depth=self._depth + 1)

    def _decrypt(
        self, key: SecretKey, layout: Iterable[Index], shape: tuple[int, ...]
    ) -> torch.Tensor:
        exact = self._scheme.exact
        size = (2 if self._limb_bits else 1, math.prod(shape))
        limbs = np.zeros(size, np.int64 if exact else np.float64)
        for part, index in zip(self._parts, layout, strict=True):
            slots = self._scheme.decrypt(key._decryptor, part)[: len(limbs), : len(index)]
            limbs[:, index[index >= 0]] = slots[:, index >= 0]
        if not np.all(np.abs(limbs) <= (self._bound if exact else 1.01 * self._bound)):
            raise DecryptionError(
                "the ciphertext holds a value past its bound: it was altered, or not made by this "
                "job with this key's evaluation key"
            )
        values = limbs[0] + (limbs[1] << self._limb_bits) if self._limb_bits else limbs[0]
        result = values if self._dtype == "int64" and exact else values * self._scale
        dtype = "float64" if self._dtype == "int64" and not exact else self._dtype
        return torch.from_numpy(result.astype(dtype, copy=False)).reshape(shape)

    def _store(self) -> Content:
        fields = {
            "scheme": self.scheme,
            "fingerprint": self.fingerprint,
            "job": self._job,
            "role": self._role,
            "encoding": self.encoding,
            "shape": json.dumps(self.shape),
            "padded": json.dumps(self._padded),
            "depth": str(self._depth),
            "dtype": self._dtype,
            "scale": json.dumps(self._scale),
            "bound": str(self._bound),
            "limb_bits": str(self._limb_bits),
            "ciphertexts": str(self.ciphertexts),
        }
        return fields, {f"ciphertext.{i}": serialize(x) for i, x in enumerate(self._parts)}

    @classmethod
    def _restore(cls, container: Container) -> Self:
        scheme = read_scheme(container)
        encoding = cast(Encoding, container.choice("encoding", get_args(Encoding)))
        shape, padded = read_sizes(container, "shape", least=0), read_sizes(container, "padded")
        count = container.integer("ciphertexts", 0, len(container.names))
        check_ciphertexts(count, "the encrypted matrix")
        role = cast(Role, container.choice("role", ROLES))
        if role == "product":  # a left operand may be sparse, and far larger than its slots
            check_shape(shape, "the encrypted product")
        if len(padded) != 2 or math.gcd(*padded) != 1:
            raise container.error("padded", "is not a pair of coprime sizes")
        if encoding != "job":
            if len(shape) != 2 or not (0 < shape[0] <= padded[0] and 0 < shape[1] <= padded[1]):
                raise container.error("shape", f"does not fit within {padded}")
            needed = ceil_div(math.prod(shape if encoding == "rows" else padded), SLOTS)
            if count != needed:
                raise container.error("ciphertexts", f"is {count}, where the shape needs {needed}")
        scale = container.json("scale")
        if type(scale) is not float or not 0 < scale < math.inf:
            raise container.error("scale", "is not a positive number")
        return cls(
            shape=shape,
            encoding=encoding,
            fingerprint=read_fingerprint(container),
            _scheme=scheme,
            _job=read_digest(container, "job"),
            _role=role,
            _dtype=container.choice("dtype", _DTYPES),
            _scale=scale,
            _bound=container.integer("bound", 0, LARGEST_RESULT),
            _parts=_read_parts(container, scheme, count),
            _limb_bits=container.integer("limb_bits", 0, _MOST_LIMB_BITS if scheme.exact else 0),
            _padded=(padded[0], padded[1]),
            _depth=container.integer("depth", 0, MOST_DEPTH),
        )


def check_switchable(padded: Shape) -> None:
    if math.prod(padded) > SLOTS:
        raise ValueError(
            f"row encoding is for a matrix in one ciphertext of {SLOTS} slots, and this one is "
            f"padded to {padded}; keep it in bicyclic encoding"
        )


def _read_parts(container: Container, scheme: Scheme, count: int) -> tuple[Packed, ...]:
    parts: list[Packed] = []
    for name in (f"ciphertext.{i}" for i in range(count)):
        x = scheme.read("Ciphertext", container, name)
        first = parts[0] if parts else x
        if (
            x.size() != 2
            or x.is_transparent()
            or x.is_ntt_form() == scheme.exact
            or (x.parms_id(), x.scale) != (first.parms_id(), first.scale)
            or not (scheme.exact or CKKS_SCALE <= x.scale < CKKS_SCALE**2 * 2 * scheme.mask_prime)
        ):
            raise container.error(name, "is not in a form that any job produces")
        parts.append(x)
    return tuple(parts)
