"""The server's side: each operation traces one circuit over whole tensors, and evaluates it."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from .._io.container import Container
from .._io.limits import check_shape
from .._io.message import Content, Message
from .._io.plain import INT64_MAX, check_integer
from .._pickles import pickled
from .._plan.runner import run_program
from .._tensor.plan import Plan
from . import _addition, _comparison, _products
from ._circuit import Circuit, Job
from ._formats import Numbers, labelled, read_label
from ._number import Number
from ._plain import Plain, plain_integers
from ._primitives import native
from ._tensor import EncryptedIntegers, numbers_under

Operand = EncryptedIntegers | Plain


@pickled
class EvaluationKey(Message):
    """Computes on `EncryptedIntegers`, and cannot decrypt them.

    Operands broadcast as in torch, and one of two may be plain integers. Results are exact, with
    as many digits as they need. `torch.set_num_threads` sets the threads.
    """

    _FORMAT = "pcmm.tfhe.evaluation"

    bootstraps: int
    """How many bootstraps this object has run. Nearly all of its time goes to them."""

    def __init__(self, fingerprint: str, key: bytes) -> None:
        self.fingerprint = fingerprint
        self._key = key
        self.bootstraps = 0

    def add(self, x: Operand, y: Operand) -> EncryptedIntegers:
        return self._binary(_addition.add, x, y)

    def sub(self, x: Operand, y: Operand) -> EncryptedIntegers:
        return self._binary(_addition.subtract, x, y)

    def scale(self, x: EncryptedIntegers, k: Plain) -> EncryptedIntegers:
        """x times plain integers. Zero and ± a power of two cost nothing."""
        if isinstance(k, EncryptedIntegers):
            raise TypeError("`scale` takes a plain factor; `mul` takes an encrypted one")
        return self._elementwise(_products.scale, self._numbers(x), plain_integers(k))

    def mul(self, x: Operand, y: Operand) -> EncryptedIntegers:
        if isinstance(x, EncryptedIntegers) and not isinstance(y, EncryptedIntegers):
            return self.scale(x, y)
        if isinstance(y, EncryptedIntegers) and not isinstance(x, EncryptedIntegers):
            return self.scale(y, x)
        return self._binary(_products.multiply, x, y)

    def square(self, x: EncryptedIntegers) -> EncryptedIntegers:
        return self._elementwise(_products.square, self._numbers(x))

    def sign(self, x: EncryptedIntegers) -> EncryptedIntegers:
        """-1, 0 or 1."""
        return self._elementwise(_comparison.sign, self._numbers(x))

    def maximum(self, x: Operand, y: Operand) -> EncryptedIntegers:
        return self._binary(_comparison.maximum, x, y)

    def relu(self, x: EncryptedIntegers) -> EncryptedIntegers:
        return self._elementwise(_comparison.relu, self._numbers(x))

    def round(self, x: EncryptedIntegers, digits: int) -> EncryptedIntegers:
        """The nearest multiple of `2**digits`, with halves going up.

        The result is not divided. Its low digits are known zeros, which cost nothing afterwards.
        """
        count = check_integer("digits", digits, 0, INT64_MAX)
        operation = functools.partial(_comparison.round_off, count=count)
        return self._elementwise(operation, self._numbers(x))

    def matmul(self, plan: Plan, x: EncryptedIntegers) -> EncryptedIntegers:
        """The plan's (m, n) matrix times x of shape (n,) or (..., n, l), as in `torch.matmul`."""
        if not isinstance(plan, Plan):
            raise TypeError(
                f"expected a Plan, not {type(plan).__name__}; make one with `pcmm.Plan.compile(w)`"
            )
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
        group = _addition.NumberGroup(circuit)
        results = [
            output or Number()
            for column in columns.reshape(math.prod(batch), inputs)
            for output in run_program(plan._program, [_enter(circuit, n) for n in column], group)
        ]
        product = self._evaluate(circuit, results, (*batch, rows))
        return EncryptedIntegers(self.fingerprint, np.moveaxis(product, -1, axis))

    def _numbers(self, x: object) -> Numbers:
        return numbers_under(self.fingerprint, x)

    def _binary(
        self, operation: Callable[[Circuit, Number, Number], Number], x: Operand, y: Operand
    ) -> EncryptedIntegers:
        if not isinstance(x, EncryptedIntegers) and not isinstance(y, EncryptedIntegers):
            raise TypeError(
                f"at least one operand must be tfhe.EncryptedIntegers, not {type(x).__name__} and "
                f"{type(y).__name__}"
            )
        return self._elementwise(operation, self._operand(x), self._operand(y))

    def _operand(self, x: Operand) -> Numbers:
        if isinstance(x, EncryptedIntegers):
            return self._numbers(x)
        return np.asarray(np.frompyfunc(Number.known, 1, 1)(plain_integers(x)), dtype=object)

    def _elementwise(
        self, operation: Callable[..., Number], *operands: NDArray[Any]
    ) -> EncryptedIntegers:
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
        return EncryptedIntegers(self.fingerprint, self._evaluate(circuit, results, elements.shape))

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


def _enter(circuit: Circuit, number: Number) -> Number:
    return Number(map(circuit.input, number.digits), number.bound)
