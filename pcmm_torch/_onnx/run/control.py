"""`If`, `Loop` and `Scan`, for subgraphs that have calls. onnxruntime cannot stop inside one."""

import abc
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper

from ..._errors import FormatError
from ..._io.record import REMEDY
from ..graphs import attributes, named
from .calls import Step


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
        self._branches = [open_body(options[name], []) for name in ("else_branch", "then_branch")]
        pairs = zip(*(branch.result_types for branch in self._branches), strict=True)
        self.types, (_,) = [_shapeless(then) for _, then in pairs], given

    def run(self, values: Mapping[str, Any], products: Mapping[str, Step]) -> list[Any]:
        return self._branches[bool(values[self._inputs[0]].item())].run(dict(values), products)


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
