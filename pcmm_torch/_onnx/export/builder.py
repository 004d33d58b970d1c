"""Builds the client's graph: the nodes that stand around each call, and the layers behind it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ..._client.layer import ClientLayer
from ..._client.link import Link
from ..._client.rounding import largest_integer, round_layer
from ..._errors import RangeError
from ..._io.plain import describe_integer
from ..._plan.geometry import Geometry
from ..._plan.kernel import Kernel
from ..graphs import all_nodes, named, subgraphs
from ..run.calls import Call
from .constants import Array, Constants
from .operands import Activation, Weights
from .reading import Source


class Builder:
    """`weight_bits` and `activation_bits` are those of the node that is being replaced."""

    def __init__(self, source: Source, constants: Constants, method: str) -> None:
        self.source, self.constants = source, constants
        self.nodes: list[NodeProto] = []
        self.initializers = dict(source.initializers)
        self.calls: list[Call] = []
        self.requests: list[ValueInfoProto] = []
        self.answers: list[ValueInfoProto] = []
        self.layers: list[ClientLayer] = []
        self.weight_bits = self.activation_bits = 0
        self._method, self._link = method, Link()
        self._twins: dict[object, ClientLayer] = {}
        self._counter = itertools.count()
        nodes = list(all_nodes(source.nodes))
        graphs = [graph for node in nodes for graph in subgraphs(node)]
        self._taken = {*source.initializers, *(value.name for value in source.inputs)}
        self._taken.update(name for node in nodes for name in (node.name, *node.output))
        self._taken.update(v.name for graph in graphs for v in (*graph.input, *graph.initializer))

    def fresh(self) -> str:
        """A name that the model does not use."""
        return next(name for n in self._counter if (name := f"pcmm/{n}") not in self._taken)

    def emit(self, operator: str, *inputs: str, output: str = "", **options: Any) -> str:
        output = output or self.fresh()
        self.nodes.append(helper.make_node(operator, inputs, [output], **options))
        return output

    def constant(self, value: Any, dtype: Any = np.float64) -> str:
        name = self.fresh()
        self.initializers[name] = numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    def cast(self, name: str, to: int = TensorProto.DOUBLE, output: str = "") -> str:
        return self.emit("Cast", name, to=to, output=output)

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        return self.emit("Reshape", name, self.constant(shape, np.int64))

    def rank(self, name: str) -> int | None:
        return None if (shape := self.source.shape(name)) is None else len(shape)

    def call(
        self,
        kind: type[Call],
        x: Activation,
        layers: Sequence[str],
        rank: int | None,
        **options: Any,
    ) -> str:
        """Stop the graph at `x`, and go on from the value that is returned, of `rank` axes."""
        call = kind(x.name, self.fresh(), layers, x.bound is not None, **options)
        self.calls.append(call)
        self.requests.append(_float64(call.input, x.rank))
        self.answers.append(_float64(call.output, rank))
        return call.output

    def layer(self, name: str, geometry: Geometry, weights: Weights, x: Activation) -> str:
        """Add a layer whose `weights` are in torch's layout, and return the name that it got."""
        link, activation_bits = self._link, x.bits or self.activation_bits
        while name in link.kernels:
            name += "_"
        bound = x.bound or largest_integer(activation_bits)
        if (scale := _own_scale(geometry, weights)) is not None:
            kernel = link.kernels[name] = Kernel(geometry, weights.values, self._method)
            self._check_range(name, bound)
            bits = weights.bits, activation_bits
            layer = ClientLayer(name, geometry, kernel.gain, scale, *bits, bound, link)
        else:
            layer = round_layer(
                name,
                geometry,
                _floats(weights.floats()),
                link,
                weight_bits=self.weight_bits,
                activation_bits=activation_bits,
                method=self._method,
                input_bound=bound,
            )
            link.residuals.clear()
        self._share_plan(layer)
        self.layers.append(layer)
        return name

    def _check_range(self, name: str, bound: int) -> None:
        link = self._link
        if (largest := link.kernels[name].gain * bound) > link.max_bound:
            raise RangeError(
                f"layer {named(name)} keeps the model's own integers, which could give results up "
                f"to {describe_integer(largest)}, and a key decrypts up to "
                f"{describe_integer(link.max_bound)}. Quantize the model to fewer bits, lower "
                "activation_bits, or leave the layer out of only=."
            )

    def _share_plan(self, layer: ClientLayer) -> None:
        """Tied weights get one plan."""
        kernels = self._link.kernels
        twin = self._twins.setdefault((layer.geometry, layer.gain), layer)
        if np.array_equal(kernels[twin.name].weights, kernels[layer.name].weights):
            kernels[layer.name] = kernels[twin.name]


def _own_scale(geometry: Geometry, weights: Weights) -> Array | None:
    """Each output's step, if the weights are integers that have a single one for each output."""
    if weights.steps is None:
        return None
    steps = geometry.by_output(_floats(weights.steps))
    return steps[:, 0].astype(np.float64) if (steps == steps[:, :1]).all() else None


def _floats(array: Array) -> Array:
    return array.astype(np.result_type(array.dtype, np.float32), order="C")


def _float64(name: str, rank: int | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(
        name, TensorProto.DOUBLE, None if rank is None else [None] * rank
    )
