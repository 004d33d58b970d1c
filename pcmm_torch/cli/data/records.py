"""A CSV file's bytes as rows of cells, whatever its encoding, line ending and delimiter."""

import csv
import itertools
import re
from typing import NamedTuple

from ..._errors import FormatError
from ..._io.limits import check_limit
from ..._io.text import encoding_of
from .numerals import SEPARATOR, is_number

_CONTROL_CODE = re.compile("[\x00-\x08\x0e-\x19]")
_LINE_END = re.compile("\r\r?\n|\r|\n")  # Python's csv module writes \r\r\n on Windows if misused
_EXCEL_DELIMITER = re.compile('"?sep=(.)"?[,;\t]*', re.IGNORECASE)
_DELIMITERS = ";\t|, "  # a tie goes to the earlier, since the later also occur inside numbers
_SAMPLE_LINES = 50
_SAMPLE_WIDTH = 4000


class Record(NamedTuple):
    line: int
    text: str
    joined: str = ""  # the cells, joined by SEPARATOR

    @property
    def cells(self) -> list[str]:
        return self.joined.split(SEPARATOR)

    @property
    def length(self) -> int:
        """The number of cells."""
        return self.joined.count(SEPARATOR) + 1

    @property
    def width(self) -> int:
        """The number of cells, less the empty ones at the end."""
        filled = self.joined.rstrip(SEPARATOR)
        return filled.count(SEPARATOR) + bool(filled)

    def __str__(self) -> str:
        return f"line {self.line} ({self.text[:40]!r}{'...' * (len(self.text) > 40)})"


def _decode(data: bytes, name: str) -> str:
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        # Digits are the same in every 8-bit encoding, so a wrong guess can only garble a name.
        text = data.decode("cp1252", errors="replace") if encoding == "utf-8-sig" else "\0"
    if _CONTROL_CODE.search(text):
        raise FormatError(
            f"{name} is not whole text (it starts with {data[:12]!r}). Save it as CSV or .npy."
        )
    return text.replace("\ufeff", "").removesuffix("\x1a")


def _guess_delimiter(lines: list[str], decimal: str | None) -> str:
    """The delimiter that finds the most numbers in the last lines, which are not the title."""
    with_digits = (line.strip(" ") for line in reversed(lines) if re.search("[0-9]", line))
    sample = [line[:_SAMPLE_WIDTH] for line in itertools.islice(with_digits, _SAMPLE_LINES)]
    commas_are_decimal = decimal == "," and not any('"' in line for line in sample)

    def numbers_found(delimiter: str) -> int:
        if delimiter == "," and commas_are_decimal:
            return 0
        rows = [line.split(delimiter) for line in sample]
        if delimiter == " " and 2 * sum(len(row) > 1 for row in rows) < len(rows):
            return 0  # a stray word in one column
        # "1, 2" and "1;\t2" have a delimiter and then a space, not a space for a delimiter.
        cells = (cell.strip().strip('"') for row in rows if len(row) > 1 for cell in row)
        return sum(is_number(cell) and not cell.endswith(",") for cell in cells)

    best = max(_DELIMITERS, key=numbers_found)
    if numbers_found(best) and not (commas_are_decimal and all(map(is_number, sample))):
        return best
    return ";" if commas_are_decimal else ","


def read_records(
    data: bytes, name: str, *, delimiter: str | None, decimal: str | None, skip_lines: int
) -> tuple[list[Record], str]:
    """Every record after the first `skip_lines` lines, blank ones too, and the delimiter."""
    text = _decode(data, name)
    count = max(text.count("\n"), text.count("\r"))
    check_limit("max_elements", count, f"{name} has {count} lines", "Split the file")
    lines = _LINE_END.split(text)
    if stated := _EXCEL_DELIMITER.fullmatch(lines[0]):
        delimiter, skip_lines = delimiter or stated[1], max(skip_lines, 1)
    lines = lines[skip_lines:]
    delimiter = delimiter or _guess_delimiter(lines, decimal)
    count = 0 if delimiter == " " else text.count(delimiter)  # spaces may be mere padding
    check_limit("max_elements", count, f"{name} has over {count} cells", "Split the file")
    reader = csv.reader(
        (line.strip(" ") + "\n" for line in lines),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    records = []
    start = 0
    try:
        for cells in reader:
            joined = SEPARATOR.join(map(str.strip, cells))
            records.append(Record(skip_lines + start + 1, lines[start], joined))
            start = reader.line_num
    except csv.Error as error:
        raise FormatError(
            f"in {name}, {Record(skip_lines + start + 1, lines[start])} is not CSV: {error}. "
            "Check its quotes."
        ) from None
    return records, delimiter
