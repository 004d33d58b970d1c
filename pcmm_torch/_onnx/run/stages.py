"""Runs a client half: onnxruntime goes as far as it can, then the calls that are ready are made."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper

from ..._client.product import rehearsal
from ..._errors import FormatError, UnsupportedError
from ..graphs import constant_names, in_order, named, needed, reads, writes
from ..runtime import make_model, open_session, reason, untyped
from .calls import Call, Step

Shape = Sequence[int]

# Multiply-accumulates, from the shapes of the two operands and of the result.
_WORK: dict[str, Callable[[Shape, Shape, Shape], int]] = {
    "Conv": lambda x, w, y: math.prod(y) * math.prod(w[1:]),
    "ConvTranspose": lambda x, w, y: math.prod(x) * math.prod(w[1:]),
    "Gemm": lambda a, b, y: math.prod(a) * y[1],
    "MatMul": lambda a, b, y: math.prod(y) * a[-1],
}
_WORK |= {"ConvInteger": _WORK["Conv"], "QLinearConv": _WORK["Conv"], "QGemm": _WORK["Gemm"]}
_WORK |= {"MatMulInteger": _WORK["MatMul"], "QLinearMatMul": _WORK["MatMul"]}


@dataclasses.dataclass
class _Stage:
    """The nodes that wait for the same number of rounds, and the calls that follow them."""

    nodes: list[NodeProto] = dataclasses.field(default_factory=list)
    calls: list[Call] = dataclasses.field(default_factory=list)
    inputs: list[str] = dataclasses.field(default_factory=list)
    outputs: list[str] = dataclasses.field(default_factory=list)
    spent: list[str] = dataclasses.field(default_factory=list)
    """The values that nothing later reads."""
    products: list[tuple[str, list[str]]] = dataclasses.field(default_factory=list)
    """For each product done in the clear, its operator and the outputs that hold its shapes."""
    session: Any = None


def _ends(step: NodeProto | Call) -> tuple[list[str], list[str]]:
    return ([step.input], [step.output]) if isinstance(step, Call) else (reads(step), writes(step))


class Stages:
    """A graph as a session for each stage. Nothing in it changes during a run."""

    def __init__(self, model: ModelProto, calls: Sequence[Call], results: Sequence[str]) -> None:
        graph, self._results = model.graph, results
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}
        stored = {tensor.name: tensor for tensor in graph.initializer}
        answers = {call.output for call in calls}
        types = {value.name: value.type for value in graph.input if value.name not in answers}
        steps = in_order([*graph.node, *calls], [*stored, *types], _ends)
        nodes = [step for step in steps if isinstance(step, NodeProto)]
        constants = constant_names(nodes, stored)
        fixed = [node for node in nodes if constants.issuperset(writes(node))]
        self._stages = _split(steps, dict.fromkeys(types, 0), constants, results)
        types |= dict.fromkeys(answers, helper.make_tensor_type_proto(TensorProto.DOUBLE, None))
        for stage in self._stages:
            if stage.outputs:
                self._open(stage, fixed, stored, types)

    def _open(
        self,
        stage: _Stage,
        fixed: Sequence[NodeProto],
        stored: Mapping[str, TensorProto],
        types: dict[str, TypeProto],
    ) -> None:
        """Each stage has its own copy of the constants that it reads. `types` gains its outputs."""
        nodes, used = needed([*fixed, *stage.nodes], stage.outputs)
        stage.inputs = [name for name in types if name in used and name not in stage.outputs]
        probes = _shape_probes(stage, nodes, used)
        outputs = untyped([*stage.outputs, *(probe.output[0] for probe in probes)])
        inputs = [helper.make_value_info(name, types[name]) for name in stage.inputs]
        tensors = (stored[name] for name in sorted(used & stored.keys()))
        model = make_model(self._opsets, [*nodes, *probes], inputs, outputs, tensors)
        stage.session = open_session(model)
        for output in stage.session.get_outputs()[: len(stage.outputs)]:
            if output.name not in stored and any(output.name in n.output for n in stage.nodes):
                types[output.name] = _parse_type(output.type)
        stage.nodes = []

    def run(self, values: dict[str, Any], products: Mapping[str, Step]) -> list[Any]:
        """The results for the inputs in `values`. `products` runs each call, by its output."""
        for stage in self._stages:
            if stage.session is not None:
                values |= _run_session(stage, values)
            for call in stage.calls:
                y = products[call.output](values[call.input])
                values[call.output] = np.asarray(y, order="C")
            for name in stage.spent:
                values.pop(name, None)
        return [values[name] for name in self._results]


def _split(
    steps: Sequence[NodeProto | Call],
    level: dict[str, int],
    constants: set[str],
    results: Sequence[str],
) -> list[_Stage]:
    """Put each step in the first stage that it can be in. `level` starts with the inputs."""
    stages: defaultdict[int, _Stage] = defaultdict(_Stage)
    computed = set(constants)  # the values that come out of a session
    last_read: dict[str, int] = {}
    passed_on = dict.fromkeys(results)
    for step in steps:
        inputs, outputs = _ends(step)
        if isinstance(step, NodeProto) and constants.issuperset(outputs):
            continue
        variables = [name for name in inputs if name not in constants]
        at = max((level[name] for name in variables), default=0)
        last_read |= {name: max(at, last_read.get(name, 0)) for name in variables}
        if isinstance(step, Call):
            stages[at].calls.append(step)
            level[step.output], passed_on[step.input] = at + 1, None
        else:
            stages[at].nodes.append(step)
            level |= dict.fromkeys(outputs, at)
            computed.update(outputs)
            passed_on |= dict.fromkeys(name for name in variables if level[name] < at)
    for name in passed_on:
        if name in computed:
            stages[level.get(name, 0)].outputs.append(name)
        elif name not in level:
            raise FormatError(f"the ONNX graph never defines its output {named(name)}.")
    for name, at in last_read.items():
        if name not in results:
            stages[at].spent.append(name)
    return [stages[at] for at in sorted(stages)]


def _shape_probes(stage: _Stage, nodes: Sequence[NodeProto], used: set[str]) -> list[NodeProto]:
    """Nodes that give the shapes in the stage's own products, for `summary` to count them."""
    probes: list[NodeProto] = []
    for node in nodes:
        second = 3 if node.op_type.startswith("Q") else 1
        if node.op_type in _WORK and len(node.input) > second and node.output:
            names = []
            for value in (node.input[0], node.input[second], node.output[0]):
                name = f"shape/{len(probes)}"
                while name in used:
                    name += "_"
                probes.append(helper.make_node("Shape", [value], [name]))
                names.append(name)
            stage.products.append((node.op_type, names))
    return probes


def _run_session(stage: _Stage, values: Mapping[str, Any]) -> dict[str, Any]:
    observer = rehearsal.get()
    probes = [name for _, names in stage.products for name in names] if observer else []
    names = [*stage.outputs, *probes]
    try:
        arrays = stage.session.run(names, {name: values[name] for name in stage.inputs})
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"the model cannot run on this input: {reason(error)}") from None
    found = dict(zip(names, arrays, strict=True))
    if observer:
        for operator, shapes in stage.products:
            observer.count_plain(_WORK[operator](*(found.pop(name).tolist() for name in shapes)))
    return found


def _parse_type(text: str) -> TypeProto:
    """From onnxruntime's spelling, such as `seq(tensor(float))`."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "tensor":
        return helper.make_tensor_type_proto(TensorProto.DataType.Value(inner.upper()), None)
    if kind == "seq":
        return helper.make_sequence_type_proto(_parse_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(_parse_type(inner))
    raise UnsupportedError(f"a value of type {named(text)} cannot pass an encrypted layer.")
