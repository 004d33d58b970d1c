"""The onnx package's own tests of the linear operators, with their weights made constants."""

import importlib

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases

OPERATORS = {
    **dict.fromkeys(("Gemm", "MatMul", "Conv", "ConvTranspose"), 1),
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), 1),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv"), 3),
}


def collect():
    """Importing an operator's module registers its cases. All of them together take a minute."""
    for operator in OPERATORS:
        importlib.import_module(f"{node_cases.__name__}.{operator.lower()}")
    nodes = {case.name: (case, case.model.graph.node) for case in node_cases._NodeTestCases}
    return {name: case for name, (case, n) in nodes.items() if n[0].op_type in OPERATORS}


CASES = collect()


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value)


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES.values()} == OPERATORS.keys()


@pytest.mark.parametrize("constants", ["all but the first", "all but the second", "the second"])
@pytest.mark.parametrize("name", CASES)
def test_a_node_test_passes(name, constants, check):
    model = onnx.ModelProto()
    model.CopyFrom(CASES[name].model)
    operator = model.graph.node[0].op_type
    inputs, outputs = ([*map(as_array, values)] for values in CASES[name].data_sets[0])
    first, second = 0, OPERATORS[operator]
    if constants == "the second":
        variables = set(range(len(inputs))) - {second}
    else:
        variables = {first if constants == "all but the first" else second}
    if variables == {second} and (
        operator in ("ConvInteger", "QLinearConv") or "empty_batch" in name
    ):
        variables = {first, len(inputs) - 1} - {second}  # the first operand is no weight here
    for index, (value, array) in enumerate(zip(model.graph.input, inputs, strict=True)):
        if index not in variables:
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
    given = [inputs[index] for index in sorted(variables)]
    report = check(model, *given, expected=outputs, weight_bits=15, activation_bits=15)
    assert report.layers
    assert not report.plain
