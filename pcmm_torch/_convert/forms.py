"""How one tensor of weights is cut into layers."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from .._client.layer import ClientLayer
from .._io.record import Record
from .._pickles import pickled
from .._plan.geometry import ConvGeometry, Geometry, Shape, geometry_from_json
from .._scheme.scheme import Indices


class Spot(NamedTuple):
    """Where weights lie, if each group of each layer is seen as a matrix of outputs by inputs."""

    layer: Indices
    group: Indices
    row: Indices
    column: Indices


@pickled
@dataclasses.dataclass(frozen=True)
class Form:
    """The tensor is reshaped to `shape`, permuted by `order`, and cut into layers of `geometry`."""

    shape: Shape
    order: Shape
    geometry: Geometry

    @classmethod
    def in_order(cls, shape: Shape, geometry: Geometry) -> Self:
        return cls(shape, tuple(range(len(shape))), geometry)

    @classmethod
    def usual(cls, geometry: Geometry, count: int, flipped: bool) -> Self:
        """That of `count` layers' weights one below another, or of their transpose if `flipped`."""
        outputs, *inputs = geometry.weight_shape
        if flipped:
            return cls((*inputs, outputs * count), (1, 0), geometry)
        return cls.in_order((outputs * count, *inputs), geometry)

    @property
    def count(self) -> int:
        return math.prod(self.shape) // math.prod(self.geometry.weight_shape)

    @property
    def is_in_order(self) -> bool:
        return self.order == tuple(sorted(self.order))

    @property
    def groups(self) -> int:
        return self.geometry.groups if isinstance(self.geometry, ConvGeometry) else 1

    @property
    def _permuted(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def blocks(self, weight: Tensor) -> Tensor:
        """Each layer's weights, along the first axis."""
        permuted = weight.reshape(self.shape).permute(self.order)
        return permuted.reshape(self.count, *self.geometry.weight_shape)

    def joined(self, blocks: Tensor) -> Tensor:
        """The inverse of `blocks`, in the form's own `shape`."""
        return blocks.reshape(self._permuted).permute(np.argsort(self.order).tolist())

    def locate(self, positions: Indices) -> Spot:
        """The spots of the weights at these positions of the flat tensor."""
        outputs, *inputs = self.geometry.weight_shape
        if not self.is_in_order:
            digits = np.unravel_index(positions, self.shape)
            positions = np.ravel_multi_index([digits[a] for a in self.order], self._permuted)
        sizes = self.count, self.groups, outputs // self.groups, math.prod(inputs)
        return Spot(*np.unravel_index(positions, sizes))

    def to_json(self) -> dict[str, Any]:
        return {"shape": self.shape, "order": self.order, "geometry": self.geometry.to_json()}

    @classmethod
    def parse(cls, record: Record) -> Self:
        shape, order = (tuple(record.list_of(name, int)) for name in ("shape", "order"))
        form = cls(shape, order, geometry_from_json(record.get("geometry", dict)))
        if min(shape, default=0) < 1 or math.prod(shape) % math.prod(form.geometry.weight_shape):
            raise record.error("shape", "does not hold a whole number of its layers")
        if sorted(order) != list(range(len(shape))):
            raise record.error("order", "is not a permutation of the axes")
        return form


@pickled
@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """One tensor of a model, as the layers of each form in which the model multiplies by it."""

    name: str
    shape: Shape
    layers: Mapping[Form, tuple[ClientLayer, ...]]
    is_bare: bool = False
    """Otherwise its first form follows from the class of its module."""

    def numel(self) -> int:
        return math.prod(self.shape)
