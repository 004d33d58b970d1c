"""Reads samples for a model that is not yet a bundle, as `pcmm infer` will read them for it."""

import argparse
import dataclasses
from collections.abc import Sequence

from onnx import ModelProto

from .._onnx.export.annotation import Stated, make_legend
from .._onnx.export.reading import read_source
from .._onnx.run.columns import Column, columns_of
from .._onnx.run.legend import Legend
from .._onnx.run.ports import Port
from ._inputs import Inputs, input_files
from ._legend_options import legend_keywords


@dataclasses.dataclass
class _Unexported:
    inputs: tuple[Port, ...]
    columns: list[Column]
    legend: Legend


def read_samples(arguments: Sequence[str], options: argparse.Namespace) -> Inputs:
    """`options` are those of `pcmm export`, with the options for a legend and for tables."""
    files, source = input_files(arguments), read_source(options.model)
    legend = make_legend(source, Stated(**legend_keywords(options)))
    outline = ModelProto()
    outline.graph.node.extend(source.nodes)
    outline.graph.output.extend(source.outputs)
    outline.graph.initializer.extend(t for t in source.initializers.values() if len(t.dims) < 2)
    ports = tuple(map(Port.of, source.inputs))
    model = _Unexported(ports, columns_of(outline, ports, legend.features), legend)
    # At export the options for pixels are recorded, so they apply to images alone.
    unstated = argparse.Namespace(**vars(options) | dict.fromkeys(legend.pixels))
    return Inputs(files, model, unstated)
