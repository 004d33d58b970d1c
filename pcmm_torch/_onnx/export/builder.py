"""Builds the client's graph: operands, the nodes around each call, and the layers behind it."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ..._io.limits import check_limit
from ..._io.plain import peak
from ..._model.draft import DraftLayer, Quantized
from ..._plan.geometry import Geometry
from ..graphs import all_nodes, attributes, optional_input, subgraphs
from ..run.calls import Call
from .constants import Array, Constants
from .reading import FlatModel

INTEGER_BITS = {
    getattr(TensorProto, f"{sign}INT{bits}"): bits
    for sign in ("", "U")
    for bits in (2, 4, 8, 16, 32)
    if hasattr(TensorProto, f"{sign}INT{bits}")
}
FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)

CALL = "pcmm.Call"
"""The operator that holds a call's place among the nodes, until the graph is written."""

# Each value that one of these gives is a value of its first input, or zero.
_SELECTING = {
    *("DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Relu", "Reshape"),
    *("Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}


@dataclasses.dataclass(frozen=True)
class Weights:
    """Floats, or else integers of `bits` bits, each with the step that it counts."""

    values: Array
    steps: Array | None = None
    bits: int = 0

    @classmethod
    def of_integers(cls, integers: Array, bits: int = 0) -> Self:
        bits = bits or min(max(peak(integers), 1).bit_length() + 1, 64)
        return cls(integers, np.broadcast_to(np.float64(1), integers.shape), bits)

    def floats(self) -> Array:
        return self.values if self.steps is None else self.values * self.steps

    def arranged(self, move: Callable[[Array], Array]) -> "Weights":
        steps = None if self.steps is None else move(self.steps)
        return Weights(move(self.values), steps, self.bits)


@dataclasses.dataclass(frozen=True)
class Activation:
    """A float64 value of the graph. If `exact` it holds integers, of `bits` bits if that is set."""

    name: str
    rank: int | None
    exact: bool = False
    bits: int = 0

    @classmethod
    def centred(cls, name: str, rank: int | None, bits: int) -> Self:
        """Integers of `bits` bits, less their zero point."""
        return cls(name, rank, True, bits)


class Obstacle(Exception):
    """Why a node cannot be encrypted, as the rest of a sentence that begins with the node."""


def dequantizer(name: str, source: FlatModel, constants: Constants) -> tuple[NodeProto, int] | None:
    """The `DequantizeLinear` whose values `name` holds, and the bits of its integers."""
    while (node := constants.producers.get(name)) is not None and node.input:
        if node.op_type == "DequantizeLinear":
            zero_point = optional_input(node, 2)
            kind = source.element_type(node.input[0]) or source.element_type(zero_point)
            return (node, INTEGER_BITS[kind]) if kind in INTEGER_BITS else None
        widened = node.op_type == "Cast" and attributes(node).get("to") in FLOATS[2:]
        if node.op_type not in _SELECTING and not widened:
            return None
        name = node.input[0]
    return None


def read_weights(name: str, source: FlatModel, constants: Constants) -> Weights:
    values = constants[name]
    if values.dtype.kind in "iu":
        return Weights.of_integers(values)
    if (found := dequantizer(name, source, constants)) is None or not np.isfinite(values).all():
        return Weights(values)
    # Dequantizing ones in their place carries each weight's step through the same nodes.
    node, bits = found
    ones = np.ones(constants[node.output[0]].shape, np.int8)
    probe = helper.make_node(node.op_type, [node.input[0], node.input[1]], node.output)
    probe.domain = node.domain
    probe.attribute.extend(node.attribute)
    steps = constants.evaluate(name, [probe], {node.input[0]: ones})
    ratios = np.divide(values, steps, np.zeros(values.shape), where=steps != 0, dtype=np.float64)
    return Weights(ratios.round().astype(np.int64), steps, bits)


class Builder:
    """`owner` is the name of the node that is being replaced."""

    def __init__(self, source: FlatModel, constants: Constants) -> None:
        self.source, self.constants, self.owner = source, constants, ""
        self.nodes: list[NodeProto] = []
        self.initializers = dict(source.initializers)
        self.calls: list[Call] = []
        self.requests: list[ValueInfoProto] = []
        self.answers: list[ValueInfoProto] = []
        self.layers: dict[str, DraftLayer] = {}
        self.kept: dict[str, str] = {}  # the kind of each part that a replaced node leaves plain
        self._arrays: dict[object, Array] = {}
        self._counter = itertools.count()
        nodes = list(all_nodes(source.nodes))
        graphs = [graph for node in nodes for graph in subgraphs(node)]
        self._taken = {*source.initializers, *(value.name for value in source.inputs)}
        self._taken.update(name for node in nodes for name in (node.name, *node.output))
        self._taken.update(v.name for graph in graphs for v in (*graph.input, *graph.initializer))

    def fresh(self) -> str:
        """A name that the model does not use."""
        return next(name for n in self._counter if (name := f"pcmm/{n}") not in self._taken)

    def emit(self, operator: str, *inputs: str, output: str = "", **options: Any) -> str:
        output = output or self.fresh()
        self.nodes.append(helper.make_node(operator, inputs, [output], **options))
        return output

    @contextlib.contextmanager
    def subgraph(self) -> Iterator[list[NodeProto]]:
        """The nodes that are emitted in the block go to this list."""
        outer, self.nodes = self.nodes, []
        yield self.nodes
        self.nodes = outer

    def constant(self, value: Any, dtype: Any = np.float64) -> str:
        name = self.fresh()
        self.initializers[name] = numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    def cast(self, name: str, to: int = TensorProto.DOUBLE, output: str = "") -> str:
        return self.emit("Cast", name, to=to, output=output)

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        return self.emit("Reshape", name, self.constant(shape, np.int64))

    def slice(self, name: str, axis: int, start: int, stop: int) -> str:
        if self.source.opsets[""] < 10:
            return self.emit("Slice", name, starts=[start], ends=[stop], axes=[axis])
        return self.emit(
            "Slice", name, *(self.constant([n], np.int64) for n in (start, stop, axis))
        )

    def rank(self, name: str) -> int | None:
        return None if (shape := self.source.shape(name)) is None else len(shape)

    def call(
        self,
        kind: type[Call],
        x: Activation,
        layers: Sequence[str],
        rank: int | None,
        **options: Any,
    ) -> str:
        """Stop the graph at `x`, and go on from the value that is returned, of `rank` axes."""
        call = kind(x.name, self.emit(CALL, x.name), layers, x.exact, **options)
        self.calls.append(call)
        self.requests.append(_float64(call.input, x.rank))
        self.answers.append(_float64(call.output, rank))
        return call.output

    def make_room(self, layers: int) -> None:
        count = len(self.layers) + layers
        check_limit("max_layers", count, f"the model has at least {count} layers")

    def layer(self, name: str, geometry: Geometry, weights: Weights, x: Activation) -> str:
        """Add a layer whose `weights` are in torch's layout, and return the name that it got."""
        self.make_room(1)
        while name in self.layers:
            name += "_"
        if (scale := _own_scale(geometry, weights)) is None:
            values = _floats(weights.floats())
        else:
            narrowest = np.min_scalar_type(-min(peak(weights.values) + 1, 2**63))
            values = weights.values.astype(narrowest, order="C")
        twin = self._arrays.setdefault(
            (values.shape, values.dtype, zlib.crc32(values.data)), values
        )
        if twin is values or np.array_equal(twin, values):
            values = twin
        self.layers[name] = DraftLayer(
            (name, self.owner),
            geometry,
            values if scale is None else None,
            tie=id(values),
            quantized=None if scale is None else Quantized(values, scale, weights.bits),
            regrouped=scale is None and weights.steps is not None,
            exact=x.exact,
            input_bits=x.bits or None,
        )
        return name


def _own_scale(geometry: Geometry, weights: Weights) -> Array | None:
    """Each output's step, if the weights are integers that have a single one for each output."""
    if weights.steps is None or weights.values.dtype.kind == "f":
        return None
    steps = geometry.by_output(weights.steps)
    return steps[:, 0].astype(np.float64) if (steps == steps[:, :1]).all() else None


def _floats(array: Array) -> Array:
    return np.ascontiguousarray(array, np.result_type(array.dtype, np.float32))


def _float64(name: str, rank: int | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(
        name, TensorProto.DOUBLE, None if rank is None else [None] * rank
    )
