"""Runs an addition program over any group, for the schemes that have no native executor."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from .._native import Program

T = TypeVar("T")


class Group(Protocol[T]):
    """Operations on whole lists, so that a group can share work across a level."""

    def add(self, left: list[T], right: list[T]) -> list[T]:
        """Pairwise sums. In a doubling, both operands are the same object."""

    def negate(self, values: list[T]) -> list[T]: ...


def run_program(
    program: Program,
    inputs: Sequence[T],
    group: Group[T],
    on_level: Callable[[int], object] | None = None,
) -> list[T | None]:
    """The program's matrix times one column. None stands for an output that is zero.

    A value is negated at most once, however often it is subtracted. `on_level` is given the number
    of additions in each level as it ends.
    """
    values: dict[int, T] = {}
    negatives: dict[int, T] = {}
    outputs: list[T | None] = [None] * program.shape[0]

    def assign(slots: list[int], results: list[T]) -> None:
        values.update(zip(slots, results, strict=True))
        for slot in negatives.keys() & slots:
            del negatives[slot]

    def signed(slots: list[int], negate: list[int]) -> list[T]:
        pairs = list(zip(slots, negate, strict=True))
        if missing := list({slot for slot, minus in pairs if minus} - negatives.keys()):
            negatives.update(zip(missing, group.negate([values[s] for s in missing]), strict=True))
        return [negatives[slot] if minus else values[slot] for slot, minus in pairs]

    for level in range(program.depth):
        loads, steps, stores = program.level(level)
        assign(loads[:, 0].tolist(), [inputs[index] for index in loads[:, 1].tolist()])
        if len(steps):
            slots, left, right, subtract = steps.T.tolist()
            assign(slots, group.add([values[slot] for slot in left], signed(right, subtract)))
        slots, rows, negate = stores.T.tolist()
        for row, value in zip(rows, signed(slots, negate), strict=True):
            outputs[row] = value
        if on_level:
            on_level(len(steps))
    return outputs
