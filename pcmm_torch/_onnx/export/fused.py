"""Takes apart the products that onnxruntime's optimiser and quantizers fuse with other steps."""

import dataclasses
import math

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..graphs import MICROSOFT, attributes, optional_input
from . import products
from .activations import NamedActivation
from .builder import Activation, Builder, Obstacle, Weights, read_weights
from .constants import Array
from .products import check_stored, element_type, matmul, product

_STANDARD = {"FusedConv": "Conv", "FusedGemm": "Gemm"}
_TRANSPOSING = ("FusedMatMul", "TransposeMatMul")
_OTHERS = (
    "Attention",
    "QAttention",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
    "MatMulNBits",
)
OPERATORS = [f"{MICROSOFT}.{name}" for name in (*_STANDARD, *_TRANSPOSING, *_OTHERS)]

_FLOAT = TensorProto.FLOAT


def _plain(node: NodeProto, operator: str, inputs: list[str], output: str) -> NodeProto:
    """The node's product as a standard operator, which ignores the attributes that it lacks."""
    plain = helper.make_node(operator, inputs, [output], node.name)
    plain.attribute.extend(node.attribute)
    return plain


def weights_of(build: Builder, node: NodeProto) -> list[str]:
    if node.op_type not in _OTHERS:
        operator = _STANDARD.get(node.op_type, "MatMul")
        return products.weights_of(build, _plain(node, operator, node.input[:2], ""))
    if node.input[0] in build.constants:
        raise Obstacle("has a constant where its input should be")
    if node.op_type == "MatMulNBits":  # with its scales, zero points and groups
        check_stored(build, *node.input[1:5])
    else:
        check_stored(build, *node.input[1:2])
    if attributes(node).get("weight_prepacked"):
        raise Obstacle("has weights that are laid out for a GPU")
    return [node.input[1]]


def replace(build: Builder, node: NodeProto) -> None:
    if node.op_type in _STANDARD:
        _activated(build, node)
    elif node.op_type in _TRANSPOSING:
        _transposed(build, node)
    elif node.op_type == "MatMulNBits":
        _in_blocks(build, node)
    elif node.op_type.endswith("Attention"):
        _attention(build, node)
    else:
        x, w, *others = (optional_input(node, index) for index in range(7))
        if node.op_type == "MatMulIntegerToFloat":
            x_scale, w_scale, x_zero, w_zero, bias = others
        else:
            w_scale, w_zero, bias, *_ = others
            quantized = [build.fresh() for _ in range(3)]
            build.nodes.append(helper.make_node("DynamicQuantizeLinear", [x], quantized))
            x, x_scale, x_zero = quantized
        y = _scaled(build, node, [x, w, x_zero, w_zero], x_scale, w_scale)
        _finish(build, node, y, bias)


def _finish(build: Builder, node: NodeProto, y: str, bias: str) -> None:
    if bias:
        build.emit("Add", y, bias, output=node.output[0])
    else:
        build.emit("Identity", y, output=node.output[0])


def _scaled(build: Builder, node: NodeProto, inputs: list[str], *scales: str) -> str:
    """A `MatMulInteger` of `inputs`, times the scales of its two operands."""
    products.replace(build, _plain(node, "MatMulInteger", inputs, y := build.fresh()))
    kind = build.source.element_type(scales[-1]) or _FLOAT
    factor = build.cast(build.emit("Mul", *scales), _FLOAT)
    return build.cast(build.emit("Mul", build.cast(y, _FLOAT), factor), kind)


def _activated(build: Builder, node: NodeProto) -> None:
    options, y = attributes(node), build.fresh()
    products.replace(build, _plain(node, _STANDARD[node.op_type], node.input[:3], y))
    if addend := optional_input(node, 3):
        y = build.emit("Add", y, addend)
    if name := options.get("activation"):
        if node.op_type == "FusedConv":
            parameters = iter(options.get("activation_params", []))
            lists = [parameters, parameters]  # both are taken from the one list, in turn
        else:
            keys = "activation_alpha", "activation_gamma" if name == "Selu" else "activation_beta"
            lists = [iter([options[key]] if key in options else []) for key in keys]
        y = NamedActivation(name, lists).emit(build, build.cast(y, _FLOAT))
    stored = next(name for name in node.input if name in build.constants)
    build.cast(y, element_type(build, stored), node.output[0])


