"""The places where a client half's graph stops for encrypted layers, and how each is run.

A call reads one float64 value of the graph and defines another. It does only what depends on the
shape of that value. Biases, casts and all else are nodes of the graph.

onnxruntime cannot stop inside an `If`, a `Loop` or a `Scan`, so those that have calls run here.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper

from ..._client.layers import Layer
from ..._errors import FormatError
from ..._io.record import REMEDY, Record
from ..._plan.geometry import Array, ConvGeometry, Geometry, LinearGeometry, check_spread
from ..graphs import attributes, named

Step = Callable[[Array], Array]
AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclasses.dataclass(frozen=True)
class Call(abc.ABC):
    """If `exact`, the input holds whole numbers already, and they are encrypted as they are."""

    kind: ClassVar[str]
    input: str
    output: str
    layers: Sequence[str]
    exact: bool

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **vars(self)}

    def bind(self, layers: Mapping[str, Layer]) -> Step:
        own = [layers[name] for name in self.layers]
        products = [layer.exact if self.exact else layer for layer in own]
        return functools.partial(self._run, own[0].geometry, products)

    @abc.abstractmethod
    def _run(self, geometry: Any, products: Sequence[Step], x: Array) -> Array: ...

    @abc.abstractmethod
    def _fits(self, geometry: Geometry) -> bool: ...


def _padded(x: Array, pairs: Sequence[tuple[int, int]]) -> Array:
    """Zeros before and after each of the last axes. A negative count crops."""
    widths = [(0, 0)] * (x.ndim - len(pairs)) + [(max(a, 0), max(b, 0)) for a, b in pairs]
    crops = (slice(max(-before, 0), after if after < 0 else None) for before, after in pairs)
    return np.pad(x, widths)[(..., *crops)]


@dataclasses.dataclass(frozen=True)
class MatMulCall(Call):
    """`matmul` with a constant of `shape`, on the `left` or the right: a layer for each matrix.

    If `transposed`, the input's last two axes are swapped first. An empty matrix has a layer of
    zeros, with one row or column where it has none.
    """

    kind = "matmul"
    shape: Sequence[int]
    left: bool
    transposed: bool

    def _sides(self) -> tuple[int, int]:
        """The outputs and the inputs of one matrix."""
        if len(self.shape) == 1:
            return 1, self.shape[0]
        rows, columns = self.shape[-2:]
        return (rows, columns) if self.left else (columns, rows)

    def _fits(self, geometry: Geometry) -> bool:
        if min(self.shape, default=-1) < 0 or math.prod(self.shape[:-2]) != len(self.layers):
            return False
        return geometry.weight_shape == tuple(max(side, 1) for side in self._sides())

    def _run(self, geometry: LinearGeometry, products: Sequence[Step], x: Array) -> Array:
        swap = self.left and x.ndim > 1  # W @ x is the transpose of x.T @ W.T
        rows = x.swapaxes(-1, -2) if self.left != self.transposed and x.ndim > 1 else x
        outputs, inputs = self._sides()
        if not inputs:
            rows = _padded(rows, [(0, 1)])
        if len(self.shape) <= 2:
            y = products[0](rows)
        elif x.ndim == 1:
            y = self._each_matrix(geometry, products, rows[None]).squeeze(-2)
        else:
            y = self._each_matrix(geometry, products, rows)
        if len(self.shape) == 1:
            return y.squeeze(-1)
        return y[..., :outputs].swapaxes(-1, -2) if swap else y[..., :outputs]

    def _each_matrix(
        self, geometry: LinearGeometry, products: Sequence[Step], rows: Array
    ) -> Array:
        batch = tuple(self.shape[:-2])
        try:
            rows = np.broadcast_to(rows, np.broadcast_shapes(rows.shape, (*batch, 1, 1)))
        except ValueError:
            raise ValueError(
                f"layer {named(self.layers[0])}: an input of shape {tuple(rows.shape)} does not "
                f"broadcast with weights of shape {tuple(self.shape)}"
            ) from None
        y = np.empty((*rows.shape[:-1], geometry.out_features))
        for index, product in zip(np.ndindex(batch), products, strict=True):
            axes = (i if size > 1 else slice(None) for i, size in zip(index, batch, strict=True))
            part = (..., *axes, slice(None), slice(None))
            y[part] = product(rows[part])
        return y


def same_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """`total` split between the two ends of an axis.

    It is negative where a stride goes past the kernel. onnxruntime then skips fewer inputs at the
    start than an even split would, and this follows it.
    """
    doubled = total if auto_pad == "SAME_UPPER" else total + 1
    if total < 0:
        doubled += 1
    before = int(doubled / 2)  # towards zero
    return before, total - before


@dataclasses.dataclass(frozen=True)
class ConvCall(Call):
    """A convolution. Padding that depends on the input's size is no part of its layer.

    That is `auto_pad` for a strided convolution, and `output_shape` for a transposed one.
    """

    kind = "conv"
    auto_pad: str
    output_shape: Sequence[int]

    def _fits(self, geometry: Geometry) -> bool:
        if not isinstance(geometry, ConvGeometry) or len(self.layers) != 1:
            return False
        is_positive = all(size > 0 for size in self.output_shape)
        return is_positive and len(self.output_shape) in (0, geometry.dims)

    def _run(self, geometry: ConvGeometry, products: Sequence[Step], x: Array) -> Array:
        if x.ndim != geometry.dims + 2:
            raise ValueError(
                f"layer {named(self.layers[0])}: the input has shape {tuple(x.shape)}, but it "
                f"takes a batch axis, {geometry.in_channels} channels and {geometry.dims} more axes"
            )
        places = math.prod(x.shape[2:])
        if self.output_shape:
            channels = geometry.out_channels
            usual = channels * geometry.taps * places
            check_spread(channels * math.prod(self.output_shape), usual, self.layers[0])
            y = products[0](x)
            totals = [got - want for got, want in zip(y.shape[2:], self.output_shape, strict=True)]
            crops = [same_padding(t, self.auto_pad) if t > 0 else (0, t) for t in totals]
            return _padded(y, [(-before, -after) for before, after in crops])
        if self.auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], geometry.stride, spans(geometry), strict=True)
            totals = [span - 1 - (size - 1) % stride for size, stride, span in axes]
            padded = math.prod(n + total for n, total in zip(x.shape[2:], totals, strict=True))
            check_spread(x.shape[1] * padded, x.shape[1] * places, self.layers[0])
            x = _padded(x, [same_padding(total, self.auto_pad) for total in totals])
        return products[0](x)


def spans(geometry: ConvGeometry) -> list[int]:
    """How far the kernel reaches along each axis."""
    return [d * (k - 1) + 1 for d, k in zip(geometry.dilation, geometry.kernel_size, strict=True)]


def parse_call(record: Record, layers: Mapping[str, Geometry]) -> Call:
    names = record.list_of("layers", str)
    shared = record.get("input", str), record.get("output", str), names, record.get("exact", bool)
    call: Call
    if record.choice("kind", (MatMulCall.kind, ConvCall.kind)) == MatMulCall.kind:
        left, transposed = record.get("left", bool), record.get("transposed", bool)
        call = MatMulCall(*shared, record.list_of("shape", int), left, transposed)
    else:
        auto_pad = record.choice("auto_pad", AUTO_PADS)
        call = ConvCall(*shared, auto_pad, record.list_of("output_shape", int))
    geometries = {layers.get(name) for name in names}
    if len(geometries) != 1 or (geometry := geometries.pop()) is None or not call._fits(geometry):
        raise record.error("layers", "are not layers of the manifest that fit this call")
    return call


class Body(Protocol):
    """A subgraph that is ready to run."""

    @property
    def result_types(self) -> list[TypeProto]: ...

    def run(self, values: dict[str, Any], products: Mapping[str, Step]) -> list[Any]: ...


Open = Callable[[GraphProto, Sequence[TypeProto]], Body]
"""Makes a subgraph ready, given the types of its inputs."""


def _tensor(kind: int) -> TypeProto:
    return helper.make_tensor_type_proto(kind, None)


def _shapeless(known: TypeProto) -> TypeProto:
    return _tensor(known.tensor_type.elem_type) if known.HasField("tensor_type") else known


class Control(abc.ABC):
    """`types` are those of the node's outputs. `run` takes every value that the node reads."""

    types: list[TypeProto]

    def __init__(self, node: NodeProto, types: Mapping[str, TypeProto], open_body: Open) -> None:
        self._inputs, self.outputs = list(node.input), list(node.output)
        given = [_shapeless(types[name]) if name else TypeProto() for name in node.input]
        try:
            self._open(attributes(node), given, open_body)
            if len(self.types) < len(self.outputs):
                raise ValueError("it has more outputs than its subgraph")
        except FormatError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormatError(
                f"the {node.op_type} node {named(node.name)} does not fit its subgraphs "
                f"({named(error)}). {REMEDY}"
            ) from None

    @abc.abstractmethod
    def _open(self, options: Mapping[str, Any], given: list[TypeProto], open_body: Open) -> None:
        """Open the subgraphs, for inputs of the `given` types, and set `types`."""

    @abc.abstractmethod
    def run(self, values: Mapping[str, Any], products: Mapping[str, Step]) -> list[Any]: ...


