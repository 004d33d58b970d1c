"""`summary`: a simulated forward pass that learns what the encrypted one would cost."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .._bundle.exposure import find_exposed
from .._bundle.manifest import COMPILING_COLUMNS
from .._client.closeness import Closeness
from .._client.layer import ClientLayer
from .._client.product import Rehearsal, rehearsing
from .._client.replay import Replay
from .._client.set_up import calls_to_repay, cheapest_set_up
from .._convert.sealed import SealedWeight
from .._convert.sites import joined
from .._convert.surgery import client_layers, plain_parts, plain_tensors, uncompiled
from .._display.progress import ProgressBar
from .._elgamal.compact import POINT_BYTES
from .._io.plain import to_numpy
from .._plan.kernel import Kernel
from .estimate import Request, estimate
from .plain_work import PlainWork
from .rehearsals import Counting, Use
from .report import CompactCost, Holdings, LayerReport, Report, Totals, layer_report
from .stored import held_by_module


def summary(private: nn.Module, /, *inputs: Any, **kwargs: Any) -> Report:
    """What `private(*inputs, **kwargs)` would cost, learnt without encrypting the input.

    The report prints as a table: each layer's shapes, bits (weights/activations), method,
    additions, bytes each way and rounding error, then the rounds, an estimate of the seconds on
    this machine, the share of the work that is encrypted, the error of the model's own outputs,
    and what stays plain. With no input it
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
    plain, holdings = plain_parts(private), _holdings(private, layers)
    if not inputs and not kwargs:
        with ProgressBar("Planning", len(layers), unit="layers") as bar:
            return Report([_planned(layer, bar)[0] for layer in layers], plain, holdings=holdings)

    def run(rehearsal: Rehearsal) -> object:
        """On copies of the inputs and under one seed, as a model may change the one or draw."""
        with rehearsing(rehearsal), torch.no_grad(), torch.random.fork_rng([]):
            return private(*_copied(inputs), **_copied(kwargs))

    observer, work = Counting(), PlainWork()
    with work.counting():
        outputs = run(observer)

    reports, requests = [], []
    with ProgressBar("Planning", len(observer.uses), unit="layers") as bar:
        for layer, use in observer.uses.items():
            report, its_requests = _costed(layer, use, bar)
            reports.append(report)
            requests += its_requests
    totals = Totals(
        additions=sum(request.additions for request in requests),
        rounds=len(requests),
        bytes_sent=sum(report.bytes_sent or 0 for report in reports),
        bytes_received=sum(report.bytes_received or 0 for report in reports),
        encrypted_macs=observer.encrypted_macs,
        plain_macs=work.macs + observer.plain_macs,
        **estimate(layers[0].link.key, requests)._asdict(),
        compact=_compact_cost(list(observer.uses), requests),
        uncounted=tuple(sorted(work.unknown | observer.unknown)),
    )
    unused = [layer.name for layer in layers if layer not in observer.uses]
    result = Report(reports, plain, unused=unused, totals=totals, holdings=holdings)
    if all(layer.name in layer.link.residuals for layer in layers):
        closeness = Closeness().add(outputs, run(Replay()))
        result.error, result.equal_labels = closeness.error, closeness.equal_labels
    return result


def _copied(inputs: Any) -> Any:
    """Tensors that have a history are copied without it. What cannot be copied is shared."""
    leaves = (x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor))
    try:
        return copy.deepcopy(inputs, {id(x): x.detach().clone() for x in leaves})
    except (TypeError, RuntimeError, copy.Error):
        return inputs


def _holdings(model: nn.Module, layers: Sequence[ClientLayer]) -> Holdings:
    """What the client half of this model would hold."""
    modules = [(path, vars(module)) for path, module in model.named_modules()]
    loose = {joined(path, name): value for path, own in modules for name, value in own.items()}
    found = {**loose, **plain_tensors(model)}.items()
    names = {id(x): name for name, x in reversed(found)}
    tensors = {
        name: x
        for name, x in found
        if isinstance(x, torch.Tensor) and not isinstance(x, SealedWeight) and names[id(x)] == name
    }
    held = held_by_module(
        (n, str(x.dtype).removeprefix("torch."), x.shape) for n, x in tensors.items()
    )
    for graph in (own["_graph"] for _, own in modules if "_client_layers" in own):
        from .._onnx.run.held import held_weights

        held |= held_weights(graph.client_half)
    at_hand = [layer.whole() for layer in layers if layer.name in layer.link.kernels]
    floats = (n for n, x in tensors.items() if x.is_floating_point() and not x.is_meta)
    exposed = find_exposed(([x] for x in at_hand), ((n, to_numpy(tensors[n], n)) for n in floats))
    plans = {layer.name: id(layer.kernel.matrix) for layer in at_hand}
    served = ((plans.get(x.name, x.name), x.name, x.geometry.weight_shape) for x in layers)
    packed = any(isinstance(value, torch.ScriptObject) for value in loose.values())
    return Holdings.of(None if packed else held, served, exposed)


def _planned(layer: ClientLayer, bar: ProgressBar) -> tuple[LayerReport, Kernel | None]:
    """The layer's kernel, to count additions with. A simulated model keeps no plan from this."""
    bar.advance()
    if (kernel := layer.link.kernels.get(layer.name)) is None:
        return layer_report(vars(layer), None, None), None
    matrix = kernel.matrix.planned()
    report = layer_report(vars(layer), matrix.planner, matrix.additions)
    return report, Kernel.from_matrix(kernel.geometry, matrix)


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
        set_ups.append(Request(math.prod(shape), outputs, bound, additions, plan.limbs))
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


def _costed(layer: ClientLayer, use: Use, bar: ProgressBar) -> tuple[LayerReport, list[Request]]:
    geometry, (report, kernel) = layer.served.geometry, _planned(layer, bar)
    assert kernel is not None
    requests = [
        Request(
            inputs=math.prod(shape),
            outputs=math.prod(geometry.output_shape(shape)),
            bound=layer.gain * bound,
            additions=kernel.additions(shape),
            columns=geometry.columns(shape),
        )
        for shape, bound in use.requests
    ]
    size = layer.link.key.public_key._scheme.ciphertext_bytes
    report = dataclasses.replace(
        report,
        additions=sum(request.additions for request in requests),
        input_shape=use.shape,
        output_shape=layer.geometry.output_shape(use.shape),
        rounds=len(requests),
        bytes_sent=size * sum(request.inputs for request in requests),
        bytes_received=size * sum(request.outputs for request in requests),
        error=None if use.closeness is None else min(use.closeness.error, 1.0),
    )
    return report, requests
