"""An ONNX model that is cut once, and can then be rounded in any number of ways and exported."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from onnx import ModelProto

from ..._bundle.selection import Only
from ..._bundle.writing import Cut
from ..._client.link import Link
from ..._io.atomic import StrPath, write_atomically
from ..run.client_half import ClientHalf, write_half
from ..run.graph import Graph
from ..runtime import make_model
from . import classical, leftovers
from .annotation import Stated, make_legend
from .cutting import cut_source
from .reading import read_source
from .rounding import DraftLayer, round_layers


@dataclasses.dataclass(frozen=True, eq=False)
class Draft:
    """The client's graph, which no choice of bits changes, and the layers behind it.

    Attributes:
        left_out: The nodes that could be encrypted, and that `only` or `exclude` left out.
        tied: For each layer that was made from a tensor which the client holds, that tensor.
    """

    layers: Sequence[DraftLayer]
    left_out: Sequence[str]
    tied: Mapping[str, str]
    graph: Graph

    @classmethod
    def of(
        cls, model: ModelProto | StrPath, only: Only = None, exclude: Only = None, **stated: Any
    ) -> Self:
        """`stated` goes into the legend. What no client could load is refused here."""
        source = read_source(model)
        legend = make_legend(source, Stated(**stated))
        client_half, layers, left_out, plain, tied = cut_source(source, only, exclude, legend)
        del source
        geometries = {layer.name: layer.geometry for layer in layers}
        return cls(layers, left_out, tied, Graph(client_half, plain, geometries))

    def private(self, link: Link, **rounding: Any) -> Graph:
        """The model with its integer weights behind `link`, given `round_layers`' options."""
        return self.graph.with_layers(round_layers(self.layers, self.left_out, link, **rounding))


def float_graph(model: ModelProto | StrPath) -> Graph:
    """The model as onnxruntime runs it, with the inputs and outputs of a private one."""
    source = read_source(model)
    legend = make_legend(source, Stated())
    classical.drop_zipmaps(source)
    tensors = source.initializers.values()
    whole = make_model(source.opsets, source.nodes, source.inputs, source.outputs, tensors)
    return Graph(write_half(whole, [], 1, legend), {}, {})


def cut_graph(graph: Graph, tied: Mapping[str, str], commit: bool) -> Cut:
    """What `write_bundle` takes, for a graph that a draft with these `tied` layers gave."""
    layers = [layer.whole(committed=commit) for layer in graph.layers]
    half = ClientHalf.parse(graph.client_half)
    exposed = leftovers.copied(half.model, layers) | dict(tied)
    data = half.with_arrays(layers)
    return Cut("onnx", layers, lambda path: write_atomically(path, [data]), graph.plain, exposed)
