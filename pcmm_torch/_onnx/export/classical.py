"""The operators of ai.onnx.ml that export changes: the two linear models, and ZipMap."""

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..graphs import ML, attributes
from .builder import Builder
from .operands import Activation, Weights
from .products import matmul
from .reading import Source

OPERATORS = ("LinearClassifier", "LinearRegressor")
_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


def replace(build: Builder, node: NodeProto) -> None:
    options, classifier = attributes(node), node.op_type == "LinearClassifier"
    intercepts = options.get("intercepts", [])
    labels = options.get("classlabels_strings") or options.get("classlabels_ints", [])
    count = len(intercepts or labels) if classifier else options.get("targets", 1)
    coefficients = np.array(options.get("coefficients", []), np.float32)
    if count < 1 or not coefficients.size or coefficients.size % count:
        raise ValueError(f"it has {coefficients.size} coefficients for {count} outputs")
    weights = Weights(coefficients.reshape(count, -1).T)

    rows = build.cast(node.input[0])
    if (rank := build.rank(node.input[0])) != 2:  # one sample may come without the batch axis
        rows = build.emit("Flatten", rows, axis=0 if rank == 1 else 1)
    scores = matmul(build, node.name, Activation(rows, 2), weights)
    if len(intercepts) == count:
        scores = build.emit("Add", scores, build.constant(intercepts))
    scores = build.cast(scores, TensorProto.FLOAT)

    transform = options.get("post_transform", "NONE")
    usual = transform in _TRANSFORMS and (count > 1 or (transform == "NONE" and not classifier))
    if not usual or (classifier and len(labels) != count):
        _finish_in_kind(build, node, scores, count)
        return
    build.emit(_TRANSFORMS[transform], scores, output=node.output[-1])
    if classifier:
        table = build.constant(labels, object if isinstance(labels[0], bytes) else np.int64)
        best = build.emit("ArgMax", scores, axis=1, keepdims=0)
        build.emit("Gather", table, best, output=node.output[0])


def _finish_in_kind(build: Builder, node: NodeProto, scores: str, count: int) -> None:
    """The node itself with an identity for weights, where no standard operator does as it does."""
    weights = {"coefficients": np.eye(count).ravel().tolist(), "intercepts": [0.0] * count}
    finish = helper.make_node(node.op_type, [scores], node.output, domain=ML)
    finish.attribute.extend(helper.make_attribute(*item) for item in weights.items())
    finish.attribute.extend(item for item in node.attribute if item.name not in weights)
    build.nodes.append(finish)


def drop_zipmaps(source: Source) -> None:
    """Let each ZipMap pass its batch × classes tensor on, in place of a list of dictionaries."""
    classes: dict[str, int] = {}
    for node in source.nodes:
        if node.op_type == "ZipMap" and node.input and node.output:
            labels = (len(item.strings) + len(item.ints) for item in node.attribute)
            classes[node.output[0]] = sum(labels)
            node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
        elif node.op_type == "Identity" and node.input and node.input[0] in classes:
            classes |= dict.fromkeys(node.output, classes[node.input[0]])
    for value in source.outputs:
        if value.name in classes:
            shape = (None, classes[value.name])
            value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, shape))
