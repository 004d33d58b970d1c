"""A table's columns of typed cells, from any file or frame, and the choice and reading of them.

A column is converted only when it is asked for, and only its text is ever parsed. Cells are
private, so a message gives their places and never their values.
"""

import contextlib
import dataclasses
import datetime
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from .._io.limits import check_limit
from .._io.plain import first_index
from .names import candidates, listed
from .text import is_number, parse_number

GAPS = ("", "na", "n/a", "nan", "-nan", "<na>", "#n/a", "#na", "null", "none")
"""How files spell a missing value, in lower case. pandas reads these so too."""

_WORDS = {"true": 1, "false": 0, **dict.fromkeys(GAPS, math.nan)}
_MARKS = {".": "point", ",": "comma"}
_BLOCK_CELLS = 2**13
_EXACT_IN_FLOATS = 2**53


def is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


def as_text(cell: Any) -> str:
    """A cell as a person would type it."""
    if is_missing(cell):
        return ""
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


@dataclasses.dataclass
class DecimalMark:
    """That of a table's text, once it is stated or a cell has shown it. A pipe has one in all."""

    mark: str | None
    point_is_usual: bool = False  # so 1.234 needs no other cell to show it
    shown_by: str = ""


class Table:
    """`name` is quoted for messages. `names` is empty if there is no header.

    `columns` are those that are read by position, from 0. `lines` has a number for each row.
    """

    exact = True  # a program wrote its text, and so no cell is another's misspelling

    def __init__(
        self, name: str, names: list[str], columns: Sequence[int], lines: Sequence[int]
    ) -> None:
        self.name, self.names, self.columns, self.lines = name, names, columns, lines
        self.notes: list[str] = []  # what was assumed or left out
        self.header_note: str | None = None  # for when the columns are not found by name
        self.decimal = DecimalMark(None)

    def cells(self, column: int) -> list[Any]:
        raise NotImplementedError

    def place(self, row: int, column: int, *, titled: bool = True) -> str:
        title = f" ({self.names[column][:40]!r})" if self.names and titled else ""
        unit = "row" if self.exact else "line"
        return f"{unit} {self.lines[row]}, column {column + 1}{title} of {self.name}"

    def find(self, stated: Sequence[str]) -> list[int]:
        """The columns that a user chose, by name or by number from 1."""
        chosen, width = [], max(self.columns, default=-1) + 1
        for column, found in zip(stated, candidates(self.names, stated), strict=True):
            if len(found) > 1:
                raise FormatError(
                    f"{self.name} has {len(found)} columns named {column!r}; give a number"
                )
            if not (found or (column.isdecimal() and 1 <= int(column) <= width)):
                names = listed(filter(None, self.names))
                known = f"they are {names}" if names else "they have no names"
                raise FormatError(
                    f"{self.name} has no column {column!r} among its {width}; {known}"
                )
            chosen.append(found[0] if found else int(column) - 1)
        return chosen

    def by_position(self, stated: Sequence[str] | None, kept: Sequence[int] = ()) -> list[int]:
        """The stated columns, or else all but those that are kept."""
        if self.header_note and not (stated and all(candidates(self.names, stated))):
            self.notes.append(self.header_note)
        if stated:
            return self.find(stated)
        chosen = [column for column in self.columns if column not in kept]
        if self.names and chosen and not self.names[chosen[0]]:
            raise FormatError(
                f"in {self.name}, column {chosen[0] + 1} has no name in the header, like the index "
                "that pandas and R add. Remove it, name it, or choose the columns with --columns."
            )
        return chosen

    def texts(self, column: int) -> list[str]:
        texts = [as_text(cell) for cell in self.cells(column)]
        return texts if self.exact else [text.strip() for text in texts]

    def numbers(self, columns: Sequence[int], *, gaps: bool) -> NDArray[Any]:
        """int64 or float64, or Python's numbers if some are too large for those to be exact.

        A missing value is NaN if `gaps` are allowed.
        """
        rows, count = len(self.lines), len(self.lines) * len(columns)
        check_limit("max_elements", count, f"{self.name} has {count} cells", "Split the file")
        values = np.zeros((rows, len(columns)), np.int64)
        step = max(_BLOCK_CELLS // max(rows, 1), 1)
        for start in range(0, len(columns), step):
            group = columns[start : start + step]
            cells = [cell for column in group for cell in self.cells(column)]
            block = self._converted(cells, columns)
            for index, number in enumerate(block):
                if number is None or (number != number and not gaps):
                    raise self._misfit(index % rows, group[index // rows])
            part = _as_array(block).reshape(len(group), rows)
            values = values.astype(np.result_type(values, part), copy=False)
            values[:, start : start + step] = part.T
        return values

    def _converted(self, cells: list[Any], columns: Sequence[int]) -> list[Any]:
        """The number in each cell, or None. All the `columns` share one decimal mark."""
        texts = [cell for cell in cells if isinstance(cell, str)]
        joined = "\0".join(texts)
        mark = self.decimal.mark or (self._find_mark(columns) if re.search("[.,]", joined) else ".")
        # On these characters, Python's syntax is that of `parse_number`, and far faster.
        if len(texts) == len(cells) and re.fullmatch(f"[-+0-9eE{mark}\0]*", joined):
            plain = joined.replace(mark, ".").split("\0") if mark == "," else texts
            with contextlib.suppress(ValueError):
                return [
                    int(text) if text.lstrip("-+").isdecimal() else float(text) for text in plain
                ]
        return [_number(cell, mark) for cell in cells]

    def _find_mark(self, columns: Sequence[int]) -> str:
        """The first cell that fits only one mark shows it. Failing that, 1.234 is refused."""
        decimal, doubt = self.decimal, None
        for column in columns:
            for row, cell in enumerate(self.cells(column)):
                if not isinstance(cell, str) or not ("." in cell or "," in cell):
                    continue
                if len(marks := [m for m in _MARKS if _number(cell, m) is not None]) == 1:
                    decimal.mark, decimal.shown_by = marks[0], self.place(row, column)
                    return decimal.mark
                if marks and ("," in cell or not decimal.point_is_usual):
                    doubt = doubt or self.place(row, column)
        if doubt:
            raise FormatError(
                f"{doubt} has a mark that may be decimal or group thousands, as 1.234 may mean "
                "1.234 or 1234. Give --decimal point or --decimal comma."
            )
        return "."

    def _misfit(self, row: int, column: int) -> FormatError:
        texts, place, mark = self.texts(column), self.place(row, column), self.decimal.mark
        text, remedy = texts[row].strip(), "Correct it, or remove the row"
        if mark and is_number(text):
            reason = f"{self.decimal.shown_by} has" if self.decimal.shown_by else "--decimal is"
            other = "comma" if mark == "." else "point"
            return FormatError(
                f"{reason} a decimal {_MARKS[mark]}, but {place} has a decimal {other}"
            )
        if not any(is_number(text.strip()) for text in texts):
            remedy = "Correct it, or choose the columns to read with --columns"
        elif row == 0 and not self.names:
            remedy += f", or give --skip-lines {self.lines[0]} if it is a heading"
        is_placeholder = text.lower() in GAPS or re.fullmatch("#[A-Z/0]{3,6}[!?]", text)
        kind = repr(text) if is_placeholder else "text"
        return FormatError(
            f"{place} is {kind if text else 'empty'}, where a number belongs. {remedy}."
        )

    def refuse_totals(self, values: NDArray[Any], read: Sequence[int]) -> None:
        """People add rows of totals to their tables. Programs do not."""

    def array(self, columns: list[int], *, gaps: bool = False) -> "DataFile":
        values = self.numbers(columns, gaps=gaps)
        self.refuse_totals(values, columns)
        return DataFile(self.name, values, self, columns)


def _number(cell: Any, mark: str) -> int | float | None:
    if isinstance(cell, str):
        number = parse_number(cell.strip(), mark)
        return _WORDS.get(cell.strip().lower()) if number is None else number
    if isinstance(cell, int | np.integer):
        return int(cell)
    if is_missing(cell):
        return math.nan
    return float(cell) if hasattr(cell, "__float__") else None


def _as_array(numbers: list[Any]) -> NDArray[Any]:
    array = np.array(numbers, None if numbers else np.int64)
    large = (
        array.dtype == object or ((array >= _EXACT_IN_FLOATS) | (array <= -_EXACT_IN_FLOATS)).any()
    )
    return np.array(numbers, object) if large else array


class DataFile(NamedTuple):
    """An array from a file, or from these `columns` of a table. `name` is quoted for messages."""

    name: str
    values: NDArray[Any]
    table: Table | None = None
    columns: Sequence[int] = ()

    @property
    def notes(self) -> list[str]:
        return self.table.notes if self.table else []

    def place(self, index: tuple[int, ...]) -> str:
        if self.table is None:
            return f"index {list(index)} of {self.name}"
        return self.table.place(index[0], self.columns[index[1]], titled=False)

    def refuse_any(self, wrong: NDArray[np.bool_], problem: str) -> None:
        """Raise for the first value that `wrong` marks. It is private, unless it is no number."""
        if wrong.any():
            value = self.values[index := first_index(wrong)]
            shown = value if value != value or abs(value) == math.inf else "a number"
            raise FormatError(f"{self.place(index)} is {shown}, {problem}")


class Frame(Table):
    """A pandas or polars frame. Its text is never parsed, as no option could settle a doubt."""

    def __init__(self, frame: Any) -> None:
        names = [str(label) for label in frame.columns]
        super().__init__("the frame", names, range(len(names)), range(len(frame)))
        self._frame = frame

    def cells(self, column: int) -> list[Any]:
        frame = self._frame
        series = frame.iloc[:, column] if hasattr(frame, "iloc") else frame.to_series(column)
        return list(series.to_list())

    def place(self, row: int, column: int, *, titled: bool = True) -> str:
        return f"position {row} of the frame's column {self.names[column][:80]!r}"

    def _converted(self, cells: list[Any], columns: Sequence[int]) -> list[Any]:
        return [None if isinstance(cell, str) else _number(cell, ".") for cell in cells]

    def _misfit(self, row: int, column: int) -> FormatError:
        cell = self.cells(column)[row]
        kind = "missing" if is_missing(cell) else f"a {type(cell).__name__}"
        return FormatError(f"{self.place(row, column)} is {kind}, where a number belongs.")
