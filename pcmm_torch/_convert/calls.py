"""The call of one encrypted layer on torch's tensors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from .._client.layer import ClientLayer
from .._client.product import rehearsal
from .._display.terminal import inert
from .._errors import UnsupportedError
from .._plan.geometry import Array, ConvGeometry

_REMEDY = "or name the layer in exclude=, or leave it out of only=."


class _InferenceOnly(torch.autograd.Function):
    """Stands in the autograd graph, so that `backward` fails and does not skip the layer."""

    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Tensor], *_: Tensor | None) -> Tensor:
        ctx.layer = name
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise UnsupportedError(
            f"backward reached the encrypted layer '{inert(ctx.layer)}', but a converted model is "
            "for inference only. Train the float model, then convert it again."
        )


def call(layer: ClientLayer, weight: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` only says whether the result takes part in autograd."""
    if x.is_nested or x.layout != torch.strided:
        raise UnsupportedError(
            f"layer '{inert(layer.name)}' takes dense tensors, not nested or sparse ones. Make the "
            f"input dense, {_REMEDY}"
        )
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise UnsupportedError(
            f"a trace would record this one result of layer '{inert(layer.name)}' as a constant. "
            "Call the converted model as it is, or deploy it with pcmm_torch.export."
        )
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            f"the encrypted layer '{inert(layer.name)}' cannot run under vmap or another "
            f"torch.func transform. Give it the whole batch, {_REMEDY}"
        )
    if not x.is_floating_point():
        raise TypeError(
            f"layer '{inert(layer.name)}' takes floating-point input, not {x.dtype}. "
            "Call .float() on it first."
        )

    def compute() -> Tensor:
        narrow = x.dtype == torch.float32
        y = layer(_array(x), None if bias is None else _array(bias), "f4" if narrow else "f8")
        return torch.from_numpy(y).to(x.device, x.dtype)

    if not torch.is_grad_enabled():
        return compute()
    for_weight = torch.empty(0, requires_grad=weight.requires_grad)
    result: Tensor = _InferenceOnly.apply(layer.name, compute, x, bias, for_weight)
    return result


def count_surplus(macs: int) -> None:
    """Work that a layer did beyond what the model asked for is no part of the encrypted share."""
    if (observer := rehearsal.get()) is not None:
        observer.count_encrypted(-macs)


def _array(tensor: Tensor) -> Array:
    return (tensor if tensor.itemsize >= 4 else tensor.float()).numpy(force=True)


def convolve(
    layer: ClientLayer,
    weight: Tensor,
    x: Tensor,
    bias: Tensor | None,
    padding: Sequence[tuple[int, int]],
) -> Tensor:
    """A convolution's call under `padding`, which a subclass or `output_size=` may have changed.

    The evaluator knows the layer's own padding only. Zeros are added here until the outputs that
    are wanted lie among those that it gives, and the others are cut away.
    """
    own = layer.geometry
    assert isinstance(own, ConvGeometry)
    if tuple(padding) == own.padding:
        return call(layer, weight, x, bias)
    asked = dataclasses.replace(own, padding=tuple(padding))
    lengths = asked.output_shape(tuple(x.shape))
    zeros: list[int] = []
    window: list[Any] = [...]
    for stride, (own_before, own_after), (before, after), length in zip(
        own.stride, own.padding, padding, lengths[-len(padding) :], strict=True
    ):
        strides = max(-((before - own_before) // stride), 0)
        shift = strides * stride + before - own_before
        if own.transposed:
            zeros[:0] = strides, max(-((after - own_after) // stride), 0)
            window.append(slice(shift, shift + length))
        else:
            zeros[:0] = shift, max(after - own_after, 0)
            window.append(slice(strides, strides + length))
    padded = F.pad(x, zeros)
    count_surplus(own.work(padded.shape) - asked.work(x.shape))
    return call(layer, weight, padded, bias)[tuple(window)].contiguous()


def call_as_matrix(layer: ClientLayer, weight: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """The layer on rows that hold a value for each input and, in a convolution, each tap."""
    own = layer.geometry
    if not isinstance(own, ConvGeometry):
        return call(layer, weight, x, bias)
    taps = x.reshape(-1, own.in_channels, *own.kernel_size)
    spans = [
        step * (size - 1) + 1 for step, size in zip(own.dilation, own.kernel_size, strict=True)
    ]
    patches = x.new_zeros(*taps.shape[:2], *spans)
    spaced: Any = (..., *(slice(None, None, step) for step in own.dilation))
    patches[spaced] = taps
    y = convolve(layer, weight, patches, bias, [(0, 0)] * own.dims)
    return y.reshape(*x.shape[:-1], own.out_channels)
