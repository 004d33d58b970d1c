"""Hands over plain results: as CSV or JSON on standard output, or in a file named by its format.

In CSV, a spreadsheet finds numbers to be numbers and text to be text.
"""

import contextlib
import io
import json
import math
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._io.files import narrow_mode, sync_folder, write_atomically
from .._io.terminal import escape
from ._output import check_folder

if TYPE_CHECKING:
    from .._onnx.run.client_half import Metadata

# Spreadsheets run such text as a formula, or turn it into a number, a date or a truth value.
_NOT_LEFT_AS_TEXT = re.compile(
    r"\s*(?:[-+=@'\uff0b\uff0d\uff1d\uff20]|[.,($€£]?\d|(?:true|false)\s*$"
    r"|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/ ]?\d+\s*$)",
    re.IGNORECASE,
)
_PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]*|-?(?:0|[1-9][0-9]*)\.[0-9]*[1-9]")


def text_cell(text: object) -> str:
    """Text in quotes, with control codes spelled out and a leading ' where one is needed."""
    shown = escape(text)
    # Where the delimiter is a semicolon, a spreadsheet starts a new cell there despite the quotes.
    shown = re.sub(r';(?=[\s"]*[-+=@])', ";'", shown)
    if _NOT_LEFT_AS_TEXT.match(shown):
        shown = "'" + shown
    return '"' + shown.replace('"', '""') + '"'


def float_cell(value: np.floating[Any]) -> str:
    # An integer times a step of 0.001 can be off in the 17th digit; 15 give the decimal back.
    return f"{value:.15g}" if value.itemsize > 4 else str(value)


def _cells(row: NDArray[Any]) -> list[str]:
    if row.dtype.kind in "Uf":
        return [*map(text_cell if row.dtype.kind == "U" else float_cell, row)]
    return [_copied(v) if isinstance(v, str) else str(int(v)) for v in row.tolist()]


def _copied(cell: str) -> str:
    """A cell of the user's own table stays a number if a spreadsheet keeps all its digits."""
    return cell if len(cell) < 16 and _PLAIN_NUMBER.fullmatch(cell) else text_cell(cell)


def csv_lines(blocks: Sequence[NDArray[Any]], header: Sequence[str | int] = ()) -> Iterator[str]:
    """Matrices of one height, side by side. Integers are written in full."""
    if header:
        yield ",".join(text_cell(n) if isinstance(n, str) else str(n) for n in header) + "\n"
    for parts in zip(*blocks, strict=True):
        yield ",".join(cell for part in parts for cell in _cells(part)) + "\n"


def npy_bytes(array: NDArray[Any]) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return stream.getvalue()


