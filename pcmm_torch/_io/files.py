"""Files that appear whole or not at all, and the text that people's tools save in them."""

import json
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

StrPath = str | os.PathLike[str]
Buffer = bytes | bytearray | memoryview


def write_atomically(path: StrPath, chunks: Iterable[Buffer], *, private: bool = False) -> None:
    """Replace `path` whole or not at all. A private file has mode 0600 from its first byte."""
    target = Path(os.path.realpath(path))
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(f"{os.fspath(path)!r} is a device or a pipe; give the path of a file")
    draft = target.parent / f".pcmm-{secrets.token_hex(8)}.tmp"
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with os.fdopen(os.open(draft, flags, 0o600 if private else 0o666), "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except BaseException as error:
        if draft.exists():
            draft.unlink()
        if isinstance(error, OSError) and error.errno:  # name the caller's path, not the draft
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    sync_folder(target.parent)


def sync_folder(path: Path) -> None:
    """Make a renaming in the folder survive a loss of power."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def encoding_of(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, by the first bytes. A key or a password is never guessed at."""
    return json.detect_encoding(data)
