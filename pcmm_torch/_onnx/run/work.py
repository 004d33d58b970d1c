"""Tells `summary` of the multiply-accumulates that one session does in the clear."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from onnx import NodeProto, helper

from ..._client.product import Rehearsal
from ..graphs import MICROSOFT, all_nodes, attributes
from ..operators import MULTIPLYING, operator_of
from .held import is_finisher

Shape = Sequence[int]
Formula = Callable[[Mapping[str, Any], Sequence[Shape], Shape], int | None]
"""From a node's attributes, and the shapes of its inputs and of its first output."""


def _matmul(options: Mapping[str, Any], inputs: Sequence[Shape], y: Shape) -> int | None:
    if options.get("transBatchA"):
        return None
    return math.prod(y) * inputs[0][-2 if options.get("transA") and len(inputs[0]) > 1 else -1]


def _convolution(filters: int) -> Formula:
    return lambda _, inputs, y: math.prod(y) * math.prod(inputs[filters][1:])


def _einsum(options: Mapping[str, Any], inputs: Sequence[Shape], y: Shape) -> int | None:
    """Each output sums over the letters that the two operands share and the result lacks."""
    if len(inputs) != 2:
        return 0 if len(inputs) < 2 else None  # which depends on the order of contraction
    terms, arrow, result = options["equation"].replace(" ", "").partition("->")
    first, second = map(_letter_sizes, terms.split(","), inputs)
    summed = first.keys() & second.keys() - set(result if arrow else "")
    return math.prod(y) * math.prod(max(first[letter], second[letter]) for letter in summed)


def _letter_sizes(term: str, shape: Shape) -> dict[str, int]:
    head, _, tail = term.partition("...")
    return dict(zip(head, shape, strict=False)) | dict(zip(tail[::-1], shape[::-1], strict=False))


def _attention(_: Mapping[str, Any], inputs: Sequence[Shape], y: Shape) -> int:
    past = inputs[4][-2] if len(inputs) > 4 and inputs[4] else 0
    return (math.prod(inputs[0]) + math.prod(y)) * (inputs[1][-2] + past)


_OWN_PRODUCTS = "DynamicQuantizeMatMul FusedGemm FusedMatMul MatMulBnb4 MatMulInteger16 QGemm"
_OWN_PRODUCTS += " MatMulIntegerToFloat MatMulNBits TransposeMatMul"
_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"), _matmul),
    **{f"{MICROSOFT}.{name}": _matmul for name in _OWN_PRODUCTS.split()},
    **dict.fromkeys(("Conv", "ConvInteger", f"{MICROSOFT}.FusedConv"), _convolution(1)),
    **dict.fromkeys(("QLinearConv", f"{MICROSOFT}.QLinearConv"), _convolution(3)),
    "ConvTranspose": lambda _, inputs, y: math.prod(inputs[0]) * math.prod(inputs[1][1:]),
    "Einsum": _einsum,
    "Attention": _attention,
}


class Work:
    """The session must have the nodes `probes`, whose outputs are the shapes in its products."""

    def __init__(self, nodes: Sequence[NodeProto], taken: Container[str]) -> None:
        self._products: list[tuple[str, Formula, dict[str, Any], list[str]]] = []
        self._unknown: list[str] = []
        self._shapes: dict[str, str] = {}  # the output that holds each value's shape
        for node in nodes:
            if (formula := _FORMULAS.get(operator_of(node))) and node.output:
                values = [*node.input, node.output[0]]
                self._products.append((node.op_type, formula, attributes(node), values))
                for value in filter(None, values):
                    name = f"shape/{len(self._shapes)}"
                    while name in taken:
                        name += "_"
                    self._shapes.setdefault(value, name)
            elif not is_finisher(node) and any(
                operator_of(inner) in MULTIPLYING for inner in all_nodes([node])
            ):
                self._unknown.append(node.op_type)

    def probes(self) -> list[NodeProto]:
        return [helper.make_node("Shape", [value], [name]) for value, name in self._shapes.items()]

    def outputs(self) -> list[str]:
        return list(self._shapes.values())

    def report(self, observer: Rehearsal, results: Sequence[Any]) -> None:
        """`results` are those of `outputs` in one run."""
        shapes = {value: size.tolist() for value, size in zip(self._shapes, results, strict=True)}
        for kind in self._unknown:
            observer.count_unknown(kind)
        for kind, formula, options, values in self._products:
            *inputs, y = (shapes.get(value, []) for value in values)
            if (macs := formula(options, inputs, y)) is None:
                observer.count_unknown(kind)
            else:
                observer.count_plain(macs)
