"""Replaces a matrix or convolution node, float or quantized, by calls of encrypted layers."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..._plan.geometry import ConvGeometry, LinearGeometry
from ..graphs import MICROSOFT, attributes, named, optional_input
from ..run.calls import AUTO_PADS, ConvCall, MatMulCall, same_padding, spans
from .builder import (
    FLOATS,
    INTEGER_BITS,
    Activation,
    Builder,
    Obstacle,
    Weights,
    dequantizer,
    read_weights,
)

_FLOAT = ("Gemm", "MatMul", "Conv", "ConvTranspose")
_INTEGER = ("MatMulInteger", "ConvInteger")
_SCALED = ("QLinearMatMul", "QLinearConv", "QGemm")
OPERATORS = (*_FLOAT, *_INTEGER, *_SCALED[:2], f"{MICROSOFT}.QGemm")

_Item = TypeVar("_Item")


def weights_first(pair: Sequence[_Item], left: bool) -> tuple[_Item, _Item]:
    """Of something that each operand has: the constant's, and then the variable's."""
    first, second = pair
    return (first, second) if left else (second, first)


def product(build: Builder, node: NodeProto, x: Activation, weights: Weights, left: bool) -> str:
    """The float64 product, with no bias or factor. `left` says that the constant comes first."""
    if "Conv" in node.op_type:
        if left:
            return _constant_image(build, node, x, weights)
        return _convolve(build, node, x, weights)
    options, axes = attributes(node), weights.values.ndim
    if "Gemm" in node.op_type and not left and axes != 2:
        raise ValueError(f"its weights have shape {weights.values.shape}, not two axes")
    if options.get("transA" if left else "transB") and axes > 1:
        weights = weights.arranged(lambda array: array.swapaxes(-1, -2))
    transposed = bool(options.get("transB" if left else "transA"))
    return matmul(build, node.name, x, weights, left=left, transposed=transposed)


def matmul(
    build: Builder,
    name: str,
    x: Activation,
    weights: Weights,
    *,
    left: bool = False,
    transposed: bool = False,
) -> str:
    """As `numpy.matmul`. A batched constant gives the layers `name.0`, `name.1` and so on."""
    shape = weights.values.shape
    if not shape:
        raise ValueError("its weights are a scalar")
    if len(shape) == 1:
        weights = weights.arranged(lambda array: array[None])
    elif not left:
        weights = weights.arranged(lambda array: array.swapaxes(-1, -2))
    if not weights.values.size:
        sizes = [max(size, 1) for size in weights.values.shape]
        build.constants.make_room(math.prod(sizes), f"the node {named(name)}")
        weights = Weights(np.zeros(sizes))
    outputs, inputs = weights.values.shape[-2:]
    count = math.prod(shape[:-2])
    build.make_room(count)
    layers = [
        build.layer(
            name if count == 1 else f"{name}.{position}",
            LinearGeometry(inputs, outputs),
            weights.arranged(lambda array, index=index: array[index]),  # type: ignore[misc]
            x,
        )
        for position, index in enumerate(np.ndindex(shape[:-2]))
    ]
    rank = x.rank
    if rank:  # an operand that is a vector leaves no axis of its own
        vectors = [rank, len(shape)].count(1)
        rank = max(rank, len(shape), 2) - vectors
    return build.call(MatMulCall, x, layers, rank, shape=shape, left=left, transposed=transposed)


def _convolve(build: Builder, node: NodeProto, x: Activation, weights: Weights) -> str:
    options, transposed = attributes(node), node.op_type == "ConvTranspose"
    geometry = _unpadded(options, weights.values.shape, transposed)
    dims, auto_pad = geometry.dims, options.get("auto_pad") or "NOTSET"
    if auto_pad not in AUTO_PADS:
        raise ValueError(f"auto_pad is {named(auto_pad)}")
    output_shape = options.get("output_shape", [])[-dims:]
    extra = options.get("output_padding", [0] * dims)
    padding, at_call = [(0, 0)] * dims, "NOTSET"
    if output_shape or (
        auto_pad.startswith("SAME") and not transposed and max(geometry.stride) > 1
    ):
        at_call = auto_pad
    elif auto_pad.startswith("SAME"):
        axes = zip(spans(geometry), extra, geometry.stride, strict=True)
        padding = [same_padding(max(span + e - stride, 0), auto_pad) for span, e, stride in axes]
    elif auto_pad == "NOTSET" and (pads := options.get("pads")):
        padding = list(zip(pads[:dims], pads[dims:], strict=True))
    ends = tuple((before, after - e) for (before, after), e in zip(padding, extra, strict=True))
    layer = build.layer(node.name, dataclasses.replace(geometry, padding=ends), weights, x)
    x = dataclasses.replace(x, rank=dims + 2)
    return build.call(ConvCall, x, [layer], x.rank, auto_pad=at_call, output_shape=output_shape)


def _unpadded(options: dict[str, Any], shape: tuple[int, ...], transposed: bool) -> ConvGeometry:
    first, second, *kernel = shape
    if options.get("kernel_shape", kernel) != kernel:
        raise ValueError(f"kernel_shape is {options['kernel_shape']}, but the weights have {shape}")
    groups, ones = options.get("group", 1), [1] * len(kernel)
    inputs, outputs = (first, second * groups) if transposed else (second * groups, first)
    return ConvGeometry(
        inputs,
        outputs,
        tuple(kernel),
        options.get("strides", ones),
        ((0, 0),) * len(kernel),
        options.get("dilations", ones),
        groups,
        transposed=transposed,
    )


def filter_size(build: Builder, node: NodeProto) -> list[int] | None:
    """The kernel's size in a convolution whose filter is computed, if it is the same every time."""
    sizes = attributes(node).get("kernel_shape") or (build.source.shape(node.input[1]) or [])[2:]
    return [size for size in sizes if size] if sizes and all(sizes) else None


