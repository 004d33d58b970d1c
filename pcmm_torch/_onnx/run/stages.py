"""Runs a client half: onnxruntime goes as far as it can, then the calls that are ready are made.

It also counts the work that stays in the clear, for `summary`.
"""

import copy
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from ..._client.product import Rehearsal, rehearsal
from ..._errors import FormatError
from ..._io.record import REMEDY
from ..graphs import (
    MICROSOFT,
    MULTIPLYING,
    all_nodes,
    attributes,
    constant_names,
    in_order,
    named,
    needed,
    operator_of,
    reads,
    subgraphs,
    writes,
)
from ..growth import within_limits
from ..runtime import (
    Opsets,
    make_model,
    open_session,
    parse_type,
    private_reason,
    run_interruptibly,
    untyped,
)
from .calls import CONTROLS, Call, Control, Step
from .client_weights import is_finisher

Shape = Sequence[int]
Formula = Callable[[Mapping[str, Any], Sequence[Shape], Shape], int | None]
"""The multiplications of a node, from its attributes, its inputs' shapes and its output's."""

_AMERICAN = ("", "en_US", "en-US", "en_US.UTF-8", "en_US.utf8")


def _matmul(options: Mapping[str, Any], inputs: Sequence[Shape], y: Shape) -> int | None:
    if options.get("transBatchA"):
        return None
    return math.prod(y) * inputs[0][-2 if options.get("transA") and len(inputs[0]) > 1 else -1]


def _convolution(filters: int) -> Formula:
    return lambda _, inputs, y: math.prod(y) * math.prod(inputs[filters][1:])


def _einsum(options: Mapping[str, Any], inputs: Sequence[Shape], y: Shape) -> int | None:
    """Each output sums over the letters that the two operands share and the result lacks."""
    if len(inputs) != 2:
        return 0 if len(inputs) < 2 else None  # which depends on the order of contraction
    terms, arrow, result = options["equation"].replace(" ", "").partition("->")
    first, second = map(_letter_sizes, terms.split(","), inputs)
    summed = first.keys() & second.keys() - set(result if arrow else "")
    return math.prod(y) * math.prod(max(first[letter], second[letter]) for letter in summed)


def _letter_sizes(term: str, shape: Shape) -> dict[str, int]:
    head, _, tail = term.partition("...")
    return dict(zip(head, shape, strict=False)) | dict(zip(tail[::-1], shape[::-1], strict=False))


def _attention(_: Mapping[str, Any], inputs: Sequence[Shape], y: Shape) -> int:
    past = inputs[4][-2] if len(inputs) > 4 and inputs[4] else 0
    return (math.prod(inputs[0]) + math.prod(y)) * (inputs[1][-2] + past)


_OWN_PRODUCTS = "DynamicQuantizeMatMul FusedGemm FusedMatMul MatMulBnb4 MatMulInteger16 QGemm"
_OWN_PRODUCTS += " MatMulIntegerToFloat MatMulNBits TransposeMatMul"
FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"), _matmul),
    **{f"{MICROSOFT}.{name}": _matmul for name in _OWN_PRODUCTS.split()},
    **dict.fromkeys(("Conv", "ConvInteger", f"{MICROSOFT}.FusedConv"), _convolution(1)),
    **dict.fromkeys(("QLinearConv", f"{MICROSOFT}.QLinearConv"), _convolution(3)),
    "ConvTranspose": lambda _, inputs, y: math.prod(inputs[0]) * math.prod(inputs[1][1:]),
    "Einsum": _einsum,
    "Attention": _attention,
}


class Work:
    """The session must have the nodes `probes`, whose outputs are the shapes in its products."""

    def __init__(self, nodes: Sequence[NodeProto], taken: Container[str]) -> None:
        self._products: list[tuple[str, Formula, dict[str, Any], list[str]]] = []
        self._unknown: list[str] = []
        self._shapes: dict[str, str] = {}  # the output that holds each value's shape
        for node in nodes:
            if (formula := FORMULAS.get(operator_of(node))) and node.output:
                values = [*node.input, node.output[0]]
                self._products.append((node.op_type, formula, attributes(node), values))
                for value in filter(None, values):
                    name = f"shape/{len(self._shapes)}"
                    while name in taken:
                        name += "_"
                    self._shapes.setdefault(value, name)
            elif not is_finisher(node) and any(
                operator_of(inner) in MULTIPLYING for inner in all_nodes([node])
            ):
                self._unknown.append(node.op_type)

    def probes(self) -> list[NodeProto]:
        return [helper.make_node("Shape", [value], [name]) for value, name in self._shapes.items()]

    def outputs(self) -> list[str]:
        return list(self._shapes.values())

    def report(self, observer: Rehearsal, results: Sequence[Any]) -> None:
        """`results` are those of `outputs` in one run."""
        shapes = {value: size.tolist() for value, size in zip(self._shapes, results, strict=True)}
        for kind in self._unknown:
            observer.count_unknown(kind)
        for kind, formula, options, values in self._products:
            *inputs, y = (shapes.get(value, []) for value in values)
            if (macs := formula(options, inputs, y)) is None:
                observer.count_unknown(kind)
            else:
                observer.count_plain(macs)


