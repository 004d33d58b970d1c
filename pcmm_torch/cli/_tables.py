"""Gives a table's columns to a model's inputs: by the model's names, or else in one order."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .._io.names import candidates, listed
from .._onnx.run.columns import GAPS, Column
from .._onnx.run.legend import Legend
from .._onnx.run.ports import Port
from ._titles import Titles, order_by_title, titles_of
from .data.records import CsvOptions
from .data.sources import Source
from .data.table import Wanted


class Model(Protocol):
    inputs: tuple[Port, ...]
    columns: list[Column]
    legend: Legend


def wanted_for(model: Model, options: CsvOptions, keep: Sequence[str], one_each: bool) -> Wanted:
    """`one_each` says that there is a file for each of several inputs, which may be meant so."""
    used = [column for column in model.columns if column.used]
    names = [column.name for column in used]
    named, text = bool(used) and all(names), {i for i, c in enumerate(used) if c.is_text}
    words = {"true": 1.0, "false": 0.0} if named else {}
    if any(column.gap is not None for column in used):
        words |= dict.fromkeys(GAPS, math.nan)
    # The name of a lone input, such as "x", need not be a column's.
    insist = named and not one_each and bool(model.legend.features or text or len(model.inputs) > 1)
    if options.columns and len(options.columns) != len(used):
        if insist:
            raise ValueError(
                f"--columns has {len(options.columns)} columns, but the model takes {len(used)}: "
                f"{listed(names)}. Give one for each, in that order."
            )
        return Wanted(keep=keep)
    return Wanted(names if named else (), insist, text, words, keep)


def has_all_columns(source: Source, wanted: Wanted, options: CsvOptions) -> bool:
    """Whether a table was read as the model's own columns."""
    if source.table is None or not wanted.names:
        return False
    return bool(wanted.insist or options.columns) or all(
        candidates(source.table.names or (), wanted.names)
    )


def spread(
    source: Source, ports: Sequence[Port], columns: Sequence[Column], notes: list[str]
) -> list[Source]:
    """A source for each input, with categories and missing values as the model takes them."""
    table = source.table
    assert table is not None
    used = sorted((column for column in columns if column.used), key=lambda column: column.is_text)
    count, numbers = table.values.shape
    index = {column: position for position, column in enumerate(used)}

    def prepared(column: Column) -> NDArray[Any]:
        if not column.used:
            return np.full(count, "", object) if column.is_text else np.zeros(count, np.int64)
        place = partial(table.place, column=index[column], name=source.name)
        if column.is_text:
            cells = column.as_known(table.texts[index[column] - numbers], place, notes)
            return column.text(cells, place, notes)
        return column.numbers(table.values[:, index[column]], place, notes)

    sources = []
    for port in ports:
        own = [column for column in columns if column.port.name == port.name]
        parts = [prepared(column) for column in own]
        same = len(own) == numbers == len(columns) and np.dtype(port.dtype).kind == "f"
        places = [table.columns[index[column]] if column.used else 0 for column in own]
        values = table.values if same else np.stack(parts, 1)
        sources.append(Source(source.name, values, table._replace(columns=places)))
    return sources


class ColumnOrder:
    """For a model with no names, the first file that has a header sets the columns' order."""

    def __init__(self) -> None:
        self._titles: Titles = None
        self._leader = ""

    def apply(self, source: Source, notes: list[str]) -> Source:
        table, titles = source.table, titles_of(source)
        if table is None or titles is None:
            return source
        titles = titles[: table.values.shape[1]]
        if self._titles is None:
            self._titles, self._leader = titles, source.name
        if titles == self._titles or len(titles) != len(self._titles) or len(titles) == 1:
            return source
        if (order := order_by_title(titles, source.name, self._titles, self._leader)) is None:
            column = next(i for i, title in enumerate(titles) if title != self._titles[i])
            raise ValueError(
                f"column {table.columns[column]} of {source.name} has another name than in "
                f"{self._leader}. Give both the same names, or choose by number with --columns."
            )
        notes.append(f"put the columns of {source.name} in the order that {self._leader} has")
        places = [table.columns[column] for column in order]
        table = table._replace(values=table.values[:, order], names=None, columns=places)
        return Source(source.name, table.values, table)
