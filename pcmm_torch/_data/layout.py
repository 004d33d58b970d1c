"""Tells a table's rows from its titles, header and totals, in a CSV file, a pipe or a sheet.

Only lines above the first row are ever left out. What could be either is refused.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from .names import best_header, listed
from .table import DecimalMark, Table
from .text import (
    SPACERS,
    CsvOptions,
    Dialect,
    Record,
    UnfinishedError,
    decode,
    is_number,
    split_lines,
)

UNSAVED = "#UNSAVED!"
"""Stands for a formula whose value is not in the workbook."""

# What stands for a value, even a missing or mistyped one, and so cannot be a column's name.
_VALUE = re.compile(
    r"[-+−(.,$€£<>~ ]*\d\S*(?: \S{1,3})?|[-+]?(?:nan|inf|infinity)|n/?a|null|none|nil|missing"
    r"|true|false|err(?:or)?|#[A-Z/0]+[!?]|#N/A|[-–?.]+",
    re.IGNORECASE,
)
_YEAR = re.compile(r"(?:19|20)\d\d(?:\.0*)?")
_HEAD_CELLS = 2**15  # the layout is worked out from so many
_BLOCK_ROWS = 256
_MOST_WAITING_LINES = 10_000


def _is_text(*cells: str) -> bool:
    return any(cells) and not any(is_number(cell) or _VALUE.fullmatch(cell) for cell in cells)


def _names(header: Record) -> list[str]:
    first, *others = header.cells[: header.width] or [""]
    return [first.removeprefix("# "), *others]  # as numpy.savetxt writes a header


class Layout:
    """`rows` are the first of them. Each title, and each doubt, is in `notes`.

    `names` are expected in the header. A sheet has no `delimiter`.
    """

    def __init__(
        self,
        records: Iterable[Record],
        name: str,
        options: CsvOptions,
        names: Sequence[str],
        delimiter: str | None = None,
    ) -> None:
        self.name, self.options, self.delimiter = name, options, delimiter
        # Only commas between cells show that a point is the decimal mark, and groups no thousands.
        self.decimal = DecimalMark(options.decimal, point_is_usual=delimiter == ",")
        head, cells = list[Record](), 0
        for record in (record for record in records if record.filled):
            if head and not head[-1].width and _is_text(*record.cells):  # a blank above the header
                head.pop()
            head.append(record)
            if (cells := cells + len(record.values)) > _HEAD_CELLS and len(head) > 10:
                break
        hits, best = best_header(map(_names, head), names)
        # A row may hold a column's name by chance, so one that has only some must be all text.
        named = hits and (hits == len(names) or _is_text(*head[best].cells))
        start = best + 1 if named else _first_row(head)
        if names and not named and start == len(head):  # all is text
            start = 1
        above, self.rows, self.notes = head[:start], head[start:], list[str]()
        if not self.rows:
            content = "only text" if head else "nothing"
            raise UnfinishedError(f"{name} has no rows of numbers: it holds {content}")
        self.may_be_one_column = bool(delimiter) and all(is_number(r.text) for r in self.rows)
        self.header = above.pop() if named or (above and self._ends_in_header(above)) else None
        if self.header is None and len(self.rows) > 1 and self._starts_with_header():
            self.header = self.rows.pop(0)
        self.notes += [f"took {title.quoted()} as a title" for title in above]
        if self.may_be_one_column and (not self.header or delimiter == " "):
            self._doubt_split()
        self.widest = self.header or max(self.rows, key=lambda record: record.width)
        self.names = _names(self.header) if self.header else []
        width = max(self.widest.width, 1)
        # A table need not start in a sheet's first column.
        top = [self.widest, *self.rows]
        margin = min(next((i for i, cell in enumerate(r.cells) if cell), width - 1) for r in top)
        self.columns = range(margin, width)

    def error(self, record: Record, problem: str) -> FormatError:
        return FormatError(f"in {self.name}, {record} {problem}.")

    def _ends_in_header(self, above: Sequence[Record]) -> bool:
        last, first, width = above[-1], self.rows[0], max(record.width for record in self.rows)
        adjacent = last.line + 1 == first.line
        remedy = f"Correct it, or give --skip-lines {last.line} if the data starts below it"
        if last.width == 1 and width > 1:
            if adjacent and len(last.cells) == 1 and self.may_be_one_column:
                self._refuse_split(first, f" under the header {last.text[:40]!r},")
            return False
        numbered = any(map(is_number, last.cells[0].split())) and not self.options.columns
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
        if self.options.skip_lines is None:
            if min(steps, default=0) > 0 and (
                (years and labelled) or (from_zero and (corner or worded))
            ):
                return True
            if (worded and self.options.columns) or (
                even and (years or (fractions and (from_zero or len(counts) > 3)))
            ):
                remedies = f"Give {remedy}, or --skip-lines {first.line - 1} if it is data"
                raise self.error(first, f"may be data, or may number the columns. {remedies}")
        doubtful = years or [from_zero, even, fractions].count(True) > 1
        if doubtful and len(counts) == sum(map(is_number, first.cells)) > 0:
            self.notes.append(f"took {first} as data; give {remedy}")
        return False

    def _doubt_split(self) -> None:
        """A lone column of 1 200,5 or 1,05 looks like two, but no program writes 05 in a cell."""
        split = [row for row in self.rows if row.width > 1 and not self.options.delimiter]
        for row in split:
            if re.search(f"[{SPACERS}][0-9]{{3}},|^[^ ]*,0[0-9]", row.text):
                self._refuse_split(row, "")
        for row in [row for row in split if re.search("[ .]", row.text)][:1]:
            self.notes.append(f"took {row} as {row.width} cells; give --delimiter ';' if it is one")

    def _refuse_split(self, row: Record, where: str) -> None:
        if not (self.options.delimiter or self.options.decimal):
            remedy = f"Give --delimiter ';' for the first, or {self.delimiter!r} for the second"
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


_SUM = "(?:grand |sub-?)?(?:total[es]?|sum|summe|gesamt|somme|suma|totaal|итого|合計|合计)"
_TOTAL = re.compile(rf"\b{_SUM}\b", re.IGNORECASE)
_HINT = re.compile(rf"\b(?:{_SUM}|average|mean|all|overall)\b", re.IGNORECASE)
_LABEL = re.compile(rf"(?:{_SUM}|average|mean)(?: ?[:(\[=*].*| [-–] .*)?", re.IGNORECASE)


def _find_total(
    x: NDArray[Any], marked: list[int], labels: list[str], cells: list[str]
) -> int | None:
    """`marked` are the rows that mention a total. The last row has `cells`, of which `labels` are
    unread and new. A word may be a name, as in "Total Recall", so the numbers must bear it out.
    """

    def agree(row: int, others: NDArray[Any], divisor: int = 1) -> Any:
        sums = np.sum(others, 0, np.float64, where=others == others) / divisor
        return np.isclose(x[row], sums, 1e-4, 0)[np.abs(x[row]) > 0] & (len(others) > 1)

    if (last := len(x) - 1) and any(map(_LABEL.fullmatch, labels)):
        return last
    if x.dtype == object or last < 2:
        return None
    # A total covers the rows since the one before it, or those up to the next.
    totals = []
    for before, row, after in zip([-1, *marked], marked, [*marked[1:], last + 1], strict=False):
        sides = agree(row, x[before + 1 : row]), agree(row, x[row + 1 : after])
        if any(side.size and side.all() for side in sides):
            totals.append(row)
    if 2 * len(totals) >= len(marked) > 0:  # among many mentions, a few add up by chance
        return totals[0]
    sums, means = agree(last, x[:last]), agree(last, x[:last], last)
    if any(map(_HINT.search, labels)) or any(map(_LABEL.fullmatch, cells)):
        return last if 2 * (sums | means).sum() > sums.size else None
    return last if labels and last > 2 and sums.size > 1 and sums.all() else None


class Rows(Table):
    """The records from a layout's first row on. `assumed` are the notes on reading them."""

    exact = False

    def __init__(self, layout: Layout, records: Iterable[Record], assumed: list[str]) -> None:
        super().__init__(layout.name, layout.names, layout.columns, lines := list[int]())
        self.decimal, self._is_sheet = layout.decimal, layout.delimiter is None
        self._blocks: list[list[Any]] = []  # each has a part of every column
        margin, width, start = layout.columns.start, layout.columns.stop, layout.rows[0].line
        block, blank, padded = list[list[Any]](), list[int](), False
        for record in (record for record in records if record.line >= start):
            if not record.filled:
                if width == 1 or len(record.values) > 1:  # it could be a row of missing values
                    blank.append(record.line)
                continue
            if (
                len(record.values) < width
                or record.width > width
                or (margin and any(record.cells[:margin]))
            ):
                problem = f"has {record.width} cell{'' if record.width == 1 else 's'}, but "
                problem += f"{layout.widest} has {width - margin}. Correct one of them"
                if layout.may_be_one_column:
                    problem += ", or give --decimal comma if the file has one column"
                raise layout.error(record, problem)
            if self._is_sheet and lines and len(blank) < 100:  # it stores no empty rows
                blank += range(lines[-1] + 1, record.line)[:100]
            padded |= len(record.values) > width
            lines.append(record.line)
            if len(block) == _BLOCK_ROWS:
                self._store(block)
            block.append(record.values[:width])
        self._last = [str(value).strip() for value in block[-1]]
        self._store(block)

        notes = list(layout.notes)
        if not (layout.header or layout.options.columns):  # the cells could be missing values
            if margin:
                notes.append(f"passed over the empty cells before column {margin + 1}")
            if padded:
                notes.append(f"passed over the empty cells after column {width}")
        if blank := [line for line in blank if line < lines[-1]]:
            notes.append(f"passed over the blank line{'s' if blank[1:] else ''} {listed(blank)}")
        self.notes = assumed + [f"in {self.name}, {note}" for note in notes]
        if layout.header:
            self.header_note = f"in {self.name}, took {layout.header.quoted()} as the header"

    def _store(self, block: list[list[Any]]) -> None:
        """Empty the block. Text is joined, as a string for each cell takes far more memory."""
        parts = zip(*block, strict=True)
        self._blocks.append(list(parts if self._is_sheet else map("\0".join, parts)))
        block.clear()

    def _stored(self, column: int) -> list[Any]:
        cells: list[Any] = []
        for block in self._blocks:
            cells += block[column] if self._is_sheet else block[column].split("\0")
        return cells

    def cells(self, column: int) -> list[Any]:
        cells = self._stored(column)
        if self._is_sheet and UNSAVED in cells:
            raise FormatError(
                f"{self.place(cells.index(UNSAVED), column)} is a formula whose value was never "
                "worked out. Recalculate the formulas in a spreadsheet, and save the workbook."
            )
        return cells

    def refuse_totals(self, values: NDArray[Any], read: Sequence[int]) -> None:
        marked, labels = set[int](), []
        for column in set(self.columns).difference(read):
            cells = [str(cell).strip() for cell in self._stored(column)]
            marked.update(row for row, cell in enumerate(cells) if _TOTAL.search(cell))
            if cells[-1] not in cells[:-1]:
                labels.append(cells[-1])
        if (total := _find_total(values, sorted(marked), labels, self._last)) is not None:
            raise FormatError(
                f"in {self.name}, line {self.lines[total]} looks like a row of totals. Remove it, "
                "or if it is a sample, relabel or move it."
            )


