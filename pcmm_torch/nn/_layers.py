"""`EncryptedLinear` and `EncryptedConv`: float parameters, their rounding, and the bias."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from .._errors import UnsupportedError
from .._io.plain import Floats, check_integer, peak, to_numpy, to_plain
from .._pickles import pickled
from .._plan.geometry import ConvGeometry, Geometry, LinearGeometry
from .._plan.kernel import Kernel
from .._plan.matrix import check_method
from .._plan.quantize import at_each_weight, check_weight_bits, quantize_weights
from .._tensor.arithmetic import add_plain, refined_for, rescale
from .._tensor.products import align_for, apply_kernel
from .._tensor.scales import UNIT, broadcasts_to, checked_scale, compact, is_valid, round_to_scale
from .._tensor.tensor import EncryptedTensor, require_encrypted

_MOST_BITS = 16


class _Folding(NamedTuple):
    """The input's scales that go into the weights before they are rounded, and to how many bits."""

    scales: Floats
    bits: int


class _Rounding(NamedTuple):
    """Integer weights and their scales, with all that they were made from."""

    kernel: Kernel
    scale: Floats
    exact: bool
    weight: torch.Tensor
    options: tuple[object, ...]


def require_standard(module: nn.Module, kind: type[nn.Module]) -> None:
    """Refuse a module whose own code may compute something other than its weight and bias say."""
    for name in ("forward", "_conv_forward"):
        if getattr(type(module), name, None) is not getattr(kind, name, None):
            raise UnsupportedError(
                f"{type(module).__name__} overrides {kind.__name__}.{name}, which from_float "
                "would ignore. Use pcmm_torch.convert, which runs that code."
            )
    if isinstance(module.weight, nn.parameter.UninitializedParameter):
        raise ValueError(f"{type(module).__name__} has no weights yet; run it once first")


