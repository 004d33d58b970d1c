"""What a command says, and the check of an output's path before any work is done."""

import errno
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .._io.terminal import escape
from ._secrets import HEAD_BYTES, kind_of_key


def print_notes(notes: Iterable[str]) -> None:
    """Say what was assumed or left out. Commands do so once they succeed: a failure is one line."""
    for note in notes:
        print(f"pcmm: note: {escape(note)}", file=sys.stderr)


def print_report(as_json: bool, facts: Mapping[str, object], lines: Mapping[str, object]) -> None:
    """`facts` for a program, or else `lines` for a person."""
    print(json.dumps(facts, allow_nan=False) if as_json else format_lines(lines))


def format_lines(lines: Mapping[str, object] | Sequence[tuple[str, object]]) -> str:
    """Titles in one column, and escape text in the next."""
    pairs = list(lines.items() if isinstance(lines, Mapping) else lines)
    width = max(len(title) for title, _ in pairs) + 2
    return "\n".join(f"{title:{width}}{escape(text)}" for title, text in pairs)


def format_shape(shape: Sequence[object]) -> str:
    return " × ".join("?" if size is None else str(size) for size in shape) or "one value"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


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
