"""What checked, compact ciphertexts cost beside ordinary ones: one thread, 8-bit weights, CPU time.

first     A layer's first call, each in a fresh process.
early     Calls 3 to 30, which come before any set-up, and a call after one.
auto      The worst that "auto" does, over all the lengths of a run until after its set-up.
export    `convert` and `export` of ResNet-18 with random weights, with the hashes and without.
memory    What four loaded MNIST models add after 600 rows each.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import pcmm_torch as pcmm
from pcmm_torch._client.product import Compactness, Layer
from pcmm_torch._elgamal.compact import image_hashes
from pcmm_torch._io.limits import set_threads
from pcmm_torch._plan.geometry import ConvGeometry, Geometry, LinearGeometry, Shape
from pcmm_torch._plan.kernel import Kernel
from pcmm_torch.cli.bench.elgamal import MeteredLink
from pcmm_torch.cli.bench.workloads import LARGEST_INPUT, WORKLOADS

from .harness import Row, parser, report
from .memory import Rise

REPEATS = 3


def _convolution(channels: int, side: int) -> tuple[Geometry, Shape]:
    geometry = ConvGeometry(channels, channels, (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1))
    return geometry, (1, channels, side, side)


LAYERS: dict[str, tuple[Geometry, Shape]] = {
    **{name: (LinearGeometry(n, m), (count, n)) for name, (m, n, count) in WORKLOADS.items()},
    "10 × 30": (LinearGeometry(30, 10), (1, 30)),
    **{f"3 × 3 on 32 × {side} × {side}": _convolution(32, side) for side in (2, 4, 7, 8, 16)},
}


class Call(NamedTuple):
    seconds: float
    bytes: int


class Run:
    """A client and a server of one layer, from bytes to bytes. The server has its plan ready."""

    def __init__(
        self, name: str, compact: Compactness, hashes: dict[str, str] | None = None
    ) -> None:
        geometry, shape = LAYERS[name]
        random = np.random.default_rng(0)
        self.kernel = Kernel(geometry, random.integers(-127, 128, geometry.weight_shape))
        self.kernel.matrix.compiled()
        self.layer = Layer(name, geometry, self.kernel.gain)
        self.x = random.integers(-LARGEST_INPUT, LARGEST_INPUT + 1, shape)
        self.link = MeteredLink(compact=compact)
        self.link.kernels[name] = self.kernel
        if self.link.compact is not None and hashes:
            self.link.compact.published = {name: hashes[self.link.curve.name]}

    def call(self) -> Call:
        before, start = self.link.bytes.total(), time.process_time()
        self.link.product_for(self.layer, self.x.shape)(self.layer, self.x, LARGEST_INPUT)
        return Call(time.process_time() - start, self.link.bytes.total() - before)


def on_one_thread(function: Callable[..., Any], *arguments: object) -> Any:
    set_threads(1)
    return function(*arguments)


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(on_one_thread, (function, *arguments))


def first_call(name: str, compact: Compactness, hashes: dict[str, str]) -> Call:
    return Run(name, compact, hashes).call()


def first_calls() -> Iterator[Row]:
    for name in LAYERS:
        hashes = image_hashes(Run(name, False).kernel)
        checked, ordinary = (
            min(in_fresh_process(first_call, name, compact, hashes) for _ in range(REPEATS))
            for compact in ("auto", False)
        )
        yield {
            "layer": name,
            "ordinary_seconds": ordinary.seconds,
            "time_ratio": checked.seconds / ordinary.seconds,
            "bytes_ratio": checked.bytes / ordinary.bytes,
        }


def early_calls() -> Iterator[Row]:
    for name in ("layer", "search"):
        runs = [Run(name, compact) for compact in ("auto", False, True)]
        calls = np.array([[run.call() for run in runs] for _ in range(30)])
        checked, ordinary, set_up = calls[2:].sum(axis=0)
        yield {
            "layer": name,
            "ordinary_seconds": ordinary[0] / 28,
            "time_ratio": checked[0] / ordinary[0],
            "bytes_ratio": checked[1] / ordinary[1],
            "time_ratio_once_set_up": set_up[0] / ordinary[0],
        }


def seconds_of_calls(name: str, compact: Compactness, count: int | None) -> list[float]:
    """That many calls, or else all up to the second after the set-up."""
    run = Run(name, compact)
    if count is not None:
        return [run.call().seconds for _ in range(count)]
    seconds = []
    while not run.link.compact.keys:
        seconds.append(run.call().seconds)
    return seconds + [run.call().seconds for _ in range(2)]


def worst_auto() -> Iterator[Row]:
    for name in LAYERS:
        if name == "search":  # its set-up comes after hundreds of calls, and as `layer`'s does
            continue
        auto = in_fresh_process(seconds_of_calls, name, "auto", None)
        ordinary = in_fresh_process(seconds_of_calls, name, False, len(auto))
        ratios = np.cumsum(auto) / np.cumsum(ordinary)
        yield {
            "layer": name,
            "set_up_at_call": len(auto) - 2,
            "worst_ratio": float(ratios.max()),
            "worst_at_call": int(ratios.argmax()) + 1,
        }


def exports() -> Iterator[Row]:
    import timm

    model, seconds = timm.create_model("resnet18").eval(), {}
    with tempfile.TemporaryDirectory() as folder:
        for commit in (False, True):
            start = time.process_time()
            private = pcmm.convert(model, weight_bits=8)
            pcmm.export(private, Path(folder, "net.pcmm"), commit=commit, overwrite=True)
            seconds[commit] = time.process_time() - start
    yield {"without_seconds": seconds[False], "ratio_with_hashes": seconds[True] / seconds[False]}


def added_memory() -> Row:
    import torch

    from models.networks import trained, untrained

    x = torch.rand(50, 1, 28, 28)
    with tempfile.TemporaryDirectory() as folder:
        pcmm.export(pcmm.convert(trained("mlp")), bundle := Path(folder, "mlp.pcmm"))
        pcmm.load(bundle, model=untrained("mlp"), simulate=True)(x)
        rise = Rise()
        models = [pcmm.load(bundle, model=untrained("mlp")) for _ in range(4)]
    for model in models:
        for _ in range(600 // len(x)):
            model(x)
    return {"models": len(models), "peak_bytes": rise.peak_bytes()}


def main() -> None:
    parts = {
        "first": first_calls,
        "early": early_calls,
        "auto": worst_auto,
        "export": exports,
        "memory": lambda: [in_fresh_process(added_memory)],
    }
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="*", default=["first", "early"], help="of those above")
    options = arguments.parse_args()
    if unknown := set(options.parts) - parts.keys():
        arguments.error(f"there is no part {min(unknown)!r}")
    set_threads(1)
    report(options, {part: list(parts[part]()) for part in options.parts})


if __name__ == "__main__":
    main()
