"""PARMESAN's arithmetic (Klemsa and Önen): addition, signum, chains, products and squares."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ._circuit import ZERO, Circuit, Digit, Number, Terms, is_digit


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


def narrowed(circuit: Circuit, x: Number, width: int) -> Number:
    """The same value in at most `width` digits, given that it is within ±2**(width - 1).

    The digits from the last place up then come to -1, 0 or 1, which is their own sign.
    """
    if x.width <= width:
        return x
    return Number([*x.digits[: width - 1], _of_sign(circuit, _signum, x.digits[width - 1 :])])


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


WINDOW = 12
_LIMIT = 2 << WINDOW  # a chain may overshoot its window on the way


class Step(NamedTuple):
    """`value << drop == (a << shift) * a_sign + b * b_sign`, where a, b and value are odd."""

    value: int
    a: int
    a_sign: int
    shift: int
    b: int
    b_sign: int
    drop: int


Chain = tuple[Step, ...]


def _steps(a: int, b: int) -> Iterator[Step]:
    """Each odd number below the limit that one addition makes from b and a shift of a."""
    for shift in range(WINDOW + 2):
        if (a << shift) - b >= _LIMIT:
            break
        for b_sign in (1, -1):
            if total := (a << shift) + b_sign * b:
                sign = 1 if total > 0 else -1
                drop = (total & -total).bit_length() - 1
                if (value := abs(total) >> drop) < _LIMIT:
                    yield Step(value, a, sign, shift, b, sign * b_sign, drop)


@functools.cache
def _sums(a: int, b: int) -> list[Step]:
    return [*_steps(a, b), *_steps(b, a)]


def _next_steps(chain: Chain) -> Iterator[Step]:
    """The steps that use the chain's last value."""
    values = [1, *(step.value for step in chain)]
    for value in values:
        yield from _sums(values[-1], value)


@functools.cache
def shortest_chains() -> dict[int, Chain]:
    """A chain for each odd number of a window, by a breadth-first search on first use."""
    best: dict[int, Chain] = {1: ()}
    frontier: list[Chain] = [()]
    for _ in range(2):
        frontier = [(*chain, step) for chain in frontier for step in _next_steps(chain)]
        for chain in frontier:
            best.setdefault(chain[-1].value, chain)
    # Two steps that both start from 1 are the only chains whose last step skips the one before.
    singles = [chain for chain in best.values() if len(chain) == 1]
    frontier += [first + second for first in singles for second in singles if first < second]
    # All chains of three steps are tried. For four, extending one chain a value reaches the rest.
    for length in (3, 4):
        for chain in frontier:
            for step in _next_steps(chain):
                if step.value not in best:
                    best[step.value] = (*chain, step)
        frontier = [chain for chain in best.values() if len(chain) == length]
    _sums.cache_clear()
    return {value: best[value] for value in range(1, 1 << WINDOW, 2)}


def windows(scalar: int) -> list[tuple[int, int]]:
    """Odd windows and their shifts, lowest first, that sum to `scalar` in the fewest additions.

    The paper recodes the scalar and then slides a window. This tries every signed cut instead.
    """
    chains = shortest_chains()

    @functools.cache
    def cheapest(rest: int) -> tuple[int, list[tuple[int, int]]]:
        zeros = (rest & -rest).bit_length() - 1
        rest >>= zeros
        options = [(len(chains[abs(rest)]), [(rest, 0)])] if abs(rest) in chains else []
        for width in range(1, min(WINDOW + 1, abs(rest).bit_length())):
            low = rest % (1 << width)
            for window in (low, low - (1 << width)):
                cost, above = cheapest(rest - window)
                options.append((len(chains[abs(window)]) + 1 + cost, [(window, 0), *above]))
        cost, cut = min(options, key=lambda option: option[0])
        return cost, [(window, shift + zeros) for window, shift in cut]

    return cheapest(scalar)[1] if scalar else []


