"""The places where a client half's graph stops for encrypted layers, and how each is run.

A call reads one float64 value of the graph and defines another. It does only what depends on the
shape of that value. Biases, casts and all else are nodes of the graph.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ..._client.layer import ClientLayer
from ..._io.record import Record
from ..._plan.geometry import Array, ConvGeometry, Geometry, LinearGeometry
from ..graphs import named

Step = Callable[[Array], Array]
AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclasses.dataclass(frozen=True)
class Call(abc.ABC):
    """If `exact`, the input holds whole numbers already, and they are encrypted as they are."""

    kind: ClassVar[str]
    input: str
    output: str
    layers: Sequence[str]
    exact: bool

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **vars(self)}

    def bind(self, layers: Mapping[str, ClientLayer]) -> Step:
        own = [layers[name] for name in self.layers]
        products = [layer.exact if self.exact else layer for layer in own]
        return functools.partial(self._run, own[0].geometry, products)

    def skips_inputs(self, geometry: Geometry) -> bool:
        """Whether a stride may pass over inputs at both ends, which version 1 got wrong."""
        return False

    @abc.abstractmethod
    def _run(self, geometry: Any, products: Sequence[Step], x: Array) -> Array: ...

    @abc.abstractmethod
    def _fits(self, geometry: Geometry) -> bool: ...


def _padded(x: Array, pairs: Sequence[tuple[int, int]]) -> Array:
    """Zeros before and after each of the last axes. A negative count crops."""
    widths = [(0, 0)] * (x.ndim - len(pairs)) + [(max(a, 0), max(b, 0)) for a, b in pairs]
    crops = (slice(max(-before, 0), after if after < 0 else None) for before, after in pairs)
    return np.pad(x, widths)[(..., *crops)]


@dataclasses.dataclass(frozen=True)
class MatMulCall(Call):
    """`matmul` with a constant of `shape`, on the `left` or the right: a layer for each matrix.

    If `transposed`, the input's last two axes are swapped first. An empty matrix has a layer of
    zeros, with one row or column where it has none.
    """

    kind = "matmul"
    shape: Sequence[int]
    left: bool
    transposed: bool

    def _sides(self) -> tuple[int, int]:
        """The outputs and the inputs of one matrix."""
        if len(self.shape) == 1:
            return 1, self.shape[0]
        rows, columns = self.shape[-2:]
        return (rows, columns) if self.left else (columns, rows)

    def _fits(self, geometry: Geometry) -> bool:
        if min(self.shape, default=-1) < 0 or math.prod(self.shape[:-2]) != len(self.layers):
            return False
        return geometry.weight_shape == tuple(max(side, 1) for side in self._sides())

    def _run(self, geometry: LinearGeometry, products: Sequence[Step], x: Array) -> Array:
        swap = self.left and x.ndim > 1  # W @ x is the transpose of x.T @ W.T
        rows = x.swapaxes(-1, -2) if self.left != self.transposed and x.ndim > 1 else x
        outputs, inputs = self._sides()
        if not inputs:
            rows = _padded(rows, [(0, 1)])
        if len(self.shape) <= 2:
            y = products[0](rows)
        elif x.ndim == 1:
            y = self._each_matrix(geometry, products, rows[None]).squeeze(-2)
        else:
            y = self._each_matrix(geometry, products, rows)
        if len(self.shape) == 1:
            return y.squeeze(-1)
        return y[..., :outputs].swapaxes(-1, -2) if swap else y[..., :outputs]

    def _each_matrix(
        self, geometry: LinearGeometry, products: Sequence[Step], rows: Array
    ) -> Array:
        batch = tuple(self.shape[:-2])
        try:
            rows = np.broadcast_to(rows, np.broadcast_shapes(rows.shape, (*batch, 1, 1)))
        except ValueError:
            raise ValueError(
                f"layer {named(self.layers[0])}: an input of shape {tuple(rows.shape)} does not "
                f"broadcast with weights of shape {tuple(self.shape)}"
            ) from None
        y = np.empty((*rows.shape[:-1], geometry.out_features))
        for index, product in zip(np.ndindex(batch), products, strict=True):
            axes = (i if size > 1 else slice(None) for i, size in zip(index, batch, strict=True))
            part = (..., *axes, slice(None), slice(None))
            y[part] = product(rows[part])
        return y


def same_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """`total` split between the two ends of an axis.

    It is negative where a stride goes past the kernel. onnxruntime then skips fewer inputs at the
    start than an even split would, and this follows it.
    """
    before = int((total + (auto_pad != "SAME_UPPER") + (total < 0)) / 2)
    return before, total - before


@dataclasses.dataclass(frozen=True)
class ConvCall(Call):
    """A convolution. Padding that depends on the input's size is no part of its layer.

    That is `auto_pad` for a strided convolution, and `output_shape` for a transposed one.
    """

    kind = "conv"
    auto_pad: str
    output_shape: Sequence[int]

    def _fits(self, geometry: Geometry) -> bool:
        if not isinstance(geometry, ConvGeometry) or len(self.layers) != 1:
            return False
        return len(self.output_shape) in (0, geometry.dims) and all(
            n > 0 for n in self.output_shape
        )

    def skips_inputs(self, geometry: Any) -> bool:
        gaps = (
            stride - span for stride, span in zip(geometry.stride, spans(geometry), strict=True)
        )
        return self.auto_pad.startswith("SAME") and not self.output_shape and max(gaps) > 1

    def _run(self, geometry: ConvGeometry, products: Sequence[Step], x: Array) -> Array:
        if x.ndim != geometry.dims + 2:
            raise ValueError(
                f"layer {named(self.layers[0])}: the input has shape {tuple(x.shape)}, but it "
                f"takes a batch axis, {geometry.in_channels} channels and {geometry.dims} more axes"
            )
        if self.output_shape:
            y = products[0](x)
            totals = [got - want for got, want in zip(y.shape[2:], self.output_shape, strict=True)]
            crops = [same_padding(t, self.auto_pad) if t > 0 else (0, t) for t in totals]
            return _padded(y, [(-before, -after) for before, after in crops])
        if self.auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], geometry.stride, spans(geometry), strict=True)
            totals = [span - 1 - (size - 1) % stride for size, stride, span in axes]
            x = _padded(x, [same_padding(total, self.auto_pad) for total in totals])
        return products[0](x)


def spans(geometry: ConvGeometry) -> list[int]:
    """How far the kernel reaches along each axis."""
    return [d * (k - 1) + 1 for d, k in zip(geometry.dilation, geometry.kernel_size, strict=True)]


def parse_call(record: Record, layers: Mapping[str, Geometry]) -> Call:
    names = record.list_of("layers", str)
    shared = record.get("input", str), record.get("output", str), names, record.get("exact", bool)
    call: Call
    if record.choice("kind", (MatMulCall.kind, ConvCall.kind)) == MatMulCall.kind:
        left, transposed = record.get("left", bool), record.get("transposed", bool)
        call = MatMulCall(*shared, record.list_of("shape", int), left, transposed)
    else:
        auto_pad = record.choice("auto_pad", AUTO_PADS)
        call = ConvCall(*shared, auto_pad, record.list_of("output_shape", int))
    geometries = {layers.get(name) for name in names}
    if len(geometries) != 1 or (geometry := geometries.pop()) is None or not call._fits(geometry):
        raise record.error("layers", "are not layers of the manifest that fit this call")
    return call
