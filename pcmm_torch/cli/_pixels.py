"""Lays out an image as a model's input wants it, and scales its pixels."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._feeds import Shape, describe_port, has_batch_axis
from .data.images import Picture
from .data.sources import Source

if TYPE_CHECKING:
    from .._onnx.run.ports import Port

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


def is_dark_on_light(grey: NDArray[Any]) -> bool:
    """Whether an image, from 0 to 255, has a light border and darker marks: MNIST's opposite."""
    border = np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]])
    return bool(
        (paper := np.sort(border)[len(border) // 10]) > 127 and grey.min() < float(paper) - 64
    )


def from_picture(
    picture: Picture, name: str, port: Port, options: PixelOptions, notes: list[str]
) -> Source:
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
    return Source(name, values if is_float else np.rint(values))


def scale_array(
    source: Source, port: Port, stated: PixelOptions, for_images: PixelOptions, notes: list[str]
) -> Source:
    """Scale pixels that came as numbers, if the user says so. They may be scaled already."""
    options = stated._replace(channels=for_images.channels)
    if for_images.scales and not stated.scales and source.values.dtype.kind in "iu":
        notes.append(
            f"{source.name} is no image, so the bundle's scaling of pixels was not applied. If it "
            "holds raw pixels, give --divide-by, --mean and --std."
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
