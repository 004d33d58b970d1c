"""A CSV file's bytes as rows of cells, and its cells as numbers, however they are spelled."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from .._io.files import encoding_of
from .._io.limits import check_limit
from .names import best_header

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


_CONTROL_CODE = re.compile("[\x00-\x08\x0e-\x19]")
_EXCEL_DELIMITER = re.compile('"?sep=(.)"?[,;\t]*', re.IGNORECASE)
_DELIMITERS = ";\t|, "  # a tie goes to the earlier, since the later also occur inside numbers
_SAMPLE_LINES = 50
_SAMPLE_WIDTH = 4000


class CsvOptions(NamedTuple):
    """What the user says of a file. Whatever is None is worked out from the file."""

    delimiter: str | None = None
    decimal: str | None = None
    skip_lines: int | None = None
    columns: tuple[str, ...] | None = None  # names, or numbers from 1
    encoding: str | None = None
    sheet: str | None = None
    has_header: bool = False  # the format says that the first line is the header


class Record(NamedTuple):
    line: int
    text: str
    cells: list[str]
    width: int  # the number of cells, less the empty ones at the end

    @property
    def filled(self) -> bool:
        return self.width > 0 or self.text == '""'  # how one column shows a missing value

    def __str__(self) -> str:
        return f"line {self.line} ({self.text[:40]!r}{'...' * (len(self.text) > 40)})"


class Records:
    """Parsed anew for each pass, to spare memory. `names` are expected in the header."""

    def __init__(self, data: bytes, name: str, options: CsvOptions, names: Sequence[str]) -> None:
        from bs4 import UnicodeDammit

        # It takes the first that fits. Statistical detectors misread short and numeric files.
        encodings = [options.encoding or encoding_of(data), "cp1252", "latin-1"]
        decoded = UnicodeDammit(data, user_encodings=encodings)
        self._data, self._name, self._encoding = data, name, decoded.original_encoding
        text, self._skipped = decoded.unicode_markup or "", 0
        if code := _CONTROL_CODE.search(text):
            line = text.count("\n", 0, code.start()) + 1
            raise FormatError(f"{name} is not whole text: line {line} holds {code[0]!r}")
        stated = _EXCEL_DELIMITER.fullmatch(next(self._lines(), ""))
        self._skipped = max(options.skip_lines or 0, bool(stated))
        self.delimiter: str = (
            options.delimiter or (stated and stated[1]) or self._guess(options.decimal, names)
        )
        count = max(map(text.count, f"\r\n{self.delimiter.strip(' ')}"))  # spaces may be padding
        check_limit("max_elements", count, f"{name} has over {count} cells", "Split the file")

    def _lines(self) -> Iterator[str]:
        stream = io.TextIOWrapper(io.BytesIO(self._data), self._encoding, newline="")
        pairs = itertools.pairwise(itertools.chain([""], stream))
        # Python's csv module, if misused on Windows, ends a line with \r\r\n.
        lines = (line for last, line in pairs if line != "\r\n" or not last.endswith("\r"))
        for line in itertools.islice(lines, self._skipped, None):
            yield line.replace("\ufeff", "").rstrip("\r\n\x1a").strip(" ")

    def _guess(self, decimal: str | None, names: Sequence[str]) -> str:
        """The delimiter that finds most names in a first line, or else most numbers in the last."""
        top = [*itertools.islice(self._lines(), _SAMPLE_LINES if names else 0)]
        with_digits = (line for line in self._lines() if re.search("[0-9]", line))
        sample = [line[:_SAMPLE_WIDTH] for line in collections.deque(with_digits, _SAMPLE_LINES)]
        commas_are_decimal = decimal == "," and not any('"' in line for line in sample)

        def split(line: str, delimiter: str) -> list[str]:
            return [cell.strip().strip('"') for cell in line.split(delimiter)]

        def found(delimiter: str) -> tuple[int, int]:
            rows = [split(line, delimiter) for line in sample if delimiter in line]
            if (delimiter == "," and commas_are_decimal) or (
                delimiter == " " and 2 * len(rows) < len(sample)  # a stray word in one column
            ):
                return 0, 0
            headers = (split(line, delimiter) for line in top if delimiter in line)
            # "1, 2" and "1;\t2" have a delimiter and then a space, not a space for a delimiter.
            numbers = sum(is_number(cell) and cell[-1] != "," for row in rows for cell in row)
            return best_header(headers, names)[0], numbers

        best = max(_DELIMITERS, key=found)
        alone = len(names) == 1 and best_header(([line.strip('"')] for line in top), names)[0]
        if alone or not any(found(best)) or (commas_are_decimal and all(map(is_number, sample))):
            return ";" if commas_are_decimal else ","
        return best

    def __iter__(self) -> Iterator[Record]:
        lines, copies = itertools.tee(self._lines())
        ended = (line + "\n" for line in lines)
        reader = csv.reader(ended, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        for index, text in enumerate(copies):
            if index < reader.line_num:  # a quoted cell ran on to this line
                continue
            record = Record(self._skipped + index + 1, text, [], 0)
            try:
                cells = [*map(str.strip, next(reader))]
            except csv.Error as error:
                raise FormatError(f"in {self._name}, {record} has bad quotes ({error})") from None
            width = len(cells)
            while width and not cells[width - 1]:
                width -= 1
            yield Record(record.line, text, cells, width)
