"""Opens a data file by what it holds, says where in it a value stands, and matches its columns."""

import csv
import hashlib
import io
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from .._io.extras import require
from .._io.limits import check_limit
from .arrays import Picture, is_image, read_npy, read_npz, reading
from .names import listed
from .table import Table, Wanted, read_table
from .text import CsvOptions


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


_OTHER_FORMATS = {
    rb"\Z": "is empty. Save it again.",
    rb"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    rb"\xd0\xcf\x11\xe0": "is an old or encrypted Excel workbook. Save it as .xlsx or CSV.",
    rb"\0...ftyp(?:he[iv]|m[is]f1|avi)": "is a HEIC or AVIF photograph. Save it as JPEG or PNG.",
    rb"-----BEGIN": "is a key, where data is needed.",
    rb"....\0\0\0\0\{": "is a safetensors file, such as a ciphertext, and not plain data",
}


class DataFile(NamedTuple):
    """An array from a file. `name` is quoted for messages."""

    name: str
    values: NDArray[Any]
    table: Table | None = None

    @property
    def notes(self) -> list[str]:
        """What was left out of the file."""
        return [f"in {self.name}, {note}" for note in self.table.notes] if self.table else []

    def place(self, index: tuple[int, ...]) -> str:
        if self.table is None:
            return f"index {list(index)} of {self.name}"
        return self.table._replace(names=None).place(index[0], index[1], self.name)

    def refuse_any(self, wrong: NDArray[np.bool_], problem: str) -> None:
        """Raise for the first value that `wrong` marks."""
        if wrong.any():
            index = tuple(map(int, np.argwhere(wrong)[0]))
            raise FormatError(f"{self.place(index)} is {str(self.values[index])[:60]}, {problem}")


Content = DataFile | dict[str, DataFile] | Picture


def is_safetensors(data: bytes) -> bool:
    """Whether the data starts with a length, whose top bytes no text has, and then JSON."""
    return data[4:9] == b"\0\0\0\0{"


def read_data(data: bytes, path: Path, options: CsvOptions, want: Wanted | None = None) -> Content:
    """The content of a table or a .npy file, of an .npz file, or of an image."""
    content = _open(data, repr(str(path)), path.suffix.lower(), options, want)
    if (options.columns or (want and want.keep)) and not getattr(content, "table", None):
        raise ValueError(f"--columns and --keep are for a table, and {str(path)!r} is none")
    return content


def _open(data: bytes, name: str, suffix: str, options: CsvOptions, want: Wanted | None) -> Content:
    for magic, problem in _OTHER_FORMATS.items():
        if re.match(magic, data, re.DOTALL):
            raise FormatError(f"{name} {problem}")
    converted = options._replace(delimiter=",", encoding="utf_8")
    if data.startswith((b"PK\3\4", b"PK\5\6")):
        with reading(name, "is not a whole .npz file or workbook"):
            archive = zipfile.ZipFile(io.BytesIO(data))
            size, members = sum(m.file_size for m in archive.infolist()), archive.namelist()
            check_limit("max_file_bytes", size, f"{name} unpacks to {size} bytes")
            if members and all(member.endswith(".npy") for member in members):
                arrays = read_npz(archive, name).items()
                return {key: DataFile(f"{key[:80]!r} in {name}", array) for key, array in arrays}
            if "xl/workbook.xml" not in members:
                raise FormatError(f"{name} is a zip file, but no .npz or .xlsx. Save it as CSV.")
            data, options = workbook_as_csv(data, name, options.sheet), converted
    elif data.startswith(b"PAR1"):
        with reading(name, "is not a whole Parquet file"):
            data, options = parquet_as_csv(data, name), converted._replace(has_header=True)
    elif data.startswith(b"\x93NUMPY") or (suffix in (".npy", ".npz") and not is_image(data, "")):
        return DataFile(name, read_npy(io.BytesIO(data), len(data), name))
    elif is_image(data, suffix):
        return Picture(data, name)
    table = read_table(data, name, options, want)
    return DataFile(name, table.values, table)


def read_numbers(data: bytes, path: Path, options: CsvOptions) -> DataFile:
    """The one array in a file: finite numbers, with at least one axis and one value."""
    content = read_data(data, path, options)
    if isinstance(content, Picture):
        raise FormatError(f"{str(path)!r} is an image. Save its pixels as .npy or CSV.")
    if isinstance(content, dict):
        if len(content) > 1:
            raise FormatError(
                f"{str(path)!r} holds {len(content)} arrays ({', '.join(content)[:200]}), where "
                "one is needed. Save that one by itself."
            )
        (content,) = content.values()
    values = content.values
    if values.dtype.kind == "U":
        raise FormatError(f"{content.name} holds text, not numbers. Save it as integers or floats.")
    if not values.size:
        raise FormatError(f"{content.name} has the shape {values.shape}, and so no values")
    content = content._replace(values=np.atleast_1d(values))
    if values.dtype.kind == "f":
        content.refuse_any(~np.isfinite(content.values), "where a finite number belongs")
    return content


TITLE_BYTES = 8

Titles = tuple[bytes, ...] | None
"""A short hash of each column's name. It is no secret from one who can guess the name."""


def titles_of(source: DataFile) -> Titles:
    if source.table is None or source.table.names is None:
        return None
    names = (" ".join(name.casefold().split()) for name in source.table.names)
    return tuple(hashlib.sha256(name.encode()).digest()[:TITLE_BYTES] for name in names)


def order_by_title(titles: Titles, name: str, wanted: Titles, other: str) -> list[int] | None:
    """The order that gives `titles` as `wanted`, or None if the columns are to stay as they are."""
    if titles is None or wanted is None:
        return None
    places = {title: column for column, title in enumerate(titles)}
    moved = [i for i, title in enumerate(wanted) if title != titles[i] and title in places]
    if not moved:
        return None
    if len(places) == len(titles) and places.keys() == set(wanted):
        return [places[title] for title in wanted]
    raise ValueError(
        f"column {moved[0] + 1} of {other} has the name of column {places[wanted[moved[0]]] + 1} "
        f"of {name}, but the other names do not pair up. Give both the same names."
    )
