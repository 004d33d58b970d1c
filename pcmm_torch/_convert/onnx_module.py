"""The torch module around the client's graph of a bundle that was made from ONNX."""

from typing import Any

import numpy as np
import torch
from torch import nn

from .._onnx.run.graph import Graph
from .hooks import eager


class OnnxModule(nn.Module):
    """Takes the graph's inputs in order or by name, and returns a tensor or a tuple of several.

    Attributes:
        inputs, outputs: The name, shape and dtype of each.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph, self.inputs, self.outputs = graph, graph.inputs, graph.outputs
        self._client_layers, self._plain = graph.layers, graph.plain  # which `summary` looks for
        self.eval()

    @eager
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return _in_torch(self._graph(*args, **kwargs))

    def extra_repr(self) -> str:
        return self._graph.describe()


def _in_torch(value: Any) -> Any:
    """Tensors for numbers, and lists for strings and sequences."""
    if isinstance(value, list | tuple):
        return type(value)(map(_in_torch, value))
    if not isinstance(value, np.ndarray):
        return value
    return value.tolist() if value.dtype == object else torch.from_numpy(value)
