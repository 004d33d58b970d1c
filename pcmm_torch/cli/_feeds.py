"""Fits the arrays in users' files to a model's inputs, as one call of the model or several."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .data.sources import Source

if TYPE_CHECKING:
    from .._onnx.run.ports import Port

Shape = tuple[int | str | None, ...]

_BATCH_VALUES = 2**18


class Call(NamedTuple):
    """`samples` is the length of the batch axis, or None if the inputs have none."""

    inputs: tuple[NDArray[Any], ...]
    samples: int | None


def describe_port(port: Port) -> str:
    shape = "any" if port.shape is None else port.shape_text()
    return f"the input {port.name[:80]!r} has the shape {shape}"


def _fixed(shape: Shape) -> tuple[int, ...] | None:
    sizes = tuple(size for size in shape if isinstance(size, int))
    return sizes if len(sizes) == len(shape) else None


def _matches(sizes: tuple[int, ...], shape: Shape) -> bool:
    return len(sizes) == len(shape) and all(
        size == wanted for size, wanted in zip(sizes, shape, strict=True) if isinstance(wanted, int)
    )


def _as_sample(sizes: tuple[int, ...], shape: Shape) -> tuple[int, ...] | None:
    """The sizes under which an array is one sample of `shape`.

    Axes of size 1 may be missing or spare, and a sample may be flat, as in a row of a CSV file.
    Nothing else is reshaped, so channels in the wrong place are refused.
    """
    if _matches(sizes, shape):
        return sizes
    if (wanted := _fixed(shape)) is None:
        return None
    given = [size for size in sizes if size != 1]
    same = given == [size for size in wanted if size != 1] or given == [math.prod(wanted)]
    return wanted if same else None


def _as_batch(values: NDArray[Any], shape: Shape) -> NDArray[Any] | None:
    """Samples of `shape` along a first axis, from an array of several or of one."""
    for batch in ([values] if values.ndim else []) + [values[None]]:
        if (sizes := _as_sample(batch.shape[1:], shape)) is not None:
            return batch.reshape(len(batch), *sizes)
    return None


def has_batch_axis(shape: Shape) -> bool:
    return bool(shape) and (shape[0] == 1 or not isinstance(shape[0], int))


def _split(source: Source, port: Port) -> tuple[list[NDArray[Any]], int | None]:
    """The arrays for successive calls, and the samples in each."""
    values, shape = source.values, port.shape
    if shape is None:
        return [values], len(values) if values.ndim else None
    if has_batch_axis(shape):
        if (batch := _as_batch(values, shape[1:])) is not None:
            return (list(batch[:, None]), 1) if shape[0] == 1 else ([batch], len(batch))
    elif _matches(values.shape, shape):
        return [values], None
    if (batch := _as_batch(values, shape)) is not None:
        return [np.asarray(sample) for sample in batch], None
    hint = " Each row of a CSV file is one sample." if source.table else ""
    raise ValueError(
        f"{source.name} has the shape {values.shape}, but {describe_port(port)}.{hint}"
    )


def cast(source: Source, port: Port, gaps: Sequence[bool]) -> Source:
    """The values in the input's dtype, if that changes none by more than a float's rounding.

    `gaps` is empty, or says for each value of a sample whether an imputer takes NaN there.
    """
    values = source.values
    dtype: np.dtype[Any] = np.dtype(port.dtype)
    takes = f"the input {port.name[:80]!r} takes"
    if not values.size:
        raise ValueError(f"{source.name} has the shape {values.shape}, and so no values")
    text = values.dtype.kind == "U" or isinstance(values.flat[0], str)
    if text != (dtype.kind == "O"):
        wanted = "text" if dtype.kind == "O" else dtype.name
        found = "text" if text else "numbers"
        raise ValueError(f"{source.name} holds {found}, but {takes} {wanted}")
    if values.dtype.kind == "f":
        allowed = np.resize(np.array(gaps, bool), values.shape) if any(gaps) else False
        wrong = np.where(allowed, np.isinf(values), ~np.isfinite(values))
        source.refuse_any(wrong, "where a finite number belongs")
    if dtype.kind == "f":
        most = np.array([float(np.finfo(dtype).max)], object if values.dtype == object else float)
        huge = ((values > most) | (values < -most)).reshape(values.shape)
        source.refuse_any(huge, f"but {takes} {dtype}, which ends at {most[0]:g}")
    elif dtype.kind != "O" and values.dtype != dtype:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        exact = values.astype(object)  # Python compares floats with integers of any size exactly
        wrong = (exact < low) | (exact > high) | (exact % 1 != 0)
        source.refuse_any(wrong, f"but {takes} whole numbers from {low} to {high}")
    return source._replace(values=values.astype(dtype, copy=False))


def calls_for(sources: Sequence[Source], ports: Sequence[Port]) -> list[Call]:
    """The calls that run one source for each input."""
    splits = [_split(source, port) for source, port in zip(sources, ports, strict=True)]
    count = max(len(arrays) for arrays, _ in splits)
    longest = next(
        s for s, (arrays, _) in zip(sources, splits, strict=True) if len(arrays) == count
    )
    columns = []
    for source, (arrays, samples) in zip(sources, splits, strict=True):
        if len(arrays) == 1 and samples is None:  # a setting that all the samples share
            arrays = arrays * count
        elif len(arrays) == 1 and samples == count:  # a free batch axis beside one fixed at 1
            arrays = list(arrays[0][:, None])
        if len(arrays) != count:
            raise ValueError(
                f"{longest.name} has {count} samples, but {source.name} has "
                f"{len(arrays) * (samples or 1)}. Give each input the same number."
            )
        columns.append(arrays)
    lead = next((index for index, (_, samples) in enumerate(splits) if samples), None)
    return [
        Call(arrays, None if lead is None else len(arrays[lead]))
        for arrays in zip(*columns, strict=True)
    ]


def in_batches(calls: list[Call], ports: Sequence[Port]) -> list[Call]:
    """A long batch as several, for a model that takes each sample by itself. This bounds memory."""
    (arrays, count), free = (
        calls[0],
        all(p.shape and not isinstance(p.shape[0], int) for p in ports),
    )
    if len(calls) > 1 or not (count and free) or any(len(array) != count for array in arrays):
        return calls
    size = min(max(_BATCH_VALUES * count // sum(array.size for array in arrays), 16), 4096)
    starts = range(0, count, size)
    return [Call(tuple(a[i : i + size] for a in arrays), min(size, count - i)) for i in starts]


def refuse_unfilled(call: Call, outputs: Sequence[NDArray[Any]], before: int) -> None:
    """A missing value that slips past the imputers makes NaN scores, and so an arbitrary label."""
    if any(array.dtype.kind == "f" and np.isnan(array).any() for array in call.inputs):
        for output in outputs:
            if output.dtype.kind == "f" and (lost := np.isnan(output)).any():
                sample = before + 1 + lost.argmax() * (call.samples or 1) // lost.size
                raise ValueError(
                    f"sample {sample} has a missing value that the model does not fill in, and so "
                    "its result is NaN. Fill it in, or remove the sample."
                )


def join_outputs(
    name: str, parts: Sequence[NDArray[Any]], samples: Sequence[int | None]
) -> NDArray[Any]:
    """One output of all the calls: along its batch axis if it has one, or else along a new one."""
    if len(parts) == 1:
        return parts[0]
    batched = all(p.shape[:1] == (count,) for p, count in zip(parts, samples, strict=True))
    blocks = parts if batched else [part[None] for part in parts]
    for part, block in zip(parts, blocks, strict=True):
        if block.shape[1:] != blocks[0].shape[1:]:
            raise ValueError(
                f"the output {name[:80]!r} has the shape {parts[0].shape} for one sample and "
                f"{part.shape} for another, which make no array together. Run them one at a time."
            )
    return np.concatenate(blocks)
