"""The secret key, and the evaluation key, each of whose operations traces and runs one circuit."""

import functools
import math
import operator
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import DecryptionError, RangeError
from .._io.container import Container, Content, Message, pack, unpack
from .._io.files import Buffer
from .._io.limits import check_shape
from .._io.plain import INT64_MAX, check_integer, describe_index, peak
from .._pickles import pickled
from .._plan.scheme import run_program
from .._tensor.key_files import LatticeSecret, restore_secret, store_secret
from .._tensor.products import Plan
from . import _arithmetic
from ._circuit import Circuit, Digit, Job, Number, Wire, refreshing
from ._integers import (
    Disguise,
    EncryptedIntegers,
    Numbers,
    Stored,
    labelled,
    native,
    numbers_under,
    read_label,
)

MAX_BITS = 64

Plain = int | torch.Tensor | NDArray[Any] | Sequence[Any]


def plain_integers(values: object, bits: int) -> NDArray[Any]:
    """An array of Python integers, each of them below 2**bits in magnitude."""
    bits = check_integer("bits", bits, 1, MAX_BITS)
    check_shape(getattr(values, "shape", ()), "the plain tensor")
    if isinstance(values, torch.Tensor):
        if values.is_floating_point() or values.is_complex():
            raise _not_integers(str(values.dtype))
        values = values.detach().cpu().to_dense().numpy()
    if not isinstance(values, int | float | np.generic | np.ndarray | list | tuple | range):
        raise _not_integers(type(values).__name__)
    array = np.array(values, dtype=object)
    for index, value in np.ndenumerate(array):
        if not isinstance(value, int | np.integer | np.bool_):
            raise _not_integers(type(value).__name__)
        array[index] = value = int(value)
        if value.bit_length() > bits:
            remedy = "Raise bits" if bits < MAX_BITS else "Scale it down"
            raise RangeError(f"the value{describe_index(index)} needs over {bits} bits. {remedy}.")
    return array


def _not_integers(found: str) -> TypeError:
    return TypeError(
        f"expected integers in a tensor, an array or lists of one shape, not {found}. Reals must "
        "be scaled and rounded first, as in `(x * 15).round().long()`."
    )


Operand = EncryptedIntegers | Plain


