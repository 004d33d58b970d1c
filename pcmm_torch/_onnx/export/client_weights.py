"""The weights that stay in the client's graph: as few as can be, and all of them reported."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from ..._client.layers import Layer
from ..._errors import RangeError
from ..._model.client_weights import find_exposed
from ..graphs import all_nodes, all_tensors, named, needed, pruned, subgraphs
from ..run.client_weights import holds_weights, own_weights
from ..runtime import to_array
from .builder import FLOATS, Builder
from .constants import Array

_MOST_TRIED = 100
_RESCALING = ("Cast", "DequantizeLinear", "Mul", "QuantizeLinear")
_TAKE_NO_WEIGHTS = ("Resize", "Upsample", "QuantizeLinear", "DequantizeLinear")


def _size(tensor: TensorProto) -> int:
    return math.prod(tensor.dims)


def prune(build: Builder, secret: Collection[str]) -> None:
    """Keep what the outputs depend on, with as little as can be of the `secret` initializers.

    Where the client reads only a part of one, or its shape, that alone is stored.
    """
    constants, wanted = build.constants, [value.name for value in build.source.outputs]
    nodes = list(all_nodes(pruned(build.nodes, wanted)[0]))
    fixed = [node for node in nodes if constants.makes(node)]
    variable = (node for node in nodes if not constants.makes(node))
    read = {*wanted, *(name for node in variable for name in node.input)}
    own = {value.name for node in nodes for graph in subgraphs(node) for value in graph.output}
    folded = set()
    for name in sorted(read - own - build.initializers.keys()):
        if name in constants:
            behind = needed(fixed, [name])[1].intersection(secret)
            size = sum(_size(build.initializers[n]) for n in behind)
            if size and (value := constants.smaller_than(size, name)) is not None:
                build.initializers[name] = numpy_helper.from_array(value, name)
                folded.add(name)
    build.nodes, _ = pruned(build.nodes, wanted, folded)
    used = set(wanted)
    for node in all_nodes(build.nodes):  # one that has several outputs may be needed for another
        used.update(node.input)
        for index, name in enumerate(node.output):
            if name in folded:
                node.output[index] = build.fresh()
    build.initializers = {name: t for name, t in build.initializers.items() if name in used}


def check_no_nan(build: Builder) -> None:
    """A NaN in a bias or another weight would reach the results unseen. A scalar may be meant."""
    nested = (tensor for node in build.nodes for tensor in all_tensors(node))
    for tensor in (*build.initializers.values(), *nested):
        if tensor.data_type in FLOATS and tensor.dims and np.isnan(to_array(tensor)).any():
            raise RangeError(
                f"the weights {named(tensor.name)} hold nan. Check the checkpoint, or the "
                "training that made it."
            )


def copied(model: ModelProto, layers: Sequence[Layer]) -> dict[str, str]:
    """The client's tensor for each layer whose weights it shows, as a tie or as a copy."""
    sizes = {math.prod(layer.geometry.weight_shape) for layer in layers}
    alike = (t for t in all_tensors(model) if t.data_type in FLOATS and _size(t) in sizes)
    copies = ((t.name, to_array(t).astype(np.float64)) for t in alike if _size(t) > 1)
    return find_exposed(([layer] for layer in layers), copies)


def tied(build: Builder, stored: Mapping[str, Sequence[str]]) -> tuple[dict[str, str], list[str]]:
    """The client's tensor for each layer that it shows in part, and the nodes that it shows whole.

    `stored` has the initializers that each node's weights were made from. An exporter that folds a
    transpose, a slice or a concatenation of a tied weight leaves a copy, or a block of one.
    """
    exposed, whole = {}, set()
    for layer in build.layers.values():
        sources = [build.source.initializers[name] for name in stored[layer.names[1]]]
        if shared := [tensor.name for tensor in sources if tensor.name in build.initializers]:
            exposed[layer.name] = shared[-1]
            largest = max(map(_size, sources))
            if all(t.name in shared for t in sources if _size(t) > 1 or largest == 1):
                whole.add(layer.name)
    matrices = [layer for layer in build.layers.values() if layer.values.ndim == 2]
    for name, tensor in build.initializers.items():
        if tensor.data_type in FLOATS and len(tensor.dims) == 2 and min(tensor.dims) > 1:
            alike = [layer for layer in matrices if set(layer.values.shape) & set(tensor.dims)]
            held = to_array(tensor) if alike else np.empty(0)
            for layer in alike:
                for own, theirs in itertools.product(
                    (layer.values, layer.values.T), (held, held.T)
                ):
                    if _is_block(own, theirs):
                        whole.add(layer.name)
                    if _is_block(own, theirs) or _is_block(theirs, own):
                        exposed.setdefault(layer.name, name)
    secret = {layer.names[1] for layer in build.layers.values() if layer.name not in whole}
    return exposed, [node for node in stored if node not in secret]


def _is_block(part: Array, whole: Array) -> bool:
    """Whether `part` is a run of the columns of `whole`, or all of them."""
    (rows, width), spare = part.shape, whole.shape[1] - part.shape[1]
    if rows != len(whole) or spare < 0 or min(part.shape) < 2:
        return False
    row, column = divmod(int(np.abs(part).argmax()), width)  # a zero would match in many places
    starts = np.flatnonzero(whole[row, column : column + spare + 1] == part[row, column])
    return bool(part[row, column]) and any(
        np.array_equal(whole[row, start : start + width], part[row])
        and np.array_equal(whole[:, start : start + width], part)
        for start in starts[:_MOST_TRIED]
    )


def plain(build: Builder, encrypted: Collection[str], left_out: Collection[str]) -> dict[str, str]:
    """The operator of each node that keeps weights, bar the layers' biases and scales."""
    nodes = list(all_nodes(build.source.nodes))
    results: set[str] = set()  # the layers' outputs, on their way to a bias
    for node in nodes:
        follows = node.op_type in _RESCALING and not results.isdisjoint(node.input)
        if node.name in encrypted or follows:
            results.update(node.output)
    return {
        node.name: node.op_type
        for node in nodes
        if node.name not in encrypted
        and not build.constants.makes(node)
        and (node.name in left_out or _has_weights(build, node, results))
    }


def _has_weights(build: Builder, node: NodeProto, results: Collection[str]) -> bool:
    makers = (build.constants.producers.get(name) for name in node.input)
    joins_scales = any(maker and maker.op_type == "DynamicQuantizeLinear" for maker in makers)
    if node.op_type in _TAKE_NO_WEIGHTS or (node.op_type == "Mul" and joins_scales):
        return False
    given = [*node.input, *(value.name for graph in subgraphs(node) for value in graph.output)]
    tensors = [t for n in given if n in build.constants for t in build.constants.sources(n)]
    weights = [tensor for tensor in tensors if holds_weights(tensor)]
    if node.op_type in ("Add", "QLinearAdd") and any(name in results for name in node.input):
        weights = [tensor for tensor in weights if _size(tensor) != max(tensor.dims)]
    if node.op_type in ("Expand", "Tile"):  # as exporters make a recurrence's first state
        weights = [tensor for tensor in weights if to_array(tensor).any()]
    return bool(weights or own_weights(node))
