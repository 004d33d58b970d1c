"""Files that appear whole or not at all, with no key lost and no mode widened on the way.

Also the text that people's tools save in them.
"""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

StrPath = str | os.PathLike[str]
Buffer = bytes | bytearray | memoryview

_HEAD_BYTES = 2**14
_PEM = re.compile(r"-----BEGIN (?P<words>[A-Z0-9 ]*)(?P<part>PRIVATE|PUBLIC) KEY-----")
_CONTAINER = re.compile(r'"format": ?"pcmm\.(?P<scheme>\w+)\.(?P<part>secret|public)\w*"')


class KeyKind(NamedTuple):
    scheme: str
    secret: bool
    protected: bool


def kind_of_key(data: bytes) -> KeyKind | None:
    """What a key file says that it is, or None for any other file."""
    head = data[:_HEAD_BYTES]
    if head[8:9] == b"{" and (found := _CONTAINER.search(head.decode("latin-1"))):
        return KeyKind(found["scheme"], found["part"] == "secret", b'"salt"' in head)
    text = head.decode(encoding_of(head), errors="replace")
    if found := _PEM.search(text):
        locked = "ENCRYPTED" in found["words"] or ",ENCRYPTED" in text
        return KeyKind("elgamal", found["part"] == "PRIVATE", locked)
    return None


def head_of(path: StrPath) -> bytes:
    """Enough of a file's start to tell its kind. It is empty if there is no such file."""
    if not Path(path).is_file():
        return b""
    with Path(path).open("rb") as file:
        return file.read(_HEAD_BYTES)


def write_atomically(path: StrPath, chunks: Iterable[Buffer], *, private: bool = False) -> None:
    """Replace `path` whole or not at all, unless it holds a secret key.

    A private file has mode 0600 from its first byte.
    """
    if (kind := kind_of_key(head_of(path))) and kind.secret:
        raise FileExistsError(
            f"{os.fspath(path)!r} holds a secret key, and what was encrypted for that key would "
            "be lost with it. Choose another path."
        )
    _write(path, chunks, private=private, exclusive=False)


def write_secret_key(path: StrPath, data: bytes, *, overwrite: bool) -> None:
    """Write a private file, which takes the place of another only with `overwrite`."""
    if not isinstance(overwrite, bool):
        raise TypeError(f"overwrite must be True or False, not {overwrite!r}.")
    is_new = not Path(path).exists()
    if not overwrite and head_of(path):
        raise FileExistsError(
            f"{os.fspath(path)!r} exists, and what was encrypted for a key is lost with it. "
            "Choose another path, or pass overwrite=True to replace it."
        )
    _write(path, [data], private=True, exclusive=is_new and not overwrite)


def _write(path: StrPath, chunks: Iterable[Buffer], *, private: bool, exclusive: bool) -> None:
    target = Path(os.path.realpath(path))
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(f"{os.fspath(path)!r} is a device or a pipe; give the path of a file")
    with draft_beside(target, path) as draft:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with os.fdopen(os.open(draft, flags, 0o600 if private else 0o666), "wb") as file:
            narrow_mode(draft, target)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        if exclusive:
            _take_name(draft, target)
        draft.replace(target)


@contextlib.contextmanager
def draft_beside(target: Path, given: StrPath) -> Iterator[Path]:
    """A free name for a file or folder that will take `target`'s place. None is left behind."""
    draft = target.parent / f".pcmm-{secrets.token_hex(8)}.tmp"
    try:
        yield draft
    except OSError as error:
        if error.errno:  # name the caller's path, not the draft
            raise OSError(error.errno, error.strerror, os.fspath(given)) from None
        raise
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        elif draft.exists():
            draft.unlink()
    sync_folder(target.parent)


def _take_name(draft: Path, target: Path) -> None:
    """Fail if another process has just made `target`. Some file systems have no hard links."""
    try:
        os.link(draft, target)
    except OSError as error:
        if error.errno == errno.EEXIST:
            raise


def narrow_mode(draft: Path, old: Path) -> None:
    """Take from `draft` each permission that `old`, which it is to replace, does not give."""
    with contextlib.suppress(FileNotFoundError):
        before, now = old.stat(), draft.stat()
        allowed = before.st_mode & 0o777
        if now.st_gid != before.st_gid:  # the old file counted this group among the others
            allowed &= 0o707 | (allowed & 0o007) << 3
        if now.st_mode & 0o777 & ~allowed:
            draft.chmod(now.st_mode & allowed)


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
