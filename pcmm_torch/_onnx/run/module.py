"""The key holder's module for a bundle that was made from ONNX."""

from typing import Any

from torch import nn

from ..._bundle.client_layer import client_layer
from ..._bundle.manifest import Manifest
from ..._client.link import Link
from ..._client.watch import show_progress
from ..._convert.eager import eager
from ..graphs import named
from .client_half import ClientHalf
from .ports import Port, to_result


def read_ports(client_half: bytes) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """The model's inputs and outputs, with no session opened."""
    return ClientHalf.parse(client_half).ports()


class OnnxModule(nn.Module):
    """Takes the graph's inputs in order or by name, and returns a tensor or a tuple of several.

    Attributes:
        inputs, outputs: The name, shape and dtype of each.
    """

    def __init__(self, manifest: Manifest, client_half: bytes, link: Link) -> None:
        super().__init__()
        half = ClientHalf.parse(client_half)
        self.inputs, self.outputs = half.ports()
        scales = half.scales(manifest.layers)
        layers = {n: client_layer(layer, scales[n], link) for n, layer in manifest.layers.items()}
        self._client_half, self._calls = client_half, half.calls(manifest.layers)
        self._stages = half.stages(self._calls)
        self._products = {call.output: call.bind(layers, manifest.layers) for call in self._calls}
        # `summary` looks for these two.
        self._client_layers, self._plain = list(layers.values()), dict(manifest.plain)
        show_progress(self, len(layers))
        self.eval()

    @eager
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        names = [port.name for port in self.inputs]
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(names) or given.keys() != set(names):
            by_name = f" and {', '.join(map(named, kwargs))} by name" if kwargs else ""
            raise TypeError(
                f"the model takes the inputs {', '.join(map(named, names))}, each once, but was "
                f"given {len(args)} in order{by_name}."
            )
        feeds = {port.name: port.feed(given[port.name]) for port in self.inputs}
        results = tuple(map(to_result, self._stages.run(feeds, self._products)))
        return results[0] if len(results) == 1 else results

    def extra_repr(self) -> str:
        def listed(ports: tuple[Port, ...]) -> str:
            shapes = ("" if port.shape is None else f" {port.shape_text()}" for port in ports)
            return ", ".join(named(p.name) + shape for p, shape in zip(ports, shapes, strict=True))

        layers = len(self._client_layers)
        return f"{listed(self.inputs)} -> {listed(self.outputs)}, encrypted layers: {layers}"

    def __getstate__(self) -> dict[str, Any]:
        """Sessions cannot be copied, so a copy opens its own."""
        return vars(self) | {"_stages": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stages = ClientHalf.parse(self._client_half).stages(self._calls)
