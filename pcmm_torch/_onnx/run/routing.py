"""Finds where the values of a model's inputs decide which layers it asks for, or for how much."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from onnx import GraphProto, NodeProto

from ..graphs import all_nodes, named, subgraphs, writes
from .calls import Call

_SELECTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")

_Fact = tuple[str, str]
"""The "values" or the "shape" of a name."""


def first_routed(graph: GraphProto, calls: Sequence[Call]) -> str | None:
    """A sentence on the first layer whose requests depend on more than the inputs' shapes."""
    nodes = list(all_nodes(graph.node))
    if not any(node.op_type in ("If", "Loop", *_SELECTING) for node in nodes):
        return None
    flows = [flow for node in nodes for flow in _flows(node)]
    flows += [(("shape", call.input), ("shape", call.output)) for call in calls]
    private = _reached((("values", value.name) for value in graph.input), flows)
    layers = {call.input: call.layers[0] for call in calls}
    for node in nodes:
        if any(("values", name) in private for name in _deciders(node)):
            for name in (n for inner in all_nodes([node]) for n in inner.output if n in layers):
                return (
                    f"the {node.op_type} node {named(node.name)} decides from the input "
                    f"{'whether' if node.op_type == 'If' else 'how often'} layer "
                    f"{named(layers[name])} is asked for"
                )
    for name in (name for name in layers if ("shape", name) in private):
        return f"the input's values decide how many rows layer {named(layers[name])} is asked for"
    return None


def _deciders(node: NodeProto) -> list[str]:
    if node.op_type == "Loop":
        return [*node.input[:2], *(v.name for body in subgraphs(node) for v in body.output[:1])]
    return list(node.input) if node.op_type == "If" else []


def _flows(node: NodeProto) -> Iterator[tuple[_Fact, _Fact]]:
    """Pairs of facts, of which the second may depend on the first. The node stands between."""
    if not (outputs := writes(node)):
        return
    values, shape = ("values", f"\0{outputs[0]}"), ("shape", f"\0{outputs[0]}")
    given = [*node.input, *(value.name for body in subgraphs(node) for value in body.output)]
    for name in outputs:
        yield from ((values, ("values", name)), (shape, ("shape", name)))
    if node.op_type in ("Shape", "Size"):
        yield from ((("shape", name), values) for name in given)
        return
    yield from ((("values", name), values) for name in given)
    yield from ((("shape", n), shape) for n in (given[:1] if "Scatter" in node.op_type else given))
    if node.op_type in _SELECTING:
        yield from ((("values", name), shape) for name in given[node.op_type == "Compress" :])
    for body in subgraphs(node):
        inner = [value.name for value in body.input]
        returned = zip(
            (value.name for value in body.output), inner[node.op_type == "Loop" :], strict=False
        )
        for source, target in (*zip(node.input, inner, strict=False), *returned):
            yield from (((kind, source), (kind, target)) for kind in ("values", "shape"))


def _reached(start: Iterable[_Fact], flows: Iterable[tuple[_Fact, _Fact]]) -> set[_Fact]:
    onward = defaultdict(list)
    for source, target in flows:
        onward[source].append(target)
    reached = set(pending := list(start))
    while pending:
        pending += (new := onward.pop(pending.pop(), []))
        reached.update(new)
    return reached
