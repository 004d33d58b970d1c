"""The values of a graph that no input changes, which onnxruntime works out when they are needed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, numpy_helper

from ..._errors import FormatError
from ..graphs import constant_names, named, needed, reads, writes
from ..protos import to_array
from ..runtime import make_model, open_session, reason, untyped
from .reading import Source

Array = NDArray[Any]

# Operators whose result holds values of their first input only. The others say how.
_FIRST_INPUT_ONLY = {
    *("CastLike", "DequantizeLinear", "Expand", "Gather", "Pad", "QuantizeLinear", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Unsqueeze"),
}


class Constants:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._names = constant_names(source.nodes, source.initializers)
        self._nodes = [node for node in source.nodes if self._names.issuperset(writes(node))]
        self.producers = {name: node for node in source.nodes for name in writes(node)}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Array:
        if name in self._source.initializers:
            return to_array(self._source.initializers[name])
        return self.evaluate(name)

    def evaluate(
        self,
        name: str,
        extra: Sequence[NodeProto] = (),
        arrays: Mapping[str, Array] | None = None,
    ) -> Array:
        """A value, where `extra` nodes and `arrays` replace whatever defines the same names."""
        tensors = {n: numpy_helper.from_array(array, n) for n, array in (arrays or {}).items()}
        replaced = {*tensors, *(output for node in extra for output in writes(node))}
        own, used = needed(self._nodes, [name, *(n for e in extra for n in reads(e))], replaced)
        stored = self._source.initializers
        tensors |= {n: stored[n] for n in used - replaced if n in stored}
        model = make_model(
            self._source.opsets, [*own, *extra], [], untyped([name]), tensors.values()
        )
        session = open_session(model)
        try:
            value: Array = session.run(None, {})[0]
        except MemoryError:
            raise
        except Exception as error:
            raise FormatError(
                f"the constant {named(name)} cannot be computed: {reason(error)}"
            ) from None
        return value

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
