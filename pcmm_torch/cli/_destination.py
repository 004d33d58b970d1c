"""Checks the path of an output before any work is done, so that nothing precious is replaced."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

from ._key_files import HEAD_BYTES, kind_of_key

_BUNDLE_FILES = {"manifest.json", "server.safetensors", "client.onnx", "client.safetensors"}


def check_folder(path: Path) -> None:
    """Refuse a path that cannot become a file."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "is a folder; give the name of a file", str(path))
    if path.exists() and not path.is_file():
        raise OSError(f"{str(path)!r} is a device or a pipe; give the path of a file")
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "there is no such folder", str(path.parent))


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse also to replace an input, a key or a part of a bundle. Other files are replaced."""
    check_folder(path)
    check_folder(real := Path(os.path.realpath(path)))  # a link may lead nowhere
    if not path.is_file():
        return
    with real.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if kind_of_key(head):
        what = "a key"
    elif real.name in _BUNDLE_FILES and real.with_name("manifest.json").exists():
        what = "part of a bundle"
    elif any(other.exists() and other.samefile(real) for other in inputs):
        what = "also an input"
    else:
        return
    raise FileExistsError(f"{str(path)!r} is {what}, and would be lost. Give -o another name.")
