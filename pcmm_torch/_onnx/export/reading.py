"""Reads an ONNX model into one plain form: flat, ordered and named, with all its data in memory.

Functions are inlined, subgraphs share one name space, and no file is read but the model's own.
"""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    external_data_helper,
    helper,
    inliner,
    numpy_helper,
    shape_inference,
    version_converter,
)

from ..._errors import FormatError, UnsupportedError
from ..._io.files import StrPath
from ..._io.limits import LimitError, check_limit, read_file
from ..graphs import (
    MICROSOFT,
    ML,
    OPSET_OF_SCAN,
    RECURRENT,
    all_nodes,
    first_custom,
    in_order,
    named,
    operator_of,
    pruned,
    reads,
    subgraphs,
    writes,
)
from ..growth import check_growth, within_limits
from ..run.client_half import is_client_half
from ..runtime import (
    OLDEST_OPSET,
    Opsets,
    external_tensors,
    make_model,
    newest_opset,
    parse_model,
    reason,
    to_array,
)

SHAPE_ENTRIES = 64
"""Tensors up to this size may hold a shape, which inference needs to see."""

_MOST_LINKS = 40  # as Linux has it
_WIDEST_ELEMENT = 16
_DEEPEST = 100  # functions within functions
_SPARSEST = 1000  # the places to each stored value, in the sparsest weights that are meant

_Key = tuple[str, str, str]


def load_external(model: ModelProto, path: Path | None) -> None:
    """`path` is that of the model's own file, if it has one."""
    total = 0
    for tensor in external_tensors(model):
        if external_data_helper.uses_external_data(tensor):
            entries = {entry.key: entry.value for entry in tensor.external_data}
            location = entries.get("location", "")
            subject = f"the tensor {named(tensor.name)} has its data in {named(location)}"
            file = _find(path, location, subject)
            try:
                offset, size = int(entries.get("offset", 0)), file.stat().st_size
                length = int(entries.get("length", 0)) or size - offset
                if not 0 <= offset <= offset + length <= size:
                    raise ValueError(f"it has {size} bytes, not {length} from byte {offset} on")
                total += (length := min(length, math.prod(tensor.dims) * _WIDEST_ELEMENT))
            except (OSError, ValueError) as error:
                raise FormatError(f"{subject}, which cannot be read: {reason(error)}") from None
            check_limit("max_file_bytes", total, f"the model has at least {total} bytes of weights")
            with file.open("rb") as stream:
                stream.seek(offset)
                tensor.raw_data = stream.read(max(length, 0))
            tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]


def _stations(path: Path) -> Iterator[Path]:
    """The path and each one that its links lead on to, with their folders resolved."""
    for _ in range(_MOST_LINKS):
        yield (path := Path(os.path.realpath(path.parent), path.name))
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()


def _find(model: Path | None, location: str, subject: str) -> Path:
    """The data lies in the model's folder, or where the model's own links lead.

    In Hugging Face's cache both files are links into a folder of blobs, and a blob may be a link
    in its turn. A model's author can ship a link, but cannot put the model itself beside a file
    of the user's.
    """
    if model is None:
        raise FormatError(f"{subject}, which is not loaded. Give the path of the .onnx file.")
    try:
        own, *linked = (station.parent for station in _stations(model))
        folder = next((f for f in (own, *linked) if os.path.lexists(f / location)), own)
        first, *onward = _stations(folder / location)
        real = Path(os.path.realpath(first))
        inside = first.is_relative_to(folder) and (
            real.is_relative_to(folder)
            or real.parent in linked
            or (any(s.parent in linked for s in onward) and _is_shared_blob(real, linked))
        )
        if inside and real.is_file():
            return real
    except (OSError, TypeError, ValueError):
        raise FormatError(f"{subject}, which is not a usable path.") from None
    if not inside:
        raise FormatError(f"{subject}, outside the model's folder. Keep it beside the .onnx file.")
    raise FormatError(f"{subject}, which is missing. Copy it beside the .onnx file.")


def _is_shared_blob(file: Path, linked: list[Path]) -> bool:
    """Whether the file is in the store that all the repositories of the model's cache share."""
    store = file.parent.parent
    marked = (store / ".huggingface-shared-blobs").is_file()
    return marked and any(folder.parent.parent == store.parent for folder in linked)


