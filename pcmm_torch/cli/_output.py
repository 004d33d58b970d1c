"""What a command says, and the check of an output's path before any work is done."""

import errno
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .._io.files import head_of, kind_of_key
from .._io.terminal import escape


def print_notes(notes: Iterable[str]) -> None:
    """Say what was assumed or left out. Commands do so once they succeed: a failure is one line."""
    for note in dict.fromkeys(notes):
        print(f"pcmm: note: {escape(note)}", file=sys.stderr)


def print_report(as_json: bool, facts: Mapping[str, object], lines: Mapping[str, object]) -> None:
    """`facts` for a program, or else `lines` for a person."""
    print(json.dumps(facts, allow_nan=False) if as_json else format_lines(lines))


def format_lines(lines: Mapping[str, object] | Sequence[tuple[str, object]]) -> str:
    """Titles in one column, and escaped text in the next."""
    pairs = list(lines.items() if isinstance(lines, Mapping) else lines)
    width = max(len(title) for title, _ in pairs) + 2
    return "\n".join(f"{title:{width}}{escape(text)}" for title, text in pairs)


def format_shape(shape: Sequence[object]) -> str:
    return " × ".join("?" if size is None else str(size) for size in shape) or "one value"


def format_runs(numbers: Sequence[int]) -> str:
    """Ascending numbers, as in `3, 7-9`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


_BUNDLE_FILES = {"manifest.json", "server.safetensors", "client.onnx", "client.safetensors"}

_CIPHERTEXT, _CSV = "a ciphertext", "CSV text"
_RESULTS = {".npy": "a .npy array", ".npz": "an .npz archive", ".json": "JSON"}
_NEVER_WRITTEN = {".xlsx", ".xlsm", ".xls", ".ods", ".parquet"}

# How each kind of file starts. The first match counts.
_STARTS = {
    _CIPHERTEXT: rb'.{8}\{.*"format": ?"pcmm\.tensor"',
    "a plan or another safetensors file": rb".{4}\0{4}\{",
    _RESULTS[".npy"]: rb"\x93NUMPY",
    _RESULTS[".npz"]: rb"PK\x03\x04.{26}[^\0]{1,300}\.npy",
    "a workbook or another zip file": rb"PK\x03\x04",
    "a Parquet file": rb"PAR1\x15",
    "a binary file": rb"(?!\xff\xfe|\xfe\xff).*[\0-\x08]",  # UTF-16 is text
}
_CELL = rb'(?:"(?:[^"]|"")*+"|[-+.0-9e]++|nan|-?inf)'
_RESULT_TEXT = re.compile(rb"(?:%b(?:,|\r?\n))++" % _CELL)


def check_folder(path: Path) -> None:
    """Refuse a path that cannot become a file."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "is a folder; give the name of a file", str(path))
    if path.exists() and not path.is_file():
        raise OSError(f"{str(path)!r} is a device or a pipe; give the path of a file")
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "there is no such folder", str(path.parent))


def check_output(path: Path, inputs: Iterable[Path], *, ciphertext: bool = False) -> None:
    """Refuse also to replace an input, a part of a bundle, or a file of another kind.

    The output is a ciphertext, or else plain results in the format that the name asks for.
    """
    check_folder(path)
    check_folder(real := Path(os.path.realpath(path)))  # a link may lead nowhere
    suffix, head = path.suffix.lower(), head_of(real)
    written = _CIPHERTEXT if ciphertext else _RESULTS.get(suffix, _CSV)
    if kind_of_key(head):
        what = "a key"
    elif head and real.name in _BUNDLE_FILES and real.with_name("manifest.json").exists():
        what = "part of a bundle"
    elif head and any(other.exists() and other.samefile(real) for other in inputs):
        what = "also an input"
    elif head and (found := _kind_of_file(head, real.suffix.lower())) != written:
        what = f"{found}, not {written}"
    elif suffix in _NEVER_WRITTEN:
        raise ValueError(
            f"{str(path)!r} would hold {written}, and so would not open as {suffix}. Give -o a "
            f"name that ends in {'.enc' if ciphertext else '.csv'}."
        )
    else:
        return
    raise FileExistsError(f"{str(path)!r} is {what}, and would be lost. Give -o another name.")


def _kind_of_file(head: bytes, suffix: str) -> str:
    for kind, start in _STARTS.items():
        if re.match(start, head, re.DOTALL):
            return kind
    if suffix == ".json":
        return _RESULTS[suffix]
    if suffix == ".csv":
        return _CSV
    # Under another name, text must read as our own does. The head may end in part of a cell.
    results = _RESULT_TEXT.match(head)
    return _CSV if results and b"\n" not in head[results.end() :] else "other text"
