"""`client.onnx`: a standard graph, in which each call's input is an output and its output an input.

A call inside a subgraph has no such output. The metadata lists the calls, and each layer's arrays
are initializers.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import ModelProto, ValueInfoProto, numpy_helper

from ..._bundle.writing import CLIENT_VERSION, WholeLayer, client_version
from ..._errors import FormatError
from ..._io.record import REMEDY, Record
from ..._plan.geometry import Array, Geometry
from ..graphs import all_nodes, named
from ..operators import first_custom
from ..protos import parse_model, to_array
from ..runtime import external_tensors, serialized
from .calls import Call, parse_call
from .legend import Legend
from .ports import Port
from .stages import Stages

_KEY = "pcmm.client"
_ORIGIN = "the client half"


def version_for(
    model: ModelProto, calls: Sequence[Call], geometries: Mapping[str, Geometry]
) -> int:
    """The first version whose clients run all of the calls as they are meant."""
    outputs = {value.name for value in model.graph.output}
    nested = any(call.input not in outputs for call in calls)
    return 2 if nested or any(c.skips_inputs(geometries[c.layers[0]]) for c in calls) else 1


def write_half(model: ModelProto, calls: Sequence[Call], version: int, legend: Legend) -> bytes:
    """A client half that has no layer's arrays yet."""
    fields = {"version": version, "calls": [call.to_json() for call in calls]}
    model.metadata_props.add(key=_KEY, value=json.dumps(fields, separators=(",", ":")))
    legend.add_to(model)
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
        if custom := first_custom(model.graph.node):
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

    def with_arrays(self, layers: Iterable[WholeLayer]) -> bytes:
        """The file, once the model has been given each layer's arrays."""
        graph = self.model.graph
        taken = {value.name for value in (*graph.input, *graph.initializer)}
        taken.update(name for node in all_nodes(graph.node) for name in node.output)
        free = (name for n in itertools.count() if (name := f"pcmm/array/{n}") not in taken)

        def store(array: Array) -> str:
            graph.initializer.append(numpy_helper.from_array(array, name := next(free)))
            return name

        fields: dict[str, Any] = self.description.fields | {"scales": {}}
        for layer in layers:
            fields["scales"][layer.name] = store(layer.scale)
            if layer.extras:
                stored = {kind: store(array) for kind, array in layer.extras.items()}
                fields.setdefault("extras", {})[layer.name] = stored
        extras = fields.get("extras", {}).values()
        fields["version"] = max(fields["version"], client_version(extras))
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
