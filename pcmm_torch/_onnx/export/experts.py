"""Replaces a `MatMul` whose matrices are picked from a stored stack, or repeated, at run time.

That is how exporters write a mixture of experts, and a weight that is expanded to the batch. The
same steps are applied to the matrices' numbers, which then say where each row goes.
"""

import dataclasses
import math
import operator
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from ..._io.limits import limit
from ..graphs import attributes
from .builder import Activation, Builder, Obstacle, read_weights
from .products import cast_back, element_type, float_product, matmul, weights_first

OPERATORS = ("MatMul",)

_OPSET_OF_EINSUM = 12


class _Picking(NamedTuple):
    """The operand on the `left` or the right is `stack` after `steps`, and perhaps `swapped`."""

    left: bool
    stack: str
    steps: list[NodeProto]
    swapped: bool


def _keeps_matrices(build: Builder, node: NodeProto) -> bool:
    """Whether each matrix that the node gives is one of those that it takes."""
    shape, options = build.source.shape(node.input[0]) or [], attributes(node)
    if len(shape) < 2 or not all(size and size > 1 for size in shape[-2:]):
        return False
    match node.op_type:
        case "Expand" | "Identity":
            return True
        case "Gather":
            return bool(options.get("axis", 0) % len(shape) < len(shape) - 2)
        case "GatherND":
            depth = (build.source.shape(node.input[1]) or [None])[-1]
            return not options.get("batch_dims") and 0 < (depth or 0) <= len(shape) - 2
        case "Tile":
            return _last_two(build, node.input[1]) == [1, 1]
        case "Transpose":
            order = options.get("perm", range(len(shape))[::-1])
            return bool(min(order[-2:]) == len(shape) - 2)
    return False


def _last_two(build: Builder, name: str) -> list[int]:
    """Of a list of sizes that is joined from parts, as far as its end is constant."""
    node, tail = build.constants.producers.get(name), list[int]()
    for part in reversed(node.input) if node and node.op_type == "Concat" else ():
        if part not in build.constants:
            break
        tail = [*build.constants[part].tolist(), *tail]
    return tail[-2:]


def _picking(build: Builder, node: NodeProto) -> _Picking:
    for left in (False, True):
        name, variable = weights_first(node.input, left)
        steps: list[NodeProto] = []
        swapped = False
        while name not in build.constants and (step := build.constants.producers.get(name)):
            if not step.input or not _keeps_matrices(build, step):
                break
            if step.op_type == "Transpose":
                order = attributes(step).get("perm", [1, 0])
                if order[-1] < order[-2]:
                    swapped = not swapped
            name = step.input[0]
            steps.insert(0, step)
        if steps and name in build.constants and (build.rank(variable) or 0) > 1:
            count = math.prod(build.constants[name].shape[:-2])
            if 0 < count <= limit("max_layers") and build.source.opsets[""] >= _OPSET_OF_EINSUM:
                return _Picking(left, name, steps, swapped)
    raise Obstacle("picks no stored matrices")


def weights_of(build: Builder, node: NodeProto) -> list[str]:
    return [_picking(build, node).stack]


def replace(build: Builder, node: NodeProto) -> None:
    left, stack, steps, swapped = _picking(build, node)
    weights, kind = read_weights(stack, build.source, build.constants), element_type(build, stack)
    *batch, _, _ = weights.values.shape
    weights = weights.arranged(lambda array: array.reshape(-1, *array.shape[-2:]))
    if swapped != left:  # W @ x is the transpose of x.T @ W.T
        weights = weights.arranged(lambda array: array.swapaxes(1, 2))
    count, inputs, outputs = weights.values.shape
    build.make_room(count)

    def sizes(*values: int) -> str:
        return build.constant(values, np.int64)

    def turned(name: str) -> str:
        return build.emit("Einsum", name, equation="...ij->...ji") if left else name

    numbers = build.emit("Range", *(build.constant(n, np.int64) for n in (0, count, 1)))
    numbers = build.reshape(numbers, [*batch, 1, 1])
    for step in steps:
        numbers = build.emit(step.op_type, numbers, *step.input[1:])
        build.nodes[-1].attribute.extend(step.attribute)
        numbers = build.slice(build.slice(numbers, -1, 0, 1), -2, 0, 1)

    def multiply(x: Activation) -> str:
        rows = build.emit("Expand", turned(x.name), build.emit("Shape", numbers))
        places = build.slice(build.emit("Shape", rows), 0, 0, -1)
        owners = build.emit("Expand", numbers, build.emit("Concat", places, sizes(1), axis=0))
        owners, rows = build.reshape(owners, [-1]), build.reshape(rows, [-1, inputs])
        positions, parts = [], []
        for index in range(count):
            mine = build.emit("Equal", owners, build.constant(index, np.int64))
            positions.append(build.reshape(build.emit("NonZero", mine), [-1]))
            own = dataclasses.replace(x, name=build.emit("Gather", rows, positions[-1]), rank=2)
            matrix = weights.arranged(operator.itemgetter(index))
            name = f"{node.name}.{index}" if count > 1 else node.name
            parts.append(matmul(build, name, own, matrix))
        y = build.emit("Concat", *parts, axis=0)
        order = build.reshape(build.emit("Concat", *positions, axis=0), [-1, 1])
        shape = build.emit("Concat", places, sizes(outputs), axis=0)
        return turned(build.emit("Reshape", build.emit("ScatterND", y, order, y), shape))

    _, variable = weights_first(node.input, left)
    y = float_product(build, variable, weights, kind, multiply)
    cast_back(build, y, kind, node.output[0])