def _transposed(build: Builder, node: NodeProto) -> None:
    """`transBatch` moves the first axis to the last but one. Both operands then have one rank."""
    options, left = attributes(node), node.input[0] in build.constants
    name, variable = products.weights_first(node.input, left)
    own, other = products.weights_first(("A", "B"), left)
    weights, kind = read_weights(name, build.source, build.constants), element_type(build, name)
    rank = weights.values.ndim
    order = [*range(1, rank - 1), 0, rank - 1]
    if options.get(f"transBatch{own}"):
        weights = weights.arranged(lambda array: array.transpose(order))

    def multiply(x: Activation) -> str:
        if options.get(f"transBatch{other}"):
            x = dataclasses.replace(x, name=build.emit("Transpose", x.name, perm=order))
        return product(build, _plain(node, "MatMul", [], ""), x, weights, left)

    y = products.float_product(build, variable, weights, kind, multiply)
    build.cast(build.emit("Mul", y, build.constant(options.get("alpha", 1))), kind, node.output[0])


def _attention(build: Builder, node: NodeProto) -> None:
    """The projections are a layer, and the node goes on from them with an identity for weights.

    That keeps its masks, its cache and its rotations exactly as onnxruntime has them.
    """
    x, w, bias, *others = (optional_input(node, i) for i in range(max(len(node.input), 9)))
    if node.op_type == "QAttention":
        x_scale, w_scale, mask, x_zero, w_zero, past = others
        y = _scaled(build, node, [x, w, x_zero, w_zero], x_scale, w_scale)
        kind, others = build.source.element_type(w_scale) or _FLOAT, [mask, past]
    else:
        products.replace(build, _plain(node, "MatMul", [x, w], y := build.fresh()))
        kind, others = element_type(build, w), node.input[3:]
    side = build.layers[build.calls[-1].layers[0]].geometry.weight_shape[0]
    square = build.emit("ConstantOfShape", build.constant([side, side], np.int64))
    inputs = [y, build.cast(build.emit("EyeLike", square), kind), bias, *others]
    rest = helper.make_node("Attention", inputs, node.output, domain=MICROSOFT)
    rest.attribute.extend(node.attribute)
    build.nodes.append(rest)


def _unpacked(packed: Array, rows: int, bits: int) -> Array:
    """Integers of `bits` bits, of which each byte holds several, the lowest first."""
    fields: Array = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(fields & (2**bits - 1), np.int16).reshape(rows, -1)


def _in_blocks(build: Builder, node: NodeProto) -> None:
    """`MatMulNBits`: each output's weights come in blocks, with a scale and a zero point each."""
    options = attributes(node)
    outputs, inputs = options["N"], options["K"]
    bits, block = options.get("bits", 4), options["block_size"]
    x, packed, scales, zeros, groups, bias = (optional_input(node, index) for index in range(6))
    if bits not in (2, 4, 8):
        raise ValueError(f"its weights have {bits} bits, not 2, 4 or 8")
    integers = _unpacked(build.constants[packed], outputs, bits)[:, :inputs]
    if integers.shape != (outputs, inputs):
        raise ValueError(f"it has {integers.size} weights, not {outputs} × {inputs}")
    blocks = build.constants[groups][:inputs] if groups else np.arange(inputs) // block
    steps = build.constants[scales].reshape(outputs, math.ceil(inputs / block))
    centres: Array = np.full(steps.shape, 2 ** (bits - 1), np.int16)
    if zeros:
        centres = build.constants[zeros].reshape(outputs, -1)
        if centres.dtype == np.uint8:
            centres = _unpacked(centres, outputs, bits)
        elif (centres == centres.round()).all():
            centres = centres.astype(np.int32)
    weights = Weights((integers - centres[:, blocks]).T, steps[:, blocks].T, bits)
    kind = element_type(build, scales)
    y = products.float_product(
        build, x, weights, kind, lambda x: matmul(build, node.name, x, weights)
    )
    _finish(build, node, build.cast(y, kind), bias)
