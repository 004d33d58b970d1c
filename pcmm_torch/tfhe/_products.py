"""Products by a public scalar, of two numbers, and squares (Klemsa and Önen, 3.2 to 3.4)."""

from collections.abc import Callable

from ._addition import add, subtract, total
from ._chains import shortest_chains, windows
from ._circuit import Circuit
from ._number import Number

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
    product = (karatsuba if split else schoolbook)(circuit, x, y)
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
