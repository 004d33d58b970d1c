"""Excel workbooks and Parquet files, whose cells have types, and which may unpack to any size."""

import collections
import io
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

from .._errors import FormatError
from .._io.extras import require
from .._io.limits import check_limit
from .arrays import reading
from .layout import UNSAVED, Layout, Rows
from .names import listed
from .table import DecimalMark, Table
from .text import CsvOptions, Record

_USUAL_PACKING = 100  # few real files unpack to more times their size
_CELL_BYTES = 32  # in memory, for a cell or for a byte of XML
_BATCH_BYTES = 2**24
# Strict workbooks differ in their namespaces, which openpyxl does not know.
_STRICT = re.compile(rb"http://purl\.oclc\.org/ooxml/(spreadsheetml|officeDocument)/")


def _check_unpacked(name: str, packed: int, amount: int, what: str, weight: int = 1) -> None:
    """A small file may describe any amount. What passes the usual packing is held to a limit."""
    claim = f"{name} has {packed} bytes, but unpacks to {amount} {what} or more"
    check_limit(
        "max_elements", weight * (amount - _USUAL_PACKING * packed), claim, "Save it as CSV"
    )


class _Padded(int):
    """An integer that the sheet shows with leading zeros, as an ID or a postcode is."""

    digits = 0

    def __str__(self) -> str:
        return f"{int(self):0{self.digits}}"


def read_workbook(
    archive: zipfile.ZipFile, name: str, options: CsvOptions, names: Sequence[str]
) -> Table:
    """The sheet that the options name, or the only visible one that has cells."""
    require("tables", "openpyxl", purpose="reading an Excel workbook")
    import openpyxl

    parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels"))]
    packed = sum(part.compress_size for part in parts)
    _check_unpacked(name, packed, sum(part.file_size for part in parts), "bytes", _CELL_BYTES)
    with zipfile.ZipFile(plain := io.BytesIO(), "w") as copy:
        for part in parts:
            usual = rb"http://schemas.openxmlformats.org/\1/2006/"
            copy.writestr(part.filename, _STRICT.sub(usual, archive.read(part)))
    sheets = openpyxl.load_workbook(plain, read_only=True, keep_links=False).worksheets
    # XlsxWriter stores 0 for each formula, and asks for this. openpyxl's own property is always on.
    stale = bool(re.search(rb'fullCalcOnLoad="(?:1|true)"', archive.read("xl/workbook.xml")))
    filled = [sheet for sheet in sheets if any(_rows(sheet, stale, []))] or sheets[:1]
    title = options.sheet
    chosen = [s for s in filled if s.title == title or (not title and s.sheet_state == "visible")]
    if len(chosen) != 1:
        raise FormatError(f"{name} has the sheets {listed(s.title for s in filled)}. Give --sheet.")
    hidden: list[int] = []
    rows = [row for row in _rows(chosen[0], stale, hidden) if row[0] > (options.skip_lines or 0)]
    width = max((max(cells) for _, cells in rows), default=0)
    _check_unpacked(name, packed, len(rows) * width, f"cells, in {width} columns,", _CELL_BYTES)
    text = sum(len(v) for _, cells in rows for v in cells.values() if isinstance(v, str))
    _check_unpacked(name, packed, text, "characters")
    columns = range(1, width + 1)
    records = [Record(line, [cells.get(column, "") for column in columns]) for line, cells in rows]
    notes = [f"in {name}, also read the hidden or filtered rows {listed(hidden)}"] if hidden else []
    return Rows(Layout(records, name, options, names), records, notes)