def inlined(model: ModelProto) -> ModelProto:
    if not model.functions:
        return model
    known = {opset.domain for opset in model.opset_import}
    theirs = {o.domain: o for function in model.functions for o in function.opset_import}
    model.opset_import.extend(opset for domain, opset in theirs.items() if domain not in known)
    versions = {(o.domain, o.version) for o in model.opset_import}
    converts = any(
        (opset.domain, opset.version) not in versions
        for function in model.functions
        for opset in function.opset_import
    )
    try:
        _Defaults(model).fill(model.graph.node, 0)
        # Converting a function infers its shapes, which no walk over the graph alone can bound.
        return within_limits(inliner.inline_local_functions, model, True, is_doubtful=converts)
    except LimitError:
        raise
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise UnsupportedError(
            f"the model's functions cannot be inlined: {reason(error)}"
        ) from None


class _Defaults:
    """Writes each function's default attributes into its calls, since onnx's inliner drops them.

    A function may pass on an attribute that it was not given, and then the default of the one that
    it calls applies. So it gets a copy for each set of attributes with which it is called.
    """

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._copies: dict[tuple[_Key, frozenset[str]], tuple[str, int]] = {}
        self._stored = model.ByteSize()

    def fill(self, nodes: Iterable[NodeProto], depth: int) -> int:
        """Returns the bytes that inlining will add to `nodes`."""
        if depth > _DEEPEST:
            raise ValueError("they call each other without end")
        added = 0
        for node in all_nodes(nodes):
            if function := self._functions.get(key := (node.domain, node.op_type, node.overload)):
                given = {item.name for item in node.attribute}
                node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
                form = key, frozenset(item.name for item in node.attribute)
                if form not in self._copies:
                    self._copies[form] = self._copy(function, form[1], depth)
                node.overload, size = self._copies[form]
                added += size
        check_growth(added - self._stored, "inlining its functions")
        return added

    def _copy(self, function: FunctionProto, given: frozenset[str], depth: int) -> tuple[str, int]:
        """Its overload, and its bytes once the functions that it calls are inlined."""
        copy = self._model.functions.add()
        copy.CopyFrom(function)
        copy.overload = f"pcmm/{len(self._model.functions)}"
        for node in all_nodes(copy.node):
            for index in reversed(range(len(node.attribute))):
                if node.attribute[index].ref_attr_name not in ("", *given):
                    del node.attribute[index]
        return copy.overload, function.ByteSize() + self.fill(copy.node, depth + 1)


class Scopes:
    """Every node and value gets a name of its own. The outermost graph's values keep theirs."""

    def __init__(self) -> None:
        self.initializers: dict[str, TensorProto] = {}
        self._values: set[str] = set()
        self._nodes: set[str] = set()
        self._zeros = 0

    def take(self, graph: GraphProto) -> list[NodeProto]:
        """The outermost graph's nodes, in order."""
        self._values.update(_defined(graph))
        return self._flat(graph, {}, ())

    def _flat(
        self, graph: GraphProto, renamed: Mapping[str, str], outer: Iterable[str]
    ) -> list[NodeProto]:
        tensors = [*graph.initializer, *map(self._dense, graph.sparse_initializer)]
        for tensor in tensors:
            tensor.name = renamed.get(tensor.name, tensor.name)
        nodes = []
        for index, node in enumerate(graph.node):
            for names in (node.input, node.output):
                if not renamed.keys().isdisjoint(names):
                    names[:] = [renamed.get(name, name) for name in names]
            if (tensor := self._stored_in(node)) is not None:
                tensor.name = node.output[0]
                tensors.append(tensor)
                continue
            name = node.name if isinstance(node.name, str) else ""
            node.name = _unused(name or f"{node.op_type}_{index}", f"_{index}", self._nodes)
            node.ClearField("doc_string")  # exporters leave stack traces here
            node.ClearField("metadata_props")
            nodes.append(node)
        self.initializers |= {tensor.name: tensor for tensor in tensors}
        given = {*outer, *(t.name for t in tensors)}
        given.update(renamed.get(value.name, value.name) for value in graph.input)
        visible = given.union(*map(writes, nodes))
        for node in nodes:
            for inner in subgraphs(node):
                given |= self._lift(inner, renamed, visible)
        return in_order(nodes, given, lambda node: (reads(node), writes(node)))

    def _lift(self, graph: GraphProto, outer: Mapping[str, str], visible: set[str]) -> set[str]:
        """Rewrite a subgraph in place, and return the names of the tensors that it held."""
        suffix, before = f"_{len(self._values)}", len(self.initializers)
        renamed = {**outer, **{n: _unused(n, suffix, self._values) for n in _defined(graph)}}
        nodes = self._flat(graph, renamed, visible)
        made = {name for node in nodes for name in node.output}
        for value in (*graph.input, *graph.output):
            value.name = renamed.get(value.name, value.name)
        for value in graph.output:
            if value.name not in made:  # onnxruntime wants a subgraph to compute its own outputs
                source, value.name = value.name, _unused(value.name, suffix, self._values)
                name = _unused("Identity", suffix, self._nodes)
                nodes.append(helper.make_node("Identity", [source], [value.name], name))
        inputs = [value for value in graph.input if value.name not in self.initializers]
        graph.CopyFrom(helper.make_graph(nodes, "body", inputs, graph.output))
        return set(list(self.initializers)[before:])

    def _stored_in(self, node: NodeProto) -> TensorProto | None:
        """The tensor of a `Constant` node."""
        if (
            node.op_type != "Constant"
            or node.domain
            or (len(node.attribute), len(node.output)) != (1, 1)
        ):
            return None
        (item,) = node.attribute
        if item.HasField("sparse_tensor"):
            return self._dense(item.sparse_tensor)
        if item.name == "value_floats":
            return numpy_helper.from_array(np.array(item.floats, np.float32))
        return item.t if item.HasField("t") else None

    def _dense(self, sparse: SparseTensorProto) -> TensorProto:
        name, shape = sparse.values.name, tuple(sparse.dims)
        subject, size = f"the tensor {named(name)}", math.prod(shape)
        check_limit("max_elements", size, f"{subject} has shape {shape}")
        values, indices = to_array(sparse.values), to_array(sparse.indices)
        self._zeros += max(size - _SPARSEST * values.size, 0)
        check_growth(self._zeros, subject)
        try:
            dense = np.zeros(shape, values.dtype)
            places = tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, shape)
            dense[places] = values
        except (IndexError, TypeError, ValueError):
            raise FormatError(f"the sparse tensor {named(name)} does not fit its shape.") from None
        return numpy_helper.from_array(dense, name)


