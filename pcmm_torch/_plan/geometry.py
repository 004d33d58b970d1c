"""The shape of a linear layer or a convolution: all that can be known of it without its weights."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from .._io.limits import check_limit
from .._io.plain import check_integer
from .._io.terminal import escape
from .._pickles import pickled
from .scheme import Indices

Shape = tuple[int, ...]
Array = NDArray[Any]

_LARGEST = 2**31 - 1
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
_USUAL_GROWTH = 64  # of the places in a sample, by padding or by a transposed convolution's stride
_WEIGHT_OF_GROWTH = 8  # such a place is held several times over


def check_spread(values: int, usual: int, layer: str) -> None:
    """Refuse a layer whose few settings make far more `values` of one sample than is `usual`."""
    if (excess := values - _USUAL_GROWTH * usual) > 0:
        check_limit(
            "max_elements",
            excess * _WEIGHT_OF_GROWTH,
            f"layer '{escape(layer, limit=200)}' would spread one sample over {values} values, and "
            f"each counts as {_WEIGHT_OF_GROWTH}",
            "Check its padding, stride and output size",
        )


class Geometry(abc.ABC):
    """Immutable, hashable, and storable as JSON. A linear layer is one group, not transposed."""

    groups: int
    transposed: bool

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
    def sources(self, shape: Sequence[int]) -> list[Indices]:
        """For each spatial axis, the input place that each output place reads through each tap.

        Each array has the shape (output places, taps), and holds -1 where a zero is read.
        """

    @abc.abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    @property
    def input_features(self) -> int:
        """Or channels, in all the groups."""
        return self.weight_shape[0] if self.transposed else self.weight_shape[1] * self.groups

    @property
    def output_features(self) -> int:
        return self.channel_shape[0]

    @property
    def taps(self) -> int:
        """The weights that join one input feature to one output feature."""
        return math.prod(self.weight_shape[2:])

    @property
    def image_size(self) -> int:
        """The points in the layer's image: one for each output feature and tap."""
        return self.output_features * self.taps

    def image_multiples(self, shape: Sequence[int]) -> int:
        """Before set-up, each position of a batch multiplies the whole image by its own secret."""
        return shape[0] * math.prod(shape[2:]) * self.image_size

    def set_up_shape(self, count: int) -> Shape:
        """The shape of a request for `count` products, tap by tap, with a value a feature."""
        return count, self.weight_shape[1]

    def for_request(self, shape: Sequence[int]) -> "Geometry":
        """The geometry that answers a server's request of `shape`."""
        return self

    def work(self, shape: Sequence[int]) -> int:
        """Multiply-accumulates for an input of `shape`."""
        return math.prod(self.weight_shape) * self.columns(shape)

    def footprint(self, shape: Sequence[int]) -> int:
        """The ciphertexts that an input of `shape` causes to be made, the output included."""
        return math.prod(self.output_shape(shape))

    def check_growth(self, shape: Sequence[int], layer: str) -> None:  # noqa: B027
        """Refuse an input of `shape` if the layer's settings would blow it up."""

    def by_output(self, weight: Array) -> Array:
        """The weight as a matrix with a row for each output feature."""
        return weight.reshape(len(weight), -1)

    def from_output(self, rows: Array) -> Array:
        """The inverse of `by_output`."""
        return rows.reshape(self.weight_shape)


@pickled
@dataclasses.dataclass(frozen=True)
class LinearGeometry(Geometry):
    in_features: int
    out_features: int

    groups = 1
    transposed = False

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

    def sources(self, shape: Sequence[int]) -> list[Indices]:
        return []

    def to_json(self) -> dict[str, Any]:
        return {"kind": "linear", **dataclasses.asdict(self)}


@pickled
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

    def set_up_shape(self, count: int) -> Shape:
        """Single pixels, with one more axis than any input may have."""
        return count, 1, self.in_channels, *(1,) * self.dims

    def for_request(self, shape: Sequence[int]) -> Geometry:
        if tuple(shape[1:]) != self.set_up_shape(0)[1:]:
            return self
        ones, outputs = (1,) * self.dims, self.out_channels * self.taps
        unpadded = ((0, 0),) * self.dims
        return TapGeometry(self.in_channels, outputs, ones, ones, unpadded, ones, self.groups)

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

    def check_growth(self, shape: Sequence[int], layer: str) -> None:
        sample = shape[-self.sample_dims :]
        made = self.out_channels * self.taps if self.transposed else self.out_channels
        usual = (self.in_channels + made) * math.prod(sample[1:])
        check_spread(self.footprint(sample), usual, layer)

    def by_output(self, weight: Array) -> Array:
        if self.transposed:
            weight = weight.reshape(self.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        return weight.reshape(self.out_channels, -1)

    def from_output(self, rows: Array) -> Array:
        if self.transposed:
            rows = rows.reshape(self.groups, -1, self.in_channels // self.groups, *self.kernel_size)
            rows = rows.swapaxes(1, 2)
        return rows.reshape(self.weight_shape)

    def padded_places(self, axis: int, size: int) -> Indices:
        """For each place along a padded axis, the input place that it copies, or -1 for a zero."""
        before, after = self.padding[axis]
        places = np.arange(-before, size + after)
        if self.padding_mode == "reflect":
            return np.minimum(np.abs(places), 2 * (size - 1) - places)
        if self.padding_mode == "replicate":
            return places.clip(0, size - 1)
        if self.padding_mode == "circular":
            return places % size
        return np.where((places >= 0) & (places < size), places, -1)

    def sources(self, shape: Sequence[int]) -> list[Indices]:
        tables = []
        sizes = zip(shape[-self.dims :], self.output_shape(shape)[-self.dims :], strict=True)
        for axis, (size, outputs) in enumerate(sizes):
            places, stride = np.arange(outputs)[:, None], self.stride[axis]
            offsets = np.arange(self.kernel_size[axis]) * self.dilation[axis]
            if self.transposed:
                source, rest = np.divmod(places + self.padding[axis][0] - offsets, stride)
                tables.append(np.where((rest == 0) & (source >= 0) & (source < size), source, -1))
            else:
                tables.append(self.padded_places(axis, size)[places * stride + offsets])
        return tables

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"padding": [list(pair) for pair in self.padding]}
        lists = {name: list(value) for name, value in fields.items() if isinstance(value, tuple)}
        return {"kind": "conv", **fields, **lists}


class TapGeometry(ConvGeometry):
    """A convolution's set-up: a kernel of size 1, with an output for each channel and tap."""

    def output_shape(self, shape: Sequence[int]) -> Shape:
        return *shape[:2], *self.channel_shape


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
