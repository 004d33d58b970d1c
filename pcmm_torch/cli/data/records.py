"""A CSV file's bytes as rows of cells, whatever its encoding, line ending and delimiter."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._errors import FormatError
from ..._io.limits import check_limit
from ..._io.names import best_header
from ..._io.text import encoding_of
from .numerals import is_number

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
