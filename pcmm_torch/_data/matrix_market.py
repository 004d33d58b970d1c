"""Reads Matrix Market files through scipy, refusing the lines that scipy would misread."""

import bz2
import gzip
import io
import os
import re
import zlib
from typing import Any

from .._errors import FormatError, UnsupportedError
from .._io.extras import require
from .._io.files import encoding_of
from .._io.limits import check_limit, read_file

_BANNER = re.compile(
    r"\s*%%?MatrixMarket +matrix +(coordinate|array) +(?:unsigned-)?(real|double|integer|pattern"
    r"|complex) +(general|symmetric|skew-symmetric|hermitian) *$",
    re.IGNORECASE | re.MULTILINE,
)
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open}
_REAL = r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eEdD][-+]?[0-9]+)?|(?i:nan|inf|infinity))"
_INTEGER = r"[-+]?[0-9]+"
_ENTRY = re.compile(r"^ *([^ %\n].*)$", re.MULTILINE)


def read_matrix_market(path: str | os.PathLike[str]) -> Any:
    """The matrix as a `scipy.sparse.csr_array` of int64 or float64. The file may be compressed."""
    return parse_matrix_market(read_file(path), repr(os.fspath(path)))


def is_matrix_market(data: bytes) -> bool:
    """Whether the data has the banner, or is compressed, as such files often are."""
    head = data[:400].decode(encoding_of(data), errors="replace")
    return data.startswith((b"\x1f\x8b", b"BZh")) or bool(re.match(r"(?i)\s*%+MatrixMarket", head))


def parse_matrix_market(data: bytes, name: str) -> Any:
    """`read_matrix_market` for a file's content. `name` is quoted for messages."""
    require("tables", "scipy", purpose="reading Matrix Market")
    import scipy.io
    import scipy.sparse

    try:
        with _OPENERS.get(data[:2], lambda file: file)(io.BytesIO(data)) as file:
            plain = bytearray()
            while chunk := file.read(2**20):
                plain += chunk
                check_limit("max_file_bytes", len(plain), f"{name} has over {len(plain)} bytes")
    except (OSError, EOFError, zlib.error) as error:
        raise FormatError(f"{name} cannot be decompressed ({error}); get it again") from None
    # Only comments may hold anything but ASCII, so their encoding does not matter.
    text = io.TextIOWrapper(io.BytesIO(plain), encoding_of(bytes(plain[:4])), "replace").read()
    text = re.sub("[\t\N{NO-BREAK SPACE}]", " ", text)
    if not (banner := _BANNER.match(text)):
        raise FormatError(
            f"{name} {'has another start' if text.strip() else 'is empty'}, where a line like "
            "'%%MatrixMarket matrix coordinate real general' belongs"
        )
    layout, field, symmetry = (word.lower() for word in banner.groups())
    if field == "complex":
        raise UnsupportedError(f"{name} is complex; save its real and imaginary parts separately")
    body = _checked_body(text, banner.end(), layout == "coordinate", field, symmetry, name)
    clean = f"%%MatrixMarket matrix {layout} {field} {symmetry}\n{body}"
    try:
        dtype = "int64" if field in ("integer", "pattern") else "float64"
        return scipy.sparse.csr_array(scipy.io.mmread(io.BytesIO(clean.encode())), dtype=dtype)
    except (ValueError, OverflowError, MemoryError) as error:
        cause = re.sub(r"^Line (\d+)", lambda line: f"entry {int(line[1]) - 2}", str(error))
        raise FormatError(f"{name} is not a valid Matrix Market file: {cause}") from None


def _checked_body(text: str, start: int, sparse: bool, field: str, symmetry: str, name: str) -> str:
    """The sizes and the entries, without comments. scipy would read '1,5' and '1D3' as 1."""

    def refuse(problem: str, position: int) -> FormatError:
        number = text.count("\n", 0, position) + 1
        return FormatError(f"in {name}, line {number} {problem}")

    sizes = _ENTRY.search(text, start)
    numbers = ["[0-9]{1,18}"] * (3 if sparse else 2)
    if not sizes or not re.fullmatch(" +".join(numbers) + " *", sizes[1]):
        needed = "rows, columns and entries" if sparse else "rows and columns"
        raise refuse(f"must give the numbers of {needed}", sizes.start() if sizes else len(text))
    rows, columns, *declared = map(int, sizes[1].split())
    if max(rows, columns) >= 2**31 or (symmetry != "general" and rows != columns):
        raise refuse(f"does not give the sizes of a {symmetry} matrix", sizes.start())
    if not sparse and not rows * columns:  # scipy would divide by zero, and end the process
        raise refuse("says that the matrix has no values", sizes.start())
    check_limit("max_plan_side", max(rows, columns), f"{name} has the shape {rows, columns}")
    count = declared[0] if sparse else rows * columns
    check_limit("max_elements", min(count, len(text)), f"{name} declares {count} entries")
    parts = {"a row": "[0-9]+", "a column": "[0-9]+"} if sparse else {}
    if field != "pattern":
        parts[f"one {field} value"] = _INTEGER if field == "integer" else _REAL
    entry = " +".join(parts.values())
    if wrong := re.compile(f"^(?! *(?:%|$|{entry} *$))", re.MULTILINE).search(text, sizes.end()):
        raise refuse(
            f"is no entry, which is {', '.join(parts)}, with '.' for decimals", wrong.start()
        )
    if not sparse and symmetry != "general":
        count = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    if len(entries := _ENTRY.findall(text, sizes.end())) != count:
        raise refuse(f"declares {count} entries, but {len(entries)} follow", sizes.start())
    # scipy mirrors every entry, so a pair that is listed both ways would be doubled.
    places = {tuple(map(int, e.split()[:2])) for e in entries if sparse and symmetry != "general"}
    if pair := next((p for p in places if p[0] < p[1] and p[::-1] in places), None):
        raise FormatError(f"{name} is {symmetry}, yet lists both {pair} and {pair[::-1]}; keep one")
    return "\n".join([sizes[1], *entries, ""]).translate(str.maketrans("Dd", "ee", "+"))
