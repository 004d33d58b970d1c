"""Makes a bundle's metadata, from what the user states and what the model shows."""

import collections
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from ..._data.names import listed
from ..graphs import ML, attributes
from ..run.client_half import Label, Metadata, pixels_problem
from ..run.ports import Port, width_of
from ..runtime import to_array
from .reading import FlatModel

_FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_EACH_VALUE = """Abs Add Cast Clip Constant Div Dropout Elu Erf Exp Gelu HardSigmoid HardSwish
Identity LeakyRelu Log Mul Neg PRelu Pow Relu Selu Sigmoid Softplus Sqrt Sub Tanh"""
_EACH_SAMPLE = ("AveragePool", "BatchNormalization", "GlobalAveragePool", "MaxPool")
_ALONG_AN_AXIS = ("ArgMax", "Concat", "Flatten", "LayerNormalization", "LogSoftmax", "Softmax")


class Stated(NamedTuple):
    """The options of `export` that go into the metadata."""

    features: Iterable[object] | None = None
    classes: Iterable[object] | None = None
    pixels: Mapping[str, Any] | None = None


def make_metadata(source: FlatModel, stated: Stated) -> Metadata:
    """`source` must still have its ZipMaps."""
    ports = [Port.of(value) for value in source.inputs]
    features = [] if stated.features is None else _features(stated.features, ports)
    classes = _own_classes(source)
    own = next(iter(classes.values()), [])
    if stated.classes is not None:
        labels = _labels(stated.classes, "classes")
        classes = {_scores_for(source, labels, classes): labels}
    for name in [name for name in classes if _scores_pairs(source, name)]:
        if len(classes[name]) == 2:  # the first of its two scores is high for the second class
            classes[name], own = classes[name][::-1], own[::-1]
        else:  # no score is of one class, so only the label has their names
            classes[source.outputs[0].name] = classes.pop(name)
    if own in classes.values() or any(len(labels) != len(own) for labels in classes.values()):
        own = []
    classical = any(node.domain == ML for node in source.nodes)
    by_row = classical or all(_keeps_rows_apart(source, node) for node in source.nodes)
    return Metadata(features, classes, _pixels(stated.pixels or {}), by_row, own)


def _labels(given: Iterable[object], option: str) -> list[Label]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(f"{option}= takes a list of names, not {given!r:.60}.")
    return [int(name) if isinstance(name, numbers.Integral) else str(name) for name in given]


def _features(given: Iterable[object], ports: list[Port]) -> list[str]:
    names = [str(name).strip() for name in _labels(given, "features")]
    widths = [width_of(port) for port in ports]
    if None in widths:
        raise ValueError(
            f"features name columns, but the input {ports[widths.index(None)].name!r:.80} has no "
            "fixed number of values to a sample. Leave them out."
        )
    if len(names) != (count := sum(filter(None, widths))):
        raise ValueError(
            f"the model takes {count} values to a sample, but {len(names)} features are named: "
            f"{listed(names)}. Name each column once, in the model's order."
        )
    if wrong := [
        name for name, times in collections.Counter(names).items() if times > 1 or not name
    ]:
        raise ValueError(f"the features {listed(wrong)} are repeated or empty. Name each column.")
    return names


def _pixels(given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"pixels= takes a dict, such as {{'mean': 0.5}}, not {given!r:.60}.")
    pixels = {
        str(name): (np.ravel(value) if name in ("mean", "std") else np.asarray(value)).tolist()
        for name, value in given.items()
    }
    if problem := pixels_problem(pixels):
        raise ValueError(f"pixels {problem}.")
    return pixels


def _own_classes(source: FlatModel) -> dict[str, list[Label]]:
    """The labels of each ZipMap, or else those of the classifier that gives the probabilities."""
    by_value: dict[str, list[Label]] = {}
    last: list[Label] = []
    for node in source.nodes:
        lists = [item for item in node.attribute if item.name.startswith("classlabels_")]
        labels = [name for item in lists for name in (*item.strings, *item.ints)]
        if node.op_type == "ArrayFeatureExtractor" and node.input[0].startswith("classes"):
            table = source.initializers.get(node.input[0])  # as skl2onnx writes other classifiers
            labels = [] if table is None else to_array(table).ravel().tolist()
        if labels and all(isinstance(name, bytes | str | int) for name in labels):
            last = [n.decode(errors="replace") if isinstance(n, bytes) else n for n in labels]
        if node.op_type == "ZipMap":
            by_value |= dict.fromkeys(node.output, last)
        elif node.op_type == "Identity" and node.input and node.input[0] in by_value:
            by_value |= dict.fromkeys(node.output, by_value[node.input[0]])
    outputs = [value.name for value in source.outputs]
    if not by_value and last and "probabilities" in outputs:
        return {"probabilities": last}
    return {name: by_value[name] for name in outputs if name in by_value}


def _scores_pairs(source: FlatModel, output: str) -> bool:
    """Whether the output has a support vector machine's decisions between pairs of classes."""
    for node in reversed(source.nodes):
        if output in node.output and node.op_type in ("ZipMap", "Cast", "Identity"):
            output = node.input[0]
        elif output in node.output and node.op_type == "SVMClassifier":
            given = attributes(node)
            return bool(given.get("vectors_per_class")) and not given.get("prob_a")
    return False


def _scores_for(source: FlatModel, labels: list[Label], own: Mapping[str, list[Label]]) -> str:
    """The first output that has a score for each class, or else one whose size is not known."""
    sizes: dict[str, int | None] = {name: len(known) for name, known in own.items()}
    for value in source.outputs:
        if source.element_type(value.name) in _FLOATS and value.name not in sizes:
            shape = source.shape(value.name) or [None]
            sample = shape[1:] or shape
            wide = [size for size in sample if size != 1]
            sizes[value.name] = wide[-1] if wide else 1
    for size in (len(labels), None):
        for name in (name for name in sizes if sizes[name] == size and labels):
            return name
    found = ", ".join(f"{name[:80]!r} has {size}" for name, size in sizes.items()) or "none has any"
    raise ValueError(
        f"{len(labels)} classes are named, but no output has that many scores: {found}. Name each "
        "class once, in the model's order."
    )


def _keeps_rows_apart(source: FlatModel, node: NodeProto) -> bool:
    """Whether the node is known to treat each index of the first axis by itself."""
    if node.op_type in ("Conv", "Gemm", "MatMul"):
        constant = all(name in source.initializers for name in node.input[1:] if name)
        return constant and not attributes(node).get("transA")
    if node.op_type in _ALONG_AN_AXIS:
        axis = attributes(node).get("axis", {"ArgMax": 0, "Flatten": 1}.get(node.op_type, -1))
        return bool(axis > 0 or len(source.shape(node.input[0]) or ()) + axis > 0 > axis)
    if node.op_type == "Reshape":
        shapes = [(source.shape(name) or [0, None])[1:] for name in (node.input[0], node.output[0])]
        sizes = {math.prod(size or 0 for size in shape) for shape in shapes}
        return len(sizes) == 1 and 0 not in sizes
    return node.op_type in (*_EACH_VALUE.split(), *_EACH_SAMPLE)
