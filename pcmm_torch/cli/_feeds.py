"""Fits the arrays and images in users' files to a model's inputs, as one or more calls."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._data.arrays import Picture, is_dark_on_light
from .._data.table import DataFile
from .._onnx.run.ports import Port

Shape = tuple[int | str | None, ...]

_BATCH_VALUES = 2**18


class Batch(NamedTuple):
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


def _split(source: DataFile, port: Port) -> tuple[list[NDArray[Any]], int | None]:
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
    hint = " Each row of a table is one sample." if source.table else ""
    raise ValueError(
        f"{source.name} has the shape {values.shape}, but {describe_port(port)}.{hint}"
    )


def calls_for(sources: Sequence[DataFile], ports: Sequence[Port]) -> list[Batch]:
    """The calls that run one source for each input."""
    if not any(source.values.size for source in sources):  # one may be a decoder's empty cache
        empty = sources[0]
        raise ValueError(f"{empty.name} has the shape {empty.values.shape}, and so no values")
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
        Batch(arrays, None if lead is None else len(arrays[lead]))
        for arrays in zip(*columns, strict=True)
    ]


def in_batches(calls: list[Batch], ports: Sequence[Port]) -> list[Batch]:
    """A long batch as several, for a model that takes each sample by itself. This bounds memory."""
    arrays, count = calls[0]
    free = all(port.shape and not isinstance(port.shape[0], int) for port in ports)
    if len(calls) > 1 or not (count and free) or any(len(array) != count for array in arrays):
        return calls
    size = min(max(_BATCH_VALUES * count // sum(array.size for array in arrays), 16), 4096)
    starts = range(0, count, size)
    return [Batch(tuple(a[i : i + size] for a in arrays), min(size, count - i)) for i in starts]


def refuse_unfilled(call: Batch, outputs: Sequence[NDArray[Any]], before: int) -> None:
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


_CHANNELS = (1, 3, 4)
_MNIST = (28, 28, 1)


class PixelOptions(NamedTuple):
    """A value becomes (value / divide_by - mean) / std."""

    divide_by: float | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    channels: str | None = None
    resize: bool = False
    invert: bool | None = None
    bgr: bool = False
    background: int = 255

    @property
    def scales(self) -> bool:
        return bool(self.divide_by or self.mean or self.std)


def _sample_shape(port: Port) -> Shape:
    shape = port.shape or ()
    return shape[1:] if len(shape) == 4 or (len(shape) > 1 and has_batch_axis(shape)) else shape


def _channel_axis(port: Port, stated: str | None) -> int:
    """-3 or -1, for an input whose samples have three axes."""
    if stated:
        return -3 if stated == "first" else -1
    shape = _sample_shape(port)
    first, last = shape[0] in _CHANNELS, shape[2] in _CHANNELS
    if first == last:
        raise ValueError(
            f"{describe_port(port)}, which does not show where an image's 1, 3 or 4 channels go. "
            "Give --channels first or --channels last."
        )
    return -3 if first else -1


def from_picture(
    picture: Picture, name: str, port: Port, options: PixelOptions, notes: list[str]
) -> DataFile:
    """One sample for `port`."""
    shape, (rows, columns, own_channels) = _sample_shape(port), picture.shape
    size = f"{name} has the shape ({rows}, {columns}), in pixels high and wide"
    if len(shape) == 3:
        first = _channel_axis(port, options.channels) == -3
        channels, height, width = shape if first else (shape[2], *shape[:2])
    elif len(shape) == 2:
        channels, height, width = 1, *shape
    elif len(shape) == 1 and shape[0] == rows * columns:
        channels, height, width = 1, rows, columns
    elif len(shape) == 1 and isinstance(shape[0], int) and math.isqrt(shape[0]) ** 2 == shape[0]:
        channels, height, width = 1, math.isqrt(shape[0]), math.isqrt(shape[0])
    else:
        channels = height = width = 0
    channels, height, width = (
        wanted if isinstance(wanted, int) else own
        for wanted, own in ((channels, own_channels), (height, rows), (width, columns))
    )
    if channels not in _CHANNELS:
        raise ValueError(f"{size}, but {describe_port(port)}, which is no image's. Give it .npy.")

    if (height, width) != (rows, columns) and not options.resize:
        raise ValueError(f"{size}, but {describe_port(port)}. Give --resize to stretch it.")
    pixels = picture.pixels(channels, options.background, (height, width))
    if pixels.shape == _MNIST and options.invert is None and is_dark_on_light(pixels[..., 0]):
        notes.append(f"{name} is dark on light. If the model learnt from MNIST, give --invert.")
    colour, opacity = pixels[..., :3], pixels[..., 3:]
    colour = 255 - colour if options.invert else colour
    pixels = np.dstack([colour[..., ::-1] if options.bgr else colour, opacity])

    is_float = np.dtype(port.dtype).kind == "f"
    values = _scaled(pixels, options, 255 if is_float else 1, -1, name)
    if len(shape) == 3:
        values = values.transpose(2, 0, 1) if first else values
    else:
        values = values.reshape((height, width) if len(shape) == 2 else -1)
    return DataFile(name, values if is_float else np.rint(values))


def _are_raw_pixels(values: NDArray[Any]) -> bool:
    """Scaled pixels have fractions, or go below 0, or end at 1."""
    if values.dtype.kind not in "iuf" or not values.size:
        return False
    return bool(values.min() >= 0 and values.max() > 1 and (values == np.rint(values)).all())


def scale_array(
    source: DataFile, port: Port, stated: PixelOptions, for_images: PixelOptions
) -> DataFile:
    """Scale pixels that came as numbers, if the user says so. They may be scaled already."""
    options = stated._replace(channels=for_images.channels)
    if for_images.scales and not stated.scales and _are_raw_pixels(source.values):
        mean, std = (",".join(map(str, n)) for n in (for_images.mean or [0], for_images.std or [1]))
        raise ValueError(
            f"{source.name} seems to hold raw pixels, and the bundle's scaling is for image files "
            f"alone. Scale it, or give `pcmm infer` --divide-by {for_images.divide_by or 255} "
            f"--mean={mean} --std {std}, or --divide-by 1 if it is scaled already."
        )
    if not stated.scales or port.dtype == object or source.values.dtype.kind == "U":
        return source
    values, shape = source.values, _sample_shape(port)
    axis = -1
    if len(shape) == 3 and max(len(options.mean or ()), len(options.std or ())) > 1:
        axis = _channel_axis(port, options.channels)
        if values.ndim < 3:
            raise ValueError(f"{source.name} is flat; give --mean and --std one value each")
    return source._replace(values=_scaled(values, options, 1, axis, source.name))


def _scaled(
    values: NDArray[Any], options: PixelOptions, usual_divisor: int, axis: int, name: str
) -> NDArray[np.float64]:
    channels = values.shape[axis] if values.ndim else 1

    def by_channel(option: str, numbers: list[float]) -> NDArray[np.float64]:
        if len(numbers) not in (1, channels):
            raise ValueError(
                f"{option} has {len(numbers)} values, but needs one, or one for each channel of "
                f"{name}, which has {channels} as the model takes it"
            )
        return np.array(numbers, np.float64).reshape(-1, *(1,) * (-1 - axis))

    mean, std = by_channel("--mean", options.mean or [0]), by_channel("--std", options.std or [1])
    with np.errstate(over="ignore"):  # infinity is refused with the other values
        divided = values.astype(np.float64) / (options.divide_by or usual_divisor)
        return np.asarray((divided - mean) / std).reshape(values.shape)
