"""Whether cost follows size alone: growth at ten times `batch`, and requests of special points.

One thread. Each size runs in a process of its own, so that the peak memory is its own (Linux only).
"""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import pcmm_torch as pcmm
from pcmm_torch._io.container import pack, peek
from pcmm_torch._tensor import tensor
from pcmm_torch.cli.bench.elgamal import ElGamal
from pcmm_torch.cli.bench.workloads import WORKLOADS, Shape, inputs, measure, signed_weights

from .harness import Row, median_seconds, parser, report
from .memory import Rise

GROWTH = 10
PHASES = ("encrypt_seconds", "evaluate_seconds", "decrypt_seconds")


def round_trip(backend: str, shape: Shape) -> dict[str, float]:
    torch.set_num_threads(1)
    with pcmm.use_backend(backend):
        measure(ElGamal, (1, 1, 1), budget=0)  # loads the code
        rise = Rise()
        cost = measure(ElGamal, shape, budget=2)
    peak = rise.peak_bytes()
    return {phase: getattr(cost, phase) for phase in PHASES} | {"peak_bytes": peak}


def growth(backend: str) -> Iterator[Row]:
    rows, inner, columns = WORKLOADS["batch"]
    shapes = {
        "batch": (rows, inner, columns),
        f"{GROWTH} × columns": (rows, inner, GROWTH * columns),
        f"{GROWTH} × rows": (GROWTH * rows, inner, columns),
    }
    costs = {}
    for name, shape in shapes.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            costs[name] = cost = pool.submit(round_trip, backend, shape).result()
        seconds, base = (sum(costs[size][phase] for phase in PHASES) for size in (name, "batch"))
        ratios = {
            "time": seconds / base,
            "memory": cost["peak_bytes"] / costs["batch"]["peak_bytes"],
        }
        yield {"backend": backend, "size": name, **cost, **ratios}


def special_requests(ordinary: bytes) -> dict[str, bytes]:
    """Requests that no `encrypt` makes, in which sums are doublings or meet infinity."""
    container = peek(ordinary)
    points = container.array("points")
    equal = np.broadcast_to(points[0, 0, 0], points.shape)
    opposite = equal.copy()
    opposite[1::2, :, :, 0] ^= 1  # the first byte holds the sign of y
    infinite = np.zeros_like(points)
    kinds = np.random.default_rng(0).integers(3, size=(*points.shape[:-1], 1))
    mixed = np.choose(kinds, [equal, opposite, infinite])
    arrays = {"equal": equal, "opposite": opposite, "infinite": infinite, "mixed": mixed}
    scale = {"scale": container.array("scale")}
    return {
        name: pack(tensor.FORMAT, tensor.VERSION, container.fields, scale | {"points": array})
        for name, array in arrays.items()
    }


def special_points(backend: str, workload: str) -> Row:
    """The server's time from a request's bytes to its reply's, over that for an ordinary one."""
    rows, inner, columns = WORKLOADS[workload]
    scheme = ElGamal(signed_weights(rows, inner), columns)

    def seconds(request: bytes) -> float:
        return median_seconds(lambda: scheme.multiply(scheme.receive([request])))

    with pcmm.use_backend(backend):
        (request,) = scheme.encrypt(inputs(inner, columns))
        ordinary = seconds(request)
        ratios = {
            name: seconds(data) / ordinary for name, data in special_requests(request).items()
        }
    return {"backend": backend, "workload": workload, "ordinary_seconds": ordinary, **ratios}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "--backends", nargs="+", choices=pcmm.backends(), default=pcmm.backends()[:1]
    )
    arguments.add_argument("--only", choices=["growth", "points"])
    options = arguments.parse_args()
    torch.set_num_threads(1)
    tables = {}
    if options.only != "points":
        tables["growth"] = [row for backend in options.backends for row in growth(backend)]
    if options.only != "growth":
        tables["points"] = [
            special_points(backend, workload)
            for backend in options.backends
            for workload in ("layer", "batch")
        ]
    report(options, tables)


if __name__ == "__main__":
    main()
