"""Reads an ONNX model into one plain form: flat, ordered and named, with all its data in memory."""

import dataclasses
import math
import os
from pathlib import Path

import onnx
from onnx import (
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    shape_inference,
    version_converter,
)

from ..._errors import FormatError, UnsupportedError
from ..._io.atomic import StrPath
from ..._io.limits import read_file
from ..graphs import MICROSOFT, ML, all_nodes, named, pruned, subgraphs, writes
from ..operators import OPSET_OF_SCAN, RECURRENT, first_custom, operator_of
from ..protos import parse_model
from ..run.client_half import is_client_half
from ..runtime import OLDEST_OPSET, Opsets, make_model, newest_opset, reason
from .external import load_external
from .functions import inlined
from .scopes import Scopes

SHAPE_ENTRIES = 64
"""Tensors up to this size may hold a shape, which inference needs to see."""

_MOST_TRACED = 1024


@dataclasses.dataclass
class Source:
    """A graph with no dead nodes and no functions.

    Every node and value has a name of its own, in subgraphs too, and no subgraph stores a tensor.
    """

    opsets: Opsets
    nodes: list[NodeProto]
    initializers: dict[str, TensorProto]
    inputs: list[ValueInfoProto]
    outputs: list[ValueInfoProto]
    types: dict[str, TypeProto] = dataclasses.field(default_factory=dict)

    def element_type(self, name: str) -> int:
        """The value's `TensorProto.DataType`, which is 0 if it is not known."""
        return self.types[name].tensor_type.elem_type if name in self.types else 0

    def shape(self, name: str) -> list[int | None] | None:
        if name not in self.types or not self.types[name].tensor_type.HasField("shape"):
            return None
        return [size.dim_value or None for size in self.types[name].tensor_type.shape.dim]


def read_source(given: ModelProto | StrPath) -> Source:
    if isinstance(given, ModelProto):
        model, path = ModelProto(), None
        model.CopyFrom(given)
    else:
        model, path = parse_model(read_file(given), repr(os.fspath(given))), Path(given)
    if is_client_half(model):
        raise ValueError(
            "nothing to encrypt: this is the client half of a bundle, whose layers are encrypted "
            "already. Give the model that the bundle was made from."
        )
    for part in (*model.opset_import, *all_nodes(model.graph.node)):
        if part.domain == "ai.onnx":
            part.domain = ""
    # Both steps copy the model, so they come before its external data is in it.
    model = _at_usable_opset(inlined(model))
    load_external(model, path)
    source = _flatten(model)
    if custom := first_custom(source.nodes):
        laid_out = custom.startswith(f"'{MICROSOFT}.nchwc.")
        raise UnsupportedError(
            f"the model has the custom operator {custom}, "
            + (
                "whose weights onnxruntime laid out for one processor. Give the model from before "
                "that, or one saved at the level ORT_ENABLE_EXTENDED."
                if laid_out
                else "which a client does not run. Export the model from its framework again, with "
                "no extension."
            )
        )
    source.types = infer_types(source)
    return source


def _at_usable_opset(model: ModelProto) -> ModelProto:
    """The model at the nearest opset that onnxruntime runs, and that has all that export writes."""
    if not any(opset.domain == "" for opset in model.opset_import):
        model.opset_import.add(domain="", version=OLDEST_OPSET)
    opset = next(opset for opset in model.opset_import if opset.domain == "")
    version = opset.version
    if version > defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model has opset {version}, and onnx {onnx.__version__} knows up to "
            f"{defs.onnx_opset_version()}. Upgrade onnx, or export at an earlier opset."
        )
    recurs = any(operator_of(node) in RECURRENT for node in all_nodes(model.graph.node))
    target = min(max(version, OPSET_OF_SCAN if recurs else OLDEST_OPSET), newest_opset())
    if target == version:
        return model
    low, high = sorted((version, target))
    revised = {
        schema.name
        for schema in defs.get_all_schemas_with_history()
        if schema.domain == "" and low < schema.since_version <= high
    }
    if version > target:
        revised.discard("Gemm")  # opset 29 only allows it more axes, which a call takes too
    if not any(node.op_type in revised for node in all_nodes(model.graph.node)):
        opset.version = target
        return model
    try:
        return version_converter.convert_version(model, target)
    except (RuntimeError, ValueError, version_converter.ConvertError) as error:
        raise UnsupportedError(
            f"the model has opset {version}, and cannot be brought to {target} for onnxruntime "
            f"({reason(error)}). Export it at an opset from {OLDEST_OPSET} to {newest_opset()}."
        ) from None


def _flatten(model: ModelProto) -> Source:
    graph, scopes = model.graph, Scopes()
    nodes, used = pruned(scopes.take(graph), [value.name for value in graph.output])
    inputs = [value for value in graph.input if value.name not in scopes.initializers]
    given = [*scopes.initializers, *(value.name for value in inputs)]
    if undefined := used.difference(given, *map(writes, nodes)):
        raise FormatError(f"the ONNX graph never defines its output {named(undefined.pop())}.")
    domains = {"", *(node.domain for node in all_nodes(nodes))} & {"", ML, MICROSOFT}
    opsets = {o.domain: o.version for o in model.opset_import if o.domain in domains}
    initializers = {name: tensor for name, tensor in scopes.initializers.items() if name in used}
    return Source(opsets, nodes, initializers, inputs, list(graph.output))


def infer_types(source: Source) -> dict[str, TypeProto]:
    """What onnx can infer of each value, from a copy of the graph that has no weights."""
    tensors = source.initializers.values()
    small = {t.name: t for t in tensors if math.prod(t.dims) <= SHAPE_ENTRIES}
    declared = [onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors]
    model = make_model(source.opsets, source.nodes, [*source.inputs, *declared], [], small.values())
    for graph in [graph for node in all_nodes(model.graph.node) for graph in subgraphs(node)]:
        read = {
            name for node in graph.node for name in node.input
        }  # it sees no outer tensor's data
        graph.initializer.extend(small[name] for name in read & small.keys())
    try:
        inferred = shape_inference.infer_shapes(model, data_prop=_has_short_shapes(source)).graph
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise FormatError(f"the ONNX graph is not valid: {reason(error)}") from None
    inner = (graph for node in all_nodes(inferred.node) for graph in subgraphs(node))
    nested = [value for g in inner for value in (*g.value_info, *g.input, *g.output)]
    return {v.name: v.type for v in (*nested, *inferred.value_info, *source.inputs, *declared)}


def _has_short_shapes(source: Source) -> bool:
    """Whether inference can afford to follow the lists of sizes, which each `Concat` may double."""
    joined = dict.fromkeys(source.initializers, 1)  # the most lists that went into each value
    for node in all_nodes(source.nodes):
        if node.op_type in ("Constant", "Shape", "Size"):
            joined |= dict.fromkeys(node.output, 1)
        elif all(name in joined for name in node.input if name):
            counts = [joined.get(name, 1) for name in node.input]
            count = sum(counts) if node.op_type == "Concat" else max(counts, default=1)
            joined |= dict.fromkeys(node.output, count)
    return max(joined.values(), default=0) <= _MOST_TRACED
