"""A bundle's folder: reading its files, and putting a new one in place whole or not at all."""

import contextlib
import ctypes
import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from .._errors import FormatError
from .._io.atomic import StrPath, sync_folder
from .._io.limits import read_file
from .manifest import CLIENT_NAMES, MANIFEST_NAME, SERVER_NAME, Half, Manifest

_FILE_NAMES = {MANIFEST_NAME, SERVER_NAME, *CLIENT_NAMES.values()}
_SIGNATURES = {MANIFEST_NAME: b'"pcmm.bundle"', SERVER_NAME: b'"pcmm.server"'}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def quoted(path: StrPath) -> str:
    return repr(os.fspath(path))


def is_bundle(folder: StrPath) -> bool:
    """Whether the manifest or the server half begins as ours do. The rest may be damaged."""
    for name, signature in _SIGNATURES.items():
        if (path := Path(folder, name)).is_file():
            with path.open("rb") as file:
                if signature in file.read(4096):
                    return True
    return False


def read_manifest(folder: StrPath) -> Manifest:
    path = Path(folder, MANIFEST_NAME)
    if not Path(folder).exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(folder))
    if not path.is_file():
        raise FormatError(
            f"{quoted(folder)} is not a bundle, which is a folder with a {MANIFEST_NAME}. Make one "
            "with `pcmm export` or pcmm_torch.export."
        )
    return Manifest.parse(read_file(path, "max_header_bytes"), origin=quoted(path))


def read_half(folder: StrPath, half: Half) -> bytes:
    """The bytes of the file, checked against the manifest."""
    path = Path(folder, half.name)
    if not path.is_file():
        remedy = ", or pass evaluator= to use a server half that is elsewhere"
        raise FormatError(
            f"the bundle {quoted(folder)} has no {half.name}. Copy it there"
            f"{remedy if half.name == SERVER_NAME else ''}."
        )
    data = read_file(path)
    half.verify(data, quoted(path))
    return data


def describe_half(path: Path) -> Half:
    with path.open("rb") as file:
        return Half(path.name, path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def check_destination(folder: StrPath, overwrite: bool) -> Path:
    """Where a new bundle goes, if nothing but an old bundle would be lost by it."""
    if not isinstance(overwrite, bool):
        raise TypeError(f"overwrite must be True or False, not {overwrite!r}.")
    target = Path(os.path.realpath(folder))
    if not target.exists():
        if not target.parent.is_dir():
            raise FileNotFoundError(f"{quoted(folder)} is in a folder that does not exist.")
        return target
    if target.samefile(os.curdir):
        raise FileExistsError(
            f"{quoted(folder)} is the working directory, which a bundle would replace. Give the "
            "bundle a name of its own, such as net.pcmm."
        )
    names = {path.name for path in target.iterdir()} if target.is_dir() else None
    if names is None or (names and not is_bundle(target)):
        raise FileExistsError(
            f"{quoted(folder)} exists and is not a bundle, so it is never overwritten. Choose "
            "another path."
        )
    if names and not overwrite:
        raise FileExistsError(
            f"the bundle {quoted(folder)} exists. To replace it, pass overwrite=True (--force on "
            "the command line)."
        )
    if foreign := sorted(n for n in names if n not in _FILE_NAMES or (target / n).is_dir()):
        raise FileExistsError(
            f"{quoted(folder)} holds {foreign[0]!r}, which is no part of a bundle and would be "
            "lost. Move it out, or choose another path."
        )
    return target


@contextlib.contextmanager
def drafting(folder: StrPath, overwrite: bool) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `folder` if the block succeeds."""
    target = check_destination(folder, overwrite)
    draft = target.parent / f".pcmm-{secrets.token_hex(8)}.tmp"
    try:
        draft.mkdir()
        yield draft
        check_destination(folder, overwrite)  # once more, as writing may have taken a while
        if target.exists():
            shutil.copymode(target, draft)
            _exchange(draft, target)
        else:
            draft.rename(target)
    except OSError as error:
        if error.errno:  # name the caller's path, not the draft
            raise OSError(error.errno, error.strerror, os.fspath(folder)) from None
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    sync_folder(target.parent)


def _exchange(draft: Path, target: Path) -> None:
    """Swap two folders: in one step where the system can, so that a kill leaves one in place."""
    if _exchange_at_once(draft, target):
        return
    aside = draft.with_suffix(".old")
    try:
        target.rename(aside)
        draft.rename(target)
    finally:
        if aside.exists():
            aside.rename(draft if target.exists() else target)


def _exchange_at_once(a: Path, b: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and not rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE))