def npz_bytes(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """An archive whose members cannot be paths, whatever the arrays are called."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            member = re.sub(r"[^\w.-]|^\.", "_", name)[:200]
            while f"{member}.npy" in archive.namelist():
                member += "_"
            archive.writestr(f"{member}.npy", npy_bytes(array))
    return stream.getvalue()


Arrays = Mapping[str, NDArray[Any]]
Classes = Mapping[str, Sequence[str | int]]
"""For some of the arrays, the names of their columns."""


def to_json(array: NDArray[Any]) -> Any:
    """Nested lists, with null for what JSON has no number for."""
    if array.dtype.kind != "f":
        return array.tolist()
    values = [float(float_cell(value)) if math.isfinite(value) else None for value in array.flat]
    return np.array(values, object).reshape(array.shape).tolist()


def print_csv(
    arrays: Arrays, *, vector_is_row: bool, classes: Classes | None = None, header: bool = True
) -> None:
    sys.stdout.writelines(_csv(arrays, vector_is_row, classes or {}, header))


def is_csv(path: Path | None) -> bool:
    return path is None or path.suffix.lower() not in (".npy", ".npz", ".json")


def files_for(path: Path, arrays: int) -> list[Path]:
    """A .npy file holds one array, so those after the first go to OUT.1.npy and so on."""
    more = range(1, arrays if path.suffix.lower() == ".npy" else 0)
    return [path, *(path.with_suffix(f".{index}{path.suffix}") for index in more)]


def write_results(
    path: Path, arrays: Arrays, *, vector_is_row: bool, classes: Classes | None = None
) -> None:
    """.npy, .npz or .json by the path's suffix, and otherwise CSV. Only its owner can read it."""
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz") and any(array.dtype == object for array in arrays.values()):
        raise ValueError(f"the integers may pass 64 bits, which {suffix} cannot hold. Write CSV.")
    if suffix == ".npy" and len(arrays) > 1:
        _write_together(dict(zip(files_for(path, len(arrays)), arrays.values(), strict=True)))
    elif suffix == ".npy":
        write_atomically(path, map(npy_bytes, arrays.values()), private=True)
    elif suffix == ".npz":
        write_atomically(path, [npz_bytes(arrays)], private=True)
    elif suffix == ".json":
        text = json.dumps({name: to_json(array) for name, array in arrays.items()})
        write_atomically(path, [text.encode(), b"\n"], private=True)
    else:
        write_atomically(
            path, map(str.encode, _csv(arrays, vector_is_row, classes or {})), private=True
        )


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
                write_atomically(folders[target] / "new", [npy_bytes(array)], private=True)
                narrow_mode(folders[target] / "new", target)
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


def _csv(
    arrays: Arrays, vector_is_row: bool, classes: Classes, headed: bool = True
) -> Iterator[str]:
    """A row for each index of the first axis. Several arrays go side by side, under a header."""
    blocks = {}
    for name, array in arrays.items():
        is_one_row = array.ndim == 0 or (array.ndim == 1 and vector_is_row)
        rows = array[None] if is_one_row else array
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
    return csv_lines(list(blocks.values()), header if headed else ())


def present(
    outputs: Arrays,
    count: int,
    metadata: "Metadata",
    kept: Mapping[str, Sequence[str]],
    top: int | None,
    as_csv: bool,
) -> tuple[Arrays, Classes]:
    """The arrays to write for `count` samples, which are `outputs` if there is nothing to add."""
    classes = {
        name: labels
        for name, labels in metadata.classes.items()
        if name in outputs and labels and outputs[name].size == count * len(labels)
    }
    lone = as_csv and len(outputs) == len(classes) == 1
    if not (kept or top or lone):
        return outputs, classes
    arrays = {name: by_sample(name, array, count) for name, array in outputs.items()}
    if top:
        arrays = _best(arrays, classes, metadata, top)
        classes = {"class_1": ["class_1"]} if as_csv and len(arrays) == 1 else {}  # for a header
    elif lone:
        label = "class" if "label" in arrays else "label"
        arrays = {label: _best(arrays, classes, metadata, 1)["class_1"], **arrays}
    copied = {
        f"input {name}" if name in arrays else name: np.array(cells, object if as_csv else str)
        for name, cells in kept.items()
    }
    if any(len(cells) != count for cells in copied.values()):
        raise ValueError("--keep needs a model that takes each row of the table as one sample")
    return copied | arrays, classes


def without(arrays: Arrays, bad: list[int], count: int, kept: int) -> Arrays:
    """NaN or empty text in place of the `bad` samples' results, so that each row keeps its place.

    The first `kept` arrays are the user's own columns. An array that has no row for each of the
    `count` samples may depend on any, and so is blanked whole.
    """
    blanked = dict(arrays)
    for name, array in list(arrays.items())[kept:]:
        is_text = array.dtype.kind == "U"
        blanked[name] = array.copy() if array.dtype.kind in "Uf" else array.astype(np.float64)
        rows = bad if array.shape[:1] == (count,) else ...
        blanked[name][rows] = "" if is_text else np.nan
    return blanked


def by_sample(name: str, array: NDArray[Any], count: int) -> NDArray[Any]:
    if array.shape[:1] == (count,):
        return array
    if count == 1:
        return array[None]
    raise ValueError(
        f"the output {name[:80]!r} has the shape {array.shape}, and so no row for each of the "
        f"{count} samples. Give a file, and leave out --keep and --top."
    )


def _best(
    arrays: Arrays, classes: Classes, metadata: "Metadata", top: int
) -> dict[str, NDArray[Any]]:
    """A class and its score for each rank. Classes with no names are numbered from 0.

    A model's own label comes first, as its scores need not rank its classes.
    """
    names = next(iter(metadata.classes.values()), metadata.labels)
    own = _own_choices(arrays, metadata.labels or names)
    if own is not None and not classes:
        return {"class_1": np.array(names)[own]}
    wide = (name for name, array in arrays.items() if array.dtype.kind == "f" and array[0].size > 1)
    if (name := next(iter(classes), None) or next(wide, None)) is None:
        raise ValueError("--top ranks classes, but no output has several scores for a sample")
    scores = arrays[name].reshape(len(arrays[name]), -1)
    order, rows = np.argsort(-scores, 1, "stable"), np.arange(len(scores))
    if own is not None:
        # One-vs-rest scores are divided by their sum, which turns them round if it is negative.
        order = np.where(order[:, -1:] == own[:, None], order[:, ::-1], order)
        order = np.take_along_axis(order, np.argsort(order != own[:, None], 1, "stable"), 1)
    labels = np.array(classes.get(name, range(scores.shape[1])))
    best = {}
    for rank, column in enumerate(order[:, :top].T, 1):
        best[f"class_{rank}"], best[f"score_{rank}"] = labels[column], scores[rows, column]
    return best


def _own_choices(arrays: Arrays, labels: Sequence[str | int]) -> NDArray[Any] | None:
    """The index among `labels` of each sample's label, if the model has such an output."""
    indexes = {label: index for index, label in enumerate(labels)}
    for name, array in arrays.items():
        if "label" in name.lower() and array.dtype.kind != "f" and array.size == len(array):
            choices = [indexes.get(label) for label in array.ravel().tolist()]
            if None not in choices:
                return np.array(choices)
    return None
