"""The cells of a table as numbers, under the one decimal mark that fits all of them."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._errors import FormatError

Number = int | float

SEPARATOR = "\0"
"""Joins the cells of a row. A string for each cell would take ten times the file's size."""

_MINUS = "\N{MINUS SIGN}"
_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\u2019"
_MAX_DIGITS = 4000  # Python refuses to convert much longer integers
_BLOCK_CELLS = 2**14


class _Notation:
    """Numbers with one decimal mark. The other mark, or a space, may group thousands."""

    def __init__(self, name: str, mark: str, thousands: str) -> None:
        self.name = name
        self._mark = mark
        gap = f"(?P<gap>[{thousands}{_SPACERS}])"
        grouped = f"[1-9][0-9]{{0,2}}{gap}[0-9]{{3}}(?:(?P=gap)[0-9]{{3}})*"
        self._number = re.compile(
            f"[-+{_MINUS}]?(?=[{mark}]?[0-9])(?:[0-9]*|{grouped})"
            f"(?P<rest>(?:[{mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?)"
        )
        self._to_python = str.maketrans(f"{mark}{_MINUS}", ".-", thousands + _SPACERS)
        self._plain = re.compile(f"[-+0-9eE{mark}{SEPARATOR}]*")

    def read(self, cell: str) -> Number | None:
        if len(cell) > _MAX_DIGITS or not (match := self._number.fullmatch(cell)):
            return None
        text = cell.translate(self._to_python)
        return float(text) if match["rest"] else int(text)

    def read_block(self, block: str) -> NDArray[Any] | None:
        """Many cells at once, or None if any is no number."""
        if self._plain.fullmatch(block):  # on these characters, Python's syntax is that of `read`
            text = block.replace(self._mark, ".")
            kind = float if re.search("[.eE]", text) else int
            try:
                return np.array([*map(kind, text.split(SEPARATOR))], kind)
            except (ValueError, OverflowError):
                pass
        values = [*map(self.read, block.split(SEPARATOR))]
        return None if None in values else np.array(values, object)


_NOTATIONS = {".": _Notation("point", ".", ","), ",": _Notation("comma", ",", ".")}


def is_number(cell: str) -> bool:
    """Whether either decimal mark makes a number of the cell."""
    return any(notation.read(cell) is not None for notation in _NOTATIONS.values())


class Cells(NamedTuple):
    """Rows of one width, each joined by `SEPARATOR`, and the words for a cell that is wrong."""

    rows: Sequence[str]
    width: int
    place: Callable[[int, int], str]
    remedy: Callable[[int, int], str]

    def blocks(self) -> Iterator[str]:
        step = max(_BLOCK_CELLS // self.width, 1)
        return (SEPARATOR.join(self.rows[i : i + step]) for i in range(0, len(self.rows), step))

    def first(self, wrong: Callable[[str], bool]) -> tuple[int, int] | None:
        for index, row in enumerate(self.rows):
            for column, cell in enumerate(row.split(SEPARATOR)):
                if wrong(cell):
                    return index, column
        return None

    def quote(self, row: int, column: int) -> str:
        cell = self.rows[row].split(SEPARATOR)[column]
        return f"{self.place(row, column)} is {repr(cell[:60]) if cell else 'empty'}"


def to_numbers(cells: Cells, *, decimal: str | None, usual: str | None) -> NDArray[Any]:
    """int64 if every cell is written as an integer (Python's, if need be), and otherwise float64.

    `decimal` is the mark that the user stated. `usual` is the one to take where both fit; without
    it, a cell such as 1.234 is refused as ambiguous.
    """
    marked = any("." in row or "," in row for row in cells.rows)
    readings = []
    for mark in [decimal] if decimal else _NOTATIONS:
        if (values := _read(cells, _NOTATIONS[mark])) is not None:
            readings.append(values)
            if mark == usual or not marked:
                break
    if not readings:
        raise _misfit(cells, decimal)
    values, *others = readings
    if others and (differs := values != others[0]).any():
        row, column = map(int, np.argwhere(differs)[0])
        raise FormatError(
            f"{cells.quote(row, column)}, which may mean {values[row, column]} or "
            f"{others[0][row, column]}. Give --decimal point for the first, or --decimal comma "
            "for the second."
        )
    return _narrowed(values, cells)


def _read(cells: Cells, notation: _Notation) -> NDArray[Any] | None:
    parts = []
    for block in cells.blocks():
        if (part := notation.read_block(block)) is None:
            return None
        parts.append(part)
    return np.concatenate(parts).reshape(-1, cells.width)


def _narrowed(values: NDArray[Any], cells: Cells) -> NDArray[Any]:
    if values.dtype == object and all(isinstance(value, int) for value in values.flat):
        return values if np.abs(values).max() >> 63 else values.astype(np.int64)
    if values.dtype == np.int64:
        return values
    if (huge := np.abs(values) > np.finfo(np.float64).max.item()).any():
        row, column = map(int, np.argwhere(huge)[0])
        raise FormatError(f"{cells.quote(row, column)}, which no float can hold. Correct it.")
    return values.astype(np.float64, copy=False)


def _misfit(cells: Cells, decimal: str | None) -> FormatError:
    """Why no decimal mark fits."""
    if text := cells.first(lambda cell: not is_number(cell)):
        return FormatError(f"{cells.quote(*text)}, where a number belongs. {cells.remedy(*text)}")

    def first_against(mark: str) -> str:
        found = cells.first(lambda cell: _NOTATIONS[mark].read(cell) is None)
        assert found is not None
        return cells.quote(*found)

    if decimal:
        return FormatError(
            f"{first_against(decimal)}, which is no number with a decimal "
            f"{_NOTATIONS[decimal].name}. Correct it, or leave out --decimal."
        )
    return FormatError(
        f"{first_against('.')}, with a decimal comma, but {first_against(',')}, with a decimal "
        "point. Write all numbers the same way."
    )
