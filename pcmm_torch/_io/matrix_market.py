"""Reads Matrix Market files through scipy, refusing the lines that scipy would misread."""

import bz2
import gzip
import io
import os
import re
import zlib
from typing import Any

from .._errors import FormatError, UnsupportedError
from .limits import check_limit, limit, read_file
from .text import encoding_of

_BANNER = re.compile(
    r"%%?MatrixMarket +matrix +(coordinate|array) +(real|double|integer|pattern|complex)"
    r" +(general|symmetric|skew-symmetric|hermitian) *$",
    re.IGNORECASE | re.MULTILINE,
)
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open}
_INDEX = "[0-9]+"
_REAL = r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eEdD][-+]?[0-9]+)?|(?i:nan|inf|infinity))"
_VALUES = {"integer": [r"[-+]?[0-9]+"], "real": [_REAL], "double": [_REAL], "pattern": []}
_ENTRY = re.compile(r"^ *([^ %\n].*)$", re.MULTILINE)


def read_matrix_market(path: str | os.PathLike[str]) -> Any:
    """The matrix as a `scipy.sparse.csr_array` of int64 or float64. The file may be compressed."""
    return parse_matrix_market(read_file(path), repr(os.fspath(path)))


def is_matrix_market(data: bytes) -> bool:
    """Whether the data has the banner, or is compressed, as such files often are."""
    head = data[:400].decode(encoding_of(data), errors="replace")
    return data.startswith(tuple(_OPENERS)) or bool(re.match(r"(?i)\s*%+MatrixMarket", head))


def parse_matrix_market(data: bytes, name: str) -> Any:
    """`read_matrix_market` for a file's content. `name` is quoted for messages."""
    try:
        import scipy.io
        import scipy.sparse
    except ImportError as error:
        raise ImportError("reading Matrix Market needs scipy: pip install scipy") from error

    text = _read_text(_unpacked(data, name), name)
    banner = _BANNER.match(text, len(text) - len(text.lstrip()))
    if banner is None:
        first_line = text.lstrip()[:60].partition("\n")[0]
        raise FormatError(
            f"{name} starts with {first_line!r}, not with a line like "
            "'%%MatrixMarket matrix coordinate real general'"
        )
    layout, field, symmetry = (word.lower() for word in banner.groups())
    if field == "complex":
        raise UnsupportedError(f"{name} is complex; save its real and imaginary parts separately")

    body = _checked_body(text, banner.end(), layout, field, symmetry, name)
    header = f"%%MatrixMarket matrix {layout} {field} {symmetry}\n"
    dtype = "int64" if field in ("integer", "pattern") else "float64"
    try:
        matrix = scipy.io.mmread(io.BytesIO((header + body).encode()))
        return scipy.sparse.csr_array(matrix, dtype=dtype)
    except (ValueError, OverflowError, MemoryError) as error:
        cause = re.sub(r"^Line (\d+)", lambda line: f"entry {int(line[1]) - 2}", str(error))
        raise FormatError(f"{name} is not a valid Matrix Market file: {cause}") from None


def _unpacked(data: bytes, name: str) -> bytes:
    opener = next((o for magic, o in _OPENERS.items() if data.startswith(magic)), None)
    if opener is None:
        return data
    chunks, size = [], 0
    try:
        with opener(io.BytesIO(data)) as file:
            while size <= limit("max_file_bytes") and (chunk := file.read(2**20)):
                chunks.append(chunk)
                size += len(chunk)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise FormatError(f"{name} cannot be decompressed ({error}); get it again") from None
    check_limit("max_file_bytes", size, f"{name} unpacks to at least {size} bytes")
    return b"".join(chunks)


def _read_text(data: bytes, name: str) -> str:
    # Only comments may hold anything but ASCII, so their encoding does not matter.
    text = data.decode(encoding_of(data), errors="replace")
    if not text.strip():
        raise FormatError(f"{name} is empty; get it again")
    lines = text.replace("\r\n", "\n").replace("\r", "\n")
    return lines.replace("\t", " ").replace("\N{NO-BREAK SPACE}", " ")


def _checked_body(text: str, start: int, layout: str, field: str, symmetry: str, name: str) -> str:
    """The line of sizes and the entries, without comments, as scipy reads them correctly.

    scipy stops at the first character that it does not expect: it reads '1,5' and '1D3' as 1.
    """

    def refuse(position: int, problem: str) -> FormatError:
        number, line = text.count("\n", 0, position) + 1, text[position:].partition("\n")[0]
        return FormatError(f"in {name}, line {number} is {line[:80]!r}, {problem}")

    def pattern(words: list[str]) -> str:
        return f" *{' +'.join(words)} *$"

    sparse = layout == "coordinate"
    first = _ENTRY.search(text, start)
    if first is None:
        raise FormatError(f"{name} ends before its line of sizes; get it again")
    if not re.match(pattern(["[0-9]{1,18}"] * (3 if sparse else 2)), first[0]):
        sizes = "rows, columns and entries" if sparse else "rows and columns"
        raise refuse(first.start(), f"where the numbers of {sizes} belong")
    rows, columns, *declared = map(int, first[1].split())
    if max(rows, columns) >= 2**31 or (symmetry != "general" and rows != columns):
        raise refuse(first.start(), f"which are not the sizes of a {symmetry} matrix")
    if not sparse and not rows * columns:  # scipy would divide by zero, and end the process
        raise refuse(first.start(), "so the matrix has no values")
    check_limit("max_plan_side", max(rows, columns), f"{name} has the shape {rows, columns}")
    count = declared[0] if sparse else rows * columns
    check_limit("max_elements", min(count, len(text)), f"{name} declares {count} entries")

    words = [_INDEX] * (2 * sparse) + _VALUES[field]
    wrong = re.compile(f"^(?! *(?:%|$)|{pattern(words)})", re.MULTILINE).search(text, first.end())
    if wrong:
        parts = ["a row", "a column"] * sparse + [f"one {field} value"] * len(_VALUES[field])
        raise refuse(
            wrong.start(),
            f"but an entry is {', '.join(parts)}, with spaces between and '.' for a decimal point",
        )
    entries = _ENTRY.findall(text, first.end())
    triangle = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    expected = declared[0] if sparse else rows * columns if symmetry == "general" else triangle
    if len(entries) != expected:
        raise refuse(first.start(), f"which means {expected} entries, but {len(entries)} follow")
    if sparse and symmetry != "general":
        _check_one_triangle(entries, symmetry, name)
    body = "\n".join([first[1], *entries, ""])
    return body.replace("D", "e").replace("d", "e").replace("+", "")


def _check_one_triangle(entries: list[str], symmetry: str, name: str) -> None:
    """scipy mirrors every entry, so a pair that is listed both ways would be doubled."""
    places = {tuple(map(int, entry.split()[:2])) for entry in entries}
    for row, column in places:
        if row < column and (column, row) in places:
            raise FormatError(
                f"{name} is {symmetry}, yet lists both ({row}, {column}) and ({column}, {row}); "
                "keep one triangle, or write 'general' in its first line"
            )
