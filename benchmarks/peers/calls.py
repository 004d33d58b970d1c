"""A workload through the public interface: its first call in a process, and its later ones.

`convert` is timed as it is deployed, through `export` and `load`, with every result checked. It
settles once the layer is set up. `EncryptedLinear` by hand has ordinary ciphertexts and no set-up.
Each curve has its default backend, and the server has its plan before the first call.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pcmm_torch import EncryptedLinear, EncryptedTensor, Evaluator, SecretKey, convert, export, load
from pcmm_torch._elgamal.points import CURVES
from pcmm_torch.cli.bench.workloads import LARGEST_INPUT, WORKLOADS, inputs, signed_weights

from .. import harness

BITS = 8

Call = Callable[[Tensor], Tensor]


class Wire:
    """Takes tensors to bytes and back, and counts the bytes."""

    def __init__(self) -> None:
        self.bytes = 0

    def __call__(self, tensor: Any) -> Any:
        data = tensor.to_bytes()
        self.bytes += len(data)
        return EncryptedTensor.from_bytes(data)


def layer_and_input(workload: str) -> tuple[nn.Linear, Tensor]:
    """Each row and sample reaches the largest value, so rounding changes nothing."""
    rows, inner, columns = WORKLOADS[workload]
    linear = nn.Linear(inner, rows, bias=False, dtype=torch.float64).requires_grad_(False)
    linear.weight.copy_(torch.from_numpy(signed_weights(rows, inner, BITS)))
    x = torch.from_numpy(inputs(inner, columns).T).double()
    linear.weight[:, 0] = x[:, 0] = LARGEST_INPUT
    return linear, x


def converted(linear: nn.Linear, curve: str, wire: Wire) -> tuple[Call, Call]:
    """A model with the default options, and one that is set up at once."""
    model = nn.Sequential(linear)
    with tempfile.TemporaryDirectory() as folder:
        private = convert(model, weight_bits=BITS, activation_bits=BITS, balance=False)
        export(private, bundle := Path(folder, "layer.pcmm"))
        evaluator = Evaluator(bundle)

        def ask(name: str, request: Any) -> Any:
            return wire(evaluator(name, wire(request)))

        options = {"model": model, "evaluator": ask, "curve": curve, "cache": False}
        return load(bundle, **options), load(bundle, **options, compact=True)


def by_hand(linear: nn.Linear, curve: str, wire: Wire) -> tuple[Call, Call]:
    key = SecretKey.generate(curve=curve)
    layer = EncryptedLinear.from_float(linear, weight_bits=BITS)
    layer._rounded().kernel.matrix.compiled()

    def call(x: Tensor) -> Tensor:
        request = key.public_key.encrypt(x, max_abs=LARGEST_INPUT, bits=BITS)
        return key.decrypt(wire(layer(wire(request))))

    return call, call


WAYS = {"convert": converted, "EncryptedLinear": by_hand}


def measure(workload: str, way: str, curve: str, budget: float) -> harness.Row:
    linear, x = layer_and_input(workload)
    expected, wire = linear(x), Wire()
    fresh, settled = WAYS[way](linear, curve, wire)

    def seconds_of(call: Call) -> float:
        wire.bytes, start = 0, time.perf_counter()
        result = call(x)
        elapsed = time.perf_counter() - start
        if not torch.equal(result.round(), expected):  # the scales are floats
            raise ArithmeticError(f"{way} is wrong on {workload} and {curve}")
        return elapsed

    first, _, third = (seconds_of(fresh) for _ in range(3))  # the second builds tables
    seconds_of(settled)
    return {
        "workload": workload,
        "way": way,
        "curve": curve,
        "first_call_seconds": first,
        "third_call_seconds": third,
        "settled_seconds": harness.median_seconds(lambda: seconds_of(settled), budget=budget),
        "traffic_bytes": wire.bytes,
    }


def calls(workload: str, budget: float) -> Iterator[harness.Row]:
    for curve in CURVES:
        for way in WAYS:
            yield harness.in_fresh_process(measure, workload, way, curve, budget)
