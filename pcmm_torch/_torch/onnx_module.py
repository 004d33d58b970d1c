"""The torch module around the client's graph of an ONNX model, converted or loaded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from .._bundle.folder import Cut
from .._client.links import Link
from .._errors import UnsupportedError
from .._model.selection import Only
from .._onnx.run.client import Graph
from .._pickles import pickled
from .sealed import eager


@pickled
class OnnxModule(nn.Module):
    """Takes the graph's inputs in order or by name, and returns a tensor or a tuple of several.

    Attributes:
        inputs, outputs: The name, shape and dtype of each.
    """

    def __init__(self, graph: Graph, tied: Mapping[str, str] | None = None) -> None:
        """`tied` is that of the draft which gave `graph`. A bundle's graph has none."""
        super().__init__()
        self._tied = tied
        self._graph, self.inputs, self.outputs = graph, graph.inputs, graph.outputs
        self._client_layers, self._plain = graph.layers, graph.plain  # which `summary` looks for
        self.eval()

    @eager
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return _in_torch(self._graph(*args, **kwargs))

    def extra_repr(self) -> str:
        return self._graph.describe()

    def _pcmm_cut(self, commit: bool) -> Cut:
        """Which `export` looks for."""
        from .._onnx.export.draft import cut_graph

        if self._tied is None:
            raise UnsupportedError(
                "this module was loaded from an ONNX bundle. Copy that bundle's folder, or export "
                "the ONNX file again."
            )
        return cut_graph(self._graph, self._tied, commit)


def convert_onnx(
    model: Any, link: Link, *, only: Only = None, exclude: Only = None, **rounding: Any
) -> OnnxModule:
    """`convert` for an ONNX model or the path of one."""
    from .._onnx.export.draft import Draft

    draft = Draft.of(model, only, exclude)
    return OnnxModule(draft.private(link, **rounding), draft.tied)


def _in_torch(value: Any) -> Any:
    """Tensors for numbers, and lists for strings and sequences."""
    if isinstance(value, list | tuple):
        return type(value)(map(_in_torch, value))
    if not isinstance(value, np.ndarray):
        return value
    return value.tolist() if value.dtype == object else torch.from_numpy(value)
