"""An encrypted operand or product: a caller's numbers as slot values, and how to read its slots."""

import json
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, cast, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import DecryptionError, KeyMismatchError, RangeError, UnsupportedError
from .._io.container import Container, Content, Message, read_fingerprint
from .._io.limits import check_shape
from .._io.plain import describe_index, first_index, has_no_dtype
from .._pickles import pickled
from ._bicyclic import Shape, bicyclic, permute, switch_steps
from ._keys import EvaluationKey, SecretKey, read_scheme
from ._seal import ALL_PRIMES, CKKS_SCALE, PLAIN_MODULUS, Scheme, serialize
from ._slots import (
    ROLES,
    SLOTS,
    Index,
    Packed,
    Role,
    ceil_div,
    check_ciphertexts,
    read_digest,
    read_sizes,
    require,
    segments,
)

LARGEST_RESULT = (PLAIN_MODULUS - 1) // 2

# Fixed point coarser than 8 bits is refused rather than rounded to.
_FEWEST_LEVELS = 127
# A float32 that was rounded from max_abs may lie just above it.
_SLACK = 1 + 1e-6
_SIDES = ("left", "right")


class Encoded(NamedTuple):
    """Each number is `scale` times its slot value, and no slot value passes `bound`.

    `rows` has the values for one of BFV's rows of slots, or for both. With `limb_bits`, the second
    row is the high limb, and is worth 2**limb_bits times the first.
    """

    rows: tuple[NDArray[Any], ...]
    scale: float
    bound: int
    dtype: str
    limb_bits: int = 0


def as_array(values: Any, name: str) -> NDArray[Any]:
    """Any dense, real input as int64, float32 or float64."""
    check_shape(getattr(values, "shape", ()), name)  # before a sparse matrix is filled in
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().to_dense()
        if values.is_floating_point() and values.dtype != torch.float64:
            values = values.float()
    elif hasattr(values, "toarray"):
        values = values.toarray()
    array = np.asarray(values)
    if has_no_dtype(values) and array.dtype.kind in "biuf":
        return array.astype(np.float64)  # so that max_abs alone says whether they are whole
    if array.dtype.kind == "f":
        return array.astype(np.float32 if array.itemsize <= 4 else np.float64, copy=False)
    if array.dtype.kind not in "biu":
        found = type(values).__name__ if array.dtype.kind == "O" else array.dtype
        raise TypeError(f"{name} must be a tensor or an array of real numbers, not {found}")
    if array.dtype == np.uint64 and int(array.max(initial=0)) >> 63:
        raise RangeError(f"{name} holds a value past int64; convert it to float64")
    return array.astype(np.int64, copy=False)


