"""GLS254 beside P-256, on each backend that runs here: one thread, 8-bit weights, about a minute.

Each backend of GLS254 is compared with the one that P-256 would use on a CPU of its kind. All take
turns, each counts its best, and every result is checked.
"""

import functools
import time
from collections.abc import Callable, Mapping

import numpy as np

import pcmm_torch as pcmm
from pcmm_torch import _native
from pcmm_torch._elgamal.compact import CompactTensor, generators
from pcmm_torch._elgamal.points import Curve
from pcmm_torch._io.limits import set_threads
from pcmm_torch._plan.geometry import LinearGeometry
from pcmm_torch._plan.kernel import Kernel
from pcmm_torch.cli.bench.elgamal import Compact
from pcmm_torch.cli.bench.workloads import WORKLOADS, inputs, signed_weights

from . import harness
from .harness import CURVE_OF

RIVALS = {
    "gls254-avx512": "ifma",
    "gls254-avx2": "avx2",
    "gls254-pclmul": "avx2",
    "gls254-pmull": "neon",
    "gls254-portable": "portable",
}
VALUES = 1024
LOG_BITS, LOG_BOUND = 18, 2**24

Trial = tuple[Callable[[], object], int]
"""A call, and how many operations it does."""


def best_seconds(
    prepare: Callable[[Curve], Trial], backends: list[str], seconds: float
) -> dict[str, float]:
    """For one operation on each backend. A first turn, which builds tables, is not counted."""
    trials, best = {}, dict.fromkeys(backends, float("inf"))
    for backend in backends:
        with pcmm.use_backend(backend):
            trials[backend] = prepare(CURVE_OF[backend])
            trials[backend][0]()
    end = time.perf_counter() + seconds
    turns = 0
    while turns < 3 or time.perf_counter() < end:
        for backend, (call, count) in trials.items():
            with pcmm.use_backend(backend):
                start = time.thread_time()
                call()
                best[backend] = min(best[backend], (time.thread_time() - start) / count)
        turns += 1
    return best


@functools.cache
def kernel_of(workload: str) -> Kernel:
    rows, inner, _ = WORKLOADS[workload]
    return Kernel(LinearGeometry(inner, rows), signed_weights(rows, inner))


def additions(workload: str, curve: Curve) -> Trial:
    """The program alone. `round_trip` checks its results."""
    kernel, (_, inner, columns) = kernel_of(workload), WORKLOADS[workload]
    request = CompactTensor(generators(curve, inner * columns), (columns, inner), curve)
    return functools.partial(request._through, kernel), kernel.additions(request.shape)


def fixed_base(curve: Curve) -> Trial:
    scalars = np.random.default_rng(0).integers(0, 256, (VALUES, 32), np.uint8)
    table = _native.BaseTable(curve.backend())
    return functools.partial(_native.multiply_base, curve.job(), table, scalars), VALUES


def variable_base(curve: Curve) -> Trial:
    points, scalar = generators(curve, VALUES), bytes(range(32))
    return functools.partial(_native.multiply, curve.job(), points, scalar), VALUES


def combs(curve: Curve) -> Trial:
    """Masking a value before its layer is set up, by the table of its point of g."""
    job, table = curve.job(), _native.CompactKey(curve.name).table(curve.backend())
    g = _native.FixedPoints(job, generators(curve, VALUES), tables=True)
    return functools.partial(
        _native.mask, job, table, g, np.ones((1, VALUES, 1), np.int64), 1
    ), VALUES


def unmasking(curve: Curve) -> Trial:
    """A logarithm, with the two fixed-base multiples that put its mask on and take it off."""
    job, table = curve.job(), _native.CompactKey(curve.name).table(curve.backend())
    logs, key = _native.LogTable(job, table, LOG_BITS), _native.LayerKey(1, curve.name)
    g = _native.FixedPoints(job, generators(curve, 1), tables=False)
    key.join_limbs(job, table, logs, g, key.mask_limbs(job, table, g, 16)[:, None], 2**15)
    values = np.linspace(-LOG_BOUND, LOG_BOUND, VALUES).astype(np.int64).reshape(-1, 1, 1)
    sources = np.zeros((1, 1), np.int64)

    def call() -> None:
        points, nonces = _native.mask(job, table, key, values, LOG_BOUND)
        found = _native.unmask(job, table, logs, key, nonces, points, sources, LOG_BOUND)
        if not np.array_equal(found, values):
            raise ArithmeticError(f"a logarithm is wrong on {curve.backend()}")

    return call, VALUES


def decoding(curve: Curve) -> Trial:
    return functools.partial(curve.decode, curve.encode(generators(curve, VALUES))), VALUES


def round_trip(workload: str, curve: Curve) -> Trial:
    rows, inner, columns = WORKLOADS[workload]
    values, expected = inputs(inner, columns), signed_weights(rows, inner) @ inputs(inner, columns)
    scheme = Compact(kernel_of(workload).weights, columns, curve=curve.name)

    def call() -> None:
        if not np.array_equal(scheme.trip(values).result, expected):
            raise ArithmeticError(f"{workload} is wrong on {curve.backend()}")

    return call, 1


OPERATIONS: dict[str, Callable[[Curve], Trial]] = {
    "addition, many columns": functools.partial(additions, "square"),
    "addition, one column": functools.partial(additions, "layer"),
    "fixed base": fixed_base,
    "variable base": variable_base,
    "comb": combs,
    "mask and logarithm": unmasking,
    "decoding": decoding,
}


def times(found: Mapping[str, Mapping[str, float]], backends: list[str]) -> list[harness.Row]:
    return [
        {"backend": backend, **{f"{what}_seconds": by[backend] for what, by in found.items()}}
        for backend in backends
    ]


def gains(found: Mapping[str, Mapping[str, float]], backends: list[str]) -> list[harness.Row]:
    return [
        {"backend": ours, "over": rival, **{w: by[rival] / by[ours] for w, by in found.items()}}
        for ours, rival in RIVALS.items()
        if ours in backends and rival in backends
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--backends", nargs="+", choices=CURVE_OF, default=harness.FAST_BACKENDS)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=3, help="for each figure (default: 3)")
    options = parser.parse_args()
    backends = options.backends
    set_threads(1)
    measure = functools.partial(best_seconds, backends=backends, seconds=options.seconds)
    operations = {what: measure(prepare) for what, prepare in OPERATIONS.items()}
    trips = {name: measure(functools.partial(round_trip, name)) for name in options.workloads}
    many, one = operations["addition, many columns"], operations["addition, one column"]
    tables = {
        "one operation": times(operations, backends),
        "an addition in one column, over one in many": [{b: one[b] / many[b] for b in backends}],
        "GLS254's speed over P-256's, in one operation": gains(operations, backends),
        "a round trip after set-up, from bytes to bytes": times(trips, backends),
        "GLS254's speed over P-256's, in a round trip": gains(trips, backends),
    }
    harness.report(options, tables)


if __name__ == "__main__":
    main()
