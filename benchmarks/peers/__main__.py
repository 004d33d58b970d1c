"""This package beside packed SEAL, HEU, TenSEAL and phe: one core, bytes in to bytes out.

Every result is checked. The peers need their own environment:

    python3 -m venv .venv-peers && .venv-peers/bin/pip install -r benchmarks/peers/requirements.txt
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import pcmm_torch as pcmm
from pcmm_torch.cli.bench.elgamal import ElGamal
from pcmm_torch.cli.bench.workloads import WORKLOADS, Cost, measure

from .. import harness
from .worker import PEERS

ROOT = Path(__file__).parents[2]
MIRACL_COLUMNS = 2  # a whole batch would take it a minute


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


def compare(workload: str, options: argparse.Namespace) -> list[harness.Row]:
    """One row for each scheme, with its total time over that of the first backend."""
    costs = {}
    shape = rows, inner, columns = WORKLOADS[workload]
    for backend in options.backends:
        in_part = backend == "miracl" and not options.whole
        part = (rows, inner, min(columns, MIRACL_COLUMNS)) if in_part else None
        with pcmm.use_backend(backend):
            costs[f"pcmm {backend}"] = measure(ElGamal, shape, part=part, budget=options.seconds)
    for peer in options.peers:
        costs[peer] = measure_peer(peer, workload, options)
    ours = next(iter(costs.values())).total_seconds
    return [
        {"scheme": name, **dataclasses.asdict(cost), "times_ours": cost.total_seconds / ours}
        for name, cost in costs.items()
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--backends", nargs="+", choices=pcmm.backends(), default=pcmm.backends())
    parser.add_argument(
        "--seconds", type=float, default=3, help="how long to repeat each round trip (default: 3)"
    )
    parser.add_argument("--whole", action="store_true", help="extrapolate nothing; takes hours")
    parser.add_argument(
        "--python", type=Path, default=ROOT / ".venv-peers/bin/python", help="the peers' Python"
    )
    options = parser.parse_args()
    if options.peers and not options.python.exists():
        parser.error(f"{options.python} is absent. --help shows how to install the peers.")

    torch.set_num_threads(1)
    # HEU sizes its thread pool by the affinity, which workers inherit.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    harness.report(options, {name: compare(name, options) for name in options.workloads})


if __name__ == "__main__":
    main()
