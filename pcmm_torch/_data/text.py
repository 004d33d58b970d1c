"""A CSV file's bytes as records of cells, and text as numbers, however they are spelled."""

import csv
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._errors import FormatError
from .._io.files import encoding_of
from .._io.limits import check_limit
from .names import best_header

SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\u2019"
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
_MAX_DIGITS = 4000  # Python refuses to convert much longer integers
_DELIMITERS = ";\t|, "  # a tie goes to the earlier, since the later also occur inside numbers
_SAMPLE_LINES = 50
_SAMPLE_WIDTH = 4000


class CsvOptions(NamedTuple):
    """What the user says of a table. Whatever is None is worked out from the file."""

    delimiter: str | None = None
    decimal: str | None = None
    skip_lines: int | None = None
    columns: tuple[str, ...] | None = None  # names, or numbers from 1
    encoding: str | None = None
    sheet: str | None = None
    keep: Sequence[str] = ()  # columns that are copied to the result


class UnfinishedError(FormatError):
    """The lines make no table yet, though more of a pipe's may."""


def parse_number(text: str, mark: str) -> int | float | None:
    """The number that `text` spells with this decimal mark, if it does."""
    if len(text) > _MAX_DIGITS or not (match := _NUMBER[mark].fullmatch(text)):
        return None
    plain = text.translate(_TO_PYTHON[mark])
    return float(plain) if match["rest"] else int(plain)


def is_number(text: str) -> bool:
    """Whether either decimal mark makes a number of the text."""
    return len(text) <= _MAX_DIGITS and any(form.fullmatch(text) for form in _NUMBER.values())


def decode(data: bytes, name: str, encoding: str | None, notes: list[str]) -> str:
    remedy = "Save it as UTF-8, or give the right --encoding."
    if encoding:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError as error:
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            raise FormatError(f"line {line} of {name} is not {encoding} text. {remedy}") from None
    from charset_normalizer import from_bytes

    # Its statistics misread short and numeric files. On one byte they take the first that fits.
    known = [encoding_of(data).removesuffix("-sig"), "cp1252"]
    match = from_bytes(data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=known).best()
    if match is None:
        raise FormatError(f"{name} is not whole text in Unicode or Windows-1252. {remedy}")
    if match.encoding == "cp1252":
        notes.append(f"read {name} as Windows-1252; give --encoding if it has another encoding")
    return str(match)


def split_lines(text: str, name: str) -> list[str]:
    if code := re.search("[\x00-\x08\x0e-\x19]", text):
        line = text.count("\n", 0, code.start()) + 1
        raise FormatError(f"{name} is not whole text: line {line} holds {code[0]!r}")
    # Python's csv module, if misused on Windows, ends a line with \r\r\n.
    text = re.sub(r"\r\r?\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
    count = text.count("\n")
    check_limit("max_elements", count, f"{name} has over {count} lines", "Split the file")
    return text.removesuffix("\n").split("\n")


class Record:
    """A line of a CSV file, whose `values` are text, or a row of a sheet, whose are typed."""

    def __init__(
        self, line: int, values: list[Any], text: str | None = None, last_line: int = 0
    ) -> None:
        self.line, self.values, self._text, self.last_line = line, values, text, last_line
        self.width = len(values)  # less the empty cells at the end
        while self.width and not str(values[self.width - 1]).strip():
            self.width -= 1
        self.filled = self.width > 0 or text == '""'  # how one column shows a missing value

    @functools.cached_property
    def cells(self) -> list[str]:
        """The values as a person sees them, by which titles and headers are told from rows."""
        return [str(value).strip() for value in self.values]

    @property
    def text(self) -> str:
        return ",".join(self.cells) if self._text is None else self._text.strip(" ")

    def __str__(self) -> str:
        return f"line {self.line}"

    def quoted(self) -> str:
        """For a title or a header. A row's text is private."""
        return f"{self} ({self.text[:40]!r}{'...' if self.text[40:] else ''})"


class Dialect:
    """How a file's lines are cut into cells. `names` are expected in its header."""

    def __init__(self, lines: list[str], options: CsvOptions, names: Sequence[str]) -> None:
        excel = re.fullmatch('"?sep=(.)"?[,;\t ]*', lines[0], re.IGNORECASE)
        self._skipped = max(options.skip_lines or 0, 1 if excel else 0)
        lines = lines[self._skipped :]
        stated = options.delimiter or (excel and excel[1])
        self.delimiter: str = stated or _guess_delimiter(lines, options.decimal, names)
        # Spaces at the start of a cell are its own, as in pandas, unless quotes follow them.
        padding = re.compile(f'(?:^|{re.escape(self.delimiter)}) +"[^"{re.escape(self.delimiter)}]')
        self._padded = self.delimiter == " " or any(map(padding.search, lines))

    def records(self, lines: list[str], name: str, before: int = 0) -> Iterator[Record]:
        """`before` counts the lines of the file that come before these."""
        csv.field_size_limit(2**31 - 1)
        index = first = max(self._skipped - before, 0)
        ended = (
            line.rstrip(" ") + "\n" if line.rstrip(" ").endswith('"') else line + "\n"
            for line in lines[first:]
        )
        reader = csv.reader(
            ended, delimiter=self.delimiter, skipinitialspace=self._padded, strict=True
        )
        try:
            for values in reader:
                end = first + reader.line_num
                yield Record(before + index + 1, values, lines[index], before + end)
                index = end
        except csv.Error as error:
            kind = UnfinishedError if "end of data" in str(error) else FormatError
            raise kind(f"in {name}, line {before + index + 1} has bad quotes ({error})") from None


def _guess_delimiter(lines: list[str], decimal: str | None, names: Sequence[str]) -> str:
    """The delimiter that finds most names in a first line, or else most numbers in the last."""
    top = [line.strip(" ") for line in lines[:_SAMPLE_LINES]]
    with_digits = (line for line in reversed(lines) if re.search("[0-9]", line))
    last = itertools.islice(with_digits, _SAMPLE_LINES)
    sample = [line.strip(" ")[:_SAMPLE_WIDTH] for line in last]
    commas_are_decimal = decimal == "," and not any('"' in line for line in sample)

    def split(line: str, delimiter: str) -> list[str]:
        return [cell.strip().strip('"') for cell in line.split(delimiter)]

    def found(delimiter: str) -> tuple[int, int]:
        rows = [split(line, delimiter) for line in sample if delimiter in line]
        stray_word = delimiter == " " and 2 * len(rows) < len(sample)
        if stray_word or (delimiter == "," and commas_are_decimal):
            return 0, 0
        headers = (split(line, delimiter) for line in top if delimiter in line)
        # "1, 2" and "1;\t2" have a delimiter and then a space, not a space for a delimiter.
        numbers = sum(is_number(cell) and cell[-1] != "," for row in rows for cell in row)
        return best_header(headers, names)[0], numbers

    scores = {delimiter: found(delimiter) for delimiter in _DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    alone = len(names) == 1 and best_header(([line.strip('"')] for line in top), names)[0]
    if alone or not any(scores[best]) or (commas_are_decimal and all(map(is_number, sample))):
        return ";" if commas_are_decimal else ","
    return best