def is_whole(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "i" or bool(np.all(array == np.rint(array)))


def parse_max_abs(max_abs: Any) -> tuple[float, float]:
    """The two limits as Python numbers. An int stays an int, for it declares whole numbers."""
    try:
        pair = [limit.item() if hasattr(limit, "item") else limit for limit in max_abs]
    except (TypeError, ValueError, RuntimeError):
        pair = []
    if len(pair) != 2 or not all(isinstance(limit, numbers.Real) for limit in pair):
        raise TypeError(
            f"max_abs must be two numbers, one per operand, such as (127, 127); got {max_abs!r}"
        )
    if not all(limit == 0 or 1e-100 <= limit <= 1e100 for limit in pair):
        raise ValueError(f"each max_abs must be 0, or from 1e-100 to 1e100; got {tuple(pair)}")
    left, right = (int(x) if isinstance(x, int) or x == 0 else float(x) for x in pair)
    return left, right


@dataclass(frozen=True)
class Ranges:
    """The public limits of a job: on each operand, and on the terms in one sum.

    Every operation acts on both of BFV's rows alike. So with `two_limbs`, a left operand in fixed
    point has twice the bits for nothing: a limb goes in each row, and the right operand in both.
    """

    max_abs: tuple[float, float]
    terms: int
    two_limbs: bool = False

    @cached_property
    def fraction_bits(self) -> tuple[int, int]:
        """BFV's range, shared out bit by bit to whichever real operand has fewer so far."""
        real = [side for side in (0, 1) if isinstance(self.max_abs[side], float)]
        bits = [-math.frexp(self.max_abs[side])[1] if side in real else 0 for side in (0, 1)]
        while real:
            side = min(real, key=lambda side: self.max_abs[side] * 2.0 ** bits[side])
            bits[side] += 1
            left, right = (max(1, self._slot_bound(each, bits[each])) for each in (0, 1))
            if max(1, self.terms) * left * right > LARGEST_RESULT:
                bits[side] -= 1
                real.remove(side)
        return bits[0], bits[1]

    def check_product(self, left: int, right: int) -> None:
        """Refuses slot values whose sums BFV could wrap, which it would do silently."""
        if (worst := max(1, self.terms) * max(1, left) * max(1, right)) > LARGEST_RESULT:
            raise RangeError(
                f"a sum of {self.terms} products of integers up to {left} and {right} could reach "
                f"{worst}, and BFV holds at most {LARGEST_RESULT}. Lower max_abs={self.max_abs}, "
                "split the inner dimension, or use a 'ckks' key for an approximate result"
            )

    def encode(
        self, array: NDArray[Any], side: int, *, exact: bool, places: Sequence[Index] = ()
    ) -> Encoded:
        """If `array` is the entries of a sparse matrix, `places` has their rows and columns."""
        name, limit = f"the {_SIDES[side]} operand", self.max_abs[side]

        def place(wrong: NDArray[np.bool_]) -> str:
            index = first_index(wrong)
            return describe_index(tuple(int(axis[index]) for axis in places) or index)

        if not (finite := np.isfinite(array)).all():
            raise RangeError(
                f"{name} holds NaN or infinity{place(~finite)}, which cannot be encrypted"
            )
        integer = array.dtype.kind == "i"
        most = limit if integer or isinstance(limit, int) else limit * _SLACK
        wide = array if integer else array.astype(np.float64)
        if (outside := (wide > most) | (wide < -most)).any():
            raise RangeError(
                f"{name} holds a value{place(outside)} that is over its "
                f"max_abs of {limit}; make the job with a larger max_abs, or clamp the values"
            )
        if not exact:
            scale = float(limit or 1)
            return Encoded((array.astype(np.float64) / scale,), scale, 1, array.dtype.name)
        if integer or isinstance(limit, int):
            encoded = self._encode_whole(array, side, name)
        else:
            encoded = self._encode_fixed(array, side, name)
        return encoded._replace(rows=encoded.rows * 2) if self.two_limbs and side else encoded

    def _bound(self, side: int, bits: int) -> int:
        limit = self.max_abs[side]
        return limit if isinstance(limit, int) else round(limit * 2.0**bits)

    def _limb_bits(self, side: int, bits: int) -> int:
        if not self.two_limbs or side or isinstance(self.max_abs[side], int):
            return 0
        return (self._bound(side, bits).bit_length() + 1) // 2

    def _slot_bound(self, side: int, bits: int) -> int:
        """The low limb is within half its radix either way, so the high one rounds to nearest."""
        limb_bits = self._limb_bits(side, bits)
        half = 1 << limb_bits >> 1
        return max(half, (self._bound(side, bits) + half) >> limb_bits)

    def _check_with_other(self, side: int, bound: int) -> None:
        # The other party may send integers or fixed point; `multiply` checks what it did send.
        other = 1 - side
        least = min(self._slot_bound(other, self.fraction_bits[other]), int(self.max_abs[other]))
        self.check_product(*((bound, least) if side == 0 else (least, bound)))

    def _encode_whole(self, array: NDArray[Any], side: int, name: str) -> Encoded:
        limit = self.max_abs[side]
        if not is_whole(array):
            raise ValueError(
                f"{name} has fractions, but its max_abs of {limit} is an int, which declares whole "
                f"numbers to BFV. Give {float(limit)} for fixed point, or use a 'ckks' key"
            )
        self._check_with_other(side, int(limit))
        return Encoded((array.astype(np.int64),), 1.0, int(limit), "int64")

    def _encode_fixed(self, array: NDArray[Any], side: int, name: str) -> Encoded:
        bits = self.fraction_bits[side]
        bound, scaled = self._bound(side, bits), array.astype(np.float64) * 2.0**bits
        self._check_with_other(side, slot_bound := self._slot_bound(side, bits))
        if bound < _FEWEST_LEVELS and not is_whole(scaled):
            raise RangeError(
                f"with max_abs={self.max_abs} and sums of {self.terms} terms, BFV has room to "
                f"round {name} only to multiples of {2.0**-bits:g}. Use a 'ckks' key, or split "
                "the inner dimension"
            )
        values = np.rint(scaled).astype(np.int64).clip(-bound, bound)
        rows: tuple[NDArray[Any], ...] = (values,)
        if limb_bits := self._limb_bits(side, bits):
            high = (values + (1 << limb_bits - 1)) >> limb_bits
            rows = (values - (high << limb_bits), high)
        return Encoded(rows, 2.0**-bits, slot_bound, array.dtype.name, limb_bits)


def product_dtype(left: str, right: str, *, exact: bool) -> str:
    if left == right == "int64":
        return "int64" if exact else "float64"
    return "float64" if "float64" in (left, right) else "float32"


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
        with key._decrypting():
            for part, index in zip(self._parts, layout, strict=True):
                slots = key._slots(part)[: len(limbs), : len(index)]
                limbs[:, index[index >= 0]] = slots[:, index >= 0]
            if not np.all(np.abs(limbs) <= (self._bound if exact else 1.01 * self._bound)):
                raise DecryptionError(
                    "the ciphertext holds a value past its bound: it was altered, or not made by "
                    "this job with this key's evaluation key"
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
