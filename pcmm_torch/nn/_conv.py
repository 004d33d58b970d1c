"""`EncryptedConv`."""

from collections.abc import Sequence
from typing import Any, Self

from torch import nn

from .._io.plain import check_integer
from .._pickles import pickled
from .._plan.geometry import ConvGeometry
from .._tensor.tensor import EncryptedTensor, require_encrypted
from ._layer import EncryptedLayer, require_standard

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
