"""Opens a data file by what it holds, and says where in it a value stands."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._errors import FormatError
from .arrays import NPY_MAGIC, ZIP_MAGIC, read_npy, read_npz
from .images import Picture, is_image, read_image
from .table import CsvOptions, Table, read_table

_OTHER_FORMATS = {
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save its sheet as CSV.",
    b"PAR1": "is Parquet. Save its columns as CSV or .npy.",
    b"-----BEGIN": "is a key, where data is needed.",
}


class Source(NamedTuple):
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
        row, column = index
        return f"line {self.table.lines[row]}, column {self.table.columns[column]} of {self.name}"

    def refuse_any(self, wrong: NDArray[np.bool_], problem: str) -> None:
        """Raise for the first value that `wrong` marks."""
        if wrong.any():
            index = tuple(map(int, np.argwhere(wrong)[0]))
            raise FormatError(f"{self.place(index)} is {str(self.values[index])[:60]}, {problem}")


def is_safetensors(data: bytes) -> bool:
    """Whether the data starts with a length, whose top bytes no text has, and then JSON."""
    return data[4:9] == b"\0\0\0\0{"


def read_data(data: bytes, path: Path, options: CsvOptions) -> Source | dict[str, Source] | Picture:
    """The content of a .npy or CSV file, of an .npz file, or of an image."""
    name, suffix = repr(str(path)), path.suffix.lower()
    if not data:
        raise FormatError(f"{name} is empty. Save it again.")
    for magic, problem in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise FormatError(f"{name} {problem}")
    if is_safetensors(data):
        raise FormatError(f"{name} is a safetensors file, such as a ciphertext, and not plain data")
    zipped = data.startswith(ZIP_MAGIC)
    if not (
        zipped or data.startswith(NPY_MAGIC) or is_image(data, suffix) or suffix in (".npy", ".npz")
    ):
        table = read_table(data, name, options)
        return Source(name, table.values, table)
    if options.columns is not None:
        raise ValueError(f"--columns chooses among the columns of a CSV file, and {name} is none")
    if zipped:
        arrays = read_npz(data, name)
        return {key: Source(f"{key[:80]!r} in {name}", array) for key, array in arrays.items()}
    if is_image(data, suffix) and not data.startswith(NPY_MAGIC):
        return read_image(data, name)
    return Source(name, read_npy(data, name))


def read_numbers(data: bytes, path: Path, options: CsvOptions) -> Source:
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