_SHORT = 3  # the most digits whose square's bits can be looked up
_KARATSUBA = 16  # from this width up, it takes fewer bootstraps than schoolbook

_DIGIT_PRODUCTS = {3 * x + y: x * y for x in (-1, 0, 1) for y in (-1, 0, 1)}


def _signed(sign: int, x: Number) -> Number:
    return x if sign > 0 else -x


def scale(circuit: Circuit, x: Number, scalar: int) -> Number:
    """Algorithm 2: a chain for each window of the scalar, and the sum of their shifts."""
    cut = windows(scalar)
    multiples = {1: x}
    for window, _ in cut:
        for step in shortest_chains()[abs(window)]:
            if step.value not in multiples:
                a = _signed(step.a_sign, multiples[step.a] << step.shift)
                result = add(circuit, a, _signed(step.b_sign, multiples[step.b]))
                # The low digits of a multiple of 2**drop are zero in every form.
                multiples[step.value] = Number(result.digits[step.drop :], step.value * x.bound)
    terms = (_signed(window, multiples[abs(window)] << shift) for window, shift in cut)
    return Number(total(circuit, terms).digits, abs(scalar) * x.bound)


def schoolbook(circuit: Circuit, x: Number, y: Number) -> Number:
    """A lookup for each pair of digits (Algorithm 4), and the sum of the rows."""
    product = _DIGIT_PRODUCTS.__getitem__
    rows = (
        Number((circuit.lookup(product, [(3, a), (1, b)]) for a in x.digits), x.bound) << place
        for place, b in enumerate(y.digits)
    )
    return total(circuit, rows)


def karatsuba(circuit: Circuit, x: Number, y: Number) -> Number:
    """One round of Algorithm 3, with the longer half low."""
    half = (max(x.width, y.width) + 1) // 2
    low = multiply(circuit, x.low(half), y.low(half))
    high = multiply(circuit, x.high(half), y.high(half))
    x_sum, y_sum = (add(circuit, z.low(half), z.high(half)) for z in (x, y))
    middle = subtract(circuit, multiply(circuit, x_sum, y_sum), add(circuit, low, high))
    return _join(circuit, low, middle << half, high << 2 * half)


def _join(circuit: Circuit, low: Number, middle: Number, high: Number) -> Number:
    """The sum of three parts. Outer ones that do not overlap are joined for nothing."""
    apart = low.width <= high.trailing_zeros
    return total(circuit, (low, high, middle) if apart else (low, middle, high))


def multiply(circuit: Circuit, x: Number, y: Number) -> Number:
    if x.digits == y.digits:
        return square(circuit, x)
    zeros = x.trailing_zeros + y.trailing_zeros
    x, y = sorted((z.high(z.trailing_zeros) for z in (x, y)), key=lambda z: -z.width)
    split = y.width >= _KARATSUBA and 4 * y.width > 3 * x.width
    product = karatsuba(circuit, x, y) if split else schoolbook(circuit, x, y)
    return Number(product.digits, x.bound * y.bound) << zeros


def _square_bit(place: int) -> Callable[[int], int]:
    return lambda value: value * value >> place & 1


def square(circuit: Circuit, x: Number) -> Number:
    """Algorithm 5, which ends in the lookups of Algorithm 10."""
    if zeros := x.trailing_zeros:
        return square(circuit, x.high(zeros)) << 2 * zeros
    if x.width <= _SHORT:
        value = [(1 << place, digit) for place, digit in enumerate(x.digits)]
        result = Number(circuit.lookup(_square_bit(place), value) for place in range(2 * x.width))
    else:
        half = (x.width + 1) // 2
        low, high = x.low(half), x.high(half)
        middle = multiply(circuit, low, high) << half + 1
        result = _join(circuit, square(circuit, low), middle, square(circuit, high) << 2 * half)
    return Number(result.digits, x.bound**2)
