"""`client.onnx`: a standard graph, in which each call's input is an output and its output an input.

Its metadata lists the calls, and it has an initializer for each layer's weight scales.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence

from onnx import ModelProto, ValueInfoProto

from ..._client.product import Layer
from ..._errors import FormatError
from ..._io.record import REMEDY, Record
from ..._plan.geometry import Array
from ..graphs import named
from ..protos import parse_model, to_array
from ..runtime import external_tensors, first_custom
from .calls import Call, parse_call
from .ports import Port
from .stages import Stages

_KEY = "pcmm.client"
_VERSION = 1
_ORIGIN = "the client half"


def describe(
    model: ModelProto,
    calls: Sequence[Call],
    scales: Mapping[str, str],
    extras: Mapping[str, Mapping[str, str]],
) -> None:
    """Note the calls in `model`, and the initializers of each layer's scales and other arrays."""
    fields = {"version": _VERSION, "calls": [call.to_json() for call in calls], "scales": scales}
    fields |= {"extras": extras} if extras else {}
    model.metadata_props.add(key=_KEY, value=json.dumps(fields, separators=(",", ":")))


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
        description.integer("version", 1, _VERSION)
        return cls(model, description)

    def ports(self) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
        """The inputs and the outputs of the model that was exported."""

        def own(values: Sequence[ValueInfoProto], end: str) -> tuple[Port, ...]:
            inner = {call.get(end, str) for call in self.description.records("calls")}
            return tuple(Port.of(value) for value in values if value.name not in inner)

        return own(self.model.graph.input, "output"), own(self.model.graph.output, "input")

    def calls(self, layers: Mapping[str, Layer]) -> list[Call]:
        return [parse_call(record, layers) for record in self.description.records("calls")]

    def stages(self, calls: Sequence[Call]) -> Stages:
        return Stages(self.model, calls, [port.name for port in self.ports()[1]])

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
