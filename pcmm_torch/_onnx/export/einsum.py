"""Replaces an `Einsum` with a constant by a matrix product, and by what is left of the equation."""

import dataclasses
import math
import re
import string
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from ..graphs import attributes, named
from .builder import Activation, Builder, Obstacle, Weights, read_weights
from .constants import Array
from .products import cast_back, check_stored, element_type, float_product, matmul

OPERATORS = ("Einsum",)

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_REST = "..."


class _Plan(NamedTuple):
    """The constants, as one, meet the variable `first`. Operands go by their positions.

    `terms` and the shapes in `constants` lack the axes of size 1 along which a constant broadcasts.
    The last fields are letters: the variable's alone, those of both that stay, those of both that
    are summed, and the constants' alone.
    """

    terms: list[str]
    result: str
    sizes: dict[str, int]
    constants: dict[int, list[int]]
    first: int
    own: str
    batch: str
    summed: str
    new: str


def _equation(build: Builder, node: NodeProto) -> tuple[list[str], str]:
    """With the result spelt out, and with letters for the axes that a constant has in its dots."""
    text = attributes(node)["equation"].replace(" ", "")
    left, arrow, result = text.partition("->")
    terms = left.split(",")
    if len(terms) != len(node.input) or not all(re.fullmatch(_TERM, t) for t in (*terms, result)):
        raise ValueError(f"its equation {named(text)} does not fit {len(node.input)} inputs")
    if not arrow:
        once = sorted(c for c in left if c.isalpha() and left.count(c) == 1)
        result = (_REST if _REST in left else "") + "".join(once)
    dotted = {
        index: build.constants[name].ndim - len(term) + len(_REST)
        for index, (name, term) in enumerate(zip(node.input, terms, strict=True))
        if _REST in term and name in build.constants
    }
    spare = "".join(c for c in string.ascii_letters if c not in text)[: max([0, *dotted.values()])]
    terms = [
        term.replace(_REST, spare[len(spare) - dotted[i] :] if i in dotted else _REST + spare)
        for i, term in enumerate(terms)
    ]
    rest = _REST if any(_REST in term for term in terms) else ""
    return terms, result.replace(_REST, rest + spare)


def _plan(build: Builder, node: NodeProto) -> _Plan:
    terms, result = _equation(build, node)
    constants = {i: list[int]() for i, name in enumerate(node.input) if name in build.constants}
    variables = [index for index in range(len(terms)) if index not in constants]
    if not constants:
        check_stored(build, node.input[-1])
    varying, sizes = "".join(terms[index] for index in variables), dict[str, int]()
    for index in constants:
        axes = zip(terms[index], build.constants[node.input[index]].shape, strict=True)
        kept = [(letter, size) for letter, size in axes if size != 1 or letter not in varying]
        terms[index] = "".join(letter for letter, _ in kept)
        constants[index] = [size for _, size in kept]
        sizes |= {letter: size for letter, size in kept if size != 1 or letter not in sizes}
    for first in variables:
        later = result + "".join(terms[index] for index in variables if index != first)
        letters = list(dict.fromkeys(re.findall(r"\.\.\.|.", terms[first])))
        own = "".join(c for c in letters if c not in sizes)
        batch = "".join(c for c in letters if c in sizes and c in later)
        summed = "".join(c for c in letters if c in sizes and c not in later)
        new = "".join(c for c in sizes if c not in letters and c in later)
        if summed and all(sizes.values()):
            return _Plan(terms, result, sizes, constants, first, own, batch, summed, new)
    raise Obstacle("scales by its constant, and sums over none of that constant's axes")


def weights_of(build: Builder, node: NodeProto) -> list[str]:
    return [node.input[index] for index in _plan(build, node).constants]


def _weights(build: Builder, node: NodeProto, plan: _Plan) -> Weights:
    """As a matrix for each place in the batch."""
    wanted, terms = plan.batch + plan.summed + plan.new, [plan.terms[i] for i in plan.constants]
    groups = plan.batch, plan.summed, plan.new
    shape = [math.prod(plan.sizes[letter] for letter in group) for group in groups]
    parts = [read_weights(node.input[i], build.source, build.constants) for i in plan.constants]

    def arrange(*arrays: Array) -> Array:
        operands = map(np.reshape, arrays, plan.constants.values())
        merged: Array = np.einsum(
            f"{','.join(terms)}->{wanted}", *operands, optimize=len(terms) > 1
        )
        return merged.reshape(shape if shape[0] > 1 else shape[1:])

    if len(parts) == 1 and set(terms[0]) == set(wanted):
        return parts[0].arranged(arrange)
    build.constants.make_room(math.prod(shape), f"the node {named(node.name)}")
    if all(part.steps is not None and (part.steps == 1).all() for part in parts):
        return Weights.of_integers(arrange(*(part.values.astype(np.int64) for part in parts)))
    return Weights(arrange(*(part.floats().astype(np.float64) for part in parts)))


def replace(build: Builder, node: NodeProto) -> None:
    plan = _plan(build, node)
    weights = _weights(build, node, plan)
    kind = element_type(build, node.input[min(plan.constants)])

    def sizes(letters: str) -> str:
        return build.constant([plan.sizes[letter] for letter in letters], np.int64)

    def multiply(x: Activation) -> str:
        """Each place along the variable's own axes is a sample."""
        shared = plan.batch + plan.summed
        order = f"{plan.terms[plan.first]}->{plan.own}{shared}"
        y = build.emit("Einsum", x.name, equation=order)
        y = build.emit("Expand", y, sizes(shared))
        own = build.slice(build.emit("Shape", y), 0, 0, -len(shared))
        matrices, inputs = math.prod(weights.values.shape[:-2]), weights.values.shape[-2]
        rows = dataclasses.replace(x, name=build.reshape(y, [-1, matrices, 1, inputs]), rank=4)
        shape = build.emit("Concat", own, sizes(plan.batch + plan.new), axis=0)
        return build.emit("Reshape", matmul(build, node.name, rows, weights), shape)

    y = float_product(build, node.input[plan.first], weights, kind, multiply)
    others = [i for i in range(len(plan.terms)) if i != plan.first and i not in plan.constants]
    terms = [plan.own + plan.batch + plan.new, *(plan.terms[index] for index in others)]
    y = cast_back(build, y, kind)
    equation = f"{','.join(terms)}->{plan.result}"
    inputs = (node.input[index] for index in others)
    build.emit("Einsum", y, *inputs, output=node.output[0], equation=equation)
