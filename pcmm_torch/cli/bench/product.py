"""Times a plan's product alone, with no encryption, decryption or bytes counted."""

import numpy as np

from ..._elgamal.backend import backends, use_backend
from ..._elgamal.keys import SecretKey
from ..._tensor.plan import Plan
from .timing import median_seconds
from .workloads import LARGEST_INPUT, Matrix, inputs


class Product:
    """`weights`, compiled, and an encrypted input of `columns` columns."""

    def __init__(self, weights: Matrix, columns: int, *, method: str = "auto") -> None:
        self._weights, self._values = weights, inputs(weights.shape[1], columns)
        self._key = SecretKey.generate()
        self.plan = Plan.compile(weights, method=method)
        with use_backend(backends()[0]):
            self.input = self._key.public_key.encrypt(self._values, max_abs=LARGEST_INPUT)
        self.point_additions = 2 * columns * self.plan.additions

    def run(self) -> None:
        self._output = self.plan @ self.input

    def check(self) -> None:
        """Decrypt the last run's result, and compare it with the plain product."""
        with use_backend(backends()[0]):
            result = self._key.decrypt_to_numpy(self._output)
        if not np.array_equal(result, self._weights @ self._values):
            raise ArithmeticError(f"the product with {self.plan!r} is wrong")

    def seconds(self, budget: float) -> float:
        """The time of one run on the current backend, checked."""
        seconds = median_seconds(self.run, budget=budget)
        self.check()
        return seconds
