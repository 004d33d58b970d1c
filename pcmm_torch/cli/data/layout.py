"""Tells a table's titles and header from its rows. What could be either is refused."""

import itertools
import re
from collections.abc import Sequence

from ..._errors import FormatError
from ..._io.names import best_header
from .numerals import SPACERS, is_number
from .records import CsvOptions, Record, Records

# What stands for a value, even a missing or mistyped one, and so cannot be a column's name.
_VALUE = re.compile(
    r"[-+−(.,$€£<>~ ]*\d\S*(?: \S{1,3})?|[-+]?(?:nan|inf|infinity)|n/?a|null|none|nil|missing"
    r"|true|false|err(?:or)?|#[A-Z/0]+[!?]|#N/A|[-–?.]+",
    re.IGNORECASE,
)
_YEAR = re.compile(r"(?:19|20)\d\d(?:\.0*)?")
_HEAD_CELLS = 2**15  # the layout is worked out from so many


def _is_text(*cells: str) -> bool:
    return any(cells) and not any(is_number(cell) or _VALUE.fullmatch(cell) for cell in cells)


def _names(header: Record) -> list[str]:
    first, *others = header.cells[: header.width] or [""]
    return [first.removeprefix("# "), *others]  # as numpy.savetxt writes a header


class Layout:
    """`rows` are the first of them. Each line above them, and each doubt, is in `notes`."""

    def __init__(self, records: Records, name: str, options: CsvOptions, names: list[str]) -> None:
        self._name, self._options, self._delimiter = name, options, records.delimiter
        head, cells = list[Record](), 0
        for record in (record for record in records if record.filled):
            if head and not head[-1].width and _is_text(*record.cells):  # a blank above the header
                head.pop()
            head.append(record)
            if (cells := cells + len(record.cells)) > _HEAD_CELLS and len(head) > 10:
                break
        hits, best = best_header(map(_names, head[:1] if options.has_header else head), names)
        # A row may hold a column's name by chance, so one that has only some must be all text.
        named = options.has_header or (hits and (hits == len(names) or _is_text(*head[best].cells)))
        start = best + 1 if named else _first_row(head)
        start = 1 if names and not named and start == len(head) else start  # all is text
        above, self.rows, self.notes = head[:start], head[start:], list[str]()
        if not self.rows:
            content = f"only text, such as {head[-1]}" if head else "nothing"
            raise FormatError(f"{name} has no rows of numbers: it holds {content}")
        self.may_be_one_column = all(is_number(record.text.strip()) for record in self.rows)
        self.header = above[-1] if named or (above and self._ends_in_header(above)) else None
        if self.header is None and len(self.rows) > 1 and self._starts_with_header():
            above.append(self.rows.pop(0))
            self.header = above[-1]
        self.notes += [
            f"took {r} as {'the header' if r is self.header else 'a title'}" for r in above
        ]
        self.names = _names(self.header) if self.header else []
        if self.may_be_one_column and (not self.header or self._delimiter == " "):
            self._doubt_split()

    def error(self, record: Record, problem: str) -> FormatError:
        return FormatError(f"in {self._name}, {record} {problem}.")

    def _ends_in_header(self, above: Sequence[Record]) -> bool:
        last, first, width = above[-1], self.rows[0], max(record.width for record in self.rows)
        adjacent = last.line + 1 == first.line
        remedy = f"Correct it, or give --skip-lines {last.line} if the data starts below it"
        if last.width == 1 and width > 1:
            if adjacent and len(last.cells) == 1 and self.may_be_one_column:
                self._refuse_split(first, f" under the header {last.text[:40]!r},")
            return False
        numbered = any(map(is_number, last.cells[0].split())) and not self._options.columns
        if width == last.width == 1 and adjacent and numbered:
            raise self.error(last, f"may be a header, or a value with a word beside it. {remedy}")
        if last.width != width and (not adjacent or last.text.startswith("#")):
            return False
        for earlier in above[:-1]:
            full = earlier.width == width and all(earlier.cells[:width])
            if full and (width > 1 or earlier.line + 1 == last.line) and earlier.text[0] != "#":
                raise self.error(
                    last, f"has no numbers, but {earlier} looks like the header. {remedy}"
                )
        return True

    def _starts_with_header(self) -> bool:
        """A header may be numbers: years, wavelengths, or pandas' 0, 1, 2 for an array."""
        first, columns = self.rows[0], [*zip(*(row.cells for row in self.rows), strict=False)]
        numbered = [cells for cells in columns if re.fullmatch("[0-9]{1,9}", cells[0])]
        counts, below = [int(c[0]) for c in numbered], [cell for c in numbered for cell in c[1:]]
        steps = {after - before for before, after in itertools.pairwise(counts)}
        even, from_zero = len(steps) == 1 and 0 not in steps, counts == [*range(len(counts))]
        years = all(_YEAR.fullmatch(c[0]) for c in numbered) and not any(
            map(_YEAR.fullmatch, below)
        )
        fractions = not any(cell.lstrip("-").isdecimal() for cell in below)
        # A word above a column of numbers shows a header, though that column may not be read.
        worded = any(_is_text(cells[0]) and all(map(is_number, cells[1:])) for cells in columns)
        corner = not first.cells[0] and all(row.cells[0] for row in self.rows[1:])
        labelled = corner or any(map(_is_text, first.cells))
        remedy = f"--skip-lines {first.line} if it is a header"
        if self._options.skip_lines is None:
            if min(steps, default=0) > 0 and (
                (years and labelled) or (from_zero and (corner or worded))
            ):
                return True
            if (worded and self._options.columns) or (
                even and (years or (fractions and (from_zero or len(counts) > 3)))
            ):
                remedies = f"Give {remedy}, or --skip-lines {first.line - 1} if it is data"
                raise self.error(first, f"may be data, or may number the columns. {remedies}")
        if len(counts) == sum(map(is_number, first.cells)) > 0:
            doubtful = years or (from_zero + even + fractions > 1)
            self.notes += [f"took {first} as data; give {remedy}"] * doubtful
        return False

    def _doubt_split(self) -> None:
        """A lone column of 1 200,5 or 1,05 looks like two, but no program writes 05 in a cell."""
        split = [row for row in self.rows if row.width > 1 and not self._options.delimiter]
        for row in split:
            if re.search(f"[{SPACERS}][0-9]{{3}},|^[^ ]*,0[0-9]", row.text):
                self._refuse_split(row, "")
        for row in [row for row in split if re.search("[ .]", row.text)][:1]:
            self.notes.append(f"took {row} as {row.width} cells; give --delimiter ';' if it is one")

    def _refuse_split(self, row: Record, where: str) -> None:
        if not (self._options.delimiter or self._options.decimal):
            remedy = f"Give --delimiter ';' for the first, or {self._delimiter!r} for the second"
            raise self.error(row, f"may be one number{where} or {row.width}. {remedy}")


def _first_row(head: Sequence[Record]) -> int:
    """Where the data begins. A row with a bad cell is data, so that it is refused and not lost."""
    start = widest = 0
    for index, record in enumerate(head):
        # Lines such as "Exported,2024-05-01" are no data if a wider header follows them.
        if _is_text(*record.cells):
            start = index + 1 if index == start or record.width > widest else start
        elif not record.cells[0] or is_number(record.cells[0]):
            break
        widest = max(widest, record.width)
    return start