def _constant_image(build: Builder, node: NodeProto, x: Activation, weights: Weights) -> str:
    """A constant convolved with a computed filter, which multiplies the constant's patches.

    The node itself gives those patches, for filters that each have a single one.
    """
    kernel, groups = filter_size(build, node) or [], attributes(node).get("group", 1)
    channels, taps = weights.values.shape[1] // groups, math.prod(kernel)
    size = channels * taps
    build.constants.make_room(groups * size**2, f"the node {named(node.name)}")
    unit = np.eye(size, dtype=np.float32).reshape(size, channels, *kernel)
    filters = x.name
    if node.op_type == "ConvTranspose":
        unit = unit.swapaxes(0, 1)
        split = build.reshape(filters, [groups, channels, -1, taps])
        filters = build.emit("Transpose", split, perm=[0, 2, 1, 3])
    probe = helper.make_node(node.op_type, [build.fresh(), build.fresh()], [build.fresh()])
    probe.attribute.extend(node.attribute)
    values = weights.floats().astype(np.float32), np.vstack([unit] * groups)
    arrays = dict(zip(probe.input, values, strict=True))
    patches = build.constants.evaluate(probe.output[0], [probe], arrays)
    batch, _, *places = patches.shape
    matrices = Weights(patches.swapaxes(0, 1).reshape(groups, size, -1))
    rows = dataclasses.replace(x, name=build.reshape(filters, [groups, -1, size]), rank=3)
    y = build.reshape(matmul(build, node.name, rows, matrices), [-1, batch, *places])
    return build.emit("Transpose", y, perm=[1, 0, *range(2, 2 + len(places))])


def _operands(node: NodeProto) -> tuple[str, str]:
    return optional_input(node, 0), optional_input(node, 3 if node.op_type in _SCALED else 1)


def check_stored(build: Builder, *names: str) -> None:
    """Weights must be the same in every run."""
    for name in names:
        if any(value.name == name for value in build.source.inputs):
            raise Obstacle(
                f"takes {named(name)} from the model's inputs, not from stored weights. If those "
                "are weights, export the model with them (export_params=True, in PyTorch)"
            )
        if name and name not in build.constants:
            raise Obstacle(f"has no stored weights: {named(name)} is computed from the input")


