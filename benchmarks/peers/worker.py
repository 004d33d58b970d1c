"""Measures one peer on one workload, in the peers' environment, and writes the cost as JSON."""

import dataclasses
import json
import pkgutil
import sys
from pathlib import Path

from pcmm_torch.cli.bench.workloads import WORKLOADS, Shape, measure

PEERS = {
    "HEU": "heu_elgamal:HeuElGamal",
    "TenSEAL": "tenseal_tensors:prepare",
    "phe": "python_paillier:PythonPaillier",
}

# Where a whole product takes minutes: a part, cut only along axes in which the cost is linear.
PARTS: dict[tuple[str, str], Shape] = {
    ("HEU", "batch"): (128, 784, 4),
    ("HEU", "square"): (128, 128, 16),
    ("HEU", "search"): (1000, 384, 1),
    ("TenSEAL", "batch"): (32, 784, 64),
    **{("phe", workload): (32, 32, 1) for workload in WORKLOADS},
}


def main(peer: str, workload: str, extent: str, seconds: str, destination: str) -> None:
    prepare = pkgutil.resolve_name(f"benchmarks.peers.{PEERS[peer]}")
    part = PARTS.get((peer, workload)) if extent == "part" else None
    cost = measure(prepare, WORKLOADS[workload], part=part, budget=float(seconds))
    Path(destination).write_text(json.dumps(dataclasses.asdict(cost)))


if __name__ == "__main__":
    main(*sys.argv[1:])
