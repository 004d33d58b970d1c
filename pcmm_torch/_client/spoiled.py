"""The outputs that a NaN or an infinity in the input reaches."""

import dataclasses

import numpy as np

from .._plan.clear import float_product
from .._plan.geometry import Array, ConvGeometry, Geometry


def outputs_reached(geometry: Geometry, marked: Array) -> Array:
    """A mask of the output for a batch: whether each value depends on a `marked` input."""
    if not isinstance(geometry, ConvGeometry):
        return np.broadcast_to(marked.any(1, keepdims=True), geometry.output_shape(marked.shape))
    groups = geometry.groups
    by_group = marked.reshape(len(marked), groups, -1, *marked.shape[2:]).any(2)
    slim = dataclasses.replace(geometry, in_channels=groups, out_channels=groups)
    reached = float_product(slim, np.asarray(by_group, float), np.ones(slim.weight_shape)) > 0
    return reached.repeat(geometry.out_channels // groups, 1)
