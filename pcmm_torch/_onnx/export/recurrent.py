"""Replaces `LSTM`, `GRU` and `RNN` by a call for the whole input and a `Scan` for each direction.

The body of a scan has the call for the recurrent weights. All samples take every step, whatever
their lengths, so the server learns only the padded length.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..graphs import RECURRENT, attributes, named, optional_input
from .activations import NamedActivation, clipped
from .builder import Activation, Builder, Weights, read_weights
from .products import check_stored, element_type, matmul

OPERATORS = RECURRENT

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_USUAL = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# The places of a node's optional inputs.
_BIAS, _LENGTHS, _FIRST_STATE, _FIRST_CELL, _PEEPHOLES, _QUANTIZERS = range(3, 9)
_FLOAT = TensorProto.FLOAT


def weights_of(build: Builder, node: NodeProto) -> list[str]:
    check_stored(build, *node.input[1:3], *node.input[_QUANTIZERS:])
    return [node.input[1], node.input[2]]


def _weights(build: Builder, node: NodeProto, which: int) -> Weights:
    """For the input (0) or the state (1), as directions × outputs × inputs."""
    if node.op_type in _GATES:
        return read_weights(node.input[1 + which], build.source, build.constants)
    stored = build.constants[node.input[1 + which]].swapaxes(1, 2)
    scale, zero = (
        build.constants[node.input[_QUANTIZERS + 2 * which + i]].reshape(len(stored), -1, 1)
        for i in range(2)
    )
    return Weights(stored.astype(np.int16) - zero, np.broadcast_to(scale, stored.shape), 8)


def _multiply(build: Builder, name: str, x: str, rank: int, rows: Weights) -> str:
    columns = rows.arranged(np.transpose)
    return build.cast(matmul(build, name, Activation(build.cast(x), rank), columns), _FLOAT)


@dataclasses.dataclass
class _Cell:
    """Emits one step in one direction. `x` is the step's product with the input, with its bias."""

    build: Builder
    name: str
    reverse: bool
    options: dict[str, Any]
    weights: Weights
    bias: str
    peepholes: str
    functions: Sequence[NamedActivation]

    def gates(self, value: str, start: int, stop: int) -> str:
        size = self.weights.values.shape[1]
        return self.build.slice(value, 1, start * size, stop * size)

    def recur(self, h: str, start: int, stop: int, role: str = "hidden") -> str:
        """The state times the weights of some gates, with their bias."""
        size = self.weights.values.shape[1]
        rows = self.weights.arranged(lambda array: array[start * size : stop * size])
        suffix = "_reverse" if self.reverse else ""
        y = _multiply(self.build, f"{self.name}.{role}{suffix}", h, 2, rows)
        return self.add(y, self.gates(self.bias, start, stop)) if self.bias else y

    def activate(self, index: int, x: str) -> str:
        if (clip := self.options.get("clip")) is not None:
            x = clipped(self.build, x, -clip, clip)
        return self.functions[index].emit(self.build, x)

    def add(self, a: str, b: str) -> str:
        return self.build.emit("Add", a, b)

    def times(self, a: str, b: str) -> str:
        return self.build.emit("Mul", a, b)

    def rest(self, gate: str) -> str:
        return self.build.emit("Sub", self.build.constant(1, np.float32), gate)

    def rnn(self, x: str, h: str) -> list[str]:
        return [self.activate(0, self.add(x, self.recur(h, 0, 1)))]

    def gru(self, x: str, h: str) -> list[str]:
        """The gates are z, r and the candidate, which takes a second round if r comes first."""
        at_once = self.options.get("linear_before_reset")
        recurred = self.recur(h, 0, 3 if at_once else 2)
        both = self.activate(0, self.add(self.gates(x, 0, 2), self.gates(recurred, 0, 2)))
        z, r = self.gates(both, 0, 1), self.gates(both, 1, 2)
        if at_once:
            memory = self.times(r, self.gates(recurred, 2, 3))
        else:
            memory = self.recur(self.times(r, h), 2, 3, "candidate")
        candidate = self.activate(1, self.add(self.gates(x, 2, 3), memory))
        return [self.add(self.times(self.rest(z), candidate), self.times(z, h))]

    def lstm(self, x: str, h: str, c: str) -> list[str]:
        """The gates are i, o, f and the candidate. The first three have peepholes."""
        total = self.add(x, self.recur(h, 0, 4))

        def gate(index: int, cell: str) -> str:
            y = self.gates(total, index, index + 1)
            if self.peepholes:
                y = self.add(y, self.times(self.gates(self.peepholes, index, index + 1), cell))
            return self.activate(0, y)

        i = gate(0, c)
        f = self.rest(i) if self.options.get("input_forget") else gate(2, c)
        c = self.add(self.times(f, c), self.times(i, self.activate(1, self.gates(total, 3, 4))))
        return [self.times(gate(1, c), self.functions[2].emit(self.build, c)), c]


