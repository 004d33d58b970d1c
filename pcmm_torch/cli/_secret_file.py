"""Reads a password or a token from a file of one line, however an editor saved it."""

import codecs
from pathlib import Path

_MAX_BYTES = 4096


def read_secret_line(path: Path, what: str) -> str:
    """The line without its ending. Spaces are kept, and no message quotes the content."""
    name = repr(str(path))
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{name} has over {_MAX_BYTES} bytes, but must hold only the {what}")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        line = data.decode("utf-16" if wide else "utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not text; save the {what} in it as UTF-8") from None
    if not line:
        raise ValueError(f"{name} is empty; put the {what} on its first line")
    if "\n" in line or "\r" in line:
        raise ValueError(f"{name} has several lines, but must hold only the {what}")
    return line