class _If(Control):
    def _open(self, options: Mapping[str, Any], given: list[TypeProto], open_body: Open) -> None:
        self._else = open_body(options["else_branch"], [])
        self._then = open_body(options["then_branch"], [])
        self.types = [_shapeless(known) for known in self._then.result_types]
        if len(given) != 1 or len(self._else.result_types) != len(self.types):
            raise ValueError("it needs one condition, and as many results from each branch")

    def run(self, values: Mapping[str, Any], products: Mapping[str, Step]) -> list[Any]:
        branch = self._then if values[self._inputs[0]].item() else self._else
        return branch.run(dict(values), products)


class _Repeating(Control):
    """The body gives a state for the next turn, and then the values that are stacked."""

    def _open_body(self, graph: GraphProto, given: list[TypeProto], open_body: Open) -> None:
        self._body, self._names = open_body(graph, given), [value.name for value in graph.input]
        shapes = (value.type.tensor_type.shape.dim for value in graph.output)
        self._declared = [[size.dim_value for size in shape] for shape in shapes]

    def _turn(
        self, given: Sequence[Any], values: Mapping[str, Any], products: Mapping[str, Step]
    ) -> list[Any]:
        return self._body.run({**values, **dict(zip(self._names, given, strict=True))}, products)

    def _stacked(self, turns: Sequence[Sequence[Any]], first: int) -> list[Any]:
        """Each of the body's results from `first` on, along a new first axis."""
        if turns:
            return [np.stack(column) for column in zip(*turns, strict=True)]
        kinds = (known.tensor_type.elem_type for known in self._body.result_types[first:])
        return [
            np.empty((0, *shape), helper.tensor_dtype_to_np_dtype(kind))
            for shape, kind in zip(self._declared[first:], kinds, strict=True)
        ]


