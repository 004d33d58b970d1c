"""Models and tensors out of protobuf, with errors that name what is wrong."""

from collections.abc import Iterator

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, numpy_helper

from .._errors import FormatError
from .graphs import all_nodes, named, subgraphs
from .runtime import reason


def parse_model(data: bytes, origin: str) -> ModelProto:
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = ModelProto()
    if not model.graph.output or not model.opset_import:
        raise FormatError(
            f"{origin} ({len(data)} bytes, starting {data[:12]!r}) is not an ONNX model, or is cut "
            "short. Give the .onnx file that your framework exported."
        )
    for name in _names(model):
        if isinstance(name, bytes):  # which protobuf gives for text that is not UTF-8
            raise FormatError(
                f"{origin} has the name {name[:80]!r}, which is not UTF-8, so the file is damaged. "
                "Copy or export it again."
            )
    model.DiscardUnknownFields()
    return model


def _names(model: ModelProto) -> Iterator[str | bytes]:
    """Those that something refers to. A node's own name and a comment may be in any encoding."""
    nodes = list(all_nodes([*model.graph.node, *(n for f in model.functions for n in f.node)]))
    yield from (opset.domain for part in (model, *model.functions) for opset in part.opset_import)
    for graph in (model.graph, *(graph for node in nodes for graph in subgraphs(node))):
        yield from (value.name for value in (*graph.input, *graph.output, *graph.initializer))
    for node in nodes:
        yield from (node.op_type, node.domain, *node.input, *node.output)
        yield from (item.name for item in node.attribute)


def to_array(tensor: TensorProto) -> np.ndarray:
    try:
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(
            f"the tensor {named(tensor.name)} does not hold the data of its type and shape "
            f"({reason(error)}). Export the model again from its framework."
        ) from None
