"""What the default bits cost over 8/12, and what GLS254 saves, on whole models.

One thread, and the processor time of a pass whose layers are all set up. Every result is compared
with the simulation's. The two large models take about ten minutes, and need transformers and timm.
"""

import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

import pcmm_torch as pcmm
from models.networks import trained

from . import pretrained
from .convert import counting_traffic
from .harness import Row, parser, report
from .pretrained import NARROW, Task

SECONDS = 2  # for which a short pass is repeated


def digit(name: str) -> tuple[Task, dict[str, Any]]:
    x = torch.rand(1, 1, 28, 28)
    return Task(trained(name), {"input": x}, lambda network: network(x)), {"input": x}


def minilm() -> tuple[Task, dict[str, Any]]:
    task = pretrained.minilm()
    return task, {name: tokens[:, :1] for name, tokens in task.inputs.items()}


def resnet18() -> tuple[Task, dict[str, Any]]:
    """At half the usual side, which is a quarter of the work."""
    task = pretrained.resnet(18, side=112)
    return task, {"x": task.inputs["x"][..., :32, :32]}


MODELS: dict[str, Callable[[], tuple[Task, dict[str, Any]]]] = {
    "mlp": functools.partial(digit, "mlp"),
    "cnn": functools.partial(digit, "cnn"),
    "minilm": minilm,
    "resnet18": resnet18,
}
"""Each gives a task, and small inputs with which to set its layers up."""


def settled_pass(task: Task, private: Any, expected: torch.Tensor) -> tuple[float, int]:
    """The seconds and the bytes."""
    times: list[float] = []
    while sum(times) < SECONDS:
        with counting_traffic(private) as traffic:
            start = time.process_time()
            result = task.run(private)
            times.append(time.process_time() - start)
        if not torch.equal(result, expected):
            raise ArithmeticError("the encrypted result is not the simulated one")
    return min(times), traffic.total()


def compare(name: str) -> Iterator[Row]:
    task, small = MODELS[name]()
    fastest = pcmm.backends()[0]
    binary = [each for each in pcmm.backends(curve="gls254") if "portable" not in each]
    variants = [
        ("8/12", NARROW, "p256", [fastest]),
        ("auto", {}, "p256", [fastest]),
        ("8/12", NARROW, "gls254", binary),
    ]
    first = None
    for bits, options, curve, backends in variants:
        expected = task.run(pcmm.convert(task.model, simulate=True, **options))
        private = pcmm.convert(task.model, compact=True, curve=curve, **options)
        private(**small)
        for backend in backends:
            with pcmm.use_backend(backend):
                seconds, size = settled_pass(task, private, expected)
            first = first or (seconds, size)
            yield {
                "model": name,
                "bits": bits,
                "backend": backend,
                "pass_seconds": seconds,
                "traffic_bytes": size,
                "time_over_the_first": seconds / first[0],
                "bytes_over_the_first": size / first[1],
            }


@torch.no_grad()
def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--model", action="append", choices=MODELS, help="default: all")
    options = arguments.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pcmm.AccuracyWarning)
    rows = [row for name in options.model or MODELS for row in compare(name)]
    report(options, {"Whole models": rows})


if __name__ == "__main__":
    main()
