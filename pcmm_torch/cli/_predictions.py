"""A model's outputs as a person reads them: beside the kept columns, under the classes' names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._onnx.run.legend import Legend
from ._results import Arrays, Classes


def present(
    outputs: Arrays,
    count: int,
    legend: Legend,
    kept: Mapping[str, Sequence[str]],
    top: int | None,
    as_csv: bool,
) -> tuple[Arrays, Classes]:
    """The arrays to write for `count` samples, which are `outputs` if there is nothing to add."""
    classes = {
        name: labels
        for name, labels in legend.classes.items()
        if name in outputs and labels and outputs[name].size == count * len(labels)
    }
    lone = as_csv and len(outputs) == len(classes) == 1
    if not (kept or top or lone):
        return outputs, classes
    arrays = {name: _by_sample(name, array, count) for name, array in outputs.items()}
    if top:
        arrays, classes = _best(arrays, classes, top), {}
    elif lone:
        label = "class" if "label" in arrays else "label"
        arrays = {label: _best(arrays, classes, 1)["class_1"], **arrays}
    copied = {
        f"input {name}" if name in arrays else name: np.array(cells, object if as_csv else str)
        for name, cells in kept.items()
    }
    if any(len(cells) != count for cells in copied.values()):
        raise ValueError("--keep needs a model that takes each row of the table as one sample")
    return copied | arrays, classes


def _by_sample(name: str, array: NDArray[Any], count: int) -> NDArray[Any]:
    if array.shape[:1] == (count,):
        return array
    if count == 1:
        return array[None]
    raise ValueError(
        f"the output {name[:80]!r} has the shape {array.shape}, and so no row for each of the "
        f"{count} samples. Leave out --keep and --top."
    )


def _best(arrays: Arrays, classes: Classes, top: int) -> dict[str, NDArray[Any]]:
    """A class and its score for each rank. Classes with no names are numbered from 0."""
    wide = (name for name, array in arrays.items() if array.dtype.kind == "f" and array[0].size > 1)
    if (name := next(iter(classes), None) or next(wide, None)) is None:
        raise ValueError("--top ranks classes, but no output has several scores for a sample")
    scores = arrays[name].reshape(len(arrays[name]), -1)
    labels = np.array(classes.get(name, range(scores.shape[1])))
    best = {}
    for rank, column in enumerate(np.argsort(-scores, 1, "stable")[:, :top].T, 1):
        best[f"class_{rank}"] = labels[column]
        best[f"score_{rank}"] = scores[np.arange(len(scores)), column]
    return best
