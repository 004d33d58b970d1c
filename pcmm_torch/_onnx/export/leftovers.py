"""The weights that stay in the client's graph: as few as can be, and all of them reported."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from ..._bundle.exposure import find_exposed
from ..._errors import RangeError
from ..graphs import ML, all_nodes, all_tensors, named, needed, reads, writes
from ..protos import to_array
from . import classical, linear_nodes
from .builder import Builder
from .operands import FLOATS, INTEGER_BITS

_WEIGHT_TYPES = {*FLOATS, *(kind for kind, bits in INTEGER_BITS.items() if bits <= 16)}
_RESCALING = ("Cast", "DequantizeLinear", "Mul", "QuantizeLinear")
_TAKE_NO_WEIGHTS = ("Resize", "Upsample", "QuantizeLinear", "DequantizeLinear")


def _size(tensor: TensorProto) -> int:
    return math.prod(tensor.dims)


def prune(build: Builder, wanted: Sequence[str], secret: Collection[str]) -> None:
    """Keep what `wanted` depends on, with as little as can be of the `secret` initializers.

    Where the client reads only a part of one, or its shape, that alone is stored.
    """
    constants = build.constants
    variable = [node for node in build.nodes if not all(n in constants for n in writes(node))]
    folded = set()
    for name in sorted(needed(variable, wanted)[1] - build.initializers.keys()):
        if name in constants:
            behind = needed(build.nodes, [name])[1].intersection(secret)
            size = sum(_size(build.initializers[n]) for n in behind)
            if size and isinstance(value := constants[name], np.ndarray) and value.size < size:
                build.initializers[name] = numpy_helper.from_array(value, name)
                folded.add(name)
    build.nodes, used = needed(build.nodes, wanted, folded)
    for node in build.nodes:  # one that has several outputs may be needed for another
        for index, name in enumerate(node.output):
            if name in folded:
                node.output[index] = build.fresh()
    build.initializers = {name: t for name, t in build.initializers.items() if name in used}


def stored_tensors(build: Builder) -> list[TensorProto]:
    nested = (tensor for node in build.nodes for tensor in all_tensors(node))
    return [*build.initializers.values(), *nested]


def check_no_nan(build: Builder) -> None:
    """A NaN in a bias or another weight would reach the results unseen. A scalar may be meant."""
    for tensor in stored_tensors(build):
        if tensor.data_type in FLOATS and tensor.dims and np.isnan(to_array(tensor)).any():
            raise RangeError(
                f"the weights {named(tensor.name)} hold nan. Check the checkpoint, or the "
                "training that made it."
            )


def exposed(build: Builder, sources: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """The client's tensor for each layer that was made from it, or from a copy of it."""
    sizes = {math.prod(layer.geometry.weight_shape) for layer in build.layers}
    alike = (t for t in stored_tensors(build) if t.data_type in FLOATS and _size(t) in sizes)
    copies = ((t.name, to_array(t).astype(np.float64)) for t in alike if _size(t) > 1)
    tied = {
        layer: name
        for layer, names in sources.items()
        for name in names
        if name in build.initializers
    }
    return find_exposed(([layer.whole()] for layer in build.layers), copies) | tied


def plain(build: Builder, encrypted: Collection[str]) -> dict[str, str]:
    """The operator of each node that keeps weights, bar the layers' biases and scales."""
    nodes = build.source.nodes
    results: set[str] = set()  # the layers' outputs, on their way to a bias
    for node in nodes:
        follows = node.op_type in _RESCALING and not results.isdisjoint(node.input)
        if node.name in encrypted or follows:
            results.update(node.output)
    return {
        node.name: node.op_type
        for node in nodes
        if node.name not in encrypted
        and not all(name in build.constants for name in writes(node))
        and _has_weights(build, node, results)
    }


def _has_weights(build: Builder, node: NodeProto, results: Collection[str]) -> bool:
    makers = (build.constants.producers.get(name) for name in node.input)
    joins_scales = any(maker and maker.op_type == "DynamicQuantizeLinear" for maker in makers)
    if node.op_type in _TAKE_NO_WEIGHTS or (node.op_type == "Mul" and joins_scales):
        return False
    if node.op_type in classical.OPERATORS or linear_nodes.weight_of(build, node):
        return True
    constants = (name for name in reads(node) if name in build.constants)
    tensors = [
        *(t for name in constants for t in build.constants.sources(name)),
        *all_tensors(node),
    ]
    weights = [t for t in tensors if t.data_type in _WEIGHT_TYPES and _size(t) > 1]
    if node.op_type in ("Add", "QLinearAdd") and any(name in results for name in node.input):
        weights = [tensor for tensor in weights if _size(tensor) != max(tensor.dims)]
    listed = (item.floats for n in all_nodes([node]) if n.domain == ML for item in n.attribute)
    return bool(weights) or any(len(floats) > 1 for floats in listed)
