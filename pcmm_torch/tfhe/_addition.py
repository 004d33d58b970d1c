"""Parallel addition (Klemsa and Önen, Algorithm 1), and addition programs run with it."""

from collections.abc import Iterable

from ._circuit import ZERO, Circuit, Digit, Terms, is_digit
from ._number import Number


def _carry(selector: int) -> int:
    return (selector >= 4) - (selector <= -4)


def add(circuit: Circuit, x: Number, y: Number) -> Number:
    """x + y. A carry depends on two places only, so all are computed side by side."""
    if x.digits == y.digits:
        return x << 1
    bound = x.bound + y.bound
    # The digits below place p come to less than 2**p. So if |x + y| <= 2**p, all that is left at p
    # is one digit, with no carry. Without this, a long sum would gain a digit at each step.
    top = max((bound - 1).bit_length(), x.width - 1, y.width - 1)

    columns: list[Terms] = [[(1, x.digit(place)), (1, y.digit(place))] for place in range(top + 1)]
    carries: list[Digit] = [ZERO]
    for place, column in enumerate(columns[:top]):
        if carries[place] == ZERO and is_digit(column):
            carries.append(ZERO)
        else:
            below = columns[place - 1] if carries[place] != ZERO else []
            carries.append(circuit.lookup(_carry, [*below, *((3, digit) for _, digit in column)]))
    carries.append(ZERO)
    digits = [
        circuit.combine([*column, (1, carries[place]), (-2, carries[place + 1])])
        for place, column in enumerate(columns)
    ]
    return Number(digits, bound)


def subtract(circuit: Circuit, x: Number, y: Number) -> Number:
    return add(circuit, x, -y)


def total(circuit: Circuit, terms: Iterable[Number]) -> Number:
    """A sum from the left. Terms that rise in weight leave more low digits untouched each time."""
    result = Number()
    for term in terms:
        result = add(circuit, result, term)
    return result


class NumberGroup:
    """Numbers as the group that a plan's program runs over."""

    def __init__(self, circuit: Circuit) -> None:
        self._circuit = circuit

    def add(self, left: list[Number], right: list[Number]) -> list[Number]:
        return [add(self._circuit, x, y) for x, y in zip(left, right, strict=True)]

    def negate(self, values: list[Number]) -> list[Number]:
        return [-value for value in values]
