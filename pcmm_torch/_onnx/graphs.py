"""Walks over ONNX graphs, the operators that a client runs, and which of them multiply."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from onnx import GraphProto, NodeProto, TensorProto, defs, helper

from .._errors import FormatError
from .._io.terminal import escape

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"

_Step = TypeVar("_Step")
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def _of_onnxruntime(names: str) -> set[str]:
    return {f"{MICROSOFT}.{name}" for name in names.split()}


CONTROL = ("If", "Loop", "Scan")
"""The operators in whose subgraphs a client can stop for an encrypted layer."""

OPSET_OF_SCAN = 9
"""Before it, `Scan` had a batch axis and other inputs."""

RECURRENT = ("LSTM", "GRU", "RNN", f"{MICROSOFT}.DynamicQuantizeLSTM")

# onnxruntime's own operators are listed one by one, because some that are left out, such as
# EPContext, load files. These compute on their inputs and do nothing else.
_OWN_MULTIPLYING = _of_onnxruntime(
    """Attention AttnLSTM CDist CausalConvWithState ConvTransposeWithDynamicPads
    DecoderMaskedMultiHeadAttention DynamicQuantizeLSTM DynamicQuantizeMatMul FusedConv FusedGemm
    FusedMatMul GatedDeltaNet GroupQueryAttention Inverse LinearAttention MatMulBnb4 MatMulInteger16
    MatMulIntegerToFloat MatMulNBits MoE MultiHeadAttention QAttention QGemm QLinearConv QMoE
    SparseAttention TransposeMatMul WordConvEmbedding"""
)
_OWN = _OWN_MULTIPLYING | _of_onnxruntime(
    """BiasGelu CropAndResize DequantizeLinear DynamicTimeWarping EmbedLayerNormalization ExpandDims
    FastGelu GatedRMSNorm GatherBlockQuantized GatherND Gelu GridSample MRotaryEmbedding
    MaxpoolWithMask MurmurHash3 NGramRepeatBlock NhwcMaxPool Pad QEmbedLayerNormalization QLinearAdd
    QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul
    QLinearSigmoid QLinearSoftmax QLinearWhere QuantizeLinear QuickGelu Range RotaryEmbedding
    SkipLayerNormalization SkipSimplifiedLayerNormalization Tokenizer Trilu UnfoldTensor Unique"""
)
_OWN |= {  # which it keeps in the standard domain
    *("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh"),
    "SimplifiedLayerNormalization",
}

MULTIPLYING = {
    *("Conv", "ConvInteger", "ConvTranspose", "DeformConv", "QLinearConv", "CausalConvWithState"),
    *("Einsum", "Gemm", "GroupedMatMul", "MatMul", "MatMulInteger", "QLinearMatMul"),
    *("Attention", "LinearAttention", "DFT", "STFT", "Det", *RECURRENT),
    *("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor"),
    *("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
    *_OWN_MULTIPLYING,
}
"""All that does a model's real work, as against the steps that take each value by itself."""


def named(name: object) -> str:
    """A name from a model, in quotes, for a message."""
    return f"'{escape(name, limit=120)}'"


def attributes(node: NodeProto) -> dict[str, Any]:
    values = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    return {k: v.decode(errors="replace") if isinstance(v, bytes) else v for k, v in values.items()}


