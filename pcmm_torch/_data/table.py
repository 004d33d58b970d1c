"""Reads the columns of a table, telling its titles, header and totals from its rows.

Only lines above the first row are ever left out. What could be either is refused.
"""

import itertools
import re
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from .._io.limits import check_limit
from .names import best_header, candidates, find_columns, find_stated, listed
from .text import SPACERS, Cells, CsvOptions, Record, Records, Words, is_number, to_numbers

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


_SUM = "(?:grand |sub-?)?(?:total[es]?|sum|summe|gesamt|somme|suma|totaal|итого|合計|合计)"
TOTAL = re.compile(rf"\b{_SUM}\b", re.IGNORECASE)
_HINT = re.compile(rf"\b(?:{_SUM}|average|mean|all|overall)\b", re.IGNORECASE)
_LABEL = re.compile(rf"(?:{_SUM}|average|mean)(?: ?[:(\[=*].*| [-–] .*)?", re.IGNORECASE)


def find_total(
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
        totals += [row] * any(side.size and side.all() for side in sides)
    if 2 * len(totals) >= len(marked) > 0:  # among many mentions, a few add up by chance
        return totals[0]
    sums, means = agree(last, x[:last]), agree(last, x[:last], last)
    if any(map(_HINT.search, labels)) or any(map(_LABEL.fullmatch, cells)):
        return last if 2 * (sums | means).sum() > sums.size else None
    return last if labels and last > 2 and sums.size > 1 and sums.all() else None


class Wanted(NamedTuple):
    """What a model asks of a table. By default that is every column, as numbers."""

    names: Sequence[str] = ()
    insist: bool = False  # or else a file without the names is read by position, as numbers
    text: Collection[int] = ()  # which of the columns hold text
    words: Words = types.MappingProxyType({})
    keep: Sequence[str] = ()  # further columns to read as text


class Table(NamedTuple):
    """`names` and `columns`, which count from 1, cover `values` and then `texts`."""

    values: NDArray[Any]
    texts: list[list[str]]  # the columns of text, and then the kept ones
    names: list[str] | None
    lines: list[int]  # the line of each row
    columns: list[int]
    notes: list[str]  # what was left out

    def place(self, row: int, column: int, name: str) -> str:
        title = f" ({self.names[column][:40]!r})" if self.names else ""
        return f"line {self.lines[row]}, column {self.columns[column]}{title} of {name}"


def read_table(data: bytes, name: str, options: CsvOptions, wanted: Wanted | None = None) -> Table:
    """`name` is the file's, quoted for messages."""
    wanted = wanted or Wanted()
    # A small number is a column's position, but one like 2021 may be its name.
    expected = [
        c for c in (*(options.columns or ()), *wanted.keep) if not re.fullmatch(r"\d{,3}", c)
    ]
    expected += () if options.columns else wanted.names
    records = Records(data, name, options, expected)
    layout = Layout(records, name, options, expected)
    header, names, notes, start = layout.header, layout.names, layout.notes, layout.rows[0].line
    model = header or max(layout.rows, key=lambda record: record.width)
    width, margin = max(model.width, 1), 0
    kept = find_stated(names, wanted.keep, width, name)
    unnamed = not (names or wanted.text) and width - len(kept) == len(wanted.names)
    if options.columns:
        chosen = find_stated(names, options.columns, width, name)
    elif wanted.names and (all(candidates(names, wanted.names)) or (wanted.insist and not unnamed)):
        chosen = find_columns(names, wanted.names, name, "name them in order with --columns")
    else:
        top = [model, *layout.rows]  # a table need not start in a sheet's first column
        margin = min(next((i for i, cell in enumerate(r.cells) if cell), width - 1) for r in top)
        chosen = [column for column in range(margin, width) if column not in kept]
        if names and not names[margin] and margin not in kept:
            raise FormatError(
                f"in {name}, column {margin + 1} has no name in the header, like the index that "
                "pandas and R add. Remove it, name it, or choose the columns with --columns."
            )
        wanted = wanted._replace(text=())
        if wanted.insist:
            notes.append(f"found no header, and took the columns as {listed(wanted.names)}")
    numeric = [column for i, column in enumerate(chosen) if i not in wanted.text]
    textual = [column for i, column in enumerate(chosen) if i in wanted.text] + kept
    unread = sorted({*range(margin, width)} - {*chosen})

    lines, marked, blank, padded, commas = list[int](), list[int](), list[int](), False, False
    texts: list[list[str]] = [[] for _ in textual]
    shared: dict[str, str] = {}  # one string for each category
    for record in (record for record in records if record.line >= start):
        if not record.filled:
            blank += [record.line] * (width == 1 or len(record.cells) > 1)
            continue
        if len(record.cells) < width or record.width > width or any(record.cells[:margin]):
            hint = ", or give --decimal comma if the file has one column" * layout.may_be_one_column
            problem = f"has {record.width} cell{'s' * (record.width != 1)}, but {model} has"
            raise layout.error(record, f"{problem} {width - margin}. Correct one of them{hint}")
        marked += [len(lines)] * any(TOTAL.search(record.cells[column]) for column in unread)
        lines.append((last := record).line)
        padded |= len(record.cells) > width
        commas |= '"' in record.text and any("," in record.cells[column] for column in numeric)
        for cells, column in zip(texts, textual, strict=True):
            cells.append(shared.setdefault(record.cells[column], record.cells[column]))
    count = len(lines) * len(chosen)
    check_limit("max_elements", count, f"{name} has {count} cells", "Split the file")
    sides = [f"before column {margin + 1}"] * bool(margin) + [f"after column {width}"] * padded
    if sides and not (header or options.columns):  # they could be missing values
        notes.append(f"passed over the empty cells {' and '.join(sides)}")
    if blank := [line for line in blank if line < last.line]:
        notes.append(f"passed over the blank line{'s' * (len(blank) > 1)} {listed(blank)}")

    def rows() -> Iterator[Record]:
        return (record for record in records if record.line >= start and record.filled)

    def remedy(index: int) -> str:
        if not any(is_number(row.cells[numeric[index % len(numeric)]]) for row in rows()):
            return "Correct it, or choose the columns to read with --columns."
        heading = f", or give --skip-lines {start} if it is a heading" * (index < len(numeric))
        return f"Correct it, or remove the row{'' if header else heading}."

    titles = [names[column] for column in numeric + textual] if names else None
    table = Table(NotImplemented, texts, titles, lines, [c + 1 for c in numeric + textual], notes)
    grid = Cells(
        lambda: (row.cells[column] for row in rows() for column in numeric),
        len(lines) * len(numeric),
        lambda index: table.place(*divmod(index, len(numeric)), name),
        remedy,
    )
    # Only commas between cells show that a point is the decimal mark, and groups no thousands.
    guess = records.delimiter == "," and not commas
    values = to_numbers(grid, wanted.words, options.decimal, guess=guess).reshape(len(lines), -1)
    seen = {cell for row in layout.rows if row.line != last.line for cell in row.cells}
    labels = [last.cells[column] for column in unread if last.cells[column] not in seen]
    if (total := find_total(values, marked, labels, last.cells)) is not None:
        problem = "looks like a row of totals. Remove it, or if it is a sample, relabel or move it"
        raise layout.error(next(itertools.islice(rows(), total, None)), problem)
    return table._replace(values=values)