class _Stop(NamedTuple):
    """What no session can run: a call, or a node that has calls in its subgraphs."""

    inputs: list[str]
    outputs: list[str]
    node: NodeProto | None = None


class _Scope(NamedTuple):
    """What a graph is given by those around it. `fixed` are the nodes that compute constants."""

    opsets: Opsets
    calls: Sequence[Call]
    stored: Mapping[str, TensorProto]
    fixed: Sequence[NodeProto]


@dataclasses.dataclass
class _Stage:
    """The nodes that wait for the same number of stops, and the stops that follow them."""

    nodes: list[NodeProto] = dataclasses.field(default_factory=list)
    stops: list[_Stop] = dataclasses.field(default_factory=list)
    outputs: list[str] = dataclasses.field(default_factory=list)
    spent: list[str] = dataclasses.field(default_factory=list)
    """The values that nothing later reads."""


class _Session:
    """The nodes of one stage, with a copy of their own of the constants that they read."""

    def __init__(self, stage: _Stage, scope: _Scope, types: Mapping[str, TypeProto]) -> None:
        nodes, used = needed([*scope.fixed, *stage.nodes], stage.outputs)
        made = {name for node in nodes for name in node.output}
        self._inputs = sorted(used - made - scope.stored.keys())
        self._outputs, self._work = stage.outputs, Work(nodes, used | made)
        model = make_model(
            scope.opsets,
            [*nodes, *self._work.probes()],
            [helper.make_value_info(name, types[name]) for name in self._inputs],
            untyped([*stage.outputs, *self._work.outputs()]),
            (scope.stored[name] for name in sorted(used & scope.stored.keys())),
        )
        loops = [node for node in all_nodes(model.graph.node) if node.op_type in ("Loop", "Scan")]
        for body in (body for node in loops for body in subgraphs(node) if not body.node):
            # onnxruntime looks for an interruption only before it runs a node.
            body.node.append(helper.make_node("Identity", [body.input[0].name], ["pcmm/idle"]))
        for node in all_nodes(model.graph.node):
            if node.op_type == "StringNormalizer":
                _use_common_locale(node)
        self._session = open_session(model)
        self._run = self._session.run
        if loops:
            self._run = functools.partial(run_interruptibly, self._session)

    def types(self) -> dict[str, str]:
        outputs = self._session.get_outputs()[: len(self._outputs)]
        return {output.name: output.type for output in outputs}

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        observer = rehearsal.get()
        names = [*self._outputs, *self._work.outputs()] if observer else self._outputs
        try:
            arrays = self._run(names, {name: values[name] for name in self._inputs})
        except MemoryError:
            raise
        except Exception as error:
            cause = private_reason(error)
            raise ValueError(f"the model cannot run on this input: {cause}") from None
        if observer:
            self._work.report(observer, arrays[len(self._outputs) :])
        return dict(zip(self._outputs, arrays, strict=False))


def _use_common_locale(node: NodeProto) -> None:
    """onnxruntime's default is American, which few machines have. Both change case alike."""
    if attributes(node).get("locale", "") in _AMERICAN:
        others = [item for item in node.attribute if item.name != "locale"]
        del node.attribute[:]
        node.attribute.extend([*others, helper.make_attribute("locale", "C.UTF-8")])