def replace(build: Builder, node: NodeProto) -> None:
    options, kind = attributes(node), node.op_type.removeprefix("DynamicQuantize")
    if (direction := options.get("direction", "forward")) not in _BACKWARD:
        raise ValueError(f"its direction is {named(direction)}")
    backward, layout = _BACKWARD[direction], options.get("layout", 0)
    w, r = _weights(build, node, 0), _weights(build, node, 1)
    count, size = len(backward), r.values.shape[-1]
    width = _GATES[kind] * size
    shapes = w.values.shape[:-1], r.values.shape, options.get("hidden_size", size)
    if shapes != ((count, width), (count, width, size), size):
        raise ValueError(f"its weights have the shapes {w.values.shape} and {r.values.shape}")
    functions = _functions(options, kind, count)
    if optional_input(node, _PEEPHOLES) in build.constants:
        build.kept[f"{node.name}.peepholes"] = node.op_type

    def given(index: int, place: int | list[int], axis: int = 0) -> str:
        """One direction's part of an optional input."""
        if not (name := optional_input(node, index)):
            return ""
        return build.emit(
            "Gather", build.cast(name, _FLOAT), build.constant(place, np.int64), axis=axis
        )

    x = build.emit("Transpose", node.input[0], perm=[1, 0, 2]) if layout else node.input[0]
    rows = w.arranged(lambda array: array.reshape(count * width, -1))
    products = _multiply(build, f"{node.name}.input", x, 3, rows)
    sizes = build.emit("Shape", products)
    shape = build.emit(
        "Concat", build.slice(sizes, 0, 1, 2), build.constant([size], np.int64), axis=0
    )
    zeros, lengths = build.emit("ConstantOfShape", shape), _lengths(build, node, sizes)
    results = []
    for d, reverse in enumerate(backward):
        steps, bias = build.slice(products, 2, d * width, (d + 1) * width), given(_BIAS, [d])
        if bias:
            steps = build.emit("Add", steps, build.slice(bias, 1, 0, width))
            bias = build.slice(bias, 1, width, 2 * width)
        own = r.arranged(lambda array, d=d: array[d])  # type: ignore[misc]
        peepholes = given(_PEEPHOLES, [d]) if kind == "LSTM" else ""
        cell = _Cell(build, node.name, reverse, options, own, bias, peepholes, functions[d])
        places = (_FIRST_STATE, _FIRST_CELL) if kind == "LSTM" else (_FIRST_STATE,)
        state = [given(place, d, layout) or zeros for place in places]
        results.append(_scan(build, getattr(cell, kind.lower()), state, steps, lengths, reverse))

    own_type = element_type(build, node.input[1]) if node.op_type in _GATES else _FLOAT
    by_output = zip(*results, strict=True)
    for index, (output, parts) in enumerate(zip(node.output, by_output, strict=False)):
        if output:
            y = build.emit("Concat", *parts, axis=1 if index else 2)
            y = build.reshape(y, [0, count, size] if index else [0, 0, count, size])
            orders = ([1, 0, 2], [0, 1, 2]) if index else ([0, 2, 1, 3], [1, 0, 2, 3])
            build.cast(build.emit("Transpose", y, perm=orders[layout]), own_type, output)


def _functions(options: dict[str, Any], kind: str, count: int) -> list[list[NamedActivation]]:
    """The activations of each direction."""
    usual = _USUAL[kind]
    names = [name.decode() for name in options.get("activations", [])] or usual * count
    if len(names) < len(usual) * count:
        raise ValueError(f"it has {len(names)} activations, not {len(usual) * count}")
    lists = [iter(options.get(f"activation_{name}", [])) for name in ("alpha", "beta")]
    functions = [NamedActivation(name, lists) for name in names]
    return [functions[d * len(usual) :][: len(usual)] for d in range(count)]


def _lengths(build: Builder, node: NodeProto, sizes: str) -> str:
    """Whether each sample is still within its length, if it has one, as steps × batch × 1."""
    if not (name := optional_input(node, _LENGTHS)):
        return ""
    lengths = build.reshape(build.cast(name, TensorProto.INT64), [-1, 1])
    one = build.constant(1, np.int64)
    past = build.emit("Add", build.slice(sizes, 0, 0, 1), one)
    ones = build.emit("ConstantOfShape", past, value=helper.make_tensor("", _FLOAT, [1], [1]))
    counts = build.reshape(build.emit("NonZero", ones), [-1])  # Range came with a later opset
    # Looking a length up refuses one that is negative or past the end, as the node would.
    index = build.emit(
        "Where", build.emit("Less", lengths, build.constant(0, np.int64)), past, lengths
    )
    steps = build.reshape(build.slice(counts, 0, 0, -1), [-1, 1, 1])
    return build.emit("Less", steps, build.emit("Gather", counts, index))


def _scan(
    build: Builder,
    step: Callable[..., list[str]],
    state: Sequence[str],
    steps: str,
    within: str,
    reverse: bool,
) -> list[str]:
    """The node's outputs for one direction: every hidden state, and then the last state."""
    before, x, active = [build.fresh() for _ in state], build.fresh(), build.fresh()
    zero = build.constant(0, np.float32)
    with build.subgraph() as nodes:
        after = step(x, *before)
        if within:
            y = build.emit("Where", active, after[0], zero)
            after = [build.emit("Where", active, *pair) for pair in zip(after, before, strict=True)]
        else:
            y = build.emit("Identity", after[0])

    def declared(names: Sequence[str], kind: int = _FLOAT) -> list[Any]:
        return [helper.make_tensor_value_info(name, kind, [None, None]) for name in names]

    scanned, inputs = [steps], declared([*before, x])
    if within:
        scanned.append(within)
        inputs += declared([active], TensorProto.BOOL)
    *last, every = outputs = [build.fresh() for _ in range(len(state) + 1)]
    scan = helper.make_node(
        "Scan",
        [*state, *scanned],
        outputs,
        body=helper.make_graph(nodes, "step", inputs, declared([*after, y])),
        num_scan_inputs=len(scanned),
        scan_input_directions=[int(reverse)] * len(scanned),
        scan_output_directions=[int(reverse)],
    )
    build.nodes.append(scan)
    if within:  # a sample with no steps has no last state
        begun = build.emit("Gather", within, build.constant(0, np.int64))
        last = [build.emit("Where", begun, value, zero) for value in last]
    return [every, *last]
