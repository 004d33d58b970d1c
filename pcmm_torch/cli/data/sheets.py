"""Turns Excel workbooks and Parquet files into CSV, so that one reader judges every table."""

import csv
import io
from collections.abc import Iterable

from ..._errors import FormatError
from ..._io.extras import require
from ..._io.limits import check_limit
from ..._io.names import listed


def workbook_as_csv(data: bytes, name: str, title: str | None) -> bytes:
    """The sheet called `title`, or the only one that has cells. A formula gives its last value."""
    require("tables", "openpyxl", purpose="reading an Excel workbook")
    import openpyxl

    sheets = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs state them wrongly
    filled = [sheet for sheet in sheets if any(map(_has_cells, sheet.values))] or sheets[:1]
    chosen = [s for s in filled if s.title == title or (not title and s.sheet_state == "visible")]
    if len(chosen) != 1:
        raise FormatError(f"{name} has the sheets {listed(s.title for s in filled)}. Give --sheet.")
    widths = [len(row) for row in chosen[0].values if _has_cells(row)]
    count = len(widths) * (width := max(widths, default=0))
    check_limit("max_elements", count, f"{name} has {count} cells", "Split the file")
    rows = ((*r, *[None] * (width - len(r))) if _has_cells(r) else () for r in chosen[0].values)
    return _as_csv(rows, name)


def parquet_as_csv(data: bytes, name: str) -> bytes:
    require("tables", "pyarrow", purpose="reading Parquet")
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
    names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]  # pandas'
    count = file.metadata.num_rows * len(names)
    check_limit("max_elements", count, f"{name} has {count} cells", "Split the file")
    batches = (batch.to_pydict().values() for batch in file.iter_batches(1024, columns=names))
    rows = (row for columns in batches for row in zip(*columns, strict=True))
    # Every row is a sample, so a missing value is written out, lest its row look blank.
    filled = (row if _has_cells(row) else ["NA"] * len(row) for row in rows)
    return _as_csv([names], name) + _as_csv(filled, name)


def _has_cells(row: Iterable[object]) -> bool:
    return any(cell is not None for cell in row)


def _as_csv(rows: Iterable[Iterable[object]], name: str) -> bytes:
    writer = csv.writer(text := io.StringIO())
    for row in rows:
        writer.writerow(row)
        check_limit("max_file_bytes", text.tell(), f"{name} unpacks to over {text.tell()} bytes")
    return text.getvalue().encode(errors="replace")
