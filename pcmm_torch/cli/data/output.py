"""Results as CSV, in which a spreadsheet finds numbers to be numbers and text to be text."""

import io
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._display.terminal import inert

# Spreadsheets run such text as a formula, or turn it into a number, a date or a truth value.
_NOT_LEFT_AS_TEXT = re.compile(
    r"\s*(?:[-+=@'\uff0b\uff0d\uff1d\uff20]|[.,($€£]?\d|(?:true|false)\s*$"
    r"|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/ ]?\d+\s*$)",
    re.IGNORECASE,
)
_PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]*|-?(?:0|[1-9][0-9]*)\.[0-9]*[1-9]")


def text_cell(text: object) -> str:
    """Text in quotes, with control codes spelled out and a leading ' where one is needed."""
    shown = inert(text)
    # Where the delimiter is a semicolon, a spreadsheet starts a new cell there despite the quotes.
    shown = re.sub(r';(?=[\s"]*[-+=@])', ";'", shown)
    return '"' + "'" * bool(_NOT_LEFT_AS_TEXT.match(shown)) + shown.replace('"', '""') + '"'


def float_cell(value: np.floating[Any]) -> str:
    # An integer times a step of 0.001 can be off in the 17th digit; 15 give the decimal back.
    return f"{value:.15g}" if value.itemsize > 4 else str(value)


def _cells(row: NDArray[Any]) -> list[str]:
    if row.dtype.kind in "Uf":
        return [*map(text_cell if row.dtype.kind == "U" else float_cell, row)]
    return [_copied(v) if isinstance(v, str) else str(int(v)) for v in row.tolist()]


def _copied(cell: str) -> str:
    """A cell of the user's own table stays a number if a spreadsheet keeps all its digits."""
    return cell if len(cell) < 16 and _PLAIN_NUMBER.fullmatch(cell) else text_cell(cell)


def csv_lines(blocks: Sequence[NDArray[Any]], header: Sequence[str | int] = ()) -> Iterator[str]:
    """Matrices of one height, side by side. Integers are written in full."""
    if header:
        yield ",".join(text_cell(n) if isinstance(n, str) else str(n) for n in header) + "\n"
    for parts in zip(*blocks, strict=True):
        yield ",".join(cell for part in parts for cell in _cells(part)) + "\n"


def npy_bytes(array: NDArray[Any]) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return stream.getvalue()


def npz_bytes(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """An archive whose members cannot be paths, whatever the arrays are called."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            member = re.sub(r"[^\w.-]|^\.", "_", name)[:200]
            while f"{member}.npy" in archive.namelist():
                member += "_"
            archive.writestr(f"{member}.npy", npy_bytes(array))
    return stream.getvalue()
