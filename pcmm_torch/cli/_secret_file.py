"""Reads a password or a token from a file of one line, however an editor saved it."""

import re
from pathlib import Path

from .._io.text import encoding_of

_MAX_BYTES = 4096


def read_secret_line(path: Path, what: str) -> str:
    """The one line that is not blank. Spaces are kept, and no message quotes the content."""
    name = repr(str(path))
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{name} has over {_MAX_BYTES} bytes, but must hold only the {what}")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not text; save the {what} in it as UTF-8") from None
    lines = [line for line in re.split("[\r\n]", text) if line.strip()]
    if not lines:
        raise ValueError(f"{name} is empty; put the {what} on its first line")
    if len(lines) > 1:
        raise ValueError(f"{name} has several lines, but must hold only the {what}")
    return lines[0]
