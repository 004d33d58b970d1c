"""Finds the tensors of a client half that hold an encrypted layer's weights, tied or copied."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from .._bundle.folder import WholeLayer
from .._plan.geometry import Array
from .._plan.matrix import row_blocks
from .._plan.quantize import balanced

_HALF_A_STEP = 0.501


def find_exposed(
    weights: Iterable[Sequence[WholeLayer]], tensors: Iterable[tuple[str, Array]]
) -> dict[str, str]:
    """For each layer that has one, the name of a float tensor that rounds to its integers.

    Values are compared because conversion and most exporters undo ties. Each of `weights` lists
    the layers that one weight holds, one below another.
    """
    by_size = defaultdict(list)
    for layers in weights:
        by_size[sum(math.prod(layer.geometry.weight_shape) for layer in layers)].append(layers)
    exposed: dict[str, str] = {}
    for name, array in tensors:
        for layers in by_size.get(array.size, ()):
            for form in (array, array.swapaxes(-1, -2)) if array.ndim > 1 else (array,):
                if all(map(_rounds_to, form.reshape(len(layers), -1), layers)):
                    exposed = {layer.name: name for layer in layers} | exposed
    return exposed


def _rounds_to(values: Array, layer: WholeLayer) -> bool:
    geometry, kernel = layer.geometry, layer.kernel
    weight = balanced(geometry, values.reshape(geometry.weight_shape), layer.extras.get("balance"))
    rows = geometry.by_output(weight)
    integers = layer.weight_limbs.join(kernel.geometry.by_output(kernel.weights))
    blocks = (slice(1), *row_blocks(*rows.shape))  # most differ in the first row
    with np.errstate(all="ignore"):
        return kernel.gain > 0 and all(
            np.abs(rows[block] / layer.scale[block, None] - integers[block]).max() <= _HALF_A_STEP
            for block in blocks
        )
