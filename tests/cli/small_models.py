"""Small ONNX models for the commands' tests, and onnxruntime's answers for them."""

import math

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

FLOAT = TensorProto.FLOAT
OUTPUTS = 3


def save(nodes, inputs, outputs, constants, path="m.onnx"):
    """`inputs` and `outputs` are (name, type, shape)."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(*port) for port in inputs],
        [helper.make_tensor_value_info(*port) for port in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def weights(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def flat(shape, kind=FLOAT, *, name="dense", w=None, path="m.onnx"):
    """One dense layer on all the values of each sample."""
    nodes = [
        helper.make_node("Cast", ["x"], ["floats"], to=FLOAT),
        helper.make_node("Flatten", ["floats"], ["rows"]),
        helper.make_node("MatMul", ["rows", "w"], ["y"], name),
    ]
    w = weights(math.prod(shape[1:]), OUTPUTS) if w is None else w
    save(nodes, [("x", kind, shape)], [("y", FLOAT, [shape[0], OUTPUTS])], {"w": w}, path)


def two_by_two(batch_a, batch_b):
    """Two inputs with a layer each, and two outputs: scores, and a label that is text."""
    nodes = [
        helper.make_node("MatMul", ["a", "wa"], ["ya"], "left"),
        helper.make_node("MatMul", ["b", "wb"], ["yb"], "right"),
        helper.make_node("Add", ["ya", "yb"], ["scores"]),
        helper.make_node("ArgMax", ["scores"], ["best"], axis=1, keepdims=0),
        helper.make_node(
            "LabelEncoder",
            ["best"],
            ["label"],
            domain="ai.onnx.ml",
            keys_int64s=[0, 1, 2],
            values_strings=["=cat", "=dog", "=eel"],
        ),
    ]
    save(
        nodes,
        [("a", FLOAT, [batch_a, 4]), ("b", FLOAT, [batch_b, 2])],
        [("scores", FLOAT, ["n", OUTPUTS]), ("label", TensorProto.STRING, ["n"])],
        {"wa": weights(4, OUTPUTS), "wb": weights(2, OUTPUTS)},
    )


def reference(**inputs):
    session = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
    return session.run(None, inputs)
