"""torch's products, for when one operand is a sealed weight: each becomes a layer's call."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from .._client.layer import ClientLayer
from .._display.terminal import inert
from .._errors import UnsupportedError
from .._plan.geometry import Array, ConvGeometry
from .sealed import HANDLERS, SealedWeight, handles

Sizes = int | Sequence[int]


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


def _call(layer: ClientLayer, weight: SealedWeight, x: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_nested or x.layout != torch.strided:
        raise UnsupportedError(
            f"layer '{inert(layer.name)}' takes dense tensors, not nested or sparse ones. Make the "
            "input dense, or leave the layer out of only=."
        )
    if torch._C._is_tracing():
        raise UnsupportedError(
            f"a trace would record this one result of layer '{inert(layer.name)}' as a constant. "
            "Call the converted model as it is, or deploy it with pcmm_torch.export."
        )
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            f"the encrypted layer '{inert(layer.name)}' cannot run under vmap or another "
            "torch.func transform. Give it the whole batch, or leave the layer out of only=."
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


def _array(tensor: Tensor) -> Array:
    return (tensor if tensor.itemsize >= 4 else tensor.float()).numpy(force=True)


def _is_only_sealed(weight: object, *others: object) -> bool:
    return isinstance(weight, SealedWeight) and not any(isinstance(o, SealedWeight) for o in others)


@handles(F.linear)
def _linear(input: Tensor, weight: SealedWeight, bias: Tensor | None = None) -> Any:
    if not _is_only_sealed(weight, input, bias) or weight.flipped or weight.dim() != 2:
        return NotImplemented
    if bias is not None and bias.shape != weight.shape[:1]:
        return _linear(input, weight) + bias
    sizes = [layer.geometry.weight_shape[0] for layer in weight.layers]
    biases = [None] * len(sizes) if bias is None else bias.split(sizes)
    parts = [_call(layer, weight, input, b) for layer, b in zip(weight.layers, biases, strict=True)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


@handles(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm, torch.mv, Tensor.mv)
def _matmul(input: Any, other: Any, **unsupported: object) -> Any:
    if unsupported:
        return NotImplemented
    if isinstance(other, SealedWeight):
        return _linear(input, other.t())
    if other.dim() == 1:
        return _linear(other, input)
    product = _linear(other.mT, input)
    return product if product is NotImplemented else product.mT.contiguous()


@handles(torch.addmm, Tensor.addmm)
def _addmm(
    input: Tensor, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1, **unsupported: object
) -> Any:
    if unsupported or isinstance(input, SealedWeight):
        return NotImplemented
    if isinstance(mat2, SealedWeight) and beta == alpha == 1:
        return _linear(mat1, mat2.t(), input)
    product = _matmul(mat1, mat2)
    if product is NotImplemented:
        return product
    return alpha * product + beta * input if beta else alpha * product


def _per_axis(sizes: Sizes, dims: int) -> tuple[int, ...]:
    sizes = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return sizes * dims if len(sizes) == 1 else sizes


def _geometry(weight: object, dims: int, transposed: bool, *call: Any) -> ConvGeometry | None:
    """The weight's geometry, if a call has its kind, stride, dilation and groups."""
    stride, dilation, groups = call
    own = weight.layers[0].geometry if isinstance(weight, SealedWeight) else None
    if not isinstance(own, ConvGeometry):
        return None
    asked = (transposed, _per_axis(stride, dims), _per_axis(dilation, dims), groups)
    fits = asked == (own.transposed, own.stride, own.dilation, own.groups)
    return own if fits and len(own.stride) == dims else None


def _convolve(
    x: Tensor,
    weight: SealedWeight,
    bias: Tensor | None,
    own: ConvGeometry,
    padding: Sequence[tuple[int, int]],
) -> Tensor:
    """The convolution under `padding`, which a subclass or `output_size=` may have changed.

    The evaluator knows the layer's own padding only. Zeros are added here until the outputs that
    are wanted lie among those that it gives, and the others are cut away.
    """
    layer = weight.layers[0]
    if tuple(padding) == own.padding:
        return _call(layer, weight, x, bias)
    lengths = dataclasses.replace(own, padding=tuple(padding)).output_shape(tuple(x.shape))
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
    return _call(layer, weight, F.pad(x, zeros), bias)[tuple(window)].contiguous()


def _conv(
    dims: int,
    input: Tensor,
    weight: SealedWeight,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    if (own := _geometry(weight, dims, False, stride, dilation, groups)) is None:
        return NotImplemented
    if padding == "same":
        spans = [d * (k - 1) for d, k in zip(own.dilation, own.kernel_size, strict=True)]
        return _convolve(input, weight, bias, own, [(s // 2, s - s // 2) for s in spans])
    if isinstance(padding, str) and padding != "valid":
        return NotImplemented
    sizes = _per_axis(0 if isinstance(padding, str) else padding, dims)
    return _convolve(input, weight, bias, own, [(size, size) for size in sizes])


def _conv_transpose(
    dims: int,
    input: Tensor,
    weight: SealedWeight,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    if (own := _geometry(weight, dims, True, stride, dilation, groups)) is None:
        return NotImplemented
    sizes = zip(_per_axis(padding, dims), _per_axis(output_padding, dims), strict=True)
    return _convolve(input, weight, bias, own, [(size, size - extra) for size, extra in sizes])


for _dims in (1, 2, 3):
    HANDLERS[getattr(F, f"conv{_dims}d")] = functools.partial(_conv, _dims)
    HANDLERS[getattr(F, f"conv_transpose{_dims}d")] = functools.partial(_conv_transpose, _dims)
