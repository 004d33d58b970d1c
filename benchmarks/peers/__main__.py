"""This package beside two variants of packed SEAL: one core, bytes in to bytes out.

They take turns, so that a busy machine slows all alike, and every result is checked. Our rows are
of a layer that is set up, on each curve and backend. A last table has its earlier calls, and
`EncryptedLinear` by hand.

SEAL runs without HEXL, and needs the extra `packed` and a C compiler. HEU, TenSEAL and phe, which
--all adds, need an environment of their own:

    python3 -m venv .venv-peers && .venv-peers/bin/pip install -r benchmarks/peers/requirements.txt
"""

import argparse
import dataclasses
import functools
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pcmm_torch as pcmm
from pcmm_torch._io.extras import require
from pcmm_torch._io.limits import set_threads
from pcmm_torch.cli.bench.elgamal import Compact
from pcmm_torch.cli.bench.workloads import WORKLOADS, Cost, Matrix, Shape, measure

from .. import harness
from .calls import calls
from .worker import PEERS

ROOT = Path(__file__).parents[2]
SEALS = {"packed SEAL": "packed_seal:PackedSeal", "sound SEAL": "sound_seal:SoundSeal"}
TURNS = 5


class Contender:
    """A scheme that is prepared once, and measured in several turns."""

    def __init__(self, prepare: Callable[..., Any], shape: Shape, backend: str) -> None:
        self._prepare, self._shape, self._backend = prepare, shape, backend
        self._scheme: Any = None
        self._costs: list[Cost] = []

    def _prepared(self, weights: Matrix, columns: int) -> Any:
        self._scheme = self._scheme or self._prepare(weights, columns)
        return self._scheme

    def take_turn(self, seconds: float) -> None:
        with pcmm.use_backend(self._backend):
            self._costs.append(measure(self._prepared, self._shape, budget=seconds))

    def cost(self) -> Cost:
        """That of the median turn. The first, which builds tables, gives only the set-up."""
        first, *turns = self._costs
        median = sorted(turns, key=lambda cost: cost.total_seconds)[len(turns) // 2]
        return dataclasses.replace(median, set_up_seconds=first.set_up_seconds)


def measure_peer(peer: str, workload: str, options: argparse.Namespace) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "cost.json")  # not standard output, where HEU writes its log
        extent = "whole" if options.whole else "part"
        arguments = [peer, workload, extent, str(options.seconds), str(result)]
        worker = subprocess.run(
            [options.python.absolute(), "-m", "benchmarks.peers.worker", *arguments],
            cwd=ROOT,
            stdout=subprocess.DEVNULL,
        )
        if worker.returncode:
            sys.exit(f"{peer} failed on {workload}; leave it out with --peers to see the rest.")
        return Cost(**json.loads(result.read_text()))


def compare(workload: str, options: argparse.Namespace) -> dict[str, Cost]:
    """The cost of each scheme, with ours on the first backend first."""
    shape, fastest = WORKLOADS[workload], options.backends[0]
    here = {}
    for name in options.backends:
        prepare = functools.partial(Compact, curve=harness.CURVE_OF[name].name)
        here[f"pcmm {name}"] = Contender(prepare, shape, name)
    for name in filter(SEALS.get, options.peers):
        prepare = pkgutil.resolve_name(f"benchmarks.peers.{SEALS[name]}")
        here[name] = Contender(prepare, shape, fastest)
    for seconds in [0, *[options.seconds / TURNS] * TURNS]:
        for contender in here.values():
            contender.take_turn(seconds)
    costs = {name: contender.cost() for name, contender in here.items()}
    return costs | {p: measure_peer(p, workload, options) for p in options.peers if p in PEERS}


def rows(costs: dict[str, Cost]) -> list[harness.Row]:
    ours = next(iter(costs.values())).total_seconds
    return [
        {"scheme": name, **dataclasses.asdict(cost), "times_ours": cost.total_seconds / ours}
        for name, cost in costs.items()
    ]


def ratios(workload: str, costs: dict[str, Cost], backends: list[str]) -> Iterator[harness.Row]:
    for backend in backends:
        ours, seals = costs[f"pcmm {backend}"], filter(SEALS.get, costs)
        yield {
            "workload": workload,
            "backend": backend,
            **{f"over_{name}": ours.total_seconds / costs[name].total_seconds for name in seals},
            "after_a_set_up_of_seconds": ours.set_up_seconds,
        }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--all", action="store_true", help="every peer and backend; takes minutes")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=[*SEALS, *PEERS])
    parser.add_argument("--backends", nargs="+", choices=harness.CURVE_OF)
    parser.add_argument(
        "--seconds", type=float, default=2, help="how long to repeat each round trip (default: 2)"
    )
    parser.add_argument("--whole", action="store_true", help="extrapolate nothing; takes hours")
    parser.add_argument(
        "--python", type=Path, default=ROOT / ".venv-peers/bin/python", help="the peers' Python"
    )
    options = parser.parse_args()
    if options.peers is None:
        options.peers = [*SEALS, *PEERS] if options.all else list(SEALS)
    if options.backends is None:
        every = [name for name in harness.CURVE_OF if name != "miracl"]  # its set-ups take minutes
        options.backends = every if options.all else harness.FAST_BACKENDS
    if PEERS.keys() & options.peers and not options.python.exists():
        parser.error(f"{options.python} is absent. --help shows how to install the peers.")
    if SEALS.keys() & options.peers:
        require("packed", "tenseal", purpose="comparing with SEAL")

    set_threads(1)
    # HEU sizes its thread pool by the affinity, which workers inherit.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    tables, ours, ways = {}, [], []
    for workload in options.workloads:
        costs = compare(workload, options)
        tables[workload] = rows(costs)
        ours += ratios(workload, costs, options.backends)
        ways += calls(workload, options.seconds / TURNS)
    harness.report(options, {**tables, "our time": ours, "each way to call it": ways})


if __name__ == "__main__":
    main()
