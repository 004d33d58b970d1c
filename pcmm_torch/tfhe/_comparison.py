"""Signum, and what rests on it: maximum and rounding (Klemsa and Önen, section 4)."""

from collections.abc import Callable, Sequence

from ._addition import add, subtract
from ._circuit import ZERO, Circuit, Digit
from ._number import Number

_GROUP = 4  # four digits come to at most 15, the most that a selector holds

_CHOICES = {
    s + 2 * x + 6 * y: x if s else y for s in (0, 1) for x in (-1, 0, 1) for y in (-1, 0, 1)
}


def _signum(value: int) -> int:
    return (value > 0) - (value < 0)


def _not_negative(value: int) -> int:
    return int(value >= 0)


def _nearest(quarters: int) -> int:
    return (quarters + 2) >> 2


def _of_sign(circuit: Circuit, function: Callable[[int], int], digits: Sequence[Digit]) -> Digit:
    """A function of the sign of a number (Algorithm 6).

    That is the sign of its highest digit that is not zero, so known zeros can be left out.
    """
    digits = [digit for digit in digits if digit != ZERO]
    if len(digits) <= _GROUP:
        return circuit.lookup(function, [(1 << place, digit) for place, digit in enumerate(digits)])
    groups = [digits[start : start + _GROUP] for start in range(0, len(digits), _GROUP)]
    return _of_sign(circuit, function, [_of_sign(circuit, _signum, group) for group in groups])


def sign(circuit: Circuit, x: Number) -> Number:
    return Number([_of_sign(circuit, _signum, x.digits)])


def maximum(circuit: Circuit, x: Number, y: Number) -> Number:
    """Algorithm 7: the sign of the difference chooses each digit."""
    first = _of_sign(circuit, _not_negative, subtract(circuit, x, y).digits)
    digits = (
        circuit.lookup(_CHOICES.__getitem__, [(1, first), (2, x.digit(place)), (6, y.digit(place))])
        for place in range(max(x.width, y.width))
    )
    return Number(digits, max(x.bound, y.bound))


def relu(circuit: Circuit, x: Number) -> Number:
    return maximum(circuit, x, Number())


def round_off(circuit: Circuit, x: Number, count: int) -> Number:
    """The nearest multiple of 2**count, with halves going up (Algorithm 8)."""
    if count == 0:
        return x
    if count > x.width:
        return Number()
    below = _of_sign(circuit, _signum, x.digits[: count - 1])
    step = circuit.lookup(_nearest, [(2, x.digit(count - 1)), (1, below)])
    rounded = add(circuit, x.high(count), Number([step]))
    return Number(rounded.digits, (x.bound + (1 << count - 1)) >> count) << count
