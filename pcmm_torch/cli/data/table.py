"""Finds the table of numbers in a CSV file. What could be read in two ways is refused.

Only lines above the first row of numbers are ever left out, and each of those is reported.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..._errors import FormatError
from ..._io.limits import check_limit
from .numerals import SEPARATOR, Cells, is_number, to_numbers
from .records import Record, read_records

# What stands for a value, even a missing or mistyped one, and so cannot be a column's name.
_VALUE = re.compile(
    r"[-+\N{MINUS SIGN}(.,$€£<>~ ]*\d\S*(?: \S{1,3})?"
    r"|[-+]?(?:nan|inf|infinity)|n/?a|null|none|nil|missing|true|false|err(?:or)?"
    r"|#[A-Z/0]+[!?]|#N/A|[-–?.]+",
    re.IGNORECASE,
)
_TOTAL = re.compile(
    r"(?:grand |sub-?)?(?:total[es]?|sum|summe|gesamt|somme|suma|totaal|average|mean):?",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class CsvOptions:
    """What the user says of a file. Whatever is None is worked out from the file."""

    delimiter: str | None = None
    decimal: str | None = None
    skip_lines: int | None = None
    columns: tuple[str, ...] | None = None  # names, or numbers from 1


class Table(NamedTuple):
    values: NDArray[Any]
    names: list[str] | None
    lines: list[int]  # the line of each row
    columns: list[int]  # the number of each column in the file, from 1
    notes: list[str]  # what was left out


def read_table(data: bytes, name: str, options: CsvOptions) -> Table:
    """The numbers in a CSV file. `name` is the file's, quoted for messages."""
    records, delimiter = read_records(
        data,
        name,
        delimiter=options.delimiter,
        decimal=options.decimal,
        skip_lines=options.skip_lines or 0,
    )
    filled = _filled(records)
    start = _first_row(filled, options.columns)
    if start == len(filled):
        content = f"only text, such as {filled[-1]}" if filled else "nothing"
        raise FormatError(f"{name} has no rows of numbers: it holds {content}")
    above, rows = filled[:start], filled[start:]
    header = _header(above, rows, name, options, delimiter)
    _refuse_total(rows[-1], name)
    width = _width(header, rows, name, delimiter)
    names = None if header is None else _names(header)
    chosen = _chosen_columns(names, rows, width, name, options.columns)

    def place(row: int, column: int) -> str:
        title = f" ({names[chosen[column]][:40]!r})" if names else ""
        return f"line {rows[row].line}, column {chosen[column] + 1}{title} of {name}"

    def remedy(row: int, column: int) -> str:
        remedies = ["Correct it", "remove the row"]
        if not any(is_number(record.cells[chosen[column]]) for record in rows) and width > 1:
            remedies.append("choose the columns to read with --columns")
        if row == 0 and header is None:
            remedies.append(f"give --skip-lines {rows[0].line} if that line is a heading")
        return f"{', '.join(remedies[:-1])}, or {remedies[-1]}."

    count = len(rows) * len(chosen)
    check_limit("max_elements", count, f"{name} has {count} cells", "Split the file")
    cells = Cells(_select(rows, chosen), len(chosen), place, remedy)
    if delimiter == "," and not (header or options.delimiter or options.decimal):
        _refuse_split_numbers(rows, name)
    # Where the point groups thousands, spreadsheets put semicolons or tabs between cells.
    quoted_commas = delimiter == "," and any("," in row for row in cells.rows)
    usual = None if delimiter in ";\t" or quoted_commas else "."
    values = to_numbers(cells, decimal=options.decimal, usual=usual)
    notes = [f"took {r} as {'the header' if r is header else 'a title'}" for r in above]
    if header is None and options.skip_lines is None:
        notes += _doubt_about_numbered_header(rows, name)
    if header is None and options.columns is None:
        notes += _empty_columns(rows, width, chosen)
    notes += _blank_rows(records, rows, width)
    return Table(
        values,
        names and [names[column] for column in chosen],
        [record.line for record in rows],
        [column + 1 for column in chosen],
        notes,
    )


