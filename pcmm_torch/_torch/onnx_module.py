"""The torch module around the client's graph of an ONNX model, converted or loaded."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from .._pickles import pickled
from .sealed import eager

if TYPE_CHECKING:
    from .._onnx.run.client import Graph


@pickled
class OnnxModule(nn.Module):
    """Takes the graph's inputs in order or by name, and returns a tensor or a tuple of several.

    Attributes:
        inputs, outputs: The name, shape and dtype of each.
    """

    def __init__(self, graph: "Graph") -> None:
        super().__init__()
        self.graph, self.inputs, self.outputs = graph, graph.inputs, graph.outputs
        self.eval()

    @eager
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return _in_torch(self.graph(*args, **kwargs))

    def extra_repr(self) -> str:
        return self.graph.describe()


def _in_torch(value: Any) -> Any:
    """Tensors for numbers, and lists for strings and sequences."""
    if isinstance(value, list | tuple):
        return type(value)(map(_in_torch, value))
    if not isinstance(value, np.ndarray):
        return value
    return value.tolist() if value.dtype == object else torch.from_numpy(value)