def weights_of(build: Builder, node: NodeProto) -> list[str]:
    first, second = _operands(node)
    left = first in build.constants
    if left and second in build.constants:
        raise Obstacle("multiplies two constants")
    name = first if left else second
    check_stored(build, name)
    shape, quantized = _shape(build, name), node.op_type not in _FLOAT
    if quantized and _bits(build, node, left) is None:
        raise Obstacle("is quantized to floats, not to integers")
    weight_zero, _ = weights_first(_zero_points(node), left)
    if node.op_type == "QGemm" and weight_zero not in build.constants:
        raise Obstacle("has no stored zero point for its weights")
    convolves = "Conv" in node.op_type
    if 0 in (shape if convolves else shape[:-2]):
        raise Obstacle("has no weights")
    if convolves and len(shape) > 5:
        raise Obstacle("convolves over more than three axes")
    if convolves and left and (quantized or not filter_size(build, node)):
        raise Obstacle("convolves a constant with a filter that is quantized or has no fixed size")
    return [name]


def _shape(build: Builder, constant: str) -> tuple[int, ...]:
    inferred = build.source.shape(constant)
    if inferred is None or None in inferred:
        return tuple(build.constants[constant].shape)
    return tuple(size or 0 for size in inferred)


def replace(build: Builder, node: NodeProto) -> None:
    left = _operands(node)[0] in build.constants
    if node.op_type in _FLOAT:
        _replace_float(build, node, left)
    elif node.op_type in _SCALED:
        _replace_scaled(build, node, left)
    else:
        cast_back(build, _integer_product(build, node, left), TensorProto.INT32, node.output[0])


def cast_back(build: Builder, y: str, to: int, output: str = "") -> str:
    """Integers go by way of int64, so that one too large for its type wraps as it would have."""
    return build.cast(y if to in FLOATS else build.cast(y, TensorProto.INT64), to, output)


def _by_channel(build: Builder, node: NodeProto, name: str, rank: int) -> str:
    """A bias or a scale, in the shape in which it broadcasts over the node's output."""
    return build.reshape(name, [-1] + [1] * (rank - 2)) if "Conv" in node.op_type else name


def _replace_float(build: Builder, node: NodeProto, left: bool) -> None:
    name, variable = weights_first(_operands(node), left)
    weights = read_weights(name, build.source, build.constants)
    kind = element_type(build, name)
    y = float_product(
        build, variable, weights, kind, lambda x: product(build, node, x, weights, left)
    )
    options = attributes(node)
    y = _times(build, y, options.get("alpha", 1))
    if (bias := optional_input(node, 2)) and options.get("beta", 1):
        term = _times(build, build.cast(bias), options.get("beta", 1))
        y = build.emit("Add", y, _by_channel(build, node, term, weights.values.ndim))
    cast_back(build, y, kind, node.output[0])


def float_product(
    build: Builder, variable: str, weights: Weights, kind: int, apply: Callable[[Activation], str]
) -> str:
    """`apply` to a value of type `kind`, which goes as integers if it and `weights` hold some."""
    x = Activation(build.cast(variable), build.rank(variable), exact=kind not in FLOATS)
    if x.exact or weights.steps is None or not (grid := _grid(build, variable, kind)):
        return apply(x)
    step = build.reshape(build.cast(grid[0]), [])
    y = apply(Activation.centred(build.emit("Div", x.name, step), x.rank, grid[1]))
    return build.emit("Mul", y, step)


def element_type(build: Builder, constant: str) -> int:
    known = build.source.element_type(constant)
    return known or helper.np_dtype_to_tensor_dtype(build.constants[constant].dtype)


def _times(build: Builder, name: str, factor: float) -> str:
    return name if factor == 1 else build.emit("Mul", name, build.constant(factor))


def _grid(build: Builder, variable: str, kind: int) -> tuple[str, int] | None:
    """The step and the bits of a float input that holds dequantized integers with one step."""
    if (found := dequantizer(variable, build.source, build.constants)) is None:
        return None
    node, bits = found
    step = node.input[1]
    single = build.source.shape(step) in ([], [1])
    wide = {kind, build.source.element_type(step)} <= {TensorProto.FLOAT, TensorProto.DOUBLE}
    return (step, bits) if single and bits <= (16 if wide else 8) else None


def _zero_points(node: NodeProto) -> tuple[str, str]:
    return optional_input(node, 2), optional_input(node, 5 if node.op_type in _SCALED else 3)


def _bits(build: Builder, node: NodeProto, left: bool) -> tuple[int, int] | None:
    """Of a quantized node's weights and its input, or None if they are floats of 8 bits."""
    pairs = weights_first(list(zip(_operands(node), _zero_points(node), strict=True)), left)
    types = build.source.element_type
    weight, variable = (types(name) or types(zero) or TensorProto.INT8 for name, zero in pairs)
    if weight in INTEGER_BITS and variable in INTEGER_BITS:
        return INTEGER_BITS[weight], INTEGER_BITS[variable]
    return None