@pickled
class EvaluationKey(Message):
    """Computes on `EncryptedIntegers`, and cannot decrypt them.

    Operands broadcast as in torch, and one of two may be plain integers. Results are exact, with
    as many digits as they need. `torch.set_num_threads` sets the threads.

    `bits` states that a plain operand is below `2**bits` in magnitude. A reply's size shows that,
    and nothing else of the operand. Fewer bits make a reply smaller, and sooner written.
    """

    _FORMAT = "pcmm.tfhe.evaluation"

    bootstraps: int
    """How many bootstraps this object has run. Nearly all of its time goes to them."""

    def __init__(self, fingerprint: str, key: bytes) -> None:
        self.fingerprint = fingerprint
        self._key = key
        self.bootstraps = 0

    def add(self, x: Operand, y: Operand, *, bits: int = MAX_BITS) -> EncryptedIntegers:
        return self._binary(_arithmetic.add, operator.add, x, y, bits)

    def sub(self, x: Operand, y: Operand, *, bits: int = MAX_BITS) -> EncryptedIntegers:
        return self._binary(_arithmetic.subtract, operator.add, x, y, bits)

    def scale(self, x: EncryptedIntegers, k: Plain, *, bits: int = MAX_BITS) -> EncryptedIntegers:
        """x times plain integers."""
        if isinstance(k, EncryptedIntegers):
            raise TypeError("`scale` takes a plain factor; `mul` takes an encrypted one")
        product = self._elementwise(_arithmetic.scale, self._numbers(x), plain_integers(k, bits))
        return self._result(product, x._bound * _largest(bits), x, k)

    def mul(self, x: Operand, y: Operand, *, bits: int = MAX_BITS) -> EncryptedIntegers:
        if isinstance(x, EncryptedIntegers) and not isinstance(y, EncryptedIntegers):
            return self.scale(x, y, bits=bits)
        if isinstance(y, EncryptedIntegers) and not isinstance(x, EncryptedIntegers):
            return self.scale(y, x, bits=bits)
        return self._binary(_arithmetic.multiply, operator.mul, x, y, bits)

    def square(self, x: EncryptedIntegers) -> EncryptedIntegers:
        return self._result(self._elementwise(_arithmetic.square, self._numbers(x)), x._bound**2, x)

    def sign(self, x: EncryptedIntegers) -> EncryptedIntegers:
        """-1, 0 or 1."""
        return self._result(self._elementwise(_arithmetic.sign, self._numbers(x)), 1, x)

    def maximum(self, x: Operand, y: Operand, *, bits: int = MAX_BITS) -> EncryptedIntegers:
        return self._binary(_arithmetic.maximum, max, x, y, bits)

    def relu(self, x: EncryptedIntegers) -> EncryptedIntegers:
        return self._result(self._elementwise(_arithmetic.relu, self._numbers(x)), x._bound, x)

    def round(self, x: EncryptedIntegers, digits: int) -> EncryptedIntegers:
        """The nearest multiple of `2**digits`, with halves going up.

        The result is not divided. Its low digits are known zeros, which cost nothing afterwards.
        """
        count = check_integer("digits", digits, 0, INT64_MAX)
        operation = functools.partial(_arithmetic.round_off, count=count)
        rounded = self._elementwise(operation, self._numbers(x))
        return self._result(rounded, x._bound + (1 << min(count, x.bits) >> 1), x)

    def matmul(self, plan: Plan, x: EncryptedIntegers, *, bits: int = 32) -> EncryptedIntegers:
        """The plan's (m, n) matrix times x of shape (n,) or (..., n, l), as in `torch.matmul`."""
        if not isinstance(plan, Plan):
            raise TypeError(
                f"expected a Plan, not {type(plan).__name__}; make one with `pcmm.Plan.compile(w)`"
            )
        *_, weights = plan._matrix.entries()
        if peak(weights) > _largest(bits):
            raise RangeError(f"a weight of the plan needs over {bits} bits. Raise bits.")
        numbers = self._numbers(x)
        rows, inputs = plan.shape
        axis = max(0, numbers.ndim - 2)
        if numbers.ndim == 0 or numbers.shape[axis] != inputs:
            raise ValueError(
                f"a plan of shape {(rows, inputs)} needs x of shape ({inputs},) or "
                f"(..., {inputs}, l), not {numbers.shape}"
            )
        columns = np.moveaxis(numbers, axis, -1)
        batch = columns.shape[:-1]
        check_shape((*batch, rows), "the product")
        circuit = Circuit()
        group = _arithmetic.NumberGroup(circuit)
        results = [
            output or Number()
            for column in columns.reshape(math.prod(batch), inputs)
            for output in run_program(plan._program, [_enter(circuit, n) for n in column], group)
        ]
        product = self._evaluate(circuit, results, (*batch, rows))
        bound = max(inputs, 1) * _largest(bits) * x._bound
        return self._result(np.moveaxis(product, -1, axis), bound, x, plan)

    def _numbers(self, x: object) -> Numbers:
        return numbers_under(self.fingerprint, x)

    def _binary(
        self,
        operation: Callable[[Circuit, Number, Number], Number],
        on_bounds: Callable[[int, int], int],
        x: Operand,
        y: Operand,
        bits: int,
    ) -> EncryptedIntegers:
        if not isinstance(x, EncryptedIntegers) and not isinstance(y, EncryptedIntegers):
            raise TypeError(
                f"at least one operand must be tfhe.EncryptedIntegers, not {type(x).__name__} and "
                f"{type(y).__name__}"
            )
        numbers = self._elementwise(operation, self._operand(x, bits), self._operand(y, bits))
        bounds = (z._bound if isinstance(z, EncryptedIntegers) else _largest(bits) for z in (x, y))
        return self._result(numbers, on_bounds(*bounds), x, y)

    def _operand(self, x: Operand, bits: int) -> Numbers:
        if isinstance(x, EncryptedIntegers):
            return self._numbers(x)
        return np.asarray(np.frompyfunc(Number.known, 1, 1)(plain_integers(x, bits)), object)

    def _elementwise(self, operation: Callable[..., Number], *operands: NDArray[Any]) -> Numbers:
        try:
            elements = np.broadcast(*operands)
        except ValueError:
            shapes = " and ".join(str(operand.shape) for operand in operands)
            raise ValueError(f"the shapes {shapes} do not broadcast together") from None
        check_shape(elements.shape, "the result")
        circuit = Circuit()
        results = [
            operation(circuit, *(_enter(circuit, v) if isinstance(v, Number) else v for v in row))
            for row in elements
        ]
        return self._evaluate(circuit, results, elements.shape)

    def _result(self, numbers: Numbers, bound: int, *operands: object) -> EncryptedIntegers:
        """`bound` follows from the operands' public bounds."""
        encrypted = [x for x in operands if isinstance(x, EncryptedIntegers)]
        had_plain = len(encrypted) < len(operands) or any(x._disguise for x in encrypted)
        # With no ciphertext among the operands, there is nothing to make one from.
        carrier = next(filter(None, (x._carrier for x in encrypted)), None)
        disguise = Disguise(bound, carrier, self._disguised) if had_plain and carrier else None
        return EncryptedIntegers(self.fingerprint, numbers, disguise)

    def _disguised(self, numbers: Numbers, width: int, carrier: bytes) -> Numbers:
        fitted = self._elementwise(functools.partial(_arithmetic.narrowed, width=width), numbers)
        jobs = [refreshing(n.digit(place), carrier) for n in fitted.flat for place in range(width)]
        digits = [Digit(1, Wire(ciphertext)) for ciphertext in self._bootstrap(jobs)]
        results = [Number(digits[start : start + width]) for start in range(0, len(digits), width)]
        return np.array(results, dtype=object).reshape(numbers.shape)

    def _evaluate(self, circuit: Circuit, results: list[Number], shape: tuple[int, ...]) -> Numbers:
        circuit.evaluate((digit for number in results for digit in number.digits), self._bootstrap)
        return np.array(results, dtype=object).reshape(shape)

    @functools.cached_property
    def _bootstrapper(self) -> "native.Bootstrapper":
        # Unpacked on first use: it takes 150 MB, which a client that only sends it never needs.
        return native.Bootstrapper(self._key, torch.get_num_threads())

    def _bootstrap(self, jobs: list[Job]) -> list[bytes]:
        ciphertexts = self._bootstrapper.run(jobs, torch.get_num_threads())
        self.bootstraps += len(jobs)
        return ciphertexts

    def _store(self) -> Content:
        return labelled(self.fingerprint, {"key": np.frombuffer(self._key, np.uint8)})

    @classmethod
    def _restore(cls, container: Container) -> Self:
        fingerprint = read_label(container)
        key = container.array("key", np.uint8, (native.EVALUATION_KEY_BYTES,))
        return cls(fingerprint, key.tobytes())

    def __repr__(self) -> str:
        return f"EvaluationKey(key={self.fingerprint}, bootstraps={self.bootstraps})"


