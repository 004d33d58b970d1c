"""A client half with its layers in place, as a function of the model's inputs."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ..._bundle.manifest import Manifest
from ..._client.layer import ClientLayer
from ..._client.link import Link
from ..._display.progress import forward_pass
from ..graphs import named
from .client_half import ClientHalf
from .ports import Port


class Graph:
    """`plain` gives the kind of each part that keeps its weights at the client."""

    def __init__(
        self, client_half: bytes, layers: Sequence[ClientLayer], plain: Mapping[str, str]
    ) -> None:
        self._client_half, self.layers, self.plain = client_half, list(layers), dict(plain)
        self._open(ClientHalf.parse(client_half))

    @classmethod
    def of(cls, manifest: Manifest, client_half: bytes, link: Link) -> Self:
        half, graph = ClientHalf.parse(client_half), cls.__new__(cls)
        graph._client_half, graph.plain = client_half, dict(manifest.plain)
        arrays = half.layer_arrays(manifest.layers)
        graph.layers = [
            ClientLayer.of(facts, arrays[n], link) for n, facts in manifest.layers.items()
        ]
        graph._open(half)
        return graph

    def _open(self, half: ClientHalf) -> None:
        layers = {layer.name: layer for layer in self.layers}
        calls = half.calls(layers)
        self.inputs, self.outputs = half.ports()
        self._stages = half.stages(calls)
        self._products = {call.output: call.bind(layers) for call in calls}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        names = [port.name for port in self.inputs]
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(names) or given.keys() != set(names):
            by_name = f" and {', '.join(map(named, kwargs))} by name" if kwargs else ""
            raise TypeError(
                f"the model takes the inputs {', '.join(map(named, names))}, each once, but was "
                f"given {len(args)} in order{by_name}."
            )
        feeds = {port.name: port.feed(given[port.name]) for port in self.inputs}
        with forward_pass(len(self.layers)):
            results = tuple(map(copy.copy, self._stages.run(feeds, self._products)))
        return results[0] if len(results) == 1 else results

    def describe(self) -> str:
        def listed(ports: tuple[Port, ...]) -> str:
            shapes = ("" if port.shape is None else f" {port.shape_text()}" for port in ports)
            return ", ".join(named(p.name) + shape for p, shape in zip(ports, shapes, strict=True))

        layers = len(self.layers)
        return f"{listed(self.inputs)} -> {listed(self.outputs)}, encrypted layers: {layers}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Sessions cannot be copied, so a copy opens its own."""
        return Graph, (self._client_half, self.layers, self.plain)