class EncryptedLayer(nn.Module):
    """Holds `weight` and `bias` as the float layer does, and rounds them again when they change."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        twin: Any,
        geometry: Geometry,
        in_channels: int,
        weight_bits: int,
        per_channel: bool,
        input_scale: object,
        method: str,
    ) -> None:
        super().__init__()
        self.weight_bits = check_weight_bits(weight_bits)
        self.per_channel = bool(per_channel)
        self.method = check_method(method)
        self._geometry = geometry
        self._input_scale = _channel_scale(input_scale, in_channels, geometry.sample_dims)
        self._roundings: dict[bool, _Rounding] = {}
        self._set_parameters(twin.weight, twin.bias)

    def _set_parameters(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        for name, value in (("weight", weight), ("bias", bias)):
            copy = None if value is None else nn.Parameter(value.detach().clone(), False)
            self.register_parameter(name, copy)

    def _adopt(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        """Take trained parameters, refusing now what could not be rounded later."""
        self._set_parameters(weight, bias)
        if not weight.is_meta:
            self._bias_values()
            self._rounded()

    def _bias_values(self) -> Floats:
        if self.bias is None:
            return np.zeros(self._geometry.channel_shape)
        return to_plain(self.bias, "the bias").values.reshape(self._geometry.channel_shape)

    def _folded(self, scales: Floats) -> Floats:
        """An input's scale at each weight, in torch's layout."""
        return at_each_weight(self._geometry, scales.ravel()) if scales.ndim else scales

    def _rounded(
        self, folding: _Folding | None = None, least_scale: Floats | None = None
    ) -> _Rounding:
        # Comparing values catches every change, even those through `.data` that torch cannot count.
        folding = folding or _Folding(self._input_scale, self.weight_bits)
        floor = None if least_scale is None else least_scale.tobytes()
        options = (folding.scales.tobytes(), folding.bits, self.per_channel, self.method, floor)
        if self.weight.is_meta:
            raise ValueError(
                "the weights are on the meta device and have no values; load them first"
            )
        weight = self.weight.detach().cpu()
        known = self._roundings.get(floor is None)
        if known and known.options == options and torch.equal(known.weight, weight):
            return known
        values = to_numpy(weight, "the weight")
        if not np.all(folding.scales == 1):
            values = values.astype(np.float64) * self._folded(folding.scales)
        integers, scale = quantize_weights(
            self._geometry,
            values,
            folding.bits,
            self.per_channel,
            None if least_scale is None else least_scale.ravel(),
        )
        kernel = Kernel(self._geometry, integers, self.method)
        scales = scale.reshape(self._geometry.channel_shape)
        steps = self._geometry.by_output(values) / scale[:, None]
        exact = np.allclose(steps, self._geometry.by_output(integers), rtol=1e-6, atol=0)
        rounding = _Rounding(kernel, scales, exact, weight.clone(), options)
        self._roundings[floor is None] = rounding
        return rounding

    def _folding_for(self, x: EncryptedTensor) -> _Folding:
        """The layer's `input_scale`, or else the scales that a batch norm gave the features."""
        dims, own = self._geometry.sample_dims, _Folding(self._input_scale, self.weight_bits)
        if not x._normalised or self._input_scale.ndim or not x.numel():
            return own
        first = (0,) * (x.ndim - dims) + (slice(None),) + (slice(1),) * (dims - 1)
        scales = np.broadcast_to(x._scale, x.shape)[first]
        # With more bits, the feature of the smallest scale keeps those that the layer was given.
        bits = self.weight_bits + int(np.log2(scales.max() / scales.min()))
        depthwise = getattr(self._geometry, "groups", 0) == len(scales)
        return (
            own
            if bits > _MOST_BITS or depthwise
            else _Folding(compact(scales / scales.max()), bits)
        )

    def _fit_bias(self, folding: _Folding, x: EncryptedTensor, bias: Floats) -> _Rounding:
        """The rounding to use on `x`: the usual one, unless the bias would not survive it.

        Zero weights have no scale of their own. Tiny ones have a scale so fine that the bias would
        overflow. Where that is so, and all that the weights can add is under 2**-10 of the bias,
        the bias sets the scale.
        """
        usual = self._rounded(folding)
        with np.errstate(over="ignore"):
            reach = np.abs(bias) / x._scale.min()
            steps = reach / usual.scale
        product = float(min(usual.kernel.gain * x.bound, 2**900))
        room = float(min(x._scheme.max_bound // 4, 2**1000)) if usual.kernel.gain else 0.0
        dwarfed = (steps > room) & (steps >= product * 2**10)
        if not dwarfed.any():
            return usual
        # 24 bits hold a float32 bias, and 8 more keep weights that could still show in it.
        bias_steps = np.where(steps >= product * 2**24, 2**24, 2**32)
        return self._rounded(folding, np.where(dwarfed, reach / bias_steps, 0.0))

    def _evaluate(self, x: EncryptedTensor, geometry: Geometry) -> EncryptedTensor:
        geometry.output_shape(require_encrypted(x, type(self).__name__).shape)
        bias = self._bias_values()
        folding = self._folding_for(x)
        x, carried = align_for(geometry, rescale(x, x._scale / folding.scales))
        rounding = self._fit_bias(folding, x, bias)
        kernel = rounding.kernel.with_geometry(geometry)
        scale = checked_scale(carried * rounding.scale)
        bound = kernel.gain * x.bound + peak(round_to_scale(bias, scale))
        x._checked(bound, f"{type(self).__name__} with weight_bits={self.weight_bits}")
        y = rescale(apply_kernel(kernel, x), scale)
        # On integers, a step is a whole step of the weights, and may be too coarse for the bias.
        steps = bias / scale
        if rounding.exact or np.abs(steps - np.rint(steps)).max() > np.abs(steps).max() / 16:
            y = refined_for(y, bias, bits=self.weight_bits)
        return add_plain(y, bias, "float32")._marked(exact=False, normalised=False)

    def _fill(self, twin: nn.Module) -> None:
        """Give a float layer the rounded weights."""
        rounding, geometry = self._rounded(), self._geometry
        rows = geometry.by_output(rounding.kernel.weights)
        weight = geometry.from_output(rows * rounding.scale.reshape(-1, 1))
        weight = weight / self._folded(self._input_scale)
        twin.weight = nn.Parameter(torch.from_numpy(weight).to(self.weight).contiguous())
        if self.bias is not None:
            twin.bias = nn.Parameter(self.bias.detach().clone())

    def _describe_rounding(self) -> str:
        options = [f"weight_bits={self.weight_bits}"]
        if self.per_channel:
            options.append("per_channel=True")
        if self.method != "auto":
            options.append(f"method={self.method!r}")
        return ", ".join(options)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_roundings": {}}


def _channel_scale(input_scale: object, channels: int, sample_dims: int) -> Floats:
    """`input_scale` in compact form: one number, or one for each input feature."""
    if input_scale is None:
        return UNIT
    given = to_plain(input_scale, "input_scale").values.astype(np.float64)
    if not is_valid(given):
        raise ValueError(f"input_scale must be positive, but it holds {given.min()}")
    shape = (channels,) + (1,) * (sample_dims - 1)
    scale = compact(given.reshape(shape) if given.shape == (channels,) else given)
    if not broadcasts_to(scale.shape, shape):
        raise ValueError(
            f"input_scale has shape {given.shape}, but only one scale for each input feature, of "
            f"shape {shape}, can be folded into the weights"
        )
    return scale


def _float_tensor(value: object, what: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().to_dense()
    array = to_numpy(value, what)
    return torch.tensor(array.astype("float32" if array.dtype == "float32" else "float64"))


@pickled
class EncryptedLinear(EncryptedLayer):
    """`nn.Linear` from one `EncryptedTensor` to another, with fixed-point weights. It needs no key.

    It takes torch's own arguments, and the `state_dict` of the layer that it replaces.

    Args:
        weight_bits: Weights are rounded to signed integers of 2 to 16 bits.
        per_channel: One weight scale for each output. It is more accurate, but a following layer
            then needs `input_scale`.
        input_scale: The input's `scale`, where that differs between features. It is folded into
            the weights before they are rounded.
        method: The planner, as for `Plan.compile`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        weight_bits: int = 8,
        per_channel: bool = False,
        input_scale: object = None,
        method: str = "auto",
    ) -> None:
        geometry = LinearGeometry(in_features, out_features)
        twin = nn.Linear(in_features, out_features, bias, device, dtype)
        super().__init__(twin, geometry, in_features, weight_bits, per_channel, input_scale, method)
        self.in_features, self.out_features = in_features, out_features

    @classmethod
    def from_float(
        cls,
        weight: object,
        bias: object = None,
        *,
        weight_bits: int = 8,
        per_channel: bool = False,
        input_scale: object = None,
        method: str = "auto",
    ) -> Self:
        """A copy of an `nn.Linear`, or the layer for a weight (outputs, inputs) and a bias."""
        if isinstance(weight, nn.Module):
            if not isinstance(weight, nn.Linear):
                raise TypeError(
                    f"EncryptedLinear.from_float takes an nn.Linear or a weight matrix, not a "
                    f"{type(weight).__name__}. See EncryptedConv.from_float and pcmm_torch.convert."
                )
            if bias is not None:
                raise TypeError("an nn.Linear brings its own bias; give bias= only with a matrix")
            require_standard(weight, nn.Linear)
            bias, weight = weight.bias, weight.weight
        matrix = _float_tensor(weight, "the weight")
        vector = None if bias is None else _float_tensor(bias, "the bias").to(matrix)
        if matrix.ndim != 2:
            raise ValueError(f"the weight must be (outputs, inputs), not {tuple(matrix.shape)}")
        if vector is not None and vector.shape != matrix.shape[:1]:
            raise ValueError(
                f"a weight of shape {tuple(matrix.shape)} needs a bias of shape "
                f"({len(matrix)},), not {tuple(vector.shape)}"
            )
        layer = cls(
            matrix.shape[1],
            matrix.shape[0],
            device="meta",
            weight_bits=weight_bits,
            per_channel=per_channel,
            input_scale=input_scale,
            method=method,
        )
        layer._adopt(matrix, vector)
        return layer

    def forward(self, input: EncryptedTensor) -> EncryptedTensor:
        return self._evaluate(input, self._geometry)

    def _twin(self) -> nn.Linear:
        return nn.Linear(self.in_features, self.out_features, self.bias is not None, device="meta")

    def to_float(self) -> nn.Linear:
        """The torch layer with the rounded weights."""
        twin = self._twin()
        self._fill(twin)
        return twin

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {self._describe_rounding()}"
        )


_TORCH_CLASSES: dict[tuple[int, bool], Any] = {
    (1, False): nn.Conv1d,
    (2, False): nn.Conv2d,
    (3, False): nn.Conv3d,
    (1, True): nn.ConvTranspose1d,
    (2, True): nn.ConvTranspose2d,
    (3, True): nn.ConvTranspose3d,
}


def torch_arguments(conv: Any) -> dict[str, Any]:
    """What builds a torch convolution like `conv`, with no weights."""
    names = ["in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"]
    names += ["groups", "output_padding" if conv.transposed else "padding_mode"]
    return {name: getattr(conv, name) for name in names} | {
        "bias": conv.bias is not None,
        "device": "meta",
    }


@pickled
class EncryptedConv(EncryptedLayer):
    """Any of torch's convolutions from one `EncryptedTensor` to another. It needs no key.

    `dims` (1 to 3) and `transposed` choose the torch class. It takes that class's own arguments and
    `state_dict`, and the options of `EncryptedLinear`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        *args: Any,
        dims: int = 2,
        transposed: bool = False,
        weight_bits: int = 8,
        per_channel: bool = False,
        input_scale: object = None,
        method: str = "auto",
        **kwargs: Any,
    ) -> None:
        kind = _TORCH_CLASSES[check_integer("dims", dims, 1, 3), bool(transposed)]
        twin = kind(in_channels, out_channels, kernel_size, *args, **kwargs)
        if len(twin.kernel_size) != dims:
            raise ValueError(f"kernel_size={kernel_size} does not fit dims={dims}; set dims")
        geometry = ConvGeometry.of(twin)
        if not isinstance(twin.padding, str) and min(*twin.padding, *twin.output_padding) < 0:
            raise ValueError(f"padding must not be negative, but it is {twin.padding}")
        super().__init__(twin, geometry, in_channels, weight_bits, per_channel, input_scale, method)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, twin.groups
        self.kernel_size, self.stride, self.dilation = twin.kernel_size, twin.stride, twin.dilation
        self.padding, self.output_padding = twin.padding, twin.output_padding
        self.padding_mode, self.dims, self.transposed = twin.padding_mode, dims, bool(transposed)

    @classmethod
    def from_float(
        cls,
        conv: nn.Module,
        *,
        weight_bits: int = 8,
        per_channel: bool = False,
        input_scale: object = None,
        method: str = "auto",
    ) -> Self:
        """A copy of a torch convolution, transposed or not, of 1 to 3 dimensions."""
        found = [key for key, kind in _TORCH_CLASSES.items() if isinstance(conv, kind)]
        if not found:
            raise TypeError(
                f"EncryptedConv.from_float takes an nn.Conv or nn.ConvTranspose layer, not a "
                f"{type(conv).__name__}. See EncryptedLinear.from_float and pcmm_torch.convert."
            )
        require_standard(conv, _TORCH_CLASSES[found[0]])
        layer = cls(
            **torch_arguments(conv),
            dims=found[0][0],
            transposed=found[0][1],
            weight_bits=weight_bits,
            per_channel=per_channel,
            input_scale=input_scale,
            method=method,
        )
        trained: Any = conv
        layer._adopt(trained.weight, trained.bias)
        return layer

    def forward(
        self, input: EncryptedTensor, output_size: Sequence[int] | None = None
    ) -> EncryptedTensor:
        """As in torch, `output_size` chooses a transposed convolution's output padding."""
        require_encrypted(input, type(self).__name__)
        extra = None if output_size is None else self._output_padding(input.shape, output_size)
        return self._evaluate(input, ConvGeometry.of(self, extra))

    def _output_padding(self, shape: Sequence[int], output_size: Sequence[int]) -> list[int]:
        if not self.transposed:
            raise TypeError("output_size is only for a transposed convolution")
        geometry = ConvGeometry.of(self, [0])
        least = geometry.output_shape(shape)[-self.dims :]
        most = tuple(size + step - 1 for size, step in zip(least, geometry.stride, strict=True))
        wanted = list(zip(output_size[-self.dims :], least, most, strict=False))
        if len(output_size) not in (self.dims, len(shape)) or not all(
            low <= size <= high for size, low, high in wanted
        ):
            raise ValueError(
                f"output_size={tuple(output_size)} is not possible for an input of shape "
                f"{tuple(shape)}; it must be from {least} to {most}"
            )
        return [size - low for size, low, _ in wanted]

    def _twin(self) -> nn.Module:
        twin: nn.Module = _TORCH_CLASSES[self.dims, self.transposed](**torch_arguments(self))
        return twin

    def to_float(self) -> nn.Module:
        """The torch layer with the rounded weights."""
        twin = self._twin()
        self._fill(twin)
        return twin

    def extra_repr(self) -> str:
        kind = f"dims={self.dims}, transposed=True" if self.transposed else f"dims={self.dims}"
        return f"{self._twin().extra_repr()}, {kind}, {self._describe_rounding()}"
