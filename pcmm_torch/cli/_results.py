"""Hands over plain results: as CSV or JSON on standard output, or in a file named by its format."""

import contextlib
import json
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.atomic import write_atomically
from .data.output import csv_lines, float_cell, npy_bytes, npz_bytes

Arrays = Mapping[str, NDArray[Any]]


def to_json(array: NDArray[Any]) -> Any:
    """Nested lists, with null for what JSON has no number for."""
    if array.dtype.kind != "f":
        return array.tolist()
    values = [float(float_cell(value)) if math.isfinite(value) else None for value in array.flat]
    return np.array(values, object).reshape(array.shape).tolist()


def print_csv(arrays: Arrays, *, vector_is_row: bool) -> None:
    sys.stdout.writelines(_csv(arrays, vector_is_row))


def files_for(path: Path, arrays: int) -> list[Path]:
    """A .npy file holds one array, so those after the first go to OUT.1.npy and so on."""
    more = range(1, arrays if path.suffix.lower() == ".npy" else 0)
    return [path, *(path.with_suffix(f".{index}{path.suffix}") for index in more)]


def write_results(path: Path, arrays: Arrays, *, vector_is_row: bool) -> None:
    """.npy, .npz or .json by the path's suffix, and otherwise CSV."""
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz") and any(array.dtype == object for array in arrays.values()):
        raise ValueError(f"the integers may pass 64 bits, which {suffix} cannot hold. Write CSV.")
    if suffix == ".npy":
        with contextlib.ExitStack() as undo:
            for file, array in zip(files_for(path, len(arrays)), arrays.values(), strict=True):
                write_atomically(file, [npy_bytes(array)])
                undo.callback(file.unlink)
            undo.pop_all()
    elif suffix == ".npz":
        write_atomically(path, [npz_bytes(arrays)])
    elif suffix == ".json":
        text = json.dumps({name: to_json(array) for name, array in arrays.items()})
        write_atomically(path, [text.encode(), b"\n"])
    else:
        write_atomically(path, (line.encode() for line in _csv(arrays, vector_is_row)))


def _csv(arrays: Arrays, vector_is_row: bool) -> Iterator[str]:
    """A row for each index of the first axis. Several arrays go side by side, under a header."""
    blocks = {}
    for name, array in arrays.items():
        rows = array[None] if array.ndim <= vector_is_row else array
        blocks[name] = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    if len(blocks) == 1:
        return csv_lines(list(blocks.values()))
    if len({len(block) for block in blocks.values()}) > 1:
        shapes = ", ".join(f"{name[:80]!r} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"the outputs {shapes} have no rows in common. Give -o OUT.npz.")
    header = [
        name if block.shape[1] == 1 else f"{name}[{column}]"
        for name, block in blocks.items()
        for column in range(block.shape[1])
    ]
    return csv_lines(list(blocks.values()), header)