def _filled(records: Sequence[Record]) -> list[Record]:
    """A lone "" is how one column shows a missing value, so it counts unless a header follows."""
    return [
        record
        for record, following in zip(records, [*records[1:], None], strict=False)
        if record.width or (record.text.strip() == '""' and not (following and _is_text(following)))
    ]


def _refuse_total(last: Record, name: str) -> None:
    """Its label may be in a column that is not read, and then it would pass for a sample."""
    if label := next(filter(_TOTAL.fullmatch, last.cells), None):
        raise FormatError(
            f"in {name}, {last} looks like a row of totals. Remove it, or change {label!r} if it "
            "is a sample."
        )


def _empty_columns(rows: Sequence[Record], width: int, chosen: Sequence[int]) -> list[str]:
    """With no header, a column of empty cells may be a margin, or may be missing values."""
    margins = [f"before column {chosen[0] + 1}"] * bool(chosen[0])
    margins += [f"after column {width}"] * any(record.length > width for record in rows)
    return [f"passed over the empty cells {' and '.join(margins)}"] if margins else []


def _select(rows: Sequence[Record], chosen: list[int]) -> list[str]:
    """The chosen cells of each row, joined."""
    in_order = chosen == list(range(len(chosen)))
    return [
        record.joined
        if in_order and record.length == len(chosen)
        else SEPARATOR.join(map(record.cells.__getitem__, chosen))
        for record in rows
    ]


def _refuse_split_numbers(rows: Sequence[Record], name: str) -> None:
    """A lone column of 1,05 or 2,000 looks like two, but no program writes 05 or 000 in one."""
    padded = next((record for record in rows if re.search(",0[0-9]", record.text)), None)
    if padded and _may_be_one_column(rows):
        raise FormatError(
            f"in {name}, {padded} may be one number or {padded.width}. Give --delimiter ';' for "
            "the first, or --delimiter ',' for the second."
        )


def _names(header: Record) -> list[str]:
    first, *others = header.cells[: header.width]
    return [first.removeprefix("# "), *others]  # as numpy.savetxt writes a header


def _is_text(record: Record) -> bool:
    return record.width > 0 and not any(
        is_number(cell) or _VALUE.fullmatch(cell) for cell in record.cells
    )


def _first_row(records: Sequence[Record], columns: Sequence[str] | None) -> int:
    """Where the data begins. A row with a bad cell is data, so that it is refused and not lost."""
    if wanted := {column.casefold() for column in columns or () if not column.isdecimal()}:
        for index, record in enumerate(records):
            if record.width and wanted <= {name.casefold() for name in _names(record)}:
                return index + 1
    start = next((i for i, record in enumerate(records) if not _is_text(record)), len(records))
    # Lines such as "Exported,2024-05-01" are no data if a wider header follows them.
    for index in range(start, len(records)):
        record = records[index]
        if _is_text(record):
            if all(earlier.width < record.width for earlier in records[:index]):
                return index + 1 + _first_row(records[index + 1 :], None)
        elif not record.cells[0] or is_number(record.cells[0]):
            break
    return start


def _header(
    above: Sequence[Record], rows: Sequence[Record], name: str, options: CsvOptions, delimiter: str
) -> Record | None:
    """The line that names the columns, if the last of those above the rows does."""
    if not above:
        return None
    last, width = above[-1], max(record.width for record in rows)
    adjacent = last.line + 1 == rows[0].line
    if last.width == 1 and width > 1:
        stated = options.delimiter or options.decimal
        if adjacent and last.length == 1 and not stated and _may_be_one_column(rows):
            raise FormatError(
                f"in {name}, {rows[0]} may be one number under the header {last.text[:40]!r}, or "
                f"{width} under a title. Give --decimal comma or --delimiter ';' for the first, "
                f"or --delimiter {delimiter!r} for the second."
            )
        return None
    numbered = any(map(is_number, last.cells[0].split())) and options.columns is None
    if width == last.width == 1 and adjacent and numbered:
        raise FormatError(
            f"in {name}, {last} may be a header, or a value with a word beside it. Correct it, or "
            f"give --skip-lines {last.line} if the data starts below it."
        )
    if last.width != width and (not adjacent or last.text.startswith("#")):
        return None
    for earlier in above[:-1]:
        full = earlier.width == width and all(earlier.cells[:width])
        if full and (width > 1 or earlier.line + 1 == last.line) and earlier.text[0] != "#":
            raise FormatError(
                f"in {name}, {last} has no numbers, though {earlier} above it looks like the "
                f"header. Correct it, or give --skip-lines {last.line} if the data starts below it."
            )
    return last


