"""Reads an ONNX model into one plain form: flat, ordered and named, with all its data in memory."""

import dataclasses
import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import (
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    external_data_helper,
    inliner,
    numpy_helper,
    shape_inference,
    version_converter,
)

from ..._errors import FormatError, UnsupportedError
from ..._io.atomic import StrPath
from ..._io.limits import check_limit, read_file
from ..graphs import MICROSOFT, ML, all_nodes, in_order, named, needed, reads, writes
from ..protos import parse_model, to_array
from ..runtime import (
    OLDEST_OPSET,
    Opsets,
    external_tensors,
    first_custom,
    make_model,
    newest_opset,
    reason,
)

_SHAPE_ENTRIES = 64  # tensors up to this size may hold a shape, which inference needs to see


@dataclasses.dataclass
class Source:
    """A graph with no dead nodes and no functions. Every node has a name of its own."""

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
        model, folder = ModelProto(), None
        model.CopyFrom(given)
    else:
        model = parse_model(read_file(given), repr(os.fspath(given)))
        folder = Path(given).parent.resolve()
    for part in (*model.opset_import, *all_nodes(model.graph.node)):
        if part.domain == "ai.onnx":
            part.domain = ""
    # Both steps copy the model, so they come before its external data is in it.
    model = _at_usable_opset(_inlined(model))
    for tensor in external_tensors(model):
        _load_external(tensor, folder)
    source = _flatten(model)
    if custom := first_custom(source.nodes):
        raise UnsupportedError(
            f"the model has the custom operator {custom}, and a client runs standard ones only. "
            "Export it from its framework again, with no optimiser or extension."
        )
    source.types = infer_types(source)
    return source


def _load_external(tensor: TensorProto, folder: Path | None) -> None:
    if not external_data_helper.uses_external_data(tensor):
        del tensor.external_data[:]
        return
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    subject = f"the tensor {named(tensor.name)} has its data in {named(location)}"
    if folder is None:
        raise FormatError(f"{subject}, which is not loaded. Give the path of the .onnx file.")
    try:
        path = Path(os.path.realpath(folder / location))
        inside, size = path.is_relative_to(folder), None
        if inside and path.is_file():
            size = path.stat().st_size
    except (OSError, TypeError, ValueError):
        raise FormatError(f"{subject}, which is not a usable path.") from None
    if not inside:
        raise FormatError(f"{subject}, outside the model's folder. Keep it beside the .onnx file.")
    if size is None:
        raise FormatError(f"{subject}, which is missing. Copy it beside the .onnx file.")
    check_limit("max_file_bytes", size, f"{named(location)} has {size} bytes")
    try:
        external_data_helper.load_external_data_for_tensor(tensor, os.fspath(folder))
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise FormatError(f"{subject}, which cannot be read: {reason(error)}") from None
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def _inlined(model: ModelProto) -> ModelProto:
    if not model.functions:
        return model
    known = {opset.domain for opset in model.opset_import}
    theirs = {o.domain: o for function in model.functions for o in function.opset_import}
    model.opset_import.extend(opset for domain, opset in theirs.items() if domain not in known)
    try:
        return inliner.inline_local_functions(model, convert_version=True)
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise UnsupportedError(
            f"the model's functions cannot be inlined: {reason(error)}"
        ) from None


def _at_usable_opset(model: ModelProto) -> ModelProto:
    """The model at the nearest opset that onnxruntime runs."""
    if not any(opset.domain == "" for opset in model.opset_import):
        model.opset_import.add(domain="", version=OLDEST_OPSET)
    opset = next(opset for opset in model.opset_import if opset.domain == "")
    version = opset.version
    if version > defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model has opset {version}, and onnx {onnx.__version__} knows up to "
            f"{defs.onnx_opset_version()}. Upgrade onnx, or export at an earlier opset."
        )
    target = min(max(version, OLDEST_OPSET), newest_opset())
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
    graph = model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    initializers |= {sparse.values.name: _dense(sparse) for sparse in graph.sparse_initializer}
    nodes, taken = [], set()
    for index, node in enumerate(graph.node):
        stored = node.op_type == "Constant" and not node.domain and len(node.attribute) == 1
        if stored and node.attribute[0].HasField("t") and len(node.output) == 1:
            initializers[node.output[0]] = node.attribute[0].t
            node.attribute[0].t.name = node.output[0]
            continue
        name = node.name if node.name and isinstance(node.name, str) else f"{node.op_type}_{index}"
        while name in taken:
            name += f"_{index}"
        taken.add(name)
        node.name = name
        nodes.append(node)
    for node in all_nodes(
        nodes
    ):  # exporters leave stack traces here, which a client should not get
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    inputs = [value for value in graph.input if value.name not in initializers]
    given = [*initializers, *(value.name for value in inputs)]
    nodes = in_order(nodes, given, lambda node: (reads(node), writes(node)))
    nodes, used = needed(nodes, [value.name for value in graph.output])
    if undefined := used.difference(given, *map(writes, nodes)):
        raise FormatError(f"the ONNX graph never defines its output {named(undefined.pop())}.")
    domains = {"", *(node.domain for node in all_nodes(nodes))} & {"", ML, MICROSOFT}
    opsets = {o.domain: o.version for o in model.opset_import if o.domain in domains}
    initializers = {name: tensor for name, tensor in initializers.items() if name in used}
    return Source(opsets, nodes, initializers, inputs, list(graph.output))


def _dense(sparse: SparseTensorProto) -> TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    check_limit("max_elements", math.prod(shape), f"the tensor {named(name)} has shape {shape}")
    values, indices = to_array(sparse.values), to_array(sparse.indices)
    try:
        dense = np.zeros(shape, values.dtype)
        places = tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, shape)
        dense[places] = values
    except (IndexError, TypeError, ValueError):
        raise FormatError(f"the sparse tensor {named(name)} does not fit its shape.") from None
    return numpy_helper.from_array(dense, name)


def infer_types(source: Source) -> dict[str, TypeProto]:
    """What onnx can infer of each value, from a copy of the graph that has no weights."""
    tensors = source.initializers.values()
    small = [tensor for tensor in tensors if math.prod(tensor.dims) <= _SHAPE_ENTRIES]
    declared = [onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors]
    model = make_model(source.opsets, source.nodes, [*source.inputs, *declared], [], small)
    try:
        inferred = shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise FormatError(f"the ONNX graph is not valid: {reason(error)}") from None
    return {value.name: value.type for value in (*inferred, *source.inputs, *declared)}
