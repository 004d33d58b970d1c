"""The operators of ai.onnx.ml that export changes: the linear models, and ZipMap."""

import itertools
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..graphs import ML, attributes, named
from .builder import Activation, Builder, Obstacle, Weights
from .constants import Array
from .products import matmul
from .reading import FlatModel

OPERATORS = ("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor")
_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


def weights_of(build: Builder, node: NodeProto) -> list[str]:
    """None, since its weights are attributes."""
    options = attributes(node)
    if _vector_count(options) and (kernel := options.get("kernel_type", "LINEAR")) != "LINEAR":
        raise Obstacle(f"has the kernel {named(kernel)}, and only a linear one can be encrypted")
    return []


def replace(build: Builder, node: NodeProto) -> None:
    if node.op_type.startswith("SVM"):
        _replace_machine(build, node)
    else:
        _replace_linear(build, node)


def _scores(build: Builder, node: NodeProto, weights: Array, intercepts: Any = ()) -> str:
    """In float32, for weights with a row for each score."""
    rows = build.cast(node.input[0])
    if (rank := build.rank(node.input[0])) != 2:  # one sample may come without the batch axis
        rows = build.emit("Flatten", rows, axis=0 if rank == 1 else 1)
    scores = matmul(build, node.name, Activation(rows, 2), Weights(weights.T))
    if len(intercepts) == len(weights):
        scores = build.emit("Add", scores, build.constant(intercepts))
    return build.cast(scores, TensorProto.FLOAT)


def _replace_linear(build: Builder, node: NodeProto) -> None:
    options, classifier = attributes(node), node.op_type == "LinearClassifier"
    intercepts = options.get("intercepts", [])
    labels = options.get("classlabels_strings") or options.get("classlabels_ints", [])
    count = len(intercepts or labels) if classifier else options.get("targets", 1)
    coefficients = np.array(options.get("coefficients", []), np.float32)
    if count < 1 or not coefficients.size or coefficients.size % count:
        raise ValueError(f"it has {coefficients.size} coefficients for {count} outputs")
    scores = _scores(build, node, coefficients.reshape(count, -1), intercepts)

    transform = options.get("post_transform", "NONE")
    usual = transform in _TRANSFORMS and (count > 1 or (transform == "NONE" and not classifier))
    if not usual or (classifier and len(labels) != count):
        identity = _identity(build, node, count)
        _finish_in_kind(build, node, scores, coefficients=identity, intercepts=[0.0] * count)
        return
    build.emit(_TRANSFORMS[transform], scores, output=node.output[-1])
    if classifier:
        table = build.constant(labels, object if isinstance(labels[0], bytes) else np.int64)
        best = build.emit("ArgMax", scores, axis=1, keepdims=0)
        build.emit("Gather", table, best, output=node.output[0])


def _vector_count(options: dict[str, Any]) -> int:
    return int(sum(options.get("vectors_per_class", [options.get("n_supports", 0)])))


def _replace_machine(build: Builder, node: NodeProto) -> None:
    """With a linear kernel, the support vectors sum to one row of weights for each score.

    They are training data, and none of them stays with the client.
    """
    options = attributes(node)
    coefficients = np.array(options.get("coefficients", []))
    labels = options.get("classlabels_strings") or options.get("classlabels_ints", [])
    classes = len(labels) if node.op_type == "SVMClassifier" else 1
    # onnxruntime labels two classes by another rule if no coefficient is negative.
    sign = -1.0 if (coefficients < 0).any() else 1.0
    if not (count := _vector_count(options)):
        weights = coefficients.reshape(classes, -1)
        stand_ins: dict[str, Any] = {"coefficients": _identity(build, node, classes, sign)}
    elif node.op_type == "SVMRegressor":
        weights = coefficients[None] @ np.reshape(options["support_vectors"], (count, -1))
        stand_ins = {"coefficients": [sign], "support_vectors": [1.0], "n_supports": 1}
    else:
        identity = _identity(build, node, classes * (classes - 1) // 2)
        vectors = np.reshape(options["support_vectors"], (count, -1))
        duals = coefficients.reshape(-1, count)
        ends = itertools.pairwise([0, *itertools.accumulate(options["vectors_per_class"])])
        own = [slice(*pair) for pair in ends]
        pairs = list(itertools.combinations(range(classes), 2))
        weights = np.array(
            [
                duals[j - 1, own[i]] @ vectors[own[i]] + duals[i, own[j]] @ vectors[own[j]]
                for i, j in pairs
            ]
        )
        stand_ins = {  # class i gets a unit vector for each pair (i, j)
            "coefficients": [
                sign if j == row else 0.0 for row in range(1, classes) for _, j in pairs
            ],
            "support_vectors": identity,
            "vectors_per_class": list(reversed(range(classes))),
        }
    if not weights.size:
        raise ValueError("it has no coefficients")
    _finish_in_kind(build, node, _scores(build, node, sign * weights), **stand_ins)


def _identity(build: Builder, node: NodeProto, side: int, sign: float = 1.0) -> list[float]:
    build.constants.make_room(side**2, f"the node {named(node.name)}")
    entries: list[float] = (sign * np.eye(side)).ravel().tolist()
    return entries


def _finish_in_kind(build: Builder, node: NodeProto, scores: str, **weights: Any) -> None:
    """The node with weights that pass the scores on, where no standard operator does as it does."""
    finish = helper.make_node(node.op_type, [scores], node.output, domain=ML)
    finish.attribute.extend(helper.make_attribute(*item) for item in weights.items())
    finish.attribute.extend(item for item in node.attribute if item.name not in weights)
    build.nodes.append(finish)


def drop_zipmaps(source: FlatModel) -> None:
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
