"""What compact ciphertexts cost and save, on one thread.

set-up    In ordinary columns, with and without `verify`.
auto      The worst that "auto" does beside compact=False: a run that ends just as it switches.
release   The speed and bytes of each workload over the first release's. It needs --release.
models    The same for MiniLM, ResNet-18 and a sixth of DistilGPT-2. It takes about 15 minutes.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from pcmm_torch._client.links import Link
from pcmm_torch._client.product import Layer
from pcmm_torch._elgamal import compact as commitment
from pcmm_torch._elgamal import points
from pcmm_torch._io.limits import set_threads
from pcmm_torch._plan.geometry import ConvGeometry, Geometry, LinearGeometry, Shape
from pcmm_torch._plan.kernel import Kernel
from pcmm_torch.cli.bench.elgamal import MeteredLink
from pcmm_torch.cli.bench.workloads import LARGEST_INPUT, WORKLOADS

from .harness import Row, parser, report

ROOT = Path(__file__).parents[1]
LAYERS: dict[str, tuple[Geometry, Shape]] = {
    "10 × 30": (LinearGeometry(30, 10), (30,)),
    "128 × 128": (LinearGeometry(128, 128), (128,)),
    "128 × 784": (LinearGeometry(784, 128), (784,)),
    "10000 × 384": (LinearGeometry(384, 10000), (384,)),
    "3 × 3, 64 channels": (ConvGeometry(64, 64, (3, 3), (1, 1), ((0, 0),) * 2, (1, 1)), (64, 3, 3)),
}


def seconds_of(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


class Case:
    """A layer of 8-bit weights, and one column for it."""

    def __init__(self, geometry: Geometry, sample: Shape) -> None:
        random = np.random.default_rng(0)
        self.kernel = Kernel(geometry, random.integers(-127, 128, geometry.weight_shape))
        self.kernel.matrix.compiled()
        commitments = commitment.commit(self.kernel)
        self.layer = Layer("layer", geometry, self.kernel.gain, commitments=commitments)
        self.x = random.integers(-LARGEST_INPUT, LARGEST_INPUT + 1, (1, *sample))

    def link(self, compact: bool | str, verify: bool = False) -> Link:
        """As in a new process, which has built no table of logarithms and hashed no point."""
        points.generator_steps.cache_clear()
        commitment._bases.cache_clear()
        link = MeteredLink(compact=compact)
        link.kernels["layer"] = self.kernel
        if verify:
            link.compact.verify = True
        return link

    def call(self, link: Link) -> float:
        product = self.layer, self.x, LARGEST_INPUT
        return seconds_of(lambda: link.product_for(self.layer, self.x.shape)(*product))

    def set_up(self, link: Link) -> float:
        return seconds_of(lambda: link.product_for(self.layer, self.x.shape))


def set_ups() -> Iterator[Row]:
    for name, (geometry, sample) in LAYERS.items():
        case, repeats = Case(geometry, sample), 1 if geometry.weight_shape[0] > 1000 else 3
        ordinary = case.link(False)
        column = min(case.call(ordinary) for _ in range(3 * repeats))
        plain, verified = (
            min(case.set_up(case.link(True, verify)) for _ in range(repeats))
            for verify in (False, True)
        )
        yield {
            "layer": name,
            "column_seconds": column,
            "set_up_seconds": plain,
            "in_columns": plain / column,
            "with_verify": verified / plain,
        }


def worst_auto() -> Iterator[Row]:
    for name, (geometry, sample) in LAYERS.items():
        if geometry.weight_shape[0] <= 1000:
            case, times = Case(geometry, sample), []
            link = case.link("auto")
            while not link.compact.keys:
                times.append(case.call(link))
            times += [case.call(link) for _ in range(3)]  # in which H's table is built
            link = case.link(False)
            never = np.cumsum([case.call(link) for _ in times])
            worst = float((np.cumsum(times) / never)[-4:].max())
            yield {"layer": name, "switches_at_column": len(times) - 3, "worst_ratio": worst}


def beside(release: Path, name: str, *arguments: object) -> Row:
    def run(folder: Path) -> dict[str, float]:
        command = [sys.executable, "-P", ROOT / "benchmarks/one_pass.py", *map(str, arguments)]
        variables = os.environ | {"PYTHONPATH": str(folder.resolve())}
        return json.loads(subprocess.check_output(command, env=variables))

    then, now = run(release), run(ROOT)
    row = {"name": name, "release_seconds": then["seconds"], **now}
    row["speed"] = then["seconds"] / now["seconds"]
    return row | ({"share": now["bytes"] / then["bytes"]} if "bytes" in now else {})


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="*", default=["set-up", "auto"], help="of those above")
    arguments.add_argument("--release", type=Path, help="a checkout of 0.1.0, built in place")
    options = arguments.parse_args()
    if {"release", "models"} & set(options.parts) and not options.release:
        arguments.error("those parts need --release")
    set_threads(1)
    parts = {
        "set-up": set_ups,
        "auto": worst_auto,
        "release": lambda: (beside(options.release, n, *shape) for n, shape in WORKLOADS.items()),
        "models": lambda: (
            beside(options.release, name, name) for name in ("minilm", "resnet18", "distilgpt2")
        ),
    }
    report(options, {part: list(parts[part]()) for part in options.parts})


if __name__ == "__main__":
    main()
