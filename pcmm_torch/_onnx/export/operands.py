"""The two operands of a linear node, as floats to be rounded or as integers that are kept."""

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..._io.plain import peak
from ..graphs import attributes, optional_input
from .constants import Array, Constants
from .reading import Source

INTEGER_BITS = {
    getattr(TensorProto, f"{sign}INT{bits}"): bits
    for sign in ("", "U")
    for bits in (2, 4, 8, 16, 32)
    if hasattr(TensorProto, f"{sign}INT{bits}")
}
FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)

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


def dequantizer(name: str, source: Source, constants: Constants) -> tuple[NodeProto, int] | None:
    """The `DequantizeLinear` whose values `name` holds, and the bits of its integers."""
    while (node := constants.producers.get(name)) is not None and node.input:
        if node.op_type == "DequantizeLinear":
            kind = source.element_type(node.input[0]) or source.element_type(
                optional_input(node, 2)
            )
            return (node, INTEGER_BITS[kind]) if kind in INTEGER_BITS else None
        widened = node.op_type == "Cast" and attributes(node).get("to") in FLOATS[2:]
        if node.op_type not in _SELECTING and not widened:
            return None
        name = node.input[0]
    return None


def read_weights(name: str, source: Source, constants: Constants) -> Weights:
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