def _is_vector(build: Builder, name: str) -> bool:
    """Whether a scale or a zero point has one axis, with a value for each row or column."""
    shape = build.source.shape(name)
    return shape is not None and len(shape) == 1 and shape != [1]


def _integer_product(build: Builder, node: NodeProto, left: bool) -> str:
    """The exact product of the two operands, each less its zero point."""
    options = attributes(node)
    name, variable = weights_first(_operands(node), left)
    weight_zero, input_zero = weights_first(_zero_points(node), left)
    weight_bits, input_bits = _bits(build, node, left) or (8, 8)
    down_rows = (not options.get("transA"), "Conv" in node.op_type or options.get("transB"))
    weights_down_rows, input_down_rows = weights_first(down_rows, left)

    x = build.cast(variable)
    if input_zero:
        zero = build.cast(input_zero)
        if input_down_rows and _is_vector(build, input_zero):
            zero = build.reshape(zero, [-1, 1])
        x = build.emit("Sub", x, zero)
    stored = build.constants[name]
    integers = stored.astype(np.int32)
    if weight_zero in build.constants:
        zeros = build.constants[weight_zero]
        if weights_down_rows and zeros.ndim == 1:
            axes = stored.ndim - 1 if "Conv" in node.op_type else min(stored.ndim - 1, 1)
            zeros = zeros.reshape(-1, *[1] * axes)
        integers -= zeros
    centred = Activation.centred(x, build.rank(variable), input_bits)
    y = product(build, node, centred, Weights.of_integers(integers, weight_bits), left)
    if weight_zero and weight_zero not in build.constants:  # the client takes its share away
        zero = _by_channel(build, node, build.cast(weight_zero), stored.ndim)
        if left and _is_vector(build, weight_zero):
            zero = build.reshape(zero, [-1, 1])
        sums = _product_with_ones(build, node, left, np.ones_like(stored))
        y = build.emit("Sub", y, build.emit("Mul", sums, zero))
    return y


def _product_with_ones(build: Builder, node: NodeProto, left: bool, ones: np.ndarray) -> str:
    """For each output, the sum of the inputs that meet in it, less their zero point."""
    inputs = [*_operands(node), *_zero_points(node)]
    place = 0 if left else 1
    inputs[place] = build.constant(ones, ones.dtype)
    inputs[2 + place] = ""  # the ones have no zero point
    sums = build.emit("ConvInteger" if "Conv" in node.op_type else "MatMulInteger", *inputs)
    build.nodes[-1].attribute.extend(node.attribute)
    return build.cast(sums)


def _replace_scaled(build: Builder, node: NodeProto, left: bool) -> None:
    """Rescales in float32, in onnxruntime's order, so that the same integers come out."""
    y, gemm = _integer_product(build, node, left), node.op_type == "QGemm"
    constant, _ = weights_first(_operands(node), left)
    rank = len(_shape(build, constant))
    bias, scale, zero = (optional_input(node, i) for i in ((6, 7, 8) if gemm else (8, 6, 7)))
    if bias:
        y = build.emit("Add", y, _by_channel(build, node, build.cast(bias), rank))

    def single(name: str) -> str:
        narrow = build.cast(name, TensorProto.FLOAT)
        return build.reshape(narrow, []) if build.source.shape(name) == [1] else narrow

    first, second = single(node.input[1]), _by_channel(build, node, single(node.input[4]), rank)
    if _is_vector(build, node.input[1]):
        first = build.reshape(first, [-1, 1])
    if (alpha := attributes(node).get("alpha", 1)) != 1:
        first = build.emit("Mul", build.constant(alpha, np.float32), first)
    factor = build.emit("Mul", first, second)
    if scale:
        factor = build.emit("Div", factor, single(scale))
    y = build.emit("Mul", build.cast(y, TensorProto.FLOAT), factor)
    if scale:
        one = build.constant(1, np.float32)
        if zero:
            zero = build.reshape(zero, [])
        build.emit("QuantizeLinear", y, one, zero, output=node.output[0])
    else:
        build.emit("Identity", y, output=node.output[0])