class _Loop(_Repeating):
    def _open(self, options: Mapping[str, Any], given: list[TypeProto], open_body: Open) -> None:
        graph, counters = options["body"], [_tensor(TensorProto.INT64), _tensor(TensorProto.BOOL)]
        self._open_body(graph, [*counters, *given[2:]], open_body)
        self._ranks = [len(value.type.tensor_type.shape.dim) for value in graph.input[:2]]
        self.types = [_shapeless(known) for known in self._body.result_types[1:]]
        if len(self.types) < len(given) - 2 or len(given) < 2:
            raise ValueError("its body does not give back its state")

    def run(self, values: Mapping[str, Any], products: Mapping[str, Step]) -> list[Any]:
        most, going, *state = (values.get(name) for name in self._inputs)
        going = np.array(going is None or going.item(), ndmin=self._ranks[1])
        turns, count = [], len(state)
        for turn in itertools.count() if most is None else range(most.item()):
            if not going.item():
                break
            index = np.array(turn, np.int64, ndmin=self._ranks[0])
            going, *results = self._turn([index, going, *state], values, products)
            state = results[:count]
            if results[count:]:
                turns.append(results[count:])
        return [*state, *self._stacked(turns, 1 + count)]


class _Scan(_Repeating):
    def _open(self, options: Mapping[str, Any], given: list[TypeProto], open_body: Open) -> None:
        self._open_body(options["body"], given, open_body)
        self.types = [_shapeless(known) for known in self._body.result_types]
        self._states = len(given) - (scanned := options["num_scan_inputs"])
        if not 0 <= self._states <= len(self.types) or scanned < 1:
            raise ValueError("its body does not give back its state")

        def orders(side: str, count: int) -> list[tuple[int, int]]:
            """For each value, its axis and the step along that."""
            axes = options.get(f"scan_{side}_axes") or [0] * count
            turned = options.get(f"scan_{side}_directions") or [0] * count
            return [(axes[i], -1 if turned[i] else 1) for i in range(count)]

        self._reading = orders("input", scanned)
        self._writing = orders("output", len(self.types) - self._states)

    def run(self, values: Mapping[str, Any], products: Mapping[str, Step]) -> list[Any]:
        given, count = [values[name] for name in self._inputs], self._states
        state, turns = given[:count], []
        pairs = zip(given[count:], self._reading, strict=True)
        sequences = [np.moveaxis(array, axis, 0)[::step] for array, (axis, step) in pairs]
        if len(lengths := {len(sequence) for sequence in sequences}) > 1:
            raise ValueError(
                f"the model cannot run on this input: it scans sequences of lengths {lengths}"
            )
        for items in zip(*sequences, strict=True):
            parts = (np.asarray(item, order="C") for item in items)
            results = self._turn([*state, *parts], values, products)
            state = results[:count]
            turns.append(results[count:])
        pairs = zip(self._stacked(turns, count), self._writing, strict=True)
        return [*state, *(np.moveaxis(a[::step], 0, axis).copy() for a, (axis, step) in pairs)]


CONTROLS: dict[str, type[Control]] = {"If": _If, "Loop": _Loop, "Scan": _Scan}