def _defined(graph: GraphProto) -> list[str]:
    names = [value.name for value in (*graph.input, *graph.initializer)]
    names += [sparse.values.name for sparse in graph.sparse_initializer]
    return list(dict.fromkeys([*names, *(name for node in graph.node for name in writes(node))]))


def _unused(name: str, suffix: str, taken: set[str]) -> str:
    """`name`, with the suffix as often as it takes. It is then taken too."""
    while name in taken:
        name = f"{name}{suffix}"
    taken.add(name)
    return name


@dataclasses.dataclass
class FlatModel:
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


def read_source(given: ModelProto | StrPath) -> FlatModel:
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
        return within_limits(version_converter.convert_version, model, target)
    except LimitError:
        raise
    except (RuntimeError, ValueError, version_converter.ConvertError) as error:
        raise UnsupportedError(
            f"the model has opset {version}, and cannot be brought to {target} for onnxruntime "
            f"({reason(error)}). Export it at an opset from {OLDEST_OPSET} to {newest_opset()}."
        ) from None


def _flatten(model: ModelProto) -> FlatModel:
    graph, scopes = model.graph, Scopes()
    nodes, used = pruned(scopes.take(graph), [value.name for value in graph.output])
    inputs = [value for value in graph.input if value.name not in scopes.initializers]
    given = [*scopes.initializers, *(value.name for value in inputs)]
    if undefined := used.difference(given, *map(writes, nodes)):
        raise FormatError(f"the ONNX graph never defines its output {named(undefined.pop())}.")
    domains = {"", *(node.domain for node in all_nodes(nodes))} & {"", ML, MICROSOFT}
    opsets = {o.domain: o.version for o in model.opset_import if o.domain in domains}
    initializers = {name: tensor for name, tensor in scopes.initializers.items() if name in used}
    return FlatModel(opsets, nodes, initializers, inputs, list(graph.output))


def infer_types(source: FlatModel) -> dict[str, TypeProto]:
    """What onnx can infer of each value, from a copy of the graph that has no weights."""
    tensors = source.initializers.values()
    small = {t.name: t for t in tensors if math.prod(t.dims) <= SHAPE_ENTRIES}
    declared = [onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors]
    model = make_model(source.opsets, source.nodes, [*source.inputs, *declared], [], small.values())
    for graph in [graph for node in all_nodes(model.graph.node) for graph in subgraphs(node)]:
        # Inference in a subgraph sees the data of no outer tensor.
        read = {name for node in graph.node for name in node.input}
        graph.initializer.extend(small[name] for name in read & small.keys())
    try:
        inferred = within_limits(_with_shapes, model, any_list=True).graph
    except LimitError:
        raise
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise FormatError(f"the ONNX graph is not valid: {reason(error)}") from None
    inner = (graph for node in all_nodes(inferred.node) for graph in subgraphs(node))
    nested = [value for g in inner for value in (*g.value_info, *g.input, *g.output)]
    return {v.name: v.type for v in (*nested, *inferred.value_info, *source.inputs, *declared)}


def _with_shapes(model: ModelProto) -> ModelProto:
    return shape_inference.infer_shapes(model, data_prop=True)
