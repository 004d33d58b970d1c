"""Cuts a view of sealed weights into tiles, each of which is some rows and columns of one layer."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from .._plan.geometry import ConvGeometry, Geometry, LinearGeometry, Shape
from .._scheme.scheme import Indices
from .forms import Form, Source
from .sealed import SealedWeight
from .views import unrepeated


@dataclasses.dataclass(frozen=True)
class Grid:
    """Part of a batch of matrices: which entries, outputs and inputs, and the weights' positions.

    The positions are the sum of `terms`, which broadcast.
    """

    axes: tuple[Indices, ...]
    terms: tuple[Indices, ...]

    @classmethod
    def of(cls, weight: SealedWeight, batch: int, summed: int) -> Self:
        """The first `batch` axes count the entries, and the last `summed` the inputs."""
        sizes = matrix_sizes(weight.shape, batch, summed)
        terms = (as_matrices(term, batch, summed).numpy() for term in weight.terms)
        return cls(tuple(map(np.arange, sizes)), tuple(terms))

    def part(self, axis: int, kept: Indices) -> Self:
        axes = (*self.axes[:axis], self.axes[axis][kept], *self.axes[axis + 1 :])
        terms = (term.take(kept, axis) if term.shape[axis] > 1 else term for term in self.terms)
        return type(self)(axes, tuple(terms))

    def edge(self, *axes: int) -> Indices:
        """The positions along `axes`, at the first place of the others."""
        index = tuple(slice(None) if axis in axes else 0 for axis in range(3))
        total = sum(term[index] for term in self.terms)
        return np.broadcast_to(total, [len(self.axes[axis]) for axis in axes])

    def is_regular(self) -> bool:
        """Whether each matrix's first row and column fix the rest of it."""
        tangled = [term for term in self.terms if min(term.shape[1:]) > 1]
        total = np.asarray(sum(tangled))
        return not tangled or bool(
            (total - total[:, :1] == total[..., :1] - total[:, :1, :1]).all()
        )

    def cut(self, label: Callable[[Indices], Indices]) -> Iterator[tuple[int, Self]]:
        """Parts that have one label along all three edges, each with that label."""
        for axis in range(3):
            labels = label(self.edge(axis))
            if (labels != labels[0]).any():
                for value in np.unique(labels):
                    yield from self.part(axis, np.flatnonzero(labels == value)).cut(label)
                return
        yield int(labels[0]), self


def _roles(shape: Sequence[int], batch: int, summed: int) -> tuple[Sequence[int], ...]:
    end = len(shape) - summed
    return shape[:batch], shape[batch:end], shape[end:]


def matrix_sizes(shape: Sequence[int], batch: int, summed: int) -> tuple[int, ...]:
    return tuple(map(math.prod, _roles(shape, batch, summed)))


def as_matrices(tensor: Tensor, batch: int, summed: int) -> Tensor:
    """Entries by outputs by inputs, with the size 1 wherever `tensor` only repeats itself."""
    least = unrepeated(tensor)
    roles = zip(
        _roles(tensor.shape, batch, summed), _roles(least.shape, batch, summed), strict=True
    )
    shape = [size for whole, own in roles for size in (own if math.prod(own) == 1 else whole)]
    return least.expand(shape).reshape(matrix_sizes(shape, batch, summed))


class Tile(NamedTuple):
    """For each entry of `grid`: the group of the layer that holds it, and its rows and columns."""

    grid: Grid
    form: Form
    layer: int
    groups: Indices
    rows: Indices
    columns: Indices


def by_source(weight: SealedWeight, grid: Grid) -> Iterator[tuple[Source | Tensor, Grid]]:
    """The part of `grid` that lies in each source, with positions within that source."""
    if len(weight.sources) == 1:
        yield weight.sources[0], grid
        return
    starts = [0, *accumulate(source.numel() for source in weight.sources)]
    for index, part in grid.cut(lambda places: np.searchsorted(starts, places, "right") - 1):
        terms = (*part.terms, np.full((1, 1, 1), -starts[index]))
        yield weight.sources[index], Grid(part.axes, terms)


def tiles_in(form: Form, grid: Grid) -> list[Tile] | None:
    """None unless each output is a row of a layer of this form, and each input a column."""
    if isinstance(form.geometry, ConvGeometry) and form.geometry.transposed:
        return None
    tiles = []
    try:
        for layer, part in grid.cut(lambda places: form.locate(places).layer):
            down, across = form.locate(part.edge(0, 1)), form.locate(part.edge(0, 2))
            fixed = (down.group, down.column, across.group, across.row)
            alone = (down.layer == layer).all() and (across.layer == layer).all()
            if not (alone and part.is_regular() and all((f == f[:, :1]).all() for f in fixed)):
                return None
            tiles.append(Tile(part, form, layer, down.group[:, 0], down.row, across.column))
    except ValueError:  # a position in another source, where joins of joins interlock
        return None
    return tiles


def fewest_tiles(forms: Iterable[Form], grid: Grid) -> list[Tile] | None:
    return min(filter(None, (tiles_in(form, grid) for form in forms)), key=len, default=None)


def form_for(shape: Shape, grid: Grid, *, apart: bool) -> Form | None:
    """A form of a tensor of `shape` in which each entry of `grid` is one matrix.

    The entries become the groups of one layer, or with `apart` a layer each. So does any part of
    the tensor that `grid` leaves out.
    """
    edges = [grid.edge(axis) for axis in range(3)]
    shape = _refined(shape, edges)
    roles = [[np.ptp(digit) > 0 for digit in np.unravel_index(edge, shape)] for edge in edges]
    if np.sum(roles, axis=0).max() > 1:
        return None
    batch, outputs, inputs = (np.flatnonzero(role).tolist() for role in roles)
    groups, rows, columns = (
        math.prod(shape[axis] for axis in axes) for axes in (batch, outputs, inputs)
    )
    geometry: Geometry = LinearGeometry(columns, rows)
    if groups > 1 and not apart:
        one = (1,)
        geometry = ConvGeometry(groups * columns, groups * rows, one, one, ((0, 0),), one, groups)
    used = (*batch, *outputs, *inputs)
    form = Form(shape, (*(axis for axis in range(len(shape)) if axis not in used), *used), geometry)
    return form if (inputs or form.count == 1) and tiles_in(form, grid) else None


def _refined(shape: Shape, edges: Sequence[Indices]) -> Shape:
    """`shape`, with its axes split where a reshape or an even slice has split them."""
    starts, ends = [], []
    for edge in edges:
        places = np.unique(edge)
        while len(places) > 1:
            step = int(places[1] - places[0])
            count = int(np.append(np.diff(places) != step, True).argmax()) + 1
            starts.append(step)
            ends += [step * count] if places[0] // step % count == 0 else []
            places = places[::count]
    strides = [1, *accumulate(shape[::-1], operator.mul)]
    chain = {1, strides[-1]}
    for stride in (*strides, *starts, *ends):
        if stride < strides[-1] and all(max(stride, own) % min(stride, own) == 0 for own in chain):
            chain.add(stride)
    return tuple(outer // inner for outer, inner in pairwise(sorted(chain, reverse=True))) or (1,)
