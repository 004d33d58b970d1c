"""`client.onnx`: a standard graph, in which each call's input is an output and its output an input.

A call inside a subgraph has no such output. The metadata lists the calls, and each layer's arrays
are initializers.
"""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from onnx import ModelProto, ValueInfoProto, numpy_helper

from ..._bundle.folder import CLIENT_VERSION
from ..._errors import FormatError
from ..._io.record import REMEDY, Record
from ..._plan.geometry import Array, Geometry
from ..graphs import all_nodes, first_custom, named
from ..runtime import external_tensors, parse_model, serialized, to_array
from .calls import Call, parse_call
from .paths import KNOWN_OPERATORS
from .ports import Port
from .stages import Stages

Label = str | int

_METADATA_KEY = "pcmm.legend"


def _is_number(value: object, above: float = -math.inf) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and above < value < 1e300


def _are_numbers(values: object, above: float = -math.inf) -> bool:
    sized = isinstance(values, list) and len(values) in (1, 3, 4)
    return sized and all(_is_number(value, above) for value in values)  # type: ignore[attr-defined]


_PIXELS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "divide_by": ("a number above 0", lambda value: _is_number(value, 0)),
    "mean": ("1, 3 or 4 numbers", _are_numbers),
    "std": ("1, 3 or 4 numbers above 0", lambda values: _are_numbers(values, 0)),
    "channels": ("'first' or 'last'", lambda value: value in ("first", "last")),
    "background": ("an integer from 0 to 255", lambda v: type(v) is int and 0 <= v <= 255),
    **dict.fromkeys(("resize", "invert", "bgr"), ("true or false", lambda v: type(v) is bool)),
}


def pixels_problem(pixels: Mapping[str, object]) -> str | None:
    for name, value in pixels.items():
        if name not in _PIXELS:
            return f"has {name[:40]!r}, which is none of {', '.join(_PIXELS)}"
        if not _PIXELS[name][1](value):
            return f"has {name}={value!r:.60}, which is not {_PIXELS[name][0]}"
    return None


class Metadata(NamedTuple):
    """`classes` is by output. `by_row` says that no sample's result depends on another sample.

    `labels` has what the model itself calls each class, if `classes` does not.
    """

    features: Sequence[str]
    classes: Mapping[str, Sequence[Label]]
    pixels: Mapping[str, Any]
    by_row: bool
    labels: Sequence[Label] = ()

    @classmethod
    def of(cls, model: ModelProto) -> Self:
        text = next(
            (entry.value for entry in model.metadata_props if entry.key == _METADATA_KEY), None
        )
        if text is None:
            return cls((), {}, {}, False)
        record = Record.parse(text, "the metadata of the client half")
        classes, pixels = record.map_of("classes", list), record.get("pixels", dict)
        own = record.get("labels", list) if "labels" in record.fields else []
        if not all(type(label) in (str, int) for label in itertools.chain(own, *classes.values())):
            raise record.error("classes", "are not text or integers")
        if problem := pixels_problem(pixels):
            raise record.error("pixels", problem)
        features, by_row = record.list_of("features", str), record.get("by_row", bool)
        return cls(features, classes, pixels, by_row, own)

    def add_to(self, model: ModelProto) -> None:
        model.metadata_props.add(
            key=_METADATA_KEY, value=json.dumps(self._asdict(), separators=(",", ":"))
        )


_KEY = "pcmm.client"
_ORIGIN = "the client half"


def write_half(model: ModelProto, calls: Sequence[Call], metadata: Metadata) -> bytes:
    """A client half that has no layer's arrays yet."""
    fields = {"version": CLIENT_VERSION, "calls": [call.to_json() for call in calls]}
    model.metadata_props.add(key=_KEY, value=json.dumps(fields, separators=(",", ":")))
    metadata.add_to(model)
    return serialized(model)


def is_client_half(model: ModelProto) -> bool:
    return any(entry.key == _KEY for entry in model.metadata_props)


@dataclasses.dataclass(frozen=True)
class ClientHalf:
    """A graph that is safe to give to onnxruntime, wherever it came from."""

    model: ModelProto
    description: Record

    @classmethod
    def parse(cls, data: bytes) -> "ClientHalf":
        model = parse_model(data, _ORIGIN)
        risk = f"which could read this machine's files. {REMEDY}"
        for tensor in external_tensors(model):
            raise FormatError(f"{_ORIGIN} has external data in {named(tensor.name)}, {risk}")
        for function in model.functions:
            raise FormatError(
                f"{_ORIGIN} defines the custom operator {named(function.name)}, {risk}"
            )
        if custom := first_custom(model.graph.node, KNOWN_OPERATORS):
            raise FormatError(f"{_ORIGIN} has the custom operator {custom}, {risk}")
        metadata = Record({entry.key: entry.value for entry in model.metadata_props}, _ORIGIN)
        description = Record.parse(metadata.get(_KEY, str), f"the metadata of {_ORIGIN}")
        description.check_version(_KEY, CLIENT_VERSION)
        return cls(model, description)

    def ports(self) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
        """The inputs and the outputs of the model that was exported."""

        def own(values: Sequence[ValueInfoProto], end: str) -> tuple[Port, ...]:
            inner = {call.get(end, str) for call in self.description.records("calls")}
            return tuple(Port.of(value) for value in values if value.name not in inner)

        return own(self.model.graph.input, "output"), own(self.model.graph.output, "input")

    def calls(self, geometries: Mapping[str, Geometry]) -> list[Call]:
        return [parse_call(record, geometries) for record in self.description.records("calls")]

    def stages(self, calls: Sequence[Call]) -> Stages:
        return Stages.of(self.model, calls, [port.name for port in self.ports()[1]])

    def with_arrays(self, layers: Mapping[str, Mapping[str, Array]]) -> bytes:
        """The file, once the model has been given each layer's arrays."""
        graph = self.model.graph
        taken = {value.name for value in (*graph.input, *graph.initializer)}
        taken.update(name for node in all_nodes(graph.node) for name in node.output)
        free = (name for n in itertools.count() if (name := f"pcmm/array/{n}") not in taken)

        def store(array: Array) -> str:
            graph.initializer.append(numpy_helper.from_array(array, name := next(free)))
            return name

        fields: dict[str, Any] = self.description.fields | {"scales": {}}
        for layer, arrays in layers.items():
            extras = {kind: store(array) for kind, array in arrays.items()}
            fields["scales"][layer] = extras.pop("scales")
            if extras:
                fields.setdefault("extras", {})[layer] = extras
        entry = next(entry for entry in self.model.metadata_props if entry.key == _KEY)
        entry.value = json.dumps(fields, separators=(",", ":"))
        return serialized(self.model)

    def layer_arrays(self, layers: Iterable[str]) -> dict[str, dict[str, Array]]:
        """For each of the manifest's layers, its arrays by kind."""
        stored = {tensor.name: tensor for tensor in self.model.graph.initializer}
        scales, extras = self.description.record("scales"), Record({}, _ORIGIN)
        if "extras" in self.description.fields:
            extras = self.description.record("extras")
        arrays = {}
        for layer in layers:
            names = extras.map_of(layer, str) if layer in extras.fields else {}
            names["scales"] = scales.get(layer, str)
            if not stored.keys() >= set(names.values()):
                raise scales.error(layer, "names no float64 initializer, or lacks another array")
            arrays[layer] = {kind: to_array(stored[name]) for kind, name in names.items()}
        return arrays
