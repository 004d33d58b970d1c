"""The values of a graph that no input changes, which onnxruntime works out when they are needed.

A few bytes can describe a constant of any size or cost, so each node is sized before it is run.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference
from onnxruntime import OrtValue

from ..._errors import FormatError, PcmmError, UnsupportedError
from ..._io.limits import check_limit
from ..graphs import (
    MULTIPLYING,
    all_nodes,
    attributes,
    constant_names,
    in_order,
    named,
    needed,
    operator_of,
    pruned,
    reads,
    writes,
)
from ..growth import check_growth, within_limits
from ..run.stages import FORMULAS
from ..runtime import MOST_AXES, make_model, open_session, parse_type, reason, to_array, untyped
from .reading import SHAPE_ENTRIES, FlatModel, infer_types

Array = NDArray[Any]

# Operators whose result holds values of their first input only. The others say how.
_FIRST_INPUT_ONLY = {
    *("CastLike", "DequantizeLinear", "Expand", "Gather", "Pad", "QuantizeLinear", "Reshape"),
    *("Slice", "Split", "SplitToSequence", "Squeeze", "Tile", "Unsqueeze"),
}
# Those whose shapes onnx may be unable to infer, and whose results are no larger than their inputs.
_NO_LARGER = {
    *("Compress", "ConcatFromSequence", "DequantizeLinear", "Identity", "QuantizeLinear"),
    *("SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"),
    *("Split", "SplitToSequence", "Unique"),
}
_WINDOWED = ("Col2Im", "LRN", "RoiAlign", "TfIdfVectorizer")  # as pooling is
_STEPS = 16  # the copies of its stored values that a constant may make on its way
_SHAPE_TYPES = ("tensor(int64)", "tensor(int32)", "tensor(float)", "tensor(double)")

# What computing constants may take. Beyond that, each product counts towards `max_elements`.
_PRODUCTS_A_VALUE = 8192  # for each that is stored, as in a product of two matrices of that side
_RUNS_A_NODE = 4  # since a constant is worked out anew for each use
_PRODUCTS_A_RUN = 2**18  # what it costs to open a session

_CUTTING = ("Reshape", "Slice", "Split", "SplitToSequence")
_PICKING = ("Gather", "Slice")
_UNKNOWN = -1


class Constants:
    def __init__(self, source: FlatModel) -> None:
        self._source, nodes = source, list(all_nodes(source.nodes))
        self._names = constant_names(nodes, source.initializers)
        self._nodes = list(filter(self.makes, nodes))
        self._stored = sum(math.prod(tensor.dims) for tensor in source.initializers.values())
        self._grown: dict[str, int] = {}  # by constant, its values beyond the stored ones behind it
        self._spare_runs = _RUNS_A_NODE * len(nodes)
        self._spare_products = _PRODUCTS_A_VALUE * self._stored
        self.producers = {name: node for node in nodes for name in writes(node)}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def makes(self, node: NodeProto) -> bool:
        """Whether all of the node's outputs are constants."""
        return self._names.issuperset(writes(node))

    def __getitem__(self, name: str) -> Array:
        if name in self._source.initializers:
            return to_array(self._source.initializers[name])
        return self.evaluate(name)

    def smaller_than(self, size: int, name: str) -> Array | None:
        """The constant, if it is a tensor with fewer than `size` values."""
        value = self._value(name, (), {})
        return _as_array(value, name) if value.is_tensor() and _size(value) < size else None

    def evaluate(
        self,
        name: str,
        extra: Sequence[NodeProto] = (),
        arrays: Mapping[str, Array] | None = None,
    ) -> Array:
        """A value, where `extra` nodes and `arrays` replace whatever defines the same names."""
        return _as_array(self._value(name, extra, arrays or {}), name)

    def make_room(self, size: int, subject: str) -> None:
        """Allow for `size` values that the model does not store, or refuse them."""
        self._check(size, subject)
        self._grown[subject] = size

    def _check(self, size: int, subject: str) -> None:
        others = sum(self._grown.values()) - self._grown.get(subject, 0)
        check_growth(others + size - _STEPS * self._stored, subject)

    def _spend(self, products: int, subject: str) -> None:
        """Count one run of a node, which multiplies or compares that often."""
        self._spare_runs -= 1
        self._spare_products -= products
        runs, products = max(-self._spare_runs, 0), max(-self._spare_products, 0)
        check_limit(
            "max_elements",
            runs * _PRODUCTS_A_RUN + products,
            f"computing {subject} would take far more work than a model of this size needs",
            "Export the model with its constants folded",
        )

    def _value(
        self, name: str, extra: Sequence[NodeProto], arrays: Mapping[str, Array]
    ) -> OrtValue:
        subject = f"the constant {named(name)}"
        tensors = {n: numpy_helper.from_array(array, n) for n, array in arrays.items()}
        replaced = {*tensors, *(output for node in extra for output in writes(node))}
        own, used = needed(self._nodes, [name, *(n for e in extra for n in reads(e))], replaced)
        stored = self._source.initializers
        tensors |= {n: stored[n] for n in used - replaced if n in stored}
        sizes = {n: math.prod(tensor.dims) for n, tensor in tensors.items()}
        behind, made = sum(sizes.values()), 0
        values: dict[str, OrtValue] = {}
        for node in in_order([*own, *extra], tensors, lambda node: (reads(node), writes(node))):
            try:
                new, products = self._sized(node, tensors, values, sizes)
                sizes |= new
                self._check(made := made + _largest_total(node, new), subject)
                self._spend(products, subject)
                values |= self._run(node, tensors, values)
            except (PcmmError, MemoryError):
                raise
            except Exception as error:  # onnxruntime's have no base class of their own
                raise FormatError(f"{subject} cannot be computed: {reason(error)}") from None
            for output in filter(lambda output: values[output].is_tensor(), writes(node)):
                sizes[output] = _size(values[output])
                if sizes[output] <= SHAPE_ENTRIES and values[output].data_type() in _SHAPE_TYPES:
                    tensors[output] = numpy_helper.from_array(values[output].numpy(), output)
        self._grown[subject] = max(sizes[name] - behind, 0)
        return values[name]

    def _model(
        self, node: NodeProto, tensors: Mapping[str, TensorProto], values: Mapping[str, OrtValue]
    ) -> ModelProto:
        """The node alone, with `tensors` as initializers and its other `values` as inputs."""
        names = list(dict.fromkeys(reads(node)))
        inputs = [_declared(name, values[name]) for name in names if name not in tensors]
        stored = (tensors[name] for name in names if name in tensors)
        return make_model(self._source.opsets, [node], inputs, untyped(writes(node)), stored)

    def _sized(
        self,
        node: NodeProto,
        tensors: Mapping[str, TensorProto],
        values: Mapping[str, OrtValue],
        sizes: Mapping[str, int],
    ) -> tuple[dict[str, int], int]:
        """Upper limits of the values in each output, and of the products that they take."""
        total = sum(sizes[name] for name in reads(node))
        if node.op_type in _NO_LARGER:
            return dict.fromkeys(writes(node), total), 0
        if node.op_type in ("NonZero", "SequenceLength"):
            return dict.fromkeys(writes(node), max(total, 1) * SHAPE_ENTRIES), 0
        large = {n for n in reads(node) if n in tensors and sizes[n] > SHAPE_ENTRIES}
        bare = {
            n: TensorProto(name=n, data_type=tensors[n].data_type, dims=tensors[n].dims)
            for n in large
        }
        model = self._model(node, {**tensors, **bare}, values)
        shapes = {}
        for output in within_limits(_inferred, model).graph.output:
            tensor = output.type.tensor_type
            axes = tensor.shape.dim
            known = tensor.HasField("shape") and all(axis.HasField("dim_value") for axis in axes)
            if not known or len(axes) > MOST_AXES or tensor.elem_type == TensorProto.STRING:
                raise UnsupportedError(
                    f"weights come from the {named(node.op_type)} node {named(node.name)}, whose "
                    "size cannot be known before it is run. Export the model with its constants "
                    "folded, or name the layer in exclude=."
                )
            shapes[output.name] = [abs(size.dim_value) for size in axes]
        found = {name: math.prod(shape) for name, shape in shapes.items()}
        for name in reads(node):
            if name in tensors:
                shapes[name] = list(tensors[name].dims)
            elif values[name].is_tensor():
                shapes[name] = values[name].shape()
        return found, _products(node, shapes)

    def _run(
        self, node: NodeProto, tensors: Mapping[str, TensorProto], values: Mapping[str, OrtValue]
    ) -> dict[str, OrtValue]:
        feeds = {name: values[name] for name in reads(node) if name not in tensors}
        session = within_limits(open_session, self._model(node, tensors, values))
        return dict(zip(writes(node), session.run_with_ort_values(None, feeds), strict=True))

    def sources(self, name: str) -> list[TensorProto]:
        """The stored tensors whose values reach a constant. Scalars count if there is no other."""
        found, seen, pending = [], {name}, [name]
        while pending:
            if (name := pending.pop()) in self._source.initializers:
                found.append(self._source.initializers[name])
            elif (node := self.producers[name]).op_type not in ("Shape", "Size", "ConstantOfShape"):
                inputs = node.input[:1] if node.op_type in _FIRST_INPUT_ONLY else reads(node)
                pending += [new for new in dict.fromkeys(inputs) if new not in seen]
                seen.update(inputs)
        return [tensor for tensor in found if math.prod(tensor.dims) > 1] or found


