"""The one product behind all of torch's: any view of sealed weights, as a batch of matrices.

The view is cut into tiles, each of which is some rows and columns of one layer.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from .._client.layers import Layer
from .._io.terminal import escape
from .._plan.geometry import ConvGeometry, Geometry, LinearGeometry, Shape
from .._plan.scheme import Indices
from .sealed import SealedWeight, call_as_matrix, count_surplus, has_sealed
from .sites import Form, SealedTensor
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
        if not tangled:
            return True
        total = np.asarray(sum(tangled))
        return bool((total - total[:, :1] == total[..., :1] - total[:, :1, :1]).all())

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
    shape: list[int] = []
    for whole, own in roles:
        shape += own if math.prod(own) == 1 else whole
    return least.expand(shape).reshape(matrix_sizes(shape, batch, summed))


class Tile(NamedTuple):
    """For each entry of `grid`: the group of the layer that holds it, and its rows and columns."""

    grid: Grid
    form: Form
    layer: int
    groups: Indices
    rows: Indices
    columns: Indices


def by_source(weight: SealedWeight, grid: Grid) -> Iterator[tuple[SealedTensor | Tensor, Grid]]:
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
    if form.geometry.transposed:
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
    tilings = [tiles for form in forms if (tiles := tiles_in(form, grid))]
    return min(tilings, key=len, default=None)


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
            if places[0] // step % count == 0:
                ends.append(step * count)
            places = places[::count]
    strides = [1, *accumulate(shape[::-1], operator.mul)]
    chain = {1, strides[-1]}
    for stride in (*strides, *starts, *ends):
        if stride < strides[-1] and all(max(stride, own) % min(stride, own) == 0 for own in chain):
            chain.add(stride)
    return tuple(outer // inner for outer, inner in pairwise(sorted(chain, reverse=True))) or (1,)


@functools.singledispatch
def contract(
    weight: SealedWeight, x: Tensor, bias: Tensor | None = None, *, batch: int = 0, summed: int = 1
) -> Any:
    """(*batch, *outputs, *summed) times (*batch, ..., *summed) is (*batch, ..., *outputs).

    `batch` and `summed` count axes, and those of the batch broadcast, as `bias` does. The result
    is NotImplemented where no layers hold the weights in this arrangement.
    """
    if has_sealed(x, bias):
        return NotImplemented
    if bias is not None and (weight.dim() != 2 or bias.shape != weight.shape[:1]):
        y = contract(weight, x, batch=batch, summed=summed)  # a layer adds one value to each output
        return y if y is NotImplemented else y + bias
    end = weight.dim() - summed
    inputs, outputs = weight.shape[end:], weight.shape[batch:end]
    if x.dim() < batch + summed or x.shape[x.dim() - summed :] != inputs:
        raise ValueError(
            f"layer '{escape(weight.source.name)}': the input has shape {tuple(x.shape)}, but this "
            f"product takes (..., {', '.join(map(str, inputs))})"
        )
    entries, free = weight.shape[:batch], x.shape[batch : x.dim() - summed]
    if x.shape[:batch] != entries:
        common, _ = torch.broadcast_tensors(torch.empty(entries), torch.empty(x.shape[:batch]))
        entries = common.shape
        x = x.expand(*entries, *free, *inputs)
        weight = cast(SealedWeight, weight.expand(*entries, *outputs, *inputs))
    sizes = matrix_sizes(weight.shape, batch, summed)
    x, after = x.reshape(sizes[0], *free, sizes[2]), None
    if weight.factor is not None:
        if (factors := split_factor(weight, batch, summed)) is None:
            return NotImplemented
        before, after = (f.reshape(len(f), *[1] * len(free), -1).to(x.dtype) for f in factors)
        x = x * before
    y = _sum_of_tiles(x, weight, Grid.of(weight, batch, summed), bias if after is None else None)
    if y is None:
        return NotImplemented
    if after is not None:
        y = y * after if bias is None else y * after + bias
    return y.reshape((*entries, *free, *outputs))


def split_factor(weight: SealedWeight, batch: int, summed: int) -> tuple[Tensor, Tensor] | None:
    """The weight's factor as one for each input and one for each output, if it is either."""
    assert weight.factor is not None
    factor = as_matrices(weight.factor, batch, summed)
    one = factor.new_ones(1, 1)
    if factor.shape[2] == 1:
        return one, factor[..., 0]
    return (factor[:, 0], one) if factor.shape[1] == 1 else None


