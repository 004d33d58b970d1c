"""`summary`: a simulated forward pass that learns what the encrypted one would cost."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from .._bundle.manifest import COMPILING_COLUMNS
from .._client.layer import ClientLayer
from .._client.product import Layer, rehearsal
from .._client.rounding import float_weight
from .._client.set_up import calls_to_repay, cheapest_set_up
from .._convert.surgery import client_layers, plain_parts, uncompiled
from .._display.progress import ProgressBar
from .._display.terminal import inert
from .._elgamal.compact import POINT_BYTES
from .._errors import UnsupportedError
from .._io.plain import Integers
from .._plan.clear import float_product
from .._plan.geometry import Array
from .._plan.kernel import Kernel
from .estimate import Request, estimate
from .plain_work import PlainWork
from .report import CompactCost, LayerReport, Report, Totals, describe, layer_report

Shape = tuple[int, ...]


@dataclasses.dataclass
class _Use:
    """All that one layer was asked for in the pass."""

    shape: Shape = ()
    requests: list[tuple[Shape, int]] = dataclasses.field(default_factory=list)
    distance: float = 0.0
    length: float = 0.0
    compared: bool = False

    @property
    def error(self) -> float | None:
        if not self.compared:
            return None
        return self.distance / max(self.length, self.distance) if self.distance else 0.0


class _Rehearsal:
    def __init__(self, layers: Iterable[ClientLayer]) -> None:
        self._owners = {layer.served: layer for layer in layers}
        self.uses: defaultdict[ClientLayer, _Use] = defaultdict(_Use)
        self.plain = PlainWork()
        self.unknown: set[str] = set()

    def __call__(self, served: Layer, integers: Integers, bound: int) -> Integers:
        layer = self._owners.get(served) or cast(ClientLayer, served)
        if layer.name not in layer.link.kernels:
            raise UnsupportedError(
                f"summary simulates the model, but only the evaluator has the weights of layer "
                f"'{inert(layer.name)}'. Run it on the converted model, or on one loaded from a "
                "folder with both halves."
            )
        self.uses[layer].requests.append((integers.shape, bound))
        return layer.link.simulated(served, integers, bound)

    def count_plain(self, macs: int) -> None:
        self.plain.macs += macs

    def count_unknown(self, kind: str) -> None:
        self.unknown.add(kind)

    def observe(self, layer: ClientLayer, x: Array, y: Array, bias: Array | None) -> None:
        use = self.uses[layer]
        use.shape = use.shape or x.shape
        if (weight := float_weight(layer)) is not None:
            exact = float_product(layer.geometry, x, weight) + (0 if bias is None else bias)
            use.compared = True
            use.distance = math.hypot(use.distance, np.linalg.norm(y - exact))
            use.length = math.hypot(use.length, np.linalg.norm(exact))


def summary(private: nn.Module, /, *inputs: Any, **kwargs: Any) -> Report:
    """What `private(*inputs, **kwargs)` would cost, learnt without encrypting the input.

    The report prints as a table: each layer's shapes, bits (weights/activations), method,
    additions, bytes each way and rounding error, then the rounds, an estimate of the seconds on
    this machine, the share of the work that is encrypted, and what stays plain. With no input it
    lists the layers alone.
    """
    if not isinstance(private, nn.Module):
        raise TypeError(f"summary takes a converted model, not a {type(private).__name__}.")
    private = uncompiled(private)
    if not (layers := client_layers(private)):
        raise ValueError(
            f"this {type(private).__name__} has no encrypted layer. Pass the model that convert "
            "or load returned."
        )
    if not inputs and not kwargs:
        return describe(layers, plain_parts(private))

    observer = _Rehearsal(layers)
    token = rehearsal.set(observer)
    try:
        with torch.no_grad(), observer.plain.counting():
            private(*inputs, **kwargs)
    finally:
        rehearsal.reset(token)

    reports, requests = [], []
    with ProgressBar("Planning", len(observer.uses), unit="layers") as bar:
        for layer, use in observer.uses.items():
            report, its_requests = _costed(layer, use)
            reports.append(report)
            requests += its_requests
            bar.advance()
    totals = Totals(
        additions=sum(request.additions for request in requests),
        rounds=len(requests),
        bytes_sent=sum(report.bytes_sent or 0 for report in reports),
        bytes_received=sum(report.bytes_received or 0 for report in reports),
        encrypted_macs=sum(request.macs for request in requests),
        plain_macs=observer.plain.macs,
        **estimate(layers[0].link.key, requests)._asdict(),
        compact=_compact_cost(list(observer.uses), requests),
    )
    unused = [layer.name for layer in layers if layer not in observer.uses]
    return Report(reports, plain_parts(private), unused=unused, totals=totals)


def _compact_cost(layers: Sequence[ClientLayer], requests: Sequence[Request]) -> CompactCost | None:
    """None unless all the layers that ran can be compact."""
    set_ups = []
    for layer in layers:
        geometry = layer.served.geometry
        if layer.link.compact is None or not (plan := cheapest_set_up(geometry, layer.gain)):
            return None
        shape = geometry.set_up_shape(plan.limbs)
        columns = plan.limbs + COMPILING_COLUMNS * (geometry.taps > 1)
        bits = layer.weight_limbs.bits or layer.weight_bits
        additions = columns * math.prod(geometry.weight_shape) * bits // 7
        outputs = math.prod(geometry.for_request(shape).output_shape(shape))
        bound = layer.gain << (plan.limb_bits - 1)
        set_ups.append(Request(math.prod(shape), outputs, bound, additions, plan.limbs, 0))
    if not layers:
        return None
    key = layers[0].link.key
    set_up, ordinary = (sum(estimate(key, each)[:3]) for each in (set_ups, requests))
    seconds = sum(estimate(key, requests, compact=True)[:3])
    return CompactCost(
        seconds=seconds,
        bytes_sent=POINT_BYTES * sum(request.inputs for request in requests),
        bytes_received=POINT_BYTES * sum(request.outputs for request in requests),
        set_up_seconds=set_up,
        set_up_bytes=2 * POINT_BYTES * sum(each.inputs + each.outputs for each in set_ups),
        calls_to_repay=calls_to_repay(set_up, ordinary - seconds),
    )


def _costed(layer: ClientLayer, use: _Use) -> tuple[LayerReport, list[Request]]:
    geometry, matrix = layer.served.geometry, layer.link.kernels[layer.name].matrix.planned()
    kernel = Kernel.from_matrix(geometry, matrix)
    requests = [
        Request(
            inputs=math.prod(shape),
            outputs=math.prod(geometry.output_shape(shape)),
            bound=layer.gain * bound,
            additions=kernel.additions(shape),
            columns=geometry.columns(shape),
            macs=geometry.work(shape),
        )
        for shape, bound in use.requests
    ]
    size = layer.link.key.public_key._scheme.ciphertext_bytes
    report = dataclasses.replace(
        layer_report(layer, matrix),
        additions=sum(request.additions for request in requests),
        input_shape=use.shape,
        output_shape=layer.geometry.output_shape(use.shape),
        rounds=len(requests),
        bytes_sent=size * sum(request.inputs for request in requests),
        bytes_received=size * sum(request.outputs for request in requests),
        error=use.error,
    )
    return report, requests
