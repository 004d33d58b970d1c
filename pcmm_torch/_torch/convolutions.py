"""torch's convolutions, for when the weight is sealed."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._client.layers import Layer
from .._plan.geometry import ConvGeometry, Geometry
from .contraction import contract
from .sealed import PRODUCTS, SealedWeight, convolve, handles, has_sealed
from .views import unrepeated

Sizes = int | Sequence[int]


def _per_axis(sizes: Sizes, dims: int) -> tuple[int, ...]:
    sizes = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return sizes * dims if len(sizes) == 1 else sizes


def differs_in_padding_at_most(own: Geometry, asked: ConvGeometry) -> bool:
    return isinstance(own, ConvGeometry) and vars(own) | {"padding": asked.padding} == vars(asked)


def block_of(weight: SealedWeight) -> int | None:
    """Which block of its source a view is, if the source is cut into blocks of its size."""
    if weight.places is None:
        return 0
    if len(weight.sources) > 1 or weight.factor is not None or not (size := weight.numel()):
        return None
    places = functools.reduce(torch.add, weight.places).flatten()
    block, rest = divmod(int(places[0]), size)
    in_order = torch.equal(places, torch.arange(size, device="cpu") + block * size)
    return block if in_order and not rest and not weight.source.numel() % size else None


def _layer_for(weight: SealedWeight, asked: ConvGeometry) -> Layer | None:
    for form, layers in weight.source.layers.items():
        if form.is_in_order and differs_in_padding_at_most(form.geometry, asked):
            return None if (block := block_of(weight)) is None else layers[block]
    return None


@handles("convolution", table=PRODUCTS)
def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    if not isinstance(weight, SealedWeight) or has_sealed(input, bias):
        return NotImplemented
    first, second, *kernel = weight.shape
    dims = len(kernel)
    dilation = _per_axis(dilation, dims)
    if padding == "same":
        spans = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
        pairs = tuple((span // 2, span - span // 2) for span in spans)
    elif isinstance(padding, str) and padding != "valid":
        return NotImplemented
    else:
        sizes = _per_axis(0 if isinstance(padding, str) else padding, dims)
        extras = _per_axis(output_padding, dims)
        pairs = tuple((size, size - extra) for size, extra in zip(sizes, extras, strict=True))
    inputs, outputs = (first, second * groups) if transposed else (second * groups, first)
    strides = _per_axis(stride, dims)
    asked = _geometry(
        inputs,
        outputs,
        tuple(kernel),
        strides,
        pairs,
        dilation,
        groups,
        transposed=bool(transposed),
    )
    if weight.factor is not None and not transposed:
        factor = unrepeated(weight.factor)
        if factor.numel() == len(factor):  # one for each output, as when a norm is folded in
            options = (stride, padding, dilation, False, 0, groups)
            y = _convolution(input, weight._altered(factor=None), None, *options)
            if y is NotImplemented:
                return y
            y = y * factor.reshape(-1, *[1] * dims)
            return y if bias is None else y + bias.reshape(asked.channel_shape)
    return convolution(weight, input, bias, asked)


@functools.singledispatch
def convolution(weight: SealedWeight, x: Tensor, bias: Tensor | None, asked: ConvGeometry) -> Any:
    if (layer := _layer_for(weight, asked)) is not None:
        return convolve(layer, weight, x, bias, asked.padding)
    return NotImplemented if asked.transposed else _by_patches(x, weight, bias, asked)


@functools.lru_cache(maxsize=1024)
def _geometry(*fields: Any, transposed: bool) -> ConvGeometry:
    return dataclasses.replace(ConvGeometry(*fields), transposed=transposed)


def by_group(weight: SealedWeight, geometry: ConvGeometry) -> Any:
    """A convolution's weight with an axis for its groups, for `contract`."""
    return weight.unflatten(0, (geometry.groups, -1))


def _by_patches(x: Tensor, weight: SealedWeight, bias: Tensor | None, asked: ConvGeometry) -> Any:
    """For a view that is no layer as it stands. Each patch is sent as a sample of its own."""
    shape, dims = asked.output_shape(tuple(x.shape)), asked.dims
    x = F.pad(x, [size for pair in asked.padding[::-1] for size in pair])
    x = x.reshape(-1, asked.groups, weight.shape[1], *x.shape[-dims:])
    for axis, (size, stride, step) in enumerate(
        zip(asked.kernel_size, asked.stride, asked.dilation, strict=True)
    ):
        x = x.unfold(3 + axis, step * (size - 1) + 1, stride)[..., ::step]
    patches = x.movedim((1, 2), (0, 2 + dims))
    y = contract(by_group(weight, asked), patches, batch=1, summed=dims + 1)
    if y is NotImplemented:
        return y
    y = y.movedim((0, -1), (1, 2)).reshape(shape)
    return y if bias is None else y + bias.reshape(asked.channel_shape)


@handles("conv1d", "conv2d", "conv3d", table=PRODUCTS)
def _conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    return _convolution(input, weight, bias, stride, padding, dilation, False, 0, groups)


@handles("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", table=PRODUCTS)
def _conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    return _convolution(
        input, weight, bias, stride, padding, dilation, True, output_padding, groups
    )
