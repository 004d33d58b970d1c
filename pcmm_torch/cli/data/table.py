"""Reads the columns of a CSV file. Only lines above the first row are ever left out."""

import itertools
import re
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..._errors import FormatError
from ..._io.limits import check_limit
from ..._io.names import candidates, find_columns, find_stated, listed
from .layout import Layout
from .numerals import Cells, Words, is_number, to_numbers
from .records import CsvOptions, Record, Records
from .totals import TOTAL, find_total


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
