"""Counts the weights that a client half holds, from its bytes alone."""

import math
from collections import Counter

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from ..graphs import ML, all_nodes, all_tensors, attributes, constant_names, subgraphs, writes
from ..runtime import parse_model

_INDICES = (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64)
_LONGEST_SHAPE = 64
_PACKING = {"MatMulNBits": 1, "GatherBlockQuantized": 0}  # the input that has several to a byte


def holds_weights(tensor: TensorProto) -> bool:
    """Scalars, masks, text and short lists of indices are settings, and not weights."""
    if tensor.data_type in (TensorProto.BOOL, TensorProto.STRING):
        return False
    return math.prod(tensor.dims) > (_LONGEST_SHAPE if tensor.data_type in _INDICES else 1)


def own_weights(node: NodeProto) -> int:
    """Those in the node's attributes. The nodes of its subgraphs count for themselves."""
    count = 0
    for item in node.attribute:
        if item.type not in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
            count += sum(math.prod(t.dims) for t in all_tensors(item) if holds_weights(t))
        if (node.domain == ML or node.op_type == "Constant") and len(item.floats) > 1:
            count += len(item.floats)
    return count


def is_finisher(node: NodeProto) -> bool:
    """Whether export wrote this classical model, to finish scores that a layer has computed.

    Its weights only pass each score on. The nodes that export writes have no names.
    """
    return node.op_type.startswith(("Linear", "SVM")) and node.domain == ML and not node.name


def held_weights(client_half: bytes) -> dict[str, int]:
    """The count for each part, largest first.

    A part is the first node that applies the weights to data, or where that has no name, as for an
    encrypted layer's bias, the tensor. What no node reads, such as a layer's scales, is left out.
    """
    graph = parse_model(client_half, "the client half").graph
    nodes = list(all_nodes(graph.node))
    graphs: list[GraphProto] = [graph, *(inner for node in nodes for inner in subgraphs(node))]
    stored = [tensor for graph in graphs for tensor in graph.initializer]
    constants = constant_names(nodes, (tensor.name for tensor in stored))
    users = {value.name: "" for graph in graphs for value in graph.output}
    per_value: dict[str, int] = {}
    counts: Counter[str] = Counter()
    for node in reversed(nodes):
        user = node.name
        if (outputs := writes(node)) and constants.issuperset(outputs):
            user = next((users[name] for name in outputs if users.get(name)), "")
        users |= dict.fromkeys(node.input, user)
        if not is_finisher(node):
            counts[user or node.name or next(iter(outputs), node.op_type)] += own_weights(node)
        index = _PACKING.get(node.op_type)
        if index is not None and index < len(node.input):
            bits = attributes(node).get("bits", 4)
            per_value[node.input[index]] = 8 // bits if bits in (2, 4) else 1
    for tensor in stored:
        if tensor.name in users and holds_weights(tensor):
            packed = per_value.get(tensor.name, 1) if tensor.data_type == TensorProto.UINT8 else 1
            own = "biases and constants" if tensor.name.startswith("pcmm/") else tensor.name
            counts[users[tensor.name] or own] += math.prod(tensor.dims) * packed
    return dict((+counts).most_common())