def _inferred(model: ModelProto) -> ModelProto:
    return shape_inference.infer_shapes(model, strict_mode=True)


def _products(node: NodeProto, shapes: Mapping[str, Sequence[int]]) -> int:
    """An upper limit, for a node whose work may be more than that of reading and writing."""
    operator = operator_of(node)
    if operator not in MULTIPLYING and "Pool" not in operator and operator not in _WINDOWED:
        return 0
    inputs, output = [shapes.get(name, []) for name in node.input], shapes[writes(node)[0]]
    if formula := FORMULAS.get(operator):
        count = formula(attributes(node), inputs, output)
        return math.prod(map(math.prod, inputs)) if count is None else count
    return sum(map(math.prod, inputs)) * math.prod(output)


def _largest_total(node: NodeProto, sizes: Mapping[str, int]) -> int:
    """The parts of a split are together as large as its input."""
    return max(sizes.values()) if node.op_type == "Split" else sum(sizes.values())


def _size(value: OrtValue) -> int:
    return math.prod(value.shape())


def _declared(name: str, value: OrtValue) -> onnx.ValueInfoProto:
    if value.is_tensor():
        return helper.make_tensor_value_info(name, value.element_type(), value.shape())
    return helper.make_value_info(name, parse_type(value.data_type()))


def _as_array(value: OrtValue, name: str) -> Array:
    try:
        return np.asarray(value.numpy())
    except Exception as error:
        raise FormatError(f"the constant {named(name)} cannot be read: {reason(error)}") from None


def fold_sizes(source: FlatModel) -> None:
    """Make constants of the fixed sizes by which stored weights are cut.

    A traced model asks for such a size at run time, as attention does to cut its packed
    projections. Other sizes stay, so that results rest on shape inference only where they must.
    """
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


def _fixed_sizes(source: FlatModel, constants: Constants) -> Iterator[tuple[str, Array]]:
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
