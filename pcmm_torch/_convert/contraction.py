"""The one product behind all of torch's: any view of sealed weights, as a batch of matrices."""

import math
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .._client.layer import ClientLayer
from .._display.terminal import inert
from .._scheme.scheme import Indices
from .calls import call_as_matrix, count_surplus
from .forms import Source
from .sealed import SealedWeight, surveyor
from .tiles import Grid, Tile, as_matrices, by_source, fewest_tiles, matrix_sizes


def contract(
    x: Tensor, weight: SealedWeight, bias: Tensor | None = None, *, batch: int = 0, summed: int = 1
) -> Any:
    """(*batch, ..., *summed) times (*batch, *outputs, *summed) is (*batch, ..., *outputs).

    `batch` and `summed` count axes, and those of the batch broadcast. `bias` has a value for each
    output. The result is NotImplemented where no layers hold the weights in this arrangement.
    """
    if isinstance(x, SealedWeight) or isinstance(bias, SealedWeight):
        return NotImplemented
    if (survey := surveyor.get()) is not None:
        return survey.product(weight, batch, summed, apart=False)
    end = weight.dim() - summed
    inputs, outputs = weight.shape[end:], weight.shape[batch:end]
    if x.dim() < batch + summed or x.shape[x.dim() - summed :] != inputs:
        raise ValueError(
            f"layer '{inert(weight.source.name)}': the input has shape {tuple(x.shape)}, but this "
            f"product takes (..., {', '.join(map(str, inputs))})"
        )
    entries, free = weight.shape[:batch], x.shape[batch : x.dim() - summed]
    if x.shape[:batch] != entries:
        entries = torch.broadcast_tensors(torch.empty(entries), torch.empty(x.shape[:batch]))[
            0
        ].shape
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
    work: list[tuple[Grid, Source | Tensor, Tile | None]] = []
    for source, part in by_source(weight, grid):
        if isinstance(source, Source) and (tiles := fewest_tiles(source.layers, part)):
            work += [(tile.grid, source, tile) for tile in tiles]
        elif isinstance(source, Tensor) and _lies_within(part, source):
            work.append((part, source, None))
        else:
            return None
    for part, source, tile in work:
        entries, outputs, inputs = map(torch.from_numpy, part.axes)
        its_x = x.index_select(0, entries).index_select(-1, inputs)
        its_bias = None if bias is None or inputs[0] else bias[outputs]
        if isinstance(source, Source) and tile is not None:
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


def _tile(x: Tensor, layer: ClientLayer, weight: Tensor, tile: Tile, bias: Tensor | None) -> Tensor:
    """One round. The columns that the tile lacks get zeros, and the other rows are dropped."""
    groups, (outputs, *rest) = tile.form.groups, layer.geometry.weight_shape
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