def _sum_of_tiles(
    x: Tensor, weight: SealedWeight, grid: Grid, bias: Tensor | None
) -> Tensor | None:
    """From (entries, ..., inputs) to (entries, ..., outputs)."""
    y = x.new_zeros(*x.shape[:-1], len(grid.axes[1]))
    if not (x.numel() and y.numel()):
        return y if bias is None else y + bias
    work: list[tuple[Grid, SealedTensor | Tensor, Tile | None]] = []
    for source, part in by_source(weight, grid):
        if isinstance(source, SealedTensor) and (tiles := fewest_tiles(source.layers, part)):
            work += [(tile.grid, source, tile) for tile in tiles]
        elif isinstance(source, Tensor) and _lies_within(part, source):
            work.append((part, source, None))
        else:
            return None
    for part, source, tile in work:
        entries, outputs, inputs = map(torch.from_numpy, part.axes)
        its_x = x.index_select(0, entries).index_select(-1, inputs)
        # Of the tiles that share an output, that with the first input adds the bias.
        its_bias = bias[outputs] if bias is not None and inputs[0] == 0 else None
        if isinstance(source, SealedTensor) and tile is not None:
            product = _tile(its_x, source.layers[tile.form][tile.layer], weight, tile, its_bias)
        else:
            assert isinstance(source, Tensor)
            values = source.take(torch.tensor(part.edge(0, 1, 2))).to(x.dtype)
            product = torch.einsum("e...i,eoi->e...o", its_x, values)
            product = product if its_bias is None else product + its_bias
        y[entries[:, None], ..., outputs] += product.movedim(-1, 1)
    return y


def _lies_within(grid: Grid, source: Tensor) -> bool:
    places = grid.edge(0, 1, 2)
    return bool(places.min() >= 0 and places.max() < source.numel())


def _is_all(picked: Indices, count: int) -> bool:
    return picked.shape[-1] == count and bool((picked == np.arange(count)).all())


def _tile(x: Tensor, layer: Layer, weight: Tensor, tile: Tile, bias: Tensor | None) -> Tensor:
    """One round. The columns that the tile lacks get zeros, and the other rows are dropped."""
    groups, (outputs, *rest) = tile.form.geometry.groups, layer.geometry.weight_shape
    rows, columns = outputs // groups, math.prod(rest)
    if groups == 1 and _is_all(tile.rows, rows) and _is_all(tile.columns, columns):
        if len(x) == 1:
            return call_as_matrix(layer, weight, x[0], bias)[None]
        return call_as_matrix(layer, weight, x, bias)
    # Entries share a sample as long as they lie in different groups.
    order = np.argsort(tile.groups, kind="stable")
    samples = np.empty_like(order)
    samples[order] = np.arange(len(order)) - np.searchsorted(tile.groups[order], tile.groups[order])
    count, first = int(samples.max()) + 1, (samples * groups + tile.groups)[:, None]
    spread = x.new_zeros(*x.shape[1:-1], count * groups * columns)
    places = torch.from_numpy(first * columns + tile.columns)
    spread.index_add_(-1, places.flatten(), x.movedim(0, -2).flatten(-2))
    count_surplus(spread.numel() * rows - x.numel() * tile.rows.shape[1])
    y = call_as_matrix(layer, weight, spread.unflatten(-1, (count, -1)).squeeze(-2), None)
    y = y.reshape(*x.shape[1:-1], count * outputs)[..., torch.from_numpy(first * rows + tile.rows)]
    return y.movedim(-2, 0) if bias is None else y.movedim(-2, 0) + bias
