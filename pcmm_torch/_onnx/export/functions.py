"""Inlines a model's own functions."""

from collections.abc import Iterable

import onnx
from onnx import FunctionProto, ModelProto, NodeProto, inliner

from ..._errors import UnsupportedError
from ..._io.limits import LimitError
from ..graphs import all_nodes
from ..runtime import reason
from .growth import check_growth

_Key = tuple[str, str, str]
_DEEPEST = 100


def inlined(model: ModelProto) -> ModelProto:
    if not model.functions:
        return model
    known = {opset.domain for opset in model.opset_import}
    theirs = {o.domain: o for function in model.functions for o in function.opset_import}
    model.opset_import.extend(opset for domain, opset in theirs.items() if domain not in known)
    try:
        _Defaults(model).fill(model.graph.node, 0)
        return inliner.inline_local_functions(model, convert_version=True)
    except LimitError:
        raise
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise UnsupportedError(
            f"the model's functions cannot be inlined: {reason(error)}"
        ) from None


class _Defaults:
    """Writes each function's default attributes into its calls, since onnx's inliner drops them.

    A function may pass on an attribute that it was not given, and then the default of the one that
    it calls applies. So it gets a copy for each set of attributes with which it is called.
    """

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._copies: dict[tuple[_Key, frozenset[str]], tuple[str, int]] = {}
        self._stored = model.ByteSize()

    def fill(self, nodes: Iterable[NodeProto], depth: int) -> int:
        """Returns the bytes that inlining will add to `nodes`."""
        if depth > _DEEPEST:
            raise ValueError("they call each other without end")
        added = 0
        for node in all_nodes(nodes):
            if function := self._functions.get(key := (node.domain, node.op_type, node.overload)):
                given = {item.name for item in node.attribute}
                node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
                form = key, frozenset(item.name for item in node.attribute)
                if form not in self._copies:
                    self._copies[form] = self._copy(function, form[1], depth)
                node.overload, size = self._copies[form]
                added += size
        check_growth(added - self._stored, "inlining its functions")
        return added

    def _copy(self, function: FunctionProto, given: frozenset[str], depth: int) -> tuple[str, int]:
        """Its overload, and its bytes once the functions that it calls are inlined."""
        copy = self._model.functions.add()
        copy.CopyFrom(function)
        copy.overload = f"pcmm/{len(self._model.functions)}"
        for node in all_nodes(copy.node):
            for index in reversed(range(len(node.attribute))):
                if node.attribute[index].ref_attr_name not in ("", *given):
                    del node.attribute[index]
        return copy.overload, function.ByteSize() + self.fill(copy.node, depth + 1)
