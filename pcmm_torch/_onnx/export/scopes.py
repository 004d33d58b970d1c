"""Brings a graph and its subgraphs into one name space, with all stored tensors at the top."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from ..._errors import FormatError
from ..._io.limits import check_limit
from ..graphs import in_order, named, reads, subgraphs, writes
from ..protos import to_array
from .growth import check_growth

_SPARSEST = 1000  # the places to each stored value, in the sparsest weights that are meant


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
