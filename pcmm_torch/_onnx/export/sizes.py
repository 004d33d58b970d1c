"""Makes constants of weights that borrow only a fixed size, or a type, from a computed value.

A traced model asks for such a size at run time: attention cuts its packed projections by it.
"""

from collections.abc import Iterator

import numpy as np
from onnx import helper, numpy_helper

from ..graphs import all_nodes, attributes, needed, pruned, reads, writes
from .constants import Array, Constants
from .reading import Source, infer_types

_CUTTING = ("Reshape", "Slice", "Split", "SplitToSequence")
_PICKING = ("Gather", "Slice")
_UNKNOWN = -1


def fold_sizes(source: Source) -> None:
    """Other sizes stay, so that results rest on shape inference only where they must."""
    for node in all_nodes(source.nodes):
        casts = node.op_type == "CastLike" and len(node.input) == 2
        if casts and (kind := source.element_type(node.input[1])):
            node.op_type = "Cast"
            node.attribute.append(helper.make_attribute("to", kind))
            del node.input[1]
    while sizes := dict(_fixed_sizes(source, Constants(source))):
        for node in all_nodes(source.nodes):
            if node.output and node.output[0] in sizes:
                value = numpy_helper.from_array(sizes[node.output[0]])
                node.CopyFrom(helper.make_node("Constant", [], node.output, node.name, value=value))
        source.nodes, _ = pruned(source.nodes, [value.name for value in source.outputs])
        source.types = infer_types(source)


def _fixed_sizes(source: Source, constants: Constants) -> Iterator[tuple[str, Array]]:
    nodes = list(all_nodes(source.nodes))
    cuts = [n for n in nodes if n.op_type in _CUTTING and n.input and n.input[0] in constants]
    askers = [n for n in nodes if n.op_type == "Shape" and n.input and len(writes(n)) == 1]
    shapes = {node.output[0]: node for node in askers if node.output[0] not in constants}
    arguments = [name for node in cuts for name in reads(node) if name not in constants]
    steps, used = needed(nodes, arguments, shapes)
    known: dict[str, Array] = {}
    for name in used & shapes.keys():
        options, sizes = attributes(shapes[name]), source.shape(shapes[name].input[0])
        if sizes is not None:
            asked = sizes[options.get("start") : options.get("end")]
            known[name] = np.array([size or _UNKNOWN for size in asked], np.int64)
            if _UNKNOWN not in known[name]:
                yield name, known[name]
    for node in steps:
        if node.op_type in _PICKING and node.input and len(writes(node)) == 1:
            shape, *others = reads(node)
            if shape in known and all(name in constants for name in others):
                picked = constants.evaluate(node.output[0], [node], {shape: known[shape]})
                if _UNKNOWN not in picked:
                    yield node.output[0], picked