def _largest(bits: int) -> int:
    return (1 << check_integer("bits", bits, 1, MAX_BITS)) - 1


def _enter(circuit: Circuit, number: Number) -> Number:
    return Number(map(circuit.input, number.digits), number.bound)


# About 30 standard deviations of a bootstrap's noise. One random ciphertext in 170 gets through.
_TOLERANCE = 1 / 32


class SecretKey(LatticeSecret):
    """Encrypts and decrypts. The scheme is symmetric: there is no public key."""

    _FORMAT = "pcmm.tfhe.secret"
    _VERSION = 1

    def __init__(self, fingerprint: str, secret: bytes) -> None:
        self.fingerprint = fingerprint
        self._secret = secret
        self._evaluation_key: bytes | None = None

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_hex(8), native.generate_secret())

    def evaluation_key(self) -> EvaluationKey:
        """What a server needs to compute, with its own count of bootstraps. It cannot decrypt."""
        if self._evaluation_key is None:
            self._evaluation_key = native.evaluation_key(self._secret, torch.get_num_threads())
        return EvaluationKey(self.fingerprint, self._evaluation_key)

    def encrypt(self, values: Plain, *, bits: int = 16) -> EncryptedIntegers:
        """Encrypt integers below `2**bits` in magnitude, as `bits` digits each."""
        bits = check_integer("bits", bits, 1, MAX_BITS)
        integers = plain_integers(values, bits)
        digits = [
            (-1 if value < 0 else 1) * (abs(value) >> place & 1)
            for value in integers.flat
            for place in range(bits)
        ]
        seeded = native.encrypt(self._secret, digits)
        return EncryptedIntegers(self.fingerprint, Stored.fresh(integers.shape, bits, seeded))

    def decrypt(self, x: EncryptedIntegers) -> torch.Tensor:
        """The values as int64. One that does not fit is a `RangeError`: see `decrypt_to_list`."""
        values = self._decrypt(x)
        for index, value in np.ndenumerate(values):
            if not -(2**63) <= value < 2**63:
                raise RangeError(
                    f"the value{describe_index(index)} is too large for int64. "
                    "`decrypt_to_list` gives Python integers of any size."
                )
        return torch.from_numpy(values.astype(np.int64))

    def decrypt_to_list(self, x: EncryptedIntegers) -> Any:
        """The values as Python integers of any size, nested as by `Tensor.tolist`."""
        return self._decrypt(x).tolist()

    def _decrypt(self, x: EncryptedIntegers) -> NDArray[Any]:
        numbers = numbers_under(self.fingerprint, x)
        with self._decrypting():
            values = [self._value(number) for number in numbers.flat]
        return np.array(values, dtype=object).reshape(numbers.shape)

    def _value(self, number: Number) -> int:
        ciphertexts = [wire.ciphertext for _, wire in number.digits if wire]
        phases = iter(native.decrypt(self._secret, ciphertexts))
        value = 0
        for place, (sign, wire) in enumerate(number.digits):
            phase = next(phases) if wire else 1
            digit = round(phase)
            # The message leaves the phase out: it would tell a sender about the key.
            if abs(digit) > 1 or abs(phase - digit) > _TOLERANCE:
                raise DecryptionError(
                    "a ciphertext holds no digit: it was altered, or computed with a damaged "
                    "evaluation key. This key now stops. Do not tell the server of this error."
                )
            value += sign * digit << place
        return value

    def _serialize(self, password: bytes | None) -> bytes:
        salt, secret = store_secret(self._secret, password, self.fingerprint.encode())
        fields, arrays = labelled(self.fingerprint, secret)
        return pack(self._FORMAT, self._VERSION, fields | salt, arrays)

    @classmethod
    def _parse(cls, data: Buffer, password: bytes | None, origin: str) -> Self:
        container = unpack(data, cls._FORMAT, cls._VERSION, origin=origin)
        fingerprint = read_label(container)
        secret = restore_secret(container, password, fingerprint.encode(), origin)
        if len(secret) != native.SECRET_KEY_BYTES or max(secret) > 1:
            raise container.error("secret", f"is not {native.SECRET_KEY_BYTES} bytes of 0 or 1")
        return cls(fingerprint, secret)

    def __repr__(self) -> str:
        return f"SecretKey(key={self.fingerprint})"
