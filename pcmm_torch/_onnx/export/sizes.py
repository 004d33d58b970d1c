"""Makes constants of weights that are sliced or reshaped by a fixed size of a computed value.

A traced model asks for such a size at run time: attention cuts its packed projections by it.
"""

from collections.abc import Iterator

import numpy as np
from onnx import numpy_helper

from ..graphs import attributes, needed, reads, writes
from .constants import Array, Constants
from .reading import Source, infer_types

_CUTTING = ("Reshape", "Slice", "Split")
_PICKING = ("Gather", "Slice")
_UNKNOWN = -1


def fold_sizes(source: Source) -> None:
    """Other sizes stay, so that results rest on shape inference only where they must."""
    while sizes := dict(_fixed_sizes(source, Constants(source))):
        source.initializers |= {n: numpy_helper.from_array(size, n) for n, size in sizes.items()}
        source.nodes, _ = needed(source.nodes, [value.name for value in source.outputs], sizes)
        source.types = infer_types(source)


def _fixed_sizes(source: Source, constants: Constants) -> Iterator[tuple[str, Array]]:
    cuts = [
        n for n in source.nodes if n.op_type in _CUTTING and n.input and n.input[0] in constants
    ]
    askers = (node for node in source.nodes if node.op_type == "Shape" and node.input)
    shapes = {name: node for node in askers for name in writes(node) if name not in constants}
    arguments = [name for node in cuts for name in reads(node) if name not in constants]
    for node in needed(source.nodes, arguments, shapes)[0]:
        if node.op_type not in _PICKING or not node.input or len(writes(node)) != 1:
            continue
        shape, *others = reads(node)
        if (asker := shapes.get(shape)) and all(name in constants for name in others):
            options, sizes = attributes(asker), source.shape(asker.input[0])
            if sizes is not None:
                asked = sizes[options.get("start") : options.get("end")]
                given = {shape: np.array([size or _UNKNOWN for size in asked], np.int64)}
                picked = constants.evaluate(node.output[0], [node], given)
                if _UNKNOWN not in picked:
                    yield node.output[0], picked