def read_csv(data: bytes, name: str, options: CsvOptions, names: Sequence[str]) -> Table:
    notes: list[str] = []
    lines = split_lines(decode(data, name, options.encoding, notes), name)
    dialect = Dialect(lines, options, names)
    layout = Layout(dialect.records(lines, name), name, options, names, dialect.delimiter)
    return Rows(layout, dialect.records(lines, name), notes)


_Prepared = TypeVar("_Prepared")


def read_lines(
    chunks: Iterable[bytes],
    name: str,
    options: CsvOptions,
    names: Sequence[str],
    prepare: Callable[[Table], _Prepared],
) -> Iterator[_Prepared]:
    """Prepare the rows in each chunk of whole lines, as it comes. The first row sets the layout."""
    lines, notes, done = list[str](), list[str](), 0
    layout, problem = None, None
    for chunk in chunks:
        lines += split_lines(decode(chunk, name, options.encoding, notes), name)
        if layout is None:
            dialect = Dialect(lines, options, names)
        records, problem = list[Record](), None
        try:
            for record in dialect.records(lines, name, done):
                records.append(record)
        except FormatError as error:
            problem = error
        with contextlib.suppress(UnfinishedError):
            layout = layout or Layout(records, name, options, names, dialect.delimiter)
        if layout and (rows := [r for r in records if r.filled and r.line >= layout.rows[0].line]):
            try:
                whole = prepare(Rows(layout, records, notes))
            except FormatError:  # the rows before a bad one are answered, however they arrived
                yield from (prepare(Rows(layout, [row], notes)) for row in rows)
                raise
            yield whole
        if layout and records:
            used = records[-1].last_line - done
            lines, notes, done = lines[used:], [], done + used
        if len(lines) > _MOST_WAITING_LINES or (
            problem and not isinstance(problem, UnfinishedError)
        ):
            break
    if problem:
        raise problem
    if layout is None:
        Layout(records, name, options, names, dialect.delimiter)  # which says what is lacking
