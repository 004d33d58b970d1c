"""What checked, compact ciphertexts cost beside ordinary ones: one thread, 8-bit weights, CPU time.

first     A layer's first call, each in a fresh process.
early     Calls 3 to 30, which come before any set-up, and a call after one.
auto      The worst that "auto" does, over all the lengths of a run until after its set-up.
export    `convert` and `export` of ResNet-18 with random weights, with the hashes and without.
memory    What four loaded MNIST models add after 600 rows each.

Each ratio is over `compact=False`, and stands beside its target if it has one.
"""

import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pcmm_torch as pcmm
from pcmm_torch._client.product import Compactness, ServedLayer
from pcmm_torch._elgamal.compact import image_bytes, image_hashes, image_of
from pcmm_torch._elgamal.points import CURVES
from pcmm_torch._io.limits import set_threads
from pcmm_torch._plan.geometry import ConvGeometry, Geometry, LinearGeometry, Shape
from pcmm_torch._plan.kernel import Kernel
from pcmm_torch.cli.bench.elgamal import MeteredLink
from pcmm_torch.cli.bench.workloads import LARGEST_INPUT, WORKLOADS

from .harness import Row, in_fresh_process, parser, report
from .memory import Rise

REPEATS = 3
FEW_POSITIONS = 50  # a convolution of fewer cannot repay the set-up that it needs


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

    def __init__(self, name: str, curve: str, compact: Compactness, published: str = "") -> None:
        geometry, shape = LAYERS[name]
        random = np.random.default_rng(0)
        self.kernel = Kernel(geometry, random.integers(-127, 128, geometry.weight_shape))
        self.kernel.matrix.compiled()
        self.layer = ServedLayer(name, geometry, self.kernel.gain)
        self.x = random.integers(-LARGEST_INPUT, LARGEST_INPUT + 1, shape)
        self.link = MeteredLink(compact=compact, curve=curve)
        self.link.kernels[name] = self.kernel
        if self.link.compact is not None and published:
            self.link.compact.published = {name: published}

    def call(self) -> Call:
        before, start = self.link.bytes.total(), time.process_time()
        self.link.product_for(self.layer, self.x.shape)(self.layer, self.x, LARGEST_INPUT)
        return Call(time.process_time() - start, self.link.bytes.total() - before)


def against(what: str, measured: float, most: float | None) -> Row:
    if most is None:
        return {what: measured}
    return {
        what: measured,
        f"{what}_target": f"<= {most}, {'met' if measured <= most else 'MISSED'}",
    }


def first_call(name: str, curve: str, compact: Compactness, published: str) -> Call:
    return Run(name, curve, compact, published).call()


def first_calls(curve: str) -> Iterator[Row]:
    for name in LAYERS:
        published = image_hashes(Run(name, curve, False).kernel)[curve]
        turns = [
            [in_fresh_process(first_call, name, curve, form, published) for form in ("auto", False)]
            for _ in range(REPEATS)
        ]
        checked, ordinary = map(min, zip(*turns, strict=True))
        yield {
            "layer": name,
            "ordinary_seconds": ordinary.seconds,
            **against("time", checked.seconds / ordinary.seconds, 1.5),
            **against("traffic", checked.bytes / ordinary.bytes, 1.05),
        }


def early_calls(curve: str) -> Iterator[Row]:
    for name in ("layer", "search"):
        runs = [Run(name, curve, compact) for compact in ("auto", False, True)]
        calls = np.array([[run.call() for run in runs] for _ in range(30)])
        checked, ordinary, set_up = calls[2:].mean(axis=0)
        yield {
            "layer": name,
            "ordinary_seconds": ordinary[0],
            **against("time", checked[0] / ordinary[0], 0.75),
            **against("traffic", checked[1] / ordinary[1], 0.52),
            "once_set_up_seconds": set_up[0],
        }


def seconds_of_calls(name: str, curve: str, compact: Compactness, count: int | None) -> list[float]:
    """That many calls, or else all up to the second after the set-up."""
    run = Run(name, curve, compact)
    if count is not None:
        return [run.call().seconds for _ in range(count)]
    seconds = []
    while not run.link.compact.keys:
        seconds.append(run.call().seconds)
    return seconds + [run.call().seconds for _ in range(2)]


def worst_auto(curve: str) -> Iterator[Row]:
    for name in LAYERS:
        if name == "search":  # its set-up comes after hundreds of calls, and as `layer`'s does
            continue
        auto = in_fresh_process(seconds_of_calls, name, curve, "auto", None)
        ordinary = in_fresh_process(seconds_of_calls, name, curve, False, len(auto))
        ratios, positions = np.cumsum(auto) / np.cumsum(ordinary), LAYERS[name][1][2:]
        few = positions and math.prod(positions) < FEW_POSITIONS
        yield {
            "layer": name,
            "set_up_at_call": len(auto) - 2,
            "worst_at_call": int(ratios.argmax()) + 1,
            **against("time", float(ratios.max()), None if few else 1.7),
        }


def export_seconds() -> tuple[float, dict[str, float]]:
    """With no hashes, and what each curve's add to that."""
    import timm

    model, hashing = timm.create_model("resnet18").eval(), {}
    with tempfile.TemporaryDirectory() as folder:
        start, bundle = time.process_time(), Path(folder, "net.pcmm")
        pcmm.export(pcmm.convert(model, weight_bits=8), bundle, commit=False)
        without = time.process_time() - start
        kernels = pcmm.Evaluator(bundle)._kernels.values()
    for name, curve in CURVES.items():
        start = time.process_time()
        for kernel in kernels:
            image_bytes(image_of(curve, kernel))
        hashing[name] = time.process_time() - start
    return without, hashing


def exports(_: str) -> Iterator[Row]:
    without, hashing = in_fresh_process(export_seconds)
    for name, seconds in {**hashing, "both, the default": sum(hashing.values())}.items():
        ratio = against("time", 1 + seconds / without, 1.5 if name in CURVES else None)
        yield {"hashes": name, "without_seconds": without, **ratio}


def added_memory(curve: str) -> Row:
    import torch

    from models.networks import trained, untrained

    x = torch.rand(50, 1, 28, 28)
    with tempfile.TemporaryDirectory() as folder:
        pcmm.export(pcmm.convert(trained("mlp")), bundle := Path(folder, "mlp.pcmm"))
        pcmm.load(bundle, model=untrained("mlp"), simulate=True)(x)
        rise = Rise()
        models = [pcmm.load(bundle, model=untrained("mlp"), curve=curve) for _ in range(4)]
    for model in models:
        for _ in range(600 // len(x)):
            model(x)
    return {"models": len(models), **against("MB", rise.peak_bytes() / 1e6, 130)}


PARTS = {
    "first": first_calls,
    "early": early_calls,
    "auto": worst_auto,
    "export": exports,
    "memory": lambda curve: [in_fresh_process(added_memory, curve)],
}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments.add_argument("--curve", choices=CURVES, default="p256")
    options = arguments.parse_args()
    set_threads(1)
    report(options, {part: list(PARTS[part](options.curve)) for part in options.only})


if __name__ == "__main__":
    main()
