"""The cells of a table as numbers, under the one decimal mark that fits all of them."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._errors import FormatError

SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\u2019"
Words = Mapping[str, float]  # what may stand for a number, in lower case

_OTHER = {".": ",", ",": "."}  # the other mark, or a space, may group thousands
_NUMBER = {
    mark: re.compile(
        rf"[-+−]?(?=[{mark}]?\d)(?:\d*|[1-9]\d{{,2}}([{other}{SPACERS}])\d{{3}}(?:\1\d{{3}})*)"
        rf"(?P<rest>(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?)",
        re.ASCII,
    )
    for mark, other in _OTHER.items()
}
_TO_PYTHON = {mark: str.maketrans(f"{mark}−", ".-", _OTHER[mark] + SPACERS) for mark in _OTHER}
_MARK = re.compile("[.,]")
_MAX_DIGITS = 4000  # Python refuses to convert much longer integers
_BLOCK_CELLS = 2**13


class Cells(NamedTuple):
    """Cells that can be gone through again, and the words for the one at an index."""

    flat: Callable[[], Iterator[str]]
    size: int
    place: Callable[[int], str]
    remedy: Callable[[int], str]

    def at(self, index: int) -> str:
        return next(itertools.islice(self.flat(), index, None))

    def quote(self, index: int) -> str:
        return f"{self.place(index)} is {repr(cell[:60]) if (cell := self.at(index)) else 'empty'}"

    def misfit(self, indices: list[int], decimal: str | None) -> FormatError:
        """`indices` has the first cell that each mark does not fit."""
        for index in sorted(i for i in indices if not is_number(self.at(i))):
            return FormatError(f"{self.quote(index)}, where a number belongs. {self.remedy(index)}")
        first, last = self.quote(indices[0]), self.quote(indices[-1])
        if decimal:
            return FormatError(f"{first}, not with the mark {decimal!r}. Correct it, or --decimal.")
        return FormatError(f"{first}, with a decimal comma, but {last}, with a decimal point")


def is_number(cell: str) -> bool:
    """Whether either decimal mark makes a number of the cell."""
    return len(cell) <= _MAX_DIGITS and any(form.fullmatch(cell) for form in _NUMBER.values())


def _read_cell(cell: str, mark: str, words: Words) -> Any:
    if len(cell) > _MAX_DIGITS or not (match := _NUMBER[mark].fullmatch(cell)):
        return words.get(cell.lower())
    return (float if match["rest"] else int)(cell.translate(_TO_PYTHON[mark]))


def _read(cells: Iterator[str], count: int, mark: str, words: Words) -> NDArray[Any] | int:
    """The numbers, or the index of the first cell that is none."""
    values = np.zeros(count, np.int64)
    for start in range(0, count, _BLOCK_CELLS):
        block, part = [*itertools.islice(cells, _BLOCK_CELLS)], None
        # On these characters, Python's syntax is that of `_read_cell`.
        if re.fullmatch(f"[-+0-9eE{mark}\0]*", text := "\0".join(block)):
            kind = float if re.search("[.,eE]", text) else int
            with contextlib.suppress(ValueError, OverflowError):
                part = np.array([*map(kind, text.replace(mark, ".").split("\0"))], kind)
        if part is None:
            if None in (read := [_read_cell(cell, mark, words) for cell in block]):
                return start + read.index(None)
            part = np.array(read, object if any(abs(value) >= 2**63 for value in read) else None)
        values = values.astype(np.result_type(values, part), copy=False)
        values[start : start + len(part)] = part
    return values


def to_numbers(cells: Cells, words: Words, decimal: str | None, *, guess: bool) -> NDArray[Any]:
    """int64 if every cell is written as an integer (Python's, if need be), and otherwise float64.

    Where both marks fit, the point is taken if `guess`, and otherwise 1.234 is refused.
    """
    readings = []
    for mark in decimal or ".,":
        readings.append(reading := _read(cells.flat(), cells.size, mark, words))
        if not isinstance(reading, int) and (guess or not any(map(_MARK.search, cells.flat()))):
            break
    if not (fitting := [reading for reading in readings if not isinstance(reading, int)]):
        raise cells.misfit([index for index in readings if isinstance(index, int)], decimal)
    values, other, most = fitting[0], fitting[-1], float(np.finfo(np.float64).max)
    with np.errstate(invalid="ignore"):
        for index in np.flatnonzero((values != other) & (values == values))[:1].tolist():
            raise FormatError(
                f"{cells.quote(index)}, which may mean {values[index]} or {other[index]}. Give "
                "--decimal point for the first, or --decimal comma for the second."
            )
        if values.dtype == np.int64 or all(isinstance(value, int) for value in values):
            return values
        for index in np.flatnonzero((values > most) | (values < -most))[:1].tolist():
            raise FormatError(f"{cells.quote(index)}, which no float can hold. Correct it.")
    return values.astype(np.float64, copy=False)
