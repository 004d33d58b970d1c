"""A pandas or polars frame as a graph's inputs, by calls that both have. Neither is imported."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._errors import FormatError
from ..._io.names import candidates, find_columns
from .columns import Column, Place
from .ports import Port


def is_frame(value: object) -> bool:
    return hasattr(type(value), "columns") and hasattr(type(value), "to_numpy")


def frame_inputs(frame: Any, ports: Sequence[Port], columns: Sequence[Column]) -> tuple[Any, ...]:
    """An array for each input. Columns go by name, or by position if the model has no names."""
    labels = list(frame.columns)
    names = [str(label) for label in labels]
    used = [column for column in columns if column.used]
    wanted = [column.name for column in used]
    lone = len(ports) == len(names) == 1 and wanted == [ports[0].name]
    if used and all(wanted) and not (lone and not all(candidates(names, wanted))):
        found = find_columns(names, wanted, "the frame", "give arrays in place of the frame")
    elif len(used) == len(names) == len(set(names)):
        found = list(range(len(names)))
    else:
        return (frame.to_numpy(),)
    given = {c: _values(frame[labels[i]], names[i], c) for c, i in zip(used, found, strict=True)}
    arrays = []
    for port in ports:
        filler = np.full(len(frame), "" if port.dtype == object else 0, port.dtype)
        block = np.stack([given.get(c, filler) for c in columns if c.port.name == port.name], 1)
        shape = port.shape or ()
        sample = shape[1:] if len(shape) > 1 or block.shape[1] == 1 else shape
        fixed = [size for size in sample if isinstance(size, int)]
        array = block.reshape(len(frame), *fixed)
        arrays.append(array[0] if array.ndim > len(shape) and len(frame) == 1 else array)
    return tuple(arrays)


def _values(series: Any, name: str, column: Column) -> NDArray[Any]:
    def place(row: int) -> str:
        return f"position {row} of the frame's column {name[:80]!r}"

    values = np.asarray(series.to_numpy())
    if column.is_text:
        texts = [None if _is_missing(cell) else str(cell) for cell in series.to_list()]
        return column.text(texts, place, [])
    if values.dtype.kind not in "biuf":
        values = np.array([_number(cell, row, place) for row, cell in enumerate(series.to_list())])
    values = column.numbers(values, place, [])
    if values.dtype.kind != "f" or np.dtype(column.port.dtype).kind == "f":
        return values
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.int64)
    for row in np.flatnonzero(integers != values)[:1].tolist():
        raise FormatError(
            f"{place(row)} is {values[row]}, but the model takes whole numbers there."
        )
    return integers


def _is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


def _number(cell: Any, row: int, place: Place) -> float:
    if _is_missing(cell):
        return math.nan
    if isinstance(cell, str) or not hasattr(cell, "__float__"):
        raise FormatError(
            f"{place(row)} is {cell!r:.60}, where a number belongs. Convert it first."
        )
    return cell if isinstance(cell, int) else float(cell)
