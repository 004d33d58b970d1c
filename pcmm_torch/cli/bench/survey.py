"""A survey of this machine within a time allowance: what would take too long is run in part."""

import dataclasses
import math
from typing import Any

from ..._client.set_up import calls_to_repay
from ..._display.progress import ProgressBar
from ..._elgamal.backend import backends, use_backend
from ..._elgamal.points import current_backend
from ..._io.limits import thread_count
from . import paper
from .elgamal import Compact, ElGamal
from .product import Product
from .timing import hardware
from .workloads import WORKLOADS, Shape, measure, signed_weights

_PAPER_BITS = 8
_PAPER_SIZES = (32, 64, 128, 256, 512)
_PROBE: Shape = (64, 128, 8)
# One output costs about as many point additions as this to re-randomise, send and decrypt.
_ADDITIONS_PER_OUTPUT = 600
_SET_UP_COLUMNS = 22


def survey(seconds: float) -> dict[str, Any]:
    """Each backend's point addition, the standard workloads, and the paper's products."""
    share = seconds / (1 + len(WORKLOADS) + len(_PAPER_SIZES))
    results: dict[str, Any] = {
        "hardware": hardware(),
        "backend": current_backend(),
        "threads": thread_count(),
        "point_addition_seconds": _point_additions(share / 4),
        "workloads": {},
        "paper": [],
    }
    affordable = share / results["point_addition_seconds"][current_backend()]
    with ProgressBar("Measuring", len(WORKLOADS) + len(_PAPER_SIZES), unit="products") as bar:
        for name, shape in WORKLOADS.items():
            results["workloads"][name] = _workload(shape, affordable, share / 6)
            bar.advance()
        for size in _PAPER_SIZES:
            results["paper"].append(_paper_product(size, affordable, share / 3))
            bar.advance()
    return results


def _workload(shape: Shape, affordable: float, budget: float) -> dict[str, Any]:
    """The cost of a call on compact ciphertexts, and what their set-up takes and saves."""
    ordinary = measure(ElGamal, shape, part=_part(shape, affordable / 2), budget=budget)
    rows = _part((*shape[:2], 1), 2 * affordable / _SET_UP_COLUMNS)[0]
    part = _part((rows, *shape[1:]), affordable)
    cost = measure(Compact, shape, part=part, budget=budget)
    return {
        "shape": shape,
        **dataclasses.asdict(cost),
        "ordinary_seconds": ordinary.total_seconds,
        "calls_to_repay": calls_to_repay(
            cost.set_up_seconds, ordinary.total_seconds - cost.total_seconds
        ),
    }


def _point_additions(budget: float) -> dict[str, float]:
    product = Product(signed_weights(*_PROBE[:2]), _PROBE[2])
    costs = {}
    for backend in backends():
        with use_backend(backend):
            costs[backend] = product.seconds(budget / len(backends())) / product.point_additions
    return costs


def _part(shape: Shape, affordable: float) -> Shape:
    """What `affordable` point additions pay for of `shape`: fewer columns, then fewer rows."""
    rows, inner, columns = shape
    outputs = affordable / (2 * inner + _ADDITIONS_PER_OUTPUT)
    if outputs >= rows:
        return rows, inner, min(columns, int(outputs / rows))
    return math.ceil(outputs), inner, 1


def _paper_product(size: int, affordable: float, budget: float) -> dict[str, Any]:
    rows, _, columns = _part((size, size, size), affordable)
    product = Product(paper.unsigned_weights(rows, size, _PAPER_BITS), columns)
    return {
        "n": size,
        "t": _PAPER_BITS,
        "seconds": product.seconds(budget) * size**2 / (rows * columns),
        "extrapolated": rows * columns < size**2,
        "paper_pi5_seconds": paper.pi5_seconds(size, _PAPER_BITS),
    }
