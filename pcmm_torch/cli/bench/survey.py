"""A survey of this machine within a time allowance: what would take too long is run in part.

It has the matrices that Ramapragada and Banerjee timed, and their results (IACR CiC 2(1), 2025).
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from ..._client.masking import calls_to_repay
from ..._elgamal.keys import SecretKey
from ..._elgamal.points import CURVES, Curve, curve_named, use_backend
from ..._io.limits import thread_count
from ..._io.terminal import ProgressBar
from ..._plan.scheme import DEFAULT_CURVE
from ..._tensor.products import Plan
from .elgamal import Compact, ElGamal
from .workloads import (
    LARGEST_INPUT,
    WORKLOADS,
    Matrix,
    Shape,
    hardware,
    inputs,
    measure,
    median_seconds,
    signed_weights,
)

SIZES = (8, 16, 32, 64, 128, 256, 512)

_CUSSEN_SECONDS = {
    4: (0.02, 0.09, 0.43, 2.46, 14.31, 95.5, 687.85),
    8: (0.05, 0.18, 0.7, 3.65, 20.96, 139.56, 932.97),
    12: (0.1, 0.5, 1.71, 7.13, 34.53, 198.54, 1305.7),
    16: (0.12, 0.91, 4.93, 17.14, 69.5, 334.51, 1862.09),
}
BITS = tuple(_CUSSEN_SECONDS)


def pi5_seconds(size: int, bits: int) -> float:
    """Their Table 9: Cussen's method on square matrices, with MIRACL on a Raspberry Pi 5."""
    return _CUSSEN_SECONDS[bits][SIZES.index(size)]


def unsigned_weights(rows: int, columns: int, bits: int) -> Matrix:
    return np.random.default_rng(0).integers(1, 2**bits, (rows, columns))


class Product:
    """`weights`, compiled, and an encrypted input of `columns` columns."""

    def __init__(
        self, weights: Matrix, columns: int, *, method: str = "auto", curve: str = DEFAULT_CURVE
    ) -> None:
        self._weights, self._values = weights, inputs(weights.shape[1], columns)
        self._key = SecretKey.generate(curve=curve)
        self._fastest = curve_named(curve).backends[0]
        self.plan = Plan.compile(weights, method=method)
        with use_backend(self._fastest):
            self.input = self._key.public_key.encrypt(self._values, max_abs=LARGEST_INPUT)
        self.point_additions = 2 * columns * self.plan.additions

    def run(self) -> None:
        self._output = self.plan @ self.input

    def check(self) -> None:
        """Decrypt the last run's result, and compare it with the plain product."""
        with use_backend(self._fastest):
            result = self._key.decrypt_to_numpy(self._output)
        if not np.array_equal(result, self._weights @ self._values):
            raise ArithmeticError(f"the product with {self.plan!r} is wrong")

    def seconds(self, budget: float) -> float:
        """The time of one run on the current backend, checked."""
        seconds = median_seconds(self.run, budget=budget)
        self.check()
        return seconds


_PAPER_BITS = 8
_PAPER_SIZES = (32, 64, 128, 256, 512)
_PROBE: Shape = (64, 128, 8)
# One output costs about as many point additions as this to re-randomise, send and decrypt.
_ADDITIONS_PER_OUTPUT = 600
_SET_UP_COLUMNS = 22


def survey(seconds: float, *, curve: str = DEFAULT_CURVE) -> dict[str, Any]:
    """The standard workloads on both curves, and on one of them the rest.

    That is each backend's point addition, the workloads' set-ups, and the paper's products.
    """
    chosen = curve_named(curve)
    rounds = len(CURVES) * len(WORKLOADS) + len(_PAPER_SIZES)
    share = seconds / (1 + rounds)
    additions = {each: _point_additions(each, share / 8) for each in CURVES.values()}
    affordable = {each: share / additions[each][each.backend()] for each in CURVES.values()}
    results: dict[str, Any] = {
        "hardware": hardware(),
        "curve": chosen.name,
        "backend": chosen.backend(),
        "threads": thread_count(),
        "point_addition_seconds": additions[chosen],
        "curves": {
            each.name: {"backend": each.backend(), "point_addition_seconds": additions[each]}
            for each in CURVES.values()
        },
        "workloads": {},
        "paper": [],
    }
    with ProgressBar("Measuring", rounds, unit="products") as bar:
        for name, shape in WORKLOADS.items():
            # Both curves run the same part, so that their ratio owes nothing to scaling.
            results["workloads"][name] = _workload(
                chosen, shape, min(affordable.values()), share / 6
            )
            bar.advance(len(CURVES))
        for size in _PAPER_SIZES:
            results["paper"].append(_paper_product(chosen, size, affordable[chosen], share / 3))
            bar.advance()
    return results


def _workload(curve: Curve, shape: Shape, affordable: float, budget: float) -> dict[str, Any]:
    """The cost of a call on compact ciphertexts, and what their set-up takes and saves."""
    plain = functools.partial(ElGamal, curve=curve.name)
    ordinary = measure(plain, shape, part=_part(shape, affordable / 2), budget=budget)
    rows = _part((*shape[:2], 1), 2 * affordable / _SET_UP_COLUMNS)[0]
    part = _part((rows, *shape[1:]), affordable)
    costs = {
        name: measure(functools.partial(Compact, curve=name), shape, part=part, budget=budget)
        for name in CURVES
    }
    cost = costs[curve.name]
    return {
        "shape": shape,
        **dataclasses.asdict(cost),
        "seconds_by_curve": {name: each.total_seconds for name, each in costs.items()},
        "ordinary_seconds": ordinary.total_seconds,
        "calls_to_repay": calls_to_repay(
            cost.set_up_seconds, ordinary.total_seconds - cost.total_seconds
        ),
    }


def _point_additions(curve: Curve, budget: float) -> dict[str, float]:
    product = Product(signed_weights(*_PROBE[:2]), _PROBE[2], curve=curve.name)
    costs = {}
    for backend in curve.backends:
        with use_backend(backend):
            costs[backend] = product.seconds(budget / len(curve.backends)) / product.point_additions
    return costs


def _part(shape: Shape, affordable: float) -> Shape:
    """What `affordable` point additions pay for of `shape`: fewer columns, then fewer rows."""
    rows, inner, columns = shape
    outputs = affordable / (2 * inner + _ADDITIONS_PER_OUTPUT)
    if outputs >= rows:
        return rows, inner, min(columns, int(outputs / rows))
    return math.ceil(outputs), inner, 1


def _paper_product(curve: Curve, size: int, affordable: float, budget: float) -> dict[str, Any]:
    rows, _, columns = _part((size, size, size), affordable)
    product = Product(unsigned_weights(rows, size, _PAPER_BITS), columns, curve=curve.name)
    return {
        "n": size,
        "t": _PAPER_BITS,
        "seconds": product.seconds(budget) * size**2 / (rows * columns),
        "extrapolated": rows * columns < size**2,
        "paper_pi5_seconds": pi5_seconds(size, _PAPER_BITS),
    }