def _may_be_one_column(rows: Sequence[Record]) -> bool:
    return all(is_number(record.text.strip()) for record in rows)


def _width(header: Record | None, rows: Sequence[Record], name: str, delimiter: str) -> int:
    """The number of columns, which every row must have."""
    model = header or max(rows, key=lambda record: record.width)
    width = max(model.width, 1)
    for record in rows:
        if record.length < width or record.width > width:
            remedy = "Correct the line that is wrong"
            if delimiter == "," and _may_be_one_column(rows):
                remedy += ", or give --decimal comma if the file has one column"
            elif header and record is rows[0]:
                remedy += f", or give --skip-lines {header.line} if the data starts below that"
            raise FormatError(
                f"in {name}, {record} has {record.width} cell{'s' * (record.width != 1)}, but "
                f"{model} has {width}. {remedy}."
            )
    return width


def _chosen_columns(
    names: Sequence[str] | None,
    rows: Sequence[Record],
    width: int,
    name: str,
    columns: Sequence[str] | None,
) -> list[int]:
    if columns is not None:
        return [_find_column(column, names, width, name) for column in columns]
    # A table that does not start in a sheet's first column has empty ones before it.
    margin = 0
    while margin < width - 1 and not (
        (names and names[margin]) or any(record.cells[margin] for record in rows)
    ):
        margin += 1
    if names and not names[margin]:
        raise FormatError(
            f"in {name}, column {margin + 1} has no name in the header, like the index that pandas "
            "and R add. Remove it, name it, or choose the columns to read with --columns."
        )
    return list(range(margin, width))


def _find_column(column: str, names: Sequence[str] | None, width: int, name: str) -> int:
    titles = list(enumerate(names or ()))
    found = [index for index, title in titles if title == column] or [
        index for index, title in titles if title.casefold() == column.casefold()
    ]
    if len(found) > 1:
        raise FormatError(f"{name} has {len(found)} columns named {column!r}; give their numbers")
    if found:
        return found[0]
    if column.isdecimal() and 1 <= int(column) <= width:
        return int(column) - 1
    known = f"they are {', '.join(map(repr, names))[:300]}" if names else "they have no names"
    raise FormatError(f"{name} has no column {column!r} among its {width}; {known}")


def _doubt_about_numbered_header(rows: Sequence[Record], name: str) -> list[str]:
    """pandas heads unnamed columns 0, 1, 2, ..., which is also a row of numbers."""
    first, *others = rows
    if first.width < 3 or first.cells != [str(index) for index in range(first.width)] or not others:
        return []
    remedy = f"--skip-lines {first.line} if it is a header"
    if not any(cell.lstrip("-").isdecimal() for record in others for cell in record.cells):
        raise FormatError(
            f"in {name}, {first} may be data, or may number the columns. Give {remedy}, or "
            f"--skip-lines {first.line - 1} if it is data."
        )
    return [f"took {first} as data; give {remedy}"]


def _blank_rows(records: Sequence[Record], rows: Sequence[Record], width: int) -> list[str]:
    """A note on the blank lines among the rows that could also be rows of missing values."""
    lines = [
        str(record.line)
        for record in records
        if not record.width
        and rows[0].line < record.line < rows[-1].line
        and (width == 1 or record.length > 1)
    ]
    if not lines:
        return []
    more = f" and {len(lines) - 5} more" if len(lines) > 5 else ""
    return [f"passed over the blank line{'s' * (len(lines) > 1)} {', '.join(lines[:5])}{more}"]
