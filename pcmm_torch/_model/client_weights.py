"""Which of a model's weights the client has: tied or copied ones, and their share of all."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from .._client.layers import Layer
from .._plan.geometry import Array
from .._plan.matrix import row_blocks
from .._plan.quantize import balanced
from .draft import RoundedModel

_HALF_A_STEP = 0.501
_NOT_WEIGHTS = ("bool", "int32", "int64")  # masks, positions and counters


def count_by_module(tensors: Iterable[tuple[str, str, Sequence[int]]]) -> dict[str, int]:
    """The count of weights in each module, from each tensor's name, dtype and shape."""
    counts: Counter[str] = Counter()
    for name, dtype, shape in tensors:
        if dtype not in _NOT_WEIGHTS:
            counts[name.rpartition(".")[0] or name] += math.prod(shape)
    return dict(+counts)


def held_share(model: RoundedModel) -> float | None:
    """The client's part of all the weights. Tied ones count once."""
    if model.held is None:
        return None
    sizes = {_plan_of(layer): math.prod(layer.geometry.weight_shape) for layer in model.layers}
    exposed = {_plan_of(layer) for layer in model.layers if layer.name in model.exposed}
    secret = sum(size for plan, size in sizes.items() if plan not in exposed)
    count = sum(model.held.values())
    return count / max(count + secret, 1)


def _plan_of(layer: Layer) -> object:
    """What tied layers have in common."""
    if layer.kernel is not None:
        return layer.kernel.matrix
    return layer if layer.facts is None else layer.facts.plan


def find_exposed(
    weights: Iterable[Sequence[Layer]], tensors: Iterable[tuple[str, Array]]
) -> dict[str, str]:
    """For each layer that has one, the name of a float tensor of the client's with its weights.

    Values are compared because conversion and most exporters undo ties. Each of `weights` lists
    the layers that one weight holds, one below another.
    """
    exposed: dict[str, str] = {}
    by_size = defaultdict(list)
    for layers in weights:
        exposed |= {layer.name: layer.exposed_as for layer in layers if layer.exposed_as}
        if all(layer.kernel is not None for layer in layers):
            by_size[sum(math.prod(layer.geometry.weight_shape) for layer in layers)].append(layers)
    for name, array in tensors:
        for layers in by_size.get(array.size, ()):
            for form in (array, array.swapaxes(-1, -2)) if array.ndim > 1 else (array,):
                if all(map(_rounds_to, form.reshape(len(layers), -1), layers)):
                    exposed = {layer.name: name for layer in layers} | exposed
    return exposed


def _rounds_to(values: Array, layer: Layer) -> bool:
    """To 8 bits at most, so that a copy in half precision is found too."""
    geometry, kernel = layer.geometry, layer.kernel
    assert kernel is not None
    weight = balanced(geometry, values.reshape(geometry.weight_shape), layer.balance)
    rows = geometry.by_output(weight)
    integers = layer.weight_limbs.join(kernel.geometry.by_output(kernel.weights))
    tolerance = _HALF_A_STEP * 2 ** max(layer.weight_bits - 8, 0)
    blocks = (slice(1), *row_blocks(*rows.shape))  # most differ in the first row
    with np.errstate(all="ignore"):
        return kernel.gain > 0 and all(
            np.abs(rows[block] / layer.scale[block, None] - integers[block]).max() <= tolerance
            for block in blocks
        )