def optional_input(node: NodeProto, index: int) -> str:
    """The input's name, which is empty if it is left out."""
    return node.input[index] if index < len(node.input) else ""


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for item in node.attribute:
        if item.HasField("g"):
            yield item.g
        yield from item.graphs


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_tensors(message: Any) -> Iterator[TensorProto]:
    """Every tensor in a protobuf message. It follows the schema, so it can miss no place."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from all_tensors(item)


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and the values that its subgraphs take from outside themselves."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own |= {sparse.values.name for sparse in graph.sparse_initializer}
        own |= {name for inner in graph.node for name in inner.output}
        used = [name for inner in graph.node for name in reads(inner)]
        names += [name for name in (*used, *(v.name for v in graph.output)) if name not in own]
    return names


def writes(node: NodeProto) -> list[str]:
    return [name for name in node.output if name]


def constant_names(nodes: Iterable[NodeProto], initializers: Iterable[str]) -> set[str]:
    """The values that are the same in every run, given the nodes in order.

    What comes out of a subgraph never counts, as its size and its cost cannot be known in advance.
    """
    constants = set(initializers)
    for node in nodes:
        if not any(subgraphs(node)) and constants.issuperset(reads(node)) and not _is_random(node):
            constants.update(writes(node))
    return constants


def _is_random(node: NodeProto) -> bool:
    return node.op_type.startswith(_RANDOM) or (node.op_type == "Dropout" and len(node.input) > 2)


def needed(
    nodes: Sequence[NodeProto], wanted: Iterable[str], given: Container[str] = ()
) -> tuple[list[NodeProto], set[str]]:
    """Those of `nodes`, in order, that `wanted` depends on, and all the values involved."""
    names, kept = set(wanted), []
    for node in reversed(nodes):
        if any(name in names and name not in given for name in writes(node)):
            kept.append(node)
            names.update(reads(node))
    return kept[::-1], names


def pruned(
    nodes: Sequence[NodeProto], wanted: Iterable[str], given: Container[str] = ()
) -> tuple[list[NodeProto], set[str]]:
    """As `needed`, once each subgraph has lost the nodes that its own outputs do not need."""
    for graph in (graph for node in nodes for graph in subgraphs(node)):
        kept, _ = pruned(list(graph.node), [value.name for value in graph.output], given)
        alive = {name for node in kept for name in writes(node)}
        for index in reversed(range(len(graph.node))):
            if alive.isdisjoint(graph.node[index].output):
                del graph.node[index]
    return needed(nodes, wanted, given)


def remove_nodes(graph: GraphProto, unwanted: Callable[[NodeProto], bool]) -> None:
    """At any depth."""
    for index in reversed(range(len(graph.node))):
        for inner in subgraphs(graph.node[index]):
            remove_nodes(inner, unwanted)
        if unwanted(graph.node[index]):
            del graph.node[index]


def in_order(
    steps: Sequence[_Step],
    given: Iterable[str],
    ends: Callable[[_Step], tuple[Sequence[str], Sequence[str]]],
) -> list[_Step]:
    """`steps`, moved only as far as it takes for each to follow those whose values it reads.

    `ends` gives the names that a step reads and those that it writes.
    """
    pairs = [ends(step) for step in steps]
    known = set(given)
    missing = [set(inputs) - known for inputs, _ in pairs]
    waiting = defaultdict(list)
    for index, names in enumerate(missing):
        for name in names:
            waiting[name].append(index)
    ready, ordered = [index for index, names in enumerate(missing) if not names], []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(steps[index])
        for name in pairs[index][1]:
            if name in known:
                raise FormatError(f"the ONNX graph defines the value {named(name)} twice.")
            known.add(name)
            for reader in waiting.pop(name, ()):
                missing[reader].discard(name)
                if not missing[reader]:
                    heapq.heappush(ready, reader)
    if waiting:
        raise FormatError(
            f"the ONNX graph reads the value {named(next(iter(waiting)))}, which nothing before it "
            "defines. Export the model again from its framework."
        )
    return ordered


def operator_of(node: NodeProto) -> str:
    """With its domain, unless that is a standard one."""
    return node.op_type if node.domain in ("", ML) else f"{node.domain}.{node.op_type}"


def first_custom(nodes: Iterable[NodeProto], allowed: Container[str] = ()) -> str | None:
    """The first operator, at any depth, that a client half may not have.

    onnx is not asked about those that are `allowed`, as it would first register all of its own.
    """
    for node in all_nodes(nodes):
        operator = operator_of(node)
        if operator in allowed and "." not in node.op_type:
            continue
        standard = node.domain in ("", ML) and defs.has(operator, node.domain)
        if not standard and (node.domain == ML or "." in node.op_type or operator not in _OWN):
            return named(f"{node.domain}.{node.op_type}".removeprefix("."))
    return None
