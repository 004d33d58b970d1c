"""The product in a matrix or convolution node, as calls of encrypted layers."""

import dataclasses
import math
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from ..._plan.geometry import ConvGeometry, LinearGeometry
from ..graphs import attributes, named
from ..run.calls import AUTO_PADS, ConvCall, MatMulCall, same_padding, spans
from .builder import Builder
from .operands import Activation, Weights


def product(build: Builder, node: NodeProto, x: Activation, weights: Weights, left: bool) -> str:
    """The float64 product, with no bias or factor. `left` says that the constant comes first."""
    if "Conv" in node.op_type:
        return (_constant_image if left else _convolve)(build, node, x, weights)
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
    rank = x.rank and max(x.rank, len(shape), 2) - (x.rank == 1) - (len(shape) == 1)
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
