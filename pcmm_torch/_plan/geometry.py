"""The shape of a linear layer or a convolution: all that can be known of it without its weights."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F

from .._errors import FormatError
from .._io.plain import check_integer

Shape = tuple[int, ...]

_LARGEST = 2**31 - 1
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class Geometry(abc.ABC):
    """Immutable, hashable, and storable as JSON."""

    @property
    @abc.abstractmethod
    def weight_shape(self) -> Shape:
        """The weight's shape, as torch lays it out."""

    @property
    @abc.abstractmethod
    def sample_dims(self) -> int:
        """How many trailing axes make one sample. The first of them holds the features."""

    @property
    @abc.abstractmethod
    def channel_shape(self) -> Shape:
        """The shape in which one number for each output feature broadcasts over the output."""

    @abc.abstractmethod
    def output_shape(self, shape: Sequence[int]) -> Shape:
        """The output's shape, or a `ValueError` if an input of `shape` does not fit."""

    @abc.abstractmethod
    def columns(self, shape: Sequence[int]) -> int:
        """How many times each weight is used on an input of `shape`."""

    @abc.abstractmethod
    def forward(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """The plain operation, with no bias."""

    @abc.abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    def work(self, shape: Sequence[int]) -> int:
        """Multiply-accumulates for an input of `shape`."""
        return math.prod(self.weight_shape) * self.columns(shape)

    def footprint(self, shape: Sequence[int]) -> int:
        """The ciphertexts that an input of `shape` causes to be made, the output included."""
        return math.prod(self.output_shape(shape))

    def by_output(self, weight: torch.Tensor) -> torch.Tensor:
        """The weight as a matrix with a row for each output feature."""
        return weight.flatten(1)

    def from_output(self, rows: torch.Tensor) -> torch.Tensor:
        """The inverse of `by_output`."""
        return rows.reshape(self.weight_shape)


@dataclasses.dataclass(frozen=True)
class LinearGeometry(Geometry):
    in_features: int
    out_features: int

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            object.__setattr__(self, name, check_integer(name, value, 1, _LARGEST))

    @property
    def weight_shape(self) -> Shape:
        return self.out_features, self.in_features

    @property
    def sample_dims(self) -> int:
        return 1

    @property
    def channel_shape(self) -> Shape:
        return (self.out_features,)

    def output_shape(self, shape: Sequence[int]) -> Shape:
        if not shape or shape[-1] != self.in_features:
            raise ValueError(
                f"the input has shape {tuple(shape)}, but this layer takes "
                f"(..., {self.in_features})"
            )
        return (*shape[:-1], self.out_features)

    def columns(self, shape: Sequence[int]) -> int:
        return math.prod(self.output_shape(shape)[:-1])

    def forward(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.linear(x, weight)

    def to_json(self) -> dict[str, Any]:
        return {"kind": "linear", **dataclasses.asdict(self)}


@dataclasses.dataclass(frozen=True)
class ConvGeometry(Geometry):
    """A convolution over 1 to 3 spatial axes, with a (before, after) pair of padding for each.

    A transposed convolution's padding is cropped from its full output, so output padding is
    subtracted from `after`. Negative padding does the opposite of positive.
    """

    in_channels: int
    out_channels: int
    kernel_size: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    groups: int = 1
    padding_mode: str = "zeros"
    transposed: bool = False

    def __post_init__(self) -> None:
        def sizes(name: str, values: Sequence[int], count: int, low: int) -> Shape:
            if len(values) != count:
                raise ValueError(f"{name} must have {count} entries, not {len(values)}")
            return tuple(check_integer(name, value, low, _LARGEST) for value in values)

        dims = check_integer("the number of spatial axes", len(self.kernel_size), 1, 3)
        if len(self.padding) != dims:
            raise ValueError(f"padding must have {dims} pairs, not {len(self.padding)}")
        clean: dict[str, object] = {
            "padding": tuple(sizes("padding", pair, 2, -_LARGEST) for pair in self.padding)
        }
        for name in ("kernel_size", "stride", "dilation"):
            clean[name] = sizes(name, getattr(self, name), dims, 1)
        for name in ("in_channels", "out_channels", "groups"):
            clean[name] = check_integer(name, getattr(self, name), 1, _LARGEST)
        for name, value in clean.items():
            object.__setattr__(self, name, value)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"groups={self.groups} must divide both {self.in_channels} and "
                f"{self.out_channels} channels"
            )
        if not isinstance(self.transposed, bool):
            raise TypeError(f"transposed must be true or false, not {self.transposed!r}")
        modes = _PADDING_MODES[:1] if self.transposed else _PADDING_MODES
        if self.padding_mode not in modes:
            raise ValueError(f"padding_mode must be one of {modes}, not {self.padding_mode!r}")

    @classmethod
    def of(cls, conv: Any, output_padding: Sequence[int] | None = None) -> Self:
        """The geometry of a module that has the attributes of torch's convolutions."""
        dims = len(conv.kernel_size)

        def each_axis(values: Sequence[int]) -> Shape:
            return tuple(values) * dims if len(values) == 1 else tuple(values)

        dilation = each_axis(conv.dilation)
        if isinstance(conv.padding, str):
            same = conv.padding == "same"
            totals = [d * (k - 1) * same for k, d in zip(conv.kernel_size, dilation, strict=True)]
            padding = tuple((total // 2, total - total // 2) for total in totals)
        else:
            extra = each_axis(conv.output_padding if output_padding is None else output_padding)
            padding = tuple((p, p - e) for p, e in zip(each_axis(conv.padding), extra, strict=True))
        return cls(
            conv.in_channels,
            conv.out_channels,
            tuple(conv.kernel_size),
            each_axis(conv.stride),
            padding,
            dilation,
            conv.groups,
            conv.padding_mode,
            bool(conv.transposed),
        )

    @property
    def dims(self) -> int:
        return len(self.kernel_size)

    @property
    def weight_shape(self) -> Shape:
        if self.transposed:
            return self.in_channels, self.out_channels // self.groups, *self.kernel_size
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size

    @property
    def sample_dims(self) -> int:
        return self.dims + 1

    @property
    def channel_shape(self) -> Shape:
        return (self.out_channels,) + (1,) * self.dims

    def padded_sizes(self, shape: Sequence[int]) -> Shape:
        pairs = zip(shape[-self.dims :], self.padding, strict=True)
        return tuple(size + before + after for size, (before, after) in pairs)

    def output_shape(self, shape: Sequence[int]) -> Shape:
        shape, dims = tuple(shape), self.dims
        if len(shape) - dims not in (1, 2) or shape[-dims - 1] != self.in_channels:
            axes = ", ".join(("length",) if dims == 1 else ("depth", "height", "width")[-dims:])
            raise ValueError(
                f"the input has shape {shape}, but this layer takes (batch, {self.in_channels}, "
                f"{axes}), with or without the batch"
            )
        sizes = []
        for axis, size in enumerate(shape[-dims:]):
            span = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
            stride, padding = self.stride[axis], self.padding[axis]
            if self.transposed:
                sizes.append((size - 1) * stride + span - sum(padding))
            else:
                sizes.append((size + sum(padding) - span) // stride + 1)
            widest = {"reflect": size - 1, "circular": size}.get(self.padding_mode, _LARGEST)
            if size < 1 or sizes[-1] < 1 or max(padding) > widest:
                raise ValueError(
                    f"the input of shape {shape} is too small for a kernel of {self.kernel_size} "
                    f"with dilation {self.dilation} and {self.padding_mode} padding {self.padding}"
                )
        return (*shape[: -dims - 1], self.out_channels, *sizes)

    def columns(self, shape: Sequence[int]) -> int:
        outputs = math.prod(self.output_shape(shape)) // self.out_channels
        return math.prod(shape) // self.in_channels if self.transposed else outputs

    def footprint(self, shape: Sequence[int]) -> int:
        outputs = super().footprint(shape)
        if self.transposed:
            return outputs + self.columns(shape) * self.out_channels * math.prod(self.kernel_size)
        return outputs + math.prod(shape[: -self.dims]) * math.prod(self.padded_sizes(shape))

    def by_output(self, weight: torch.Tensor) -> torch.Tensor:
        if self.transposed:
            weight = weight.unflatten(0, (self.groups, -1)).transpose(1, 2)
        return weight.reshape(self.out_channels, -1)

    def from_output(self, rows: torch.Tensor) -> torch.Tensor:
        if self.transposed:
            rows = rows.reshape(self.groups, -1, self.in_channels // self.groups, *self.kernel_size)
            rows = rows.transpose(1, 2)
        return rows.reshape(self.weight_shape)

    def forward(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        options = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        if self.transposed:
            full = getattr(F, f"conv_transpose{self.dims}d")(x, weight, **options)
            return _padded(full, [(-before, -after) for before, after in self.padding], "zeros")
        padded = _padded(x, self.padding, self.padding_mode)
        result: torch.Tensor = getattr(F, f"conv{self.dims}d")(padded, weight, **options)
        return result

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"padding": [list(pair) for pair in self.padding]}
        lists = {name: list(value) for name, value in fields.items() if isinstance(value, tuple)}
        return {"kind": "conv", **fields, **lists}


def _padded(x: torch.Tensor, padding: Sequence[tuple[int, int]], mode: str) -> torch.Tensor:
    """Pad where `padding` is positive, and then crop where it is negative."""
    if any(widths := [max(width, 0) for pair in reversed(padding) for width in pair]):
        x = F.pad(x, widths, "constant" if mode == "zeros" else mode)
    crops = (slice(max(-before, 0), after if after < 0 else None) for before, after in padding)
    return x[(..., *crops)]


def geometry_from_json(fields: object) -> Geometry:
    """The inverse of `Geometry.to_json`."""
    kinds: dict[str, Any] = {"linear": LinearGeometry, "conv": ConvGeometry}
    try:
        if not isinstance(fields, dict) or fields.get("kind") not in kinds:
            raise ValueError("its 'kind' is neither 'linear' nor 'conv'")
        options = dict(fields)
        geometry: Geometry = kinds[options.pop("kind")](**options)
    except (TypeError, ValueError) as error:
        raise FormatError(f"a layer's geometry is not valid: {error}") from None
    return geometry
