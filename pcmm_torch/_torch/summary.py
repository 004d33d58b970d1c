"""`summary`: a simulated forward pass that learns what the encrypted one would cost."""

import contextlib
import copy
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._bundle.manifest import COMPILING_COLUMNS
from .._client.layers import ClientLayer
from .._client.masking import calls_to_repay, cheapest_set_up
from .._client.product import Rehearsal, rehearsing
from .._elgamal.compact import POINT_BYTES
from .._io.plain import to_numpy
from .._io.terminal import ProgressBar
from .._model.accuracy import Closeness, Counting, Replay, Use
from .._model.client_weights import find_exposed
from .._model.estimate import Request, estimate
from .._model.report import (
    CompactCost,
    Holdings,
    LayerReport,
    Report,
    Totals,
    held_by_module,
    layer_report,
)
from .._plan.kernel import Kernel
from .sealed import SealedWeight
from .sites import joined
from .surgery import client_layers, plain_parts, plain_tensors, uncompiled


def _product(a: Tensor, b: Tensor) -> int:
    return a.numel() * (b.shape[-1] if b.dim() > 1 else 1)


def _convolution(result: Tensor, x: Tensor, weight: Tensor, *options: Any) -> int:
    transposed = options[4]
    return (x if transposed else result).numel() * math.prod(weight.shape[1:])


def _attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> int:
    return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrence(_: Any, x: Tensor, from_input: Tensor, from_state: Tensor, *options: Any) -> int:
    return math.prod(x.shape[:-1]) * (from_input.numel() + from_state.numel())


def _grouped(result: Tensor, a: Tensor, b: Tensor, *options: Any) -> int:
    """Each row of `a` meets one of the matrices in `b`, as a token meets one expert."""
    return result.numel() * a.shape[-1] if b.dim() == 3 else _product(a, b)


def _spread_weight(result: Tensor, *operands: Any) -> int:
    """A matrix product that is spelled as a multiplication by broadcasting, and then a sum."""
    sizes = [getattr(operand, "shape", torch.Size()).numel() for operand in operands]
    weights = (x for x in operands if isinstance(x, nn.Parameter) and x.squeeze().dim() > 1)
    return result.numel() if result.numel() > max(sizes) and any(True for _ in weights) else 0


# By the name of an ATen operator; each takes the operator's result, then its arguments.
_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), lambda _, a, b, *more: _product(a, b)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), lambda _, c, a, b: _product(a, b)),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **dict.fromkeys(("_int_mm", "_scaled_mm", "vdot"), lambda _, a, b, *more: _product(a, b)),
    "_grouped_mm": _grouped,
    "mul": _spread_weight,
    "mkldnn_rnn_layer": _recurrence,
    "_trilinear": lambda result, x, weight, *more: len(x) * weight.numel(),
}


_CORE = ("aten", "prim", "prims", "profiler")
# torch's other operators that may hide a product. Outside its core, any operator may.
_MAY_MULTIPLY = re.compile(
    r"mm$|mm_|mv$|mv_|matmul|(?<!bi)(?<!tri)linear(?![0-9]d)|conv(?!ert)|attention|transformer|rnn"
    r"|lstm|gru|dot|dist(?!rib)|einsum|addr|embedding_bag|solve"
)


class _NoFusedPaths(TorchFunctionMode):
    """Under any such mode torch's Transformer layers leave their fused path, which is opaque."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class PlainWork(TorchDispatchMode):
    """Adds up matrix products, convolutions, attention and recurrences, in this thread.

    `unknown` names the operators that may have done such work, and for which it has no formula.
    """

    def __init__(self) -> None:
        super().__init__()
        self.macs = 0
        self.unknown: set[str] = set()

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with _NoFusedPaths(), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        formula = _attention if _is_fused_attention(name) else _FORMULAS.get(name)
        # Under inference_mode, operators such as `linear` arrive whole.
        if formula is None and torch.is_inference_mode_enabled():
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if formula is not None:
            self.macs += formula(result, *args)
        elif func.namespace not in _CORE or _MAY_MULTIPLY.search(name):
            self.unknown.add(name if func.namespace == "aten" else f"{func.namespace}.{name}")
        return result


def _is_fused_attention(name: str) -> bool:
    return name.startswith("_scaled_dot_product_") and not name.endswith("_math")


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
        from .._onnx.run.client_weights import held_weights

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
