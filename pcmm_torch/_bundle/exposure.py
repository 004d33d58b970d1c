"""Finds the tensors of a client half that hold an encrypted layer's weights, tied or copied."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .._client.layer import ClientLayer
from .._plan.matrix import row_blocks

_HALF_A_STEP = 0.501


def find_exposed(
    weights: Iterable[Sequence[ClientLayer]], tensors: Iterable[tuple[str, Tensor]]
) -> dict[str, str]:
    """For each layer that has one, the name of a tensor that rounds to its integers.

    Values are compared because conversion and most exporters undo ties. Each of `weights` lists
    the layers that one weight holds, one below another.
    """
    by_size = defaultdict(list)
    for layers in weights:
        by_size[sum(math.prod(layer.geometry.weight_shape) for layer in layers)].append(layers)
    exposed: dict[str, str] = {}
    for name, tensor in tensors:
        for layers in by_size.get(tensor.numel(), ()) if tensor.is_floating_point() else ():
            for form in _layouts(tensor.detach().cpu().to_dense()):
                if all(map(_rounds_to, form.reshape(len(layers), -1), layers)):
                    exposed = {layer.name: name for layer in layers} | exposed
    return exposed


def _layouts(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor
    if tensor.dim() > 1:
        yield tensor.mT


def _rounds_to(values: Tensor, layer: ClientLayer) -> bool:
    geometry, kernel = layer.geometry, layer.link.kernels[layer.name]
    rows = geometry.by_output(values.reshape(geometry.weight_shape))
    integers = geometry.by_output(kernel.weights)
    return kernel.gain > 0 and all(
        torch.dist(rows[block].double() / layer.scale[block, None], integers[block], math.inf)
        <= _HALF_A_STEP
        for block in (
            slice(1),
            *row_blocks(len(rows), rows.shape[1]),
        )  # most differ in the first row
    )