class Stages:
    """A graph as a session for each stage. Nothing in it changes during a run.

    `levels` has the first stage that can read each value that is not a constant.
    """

    def __init__(
        self,
        graph: GraphProto,
        given: Mapping[str, TypeProto],
        results: Sequence[str],
        calls: Sequence[Call],
        around: _Scope,
    ) -> None:
        """`given` has the types of the values that `run` gets, and `calls` are the graph's own."""
        stored = {**around.stored, **{tensor.name: tensor for tensor in graph.initializer}}
        outer = constant_names(around.fixed, stored)
        own = [_step(node, around.calls) for node in graph.node]
        own += [_Stop([call.input], [call.output]) for call in calls]
        steps = in_order(own, [*outer, *given], _ends)
        nodes = [step for step in steps if isinstance(step, NodeProto)]
        constants = constant_names(nodes, outer)
        fixed = [node for node in nodes if constants.issuperset(writes(node))]
        scope = around._replace(stored=stored, fixed=[*around.fixed, *fixed])

        types = _Types(given)
        self._results, self._controls = results, dict[str, Control]()
        self._stages: list[tuple[_Session | None, _Stage]] = []
        self.levels = dict.fromkeys(given, 0)
        for stage in _split(steps, self.levels, constants, results):
            session = _Session(stage, scope, types) if stage.outputs else None
            types.spelt |= session.types() if session else {}
            for stop in stage.stops:
                types |= self._open_stop(stop, scope, types, constants)
            stops = [stop._replace(node=None) for stop in stage.stops]
            self._stages.append((session, _Stage(stops=stops, spent=stage.spent)))
        self._types = types

    @classmethod
    def of(cls, model: ModelProto, calls: Sequence[Call], results: Sequence[str]) -> Self:
        return within_limits(cls.unchecked, model, calls, results)

    @classmethod
    def unchecked(cls, model: ModelProto, calls: Sequence[Call], results: Sequence[str]) -> Self:
        graph, answers = model.graph, {call.output for call in calls}
        # Copies, since a part of a message keeps all of it in memory.
        given = {v.name: copy.deepcopy(v.type) for v in graph.input if v.name not in answers}
        opsets = {opset.domain: opset.version for opset in model.opset_import}
        inner = {name for node in graph.node for name in _defined_inside(node)}
        nested = [call for call in calls if call.input in inner]
        own = [call for call in calls if call.input not in inner]
        return cls(graph, given, results, own, _Scope(opsets, nested, {}, []))

    @property
    def result_types(self) -> list[TypeProto]:
        return [self._types[name] for name in self._results]

    def _open_stop(
        self, stop: _Stop, scope: _Scope, types: Mapping[str, TypeProto], constants: Collection[str]
    ) -> dict[str, TypeProto]:
        """Returns the types of its outputs."""
        if stop.node is None:
            return {stop.outputs[0]: helper.make_tensor_type_proto(TensorProto.DOUBLE, None)}
        outer = {name: types[name] for name in stop.inputs if name not in constants}

        def open_body(graph: GraphProto, inputs: Sequence[TypeProto]) -> Stages:
            own = dict(zip((value.name for value in graph.input), inputs, strict=True))
            made = {name for node in graph.node for name in node.output}
            calls = [call for call in scope.calls if call.input in made]
            return Stages(graph, outer | own, [value.name for value in graph.output], calls, scope)

        control = CONTROLS[stop.node.op_type](stop.node, types, open_body)
        self._controls[stop.outputs[0]] = control
        return dict(zip(control.outputs, control.types, strict=False))

    def run(self, values: dict[str, Any], products: Mapping[str, Step]) -> list[Any]:
        """The results for the inputs in `values`. `products` runs each call, by its output."""
        for session, stage in self._stages:
            if session is not None:
                values |= session.run(values)
            for inputs, (output, *_), _ in stage.stops:
                if (control := self._controls.get(output)) is None:
                    values[output] = np.asarray(products[output](values[inputs[0]]), order="C")
                else:
                    results = control.run({name: values[name] for name in inputs}, products)
                    values |= zip(control.outputs, results, strict=False)
            for name in stage.spent:
                values.pop(name, None)
        return [values[name] for name in self._results]


class _Types(dict[str, TypeProto]):
    """onnxruntime's types are parsed when first needed, as a final result may have any."""

    def __init__(self, known: Mapping[str, TypeProto]) -> None:
        super().__init__(known)
        self.spelt: dict[str, str] = {}

    def __missing__(self, name: str) -> TypeProto:
        return parse_type(self.spelt[name])


def _defined_inside(node: NodeProto) -> set[str]:
    inner = all_nodes(each for graph in subgraphs(node) for each in graph.node)
    return {name for each in inner for name in each.output}


def _step(node: NodeProto, nested: Sequence[Call]) -> NodeProto | _Stop:
    inside = _defined_inside(node)
    if not inside or not (answers := {call.output for call in nested if call.input in inside}):
        return node
    if node.op_type not in CONTROLS or not writes(node):
        raise FormatError(f"the client half has a call inside {named(node.op_type)}. {REMEDY}")
    return _Stop([n for n in dict.fromkeys(reads(node)) if n not in answers], writes(node), node)


def _ends(step: NodeProto | _Stop) -> tuple[list[str], list[str]]:
    return (step.inputs, step.outputs) if isinstance(step, _Stop) else (reads(step), writes(step))


def _split(
    steps: Sequence[NodeProto | _Stop],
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
        if isinstance(step, _Stop):
            if step.node is not None:  # its subgraphs compute their constants for themselves
                direct = [name for name in step.node.input if name in constants]
                step = step._replace(inputs=[*variables, *direct])
            stages[at].stops.append(step)
            level |= dict.fromkeys(outputs, at + 1)
            passed_on |= dict.fromkeys(step.inputs)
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
