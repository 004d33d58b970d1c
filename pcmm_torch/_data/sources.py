"""Opens a data file by what it holds, and matches the columns of one file to another's."""

import hashlib
import io
import re
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .._errors import FormatError
from .._io.limits import check_limit, read_file, read_rest
from .._io.plain import widen
from .arrays import Picture, is_image, read_npy, read_npz, reading
from .layout import read_csv
from .sheets import Parquet, read_workbook
from .table import DataFile as DataFile
from .table import Table
from .text import CsvOptions

STDIN = Path("-")

_OTHER_FORMATS = {
    rb"\Z": "is empty. Save it again.",
    rb"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    rb"\xd0\xcf\x11\xe0": "is an old or encrypted Excel workbook. Save it as .xlsx or CSV.",
    rb"\0...ftyp(?:he[iv]|m[is]f1|avi)": "is a HEIC or AVIF photograph. Save it as JPEG or PNG.",
    rb"-----BEGIN": "is a key, where data is needed.",
    rb"....\0\0\0\0\{": "is a safetensors file, such as a ciphertext, and not plain data",
}


Content = Table | DataFile | dict[str, DataFile] | Picture


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else repr(str(path))


def read_input(path: Path) -> bytes:
    """A whole file, or all of standard input for `-`."""
    if path == STDIN:
        return read_rest(sys.stdin.buffer, "max_file_bytes", name_of(path))
    return read_file(path)


def is_safetensors(data: bytes) -> bool:
    """Whether the data starts with a length, whose top bytes no text has, and then JSON."""
    return data[4:9] == b"\0\0\0\0{"


def header_names(options: CsvOptions, names: Sequence[str]) -> list[str]:
    """What a header should have: the user's columns, or else a model's `names`."""
    # A small number is a column's position, but one like 2021 may be its name.
    stated = [
        c for c in (*(options.columns or ()), *options.keep) if not re.fullmatch(r"\d{,3}", c)
    ]
    return stated if options.columns else [*stated, *names]


def read_data(data: bytes, path: Path, options: CsvOptions, names: Sequence[str] = ()) -> Content:
    """A table, a .npy file's array, an .npz file's arrays, or an image."""
    content = _open(data, name_of(path), path.suffix.lower(), options, header_names(options, names))
    if (options.columns or options.keep) and not isinstance(content, Table):
        raise ValueError(f"--columns and --keep are for a table, and {name_of(path)} is none")
    return content


def _open(data: bytes, name: str, suffix: str, options: CsvOptions, names: list[str]) -> Content:
    for magic, problem in _OTHER_FORMATS.items():
        if re.match(magic, data, re.DOTALL):
            raise FormatError(f"{name} {problem}")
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
            return read_workbook(archive, name, options, names)
    if data.startswith((b"PAR1\x15", b"PAR1\0")):  # no header of a CSV file goes on so
        return Parquet(data, name, options)
    if data.startswith(b"\x93NUMPY") or (suffix in (".npy", ".npz") and not is_image(data, "")):
        return DataFile(name, read_npy(io.BytesIO(data), len(data), name))
    return Picture(data, name) if is_image(data, suffix) else read_csv(data, name, options, names)


def read_numbers(data: bytes, path: Path, options: CsvOptions) -> DataFile:
    """The one array in a file: finite numbers, with at least one axis and one value."""
    content = read_data(data, path, options)
    if isinstance(content, Picture):
        raise FormatError(f"{name_of(path)} is an image. Save its pixels as .npy or CSV.")
    if isinstance(content, Table):
        content = content.array(content.by_position(options.columns))
    elif isinstance(content, dict):
        if len(content) > 1:
            raise FormatError(
                f"{name_of(path)} holds {len(content)} arrays ({', '.join(content)[:200]}), where "
                "one is needed. Save that one by itself."
            )
        (content,) = content.values()
    content = content._replace(values=(values := np.atleast_1d(content.values)))
    if values.dtype.kind == "U":
        raise FormatError(f"{content.name} holds text, not numbers. Save it as integers or floats.")
    if not values.size:
        raise FormatError(f"{content.name} has the shape {values.shape}, and so no values")
    if values.dtype == object and all(isinstance(value, int) for value in values.flat):
        return content._replace(values=widen(values))
    if values.dtype == object:
        content.refuse_any(abs(values) > sys.float_info.max, "which no float can hold. Correct it.")
        return content._replace(values=values.astype(np.float64))
    content.refuse_any(~np.isfinite(values), "where a finite number belongs")
    return content


TITLE_BYTES = 8

Titles = tuple[bytes, ...] | None
"""A short hash of each column's name. It is no secret from one who can guess the name."""


def titles_of(source: DataFile) -> Titles:
    if source.table is None or not source.table.names:
        return None
    names = (" ".join(source.table.names[i].casefold().split()) for i in source.columns)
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