def _rows(sheet: Any, stale: bool, hidden: list[int]) -> Iterator[tuple[int, dict[int, Any]]]:
    """The number of each row that has cells, and its values by column.

    openpyxl's own rows come padded to the last cell and the last row, however far off those are,
    and give a formula or its value but not both. Its parser has neither fault.
    """
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class Parser(WorkSheetParser):  # type: ignore[misc]
        def parse_cell(self, element: Any) -> tuple[int, Any]:
            cell = ReadOnlyCell(sheet, **super().parse_cell(element))
            value = cell.value
            unsaved = (value is None and element.get("t") != "str") or (stale and not value)
            if unsaved and element.find(FORMULA_TAG) is not None:
                value = UNSAVED
            elif type(value) is int and cell.has_style and re.fullmatch("00+", cell.number_format):
                value = _Padded(value)
                value.digits = len(cell.number_format)
            return cell.column, value

    book = sheet.parent
    with sheet._get_source() as source:
        dates = book.epoch, book._date_formats, book._timedelta_formats
        parser = Parser(source, sheet._shared_strings, True, *dates)
        for line, cells in parser.parse():
            if values := {i: v for i, v in cells if v not in (None, "") and not str(v).isspace()}:
                if parser.row_dimensions.get(str(line), {}).get("hidden") in ("1", "true"):
                    hidden.append(line)
                yield line, values


class Parquet(Table):
    """pandas' index is read only if it is asked for by name."""

    def __init__(self, data: bytes, name: str, options: CsvOptions) -> None:
        require("tables", "pyarrow", purpose="reading Parquet")
        import pyarrow.parquet

        with reading(name, "is not a whole Parquet file"):
            self._file = file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
            names, facts = file.schema_arrow.names, file.metadata
            index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
            columns = [i for i, title in enumerate(names) if title not in index]
            # pandas stores evenly spaced integers as a range, and not as a column.
            self._ranges = [item for item in index if isinstance(item, dict) and item["name"]]
            self._stored = len(names)
            names += [str(item["name"]) for item in self._ranges]
            self._sizes = collections.Counter[str]()  # of the pages of each column, unpacked
            for group in map(facts.row_group, range(facts.num_row_groups)):
                for chunk in map(group.column, range(group.num_columns)):
                    self._sizes[chunk.path_in_schema] += chunk.total_uncompressed_size
        if not facts.num_rows:
            raise FormatError(f"{name} has no rows")
        super().__init__(name, names, columns, range(1, facts.num_rows + 1))
        self.decimal, self._packed = DecimalMark(options.decimal), len(data)
        self._unpacked: dict[int, int] = {}  # the bytes of each column that was read

    def _count(self, column: int, size: int) -> None:
        self._unpacked[column] = size
        _check_unpacked(self.name, self._packed, sum(self._unpacked.values()), "bytes")

    def cells(self, column: int) -> list[Any]:
        import pyarrow

        title, size = self.names[column], 8 * len(self.lines)
        self._count(column, size + self._sizes[title])
        if column >= self._stored:
            item = self._ranges[column - self._stored]
            return list(range(item["start"], item["stop"], item["step"])[: len(self.lines)])
        if title not in self._sizes or self.names.count(title) > 1:
            raise FormatError(
                f"the column {title[:80]!r} of {self.name} has several values in a row. Give each "
                "a column with a name of its own, save them as .npy, or choose with --columns."
            )
        cells, shared = list[Any](), dict[Any, Any]()
        with reading(self.name, "is not a whole Parquet file"):
            kind = self._file.schema_arrow.field(title).type
            # Text may repeat in every row, but no cell is longer than the column's pages.
            is_text = not pyarrow.types.is_primitive(kind)
            rows = max(_BATCH_BYTES // (self._sizes[title] if is_text else 1024), 1)
            for batch in self._file.iter_batches(rows, columns=[title], use_threads=False):
                array = batch.column(0)
                if pyarrow.types.is_timestamp(kind):  # nanoseconds would need pandas
                    array = array.cast(pyarrow.timestamp("us", kind.tz), safe=False)
                values = [math.nan if value is None else value for value in array.to_pylist()]
                size += sum(len(value) for value in values if isinstance(value, str | bytes))
                self._count(column, size)
                cells += (
                    [shared.setdefault(value, value) for value in values] if is_text else values
                )
        return cells
