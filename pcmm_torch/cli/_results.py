"""Hands over plain results: as CSV or JSON on standard output, or in a file named by its format."""

import contextlib
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.atomic import sync_folder, write_atomically
from ._destination import check_folder
from .data.output import csv_lines, float_cell, npy_bytes, npz_bytes

Arrays = Mapping[str, NDArray[Any]]
Classes = Mapping[str, Sequence[str | int]]
"""For some of the arrays, the names of their columns."""


def to_json(array: NDArray[Any]) -> Any:
    """Nested lists, with null for what JSON has no number for."""
    if array.dtype.kind != "f":
        return array.tolist()
    values = [float(float_cell(value)) if math.isfinite(value) else None for value in array.flat]
    return np.array(values, object).reshape(array.shape).tolist()


def print_csv(arrays: Arrays, *, vector_is_row: bool, classes: Classes | None = None) -> None:
    sys.stdout.writelines(_csv(arrays, vector_is_row, classes or {}))


def is_csv(path: Path | None) -> bool:
    return path is None or path.suffix.lower() not in (".npy", ".npz", ".json")


def files_for(path: Path, arrays: int) -> list[Path]:
    """A .npy file holds one array, so those after the first go to OUT.1.npy and so on."""
    more = range(1, arrays if path.suffix.lower() == ".npy" else 0)
    return [path, *(path.with_suffix(f".{index}{path.suffix}") for index in more)]


def write_results(
    path: Path, arrays: Arrays, *, vector_is_row: bool, classes: Classes | None = None
) -> None:
    """.npy, .npz or .json by the path's suffix, and otherwise CSV."""
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz") and any(array.dtype == object for array in arrays.values()):
        raise ValueError(f"the integers may pass 64 bits, which {suffix} cannot hold. Write CSV.")
    if suffix == ".npy" and len(arrays) > 1:
        _write_together(dict(zip(files_for(path, len(arrays)), arrays.values(), strict=True)))
    elif suffix == ".npy":
        write_atomically(path, map(npy_bytes, arrays.values()))
    elif suffix == ".npz":
        write_atomically(path, [npz_bytes(arrays)])
    elif suffix == ".json":
        text = json.dumps({name: to_json(array) for name, array in arrays.items()})
        write_atomically(path, [text.encode(), b"\n"])
    else:
        write_atomically(path, map(str.encode, _csv(arrays, vector_is_row, classes or {})))


def _write_together(arrays: Mapping[Path, NDArray[Any]]) -> None:
    """Replace all the files or none. Each is written in full before any takes its place."""
    with contextlib.ExitStack() as drafts, contextlib.ExitStack() as undo:
        folders = {}
        for path, array in arrays.items():
            check_folder(path)
            target = Path(os.path.realpath(path))
            try:
                made = tempfile.TemporaryDirectory(".tmp", ".pcmm-", target.parent)
                folders[target] = Path(drafts.enter_context(made))
                write_atomically(folders[target] / "new", [npy_bytes(array)])
            except OSError as error:  # name the user's path, not the draft
                raise OSError(error.errno, error.strerror, str(path)) from None
        for target, folder in folders.items():
            if target.exists():
                undo.callback(_put_back, folder / "old", target)
                target.replace(folder / "old")
            else:
                undo.callback(target.unlink, missing_ok=True)
            (folder / "new").replace(target)
            sync_folder(target.parent)
        undo.pop_all()


def _put_back(old: Path, target: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # it was never moved
        old.replace(target)


def _csv(arrays: Arrays, vector_is_row: bool, classes: Classes) -> Iterator[str]:
    """A row for each index of the first axis. Several arrays go side by side, under a header."""
    blocks = {}
    for name, array in arrays.items():
        rows = array[None] if array.ndim <= vector_is_row else array
        blocks[name] = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    if len(blocks) == 1 and not classes:
        return csv_lines(list(blocks.values()))
    if len({len(block) for block in blocks.values()}) > 1:
        shapes = ", ".join(f"{name[:80]!r} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"the outputs {shapes} have no rows in common. Give -o OUT.npz.")
    header: list[str | int] = []
    for name, block in blocks.items():
        titles = classes.get(name, range(block.shape[1]))
        if name in classes and len(classes) == 1:
            header += titles
        else:
            header += [name] if block.shape[1] == 1 else [f"{name}[{title}]" for title in titles]
    return csv_lines(list(blocks.values()), header)
