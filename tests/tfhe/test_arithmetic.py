"""Each algorithm against Python's integers, on every redundant form or on random ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pcmm_torch.tfhe._arithmetic import (
    add,
    karatsuba,
    maximum,
    multiply,
    relu,
    round_off,
    scale,
    schoolbook,
    sign,
    square,
    subtract,
    total,
)
from pcmm_torch.tfhe._circuit import ZERO, Digit, Number
from tests.tfhe.model import (
    all_forms,
    all_pairs,
    compute,
    cost,
    evaluate,
    number_of,
    read,
    unknown,
    value_of,
)

BINARY = {
    add: np.add,
    subtract: np.subtract,
    multiply: np.multiply,
    schoolbook: np.multiply,
    karatsuba: np.multiply,
    maximum: np.maximum,
}
UNARY = {square: np.square, sign: np.sign, relu: lambda x: np.maximum(x, 0)}
LANES = 128

widths = st.integers(1, 32)
generators = st.integers(0, 2**32).map(np.random.default_rng)


def nearest(x, digits):
    return (2 * x + 2**digits) // 2 ** (digits + 1) * 2**digits


def random_forms(rng, width):
    """Dense rows, sparse ones, the extremes, and small values whose high digits cancel."""
    forms = rng.integers(-1, 2, (LANES, width))
    forms[:32] *= rng.random((32, width)) < 0.15
    for row in forms[32:64]:
        row[rng.integers(width) :] = side = rng.choice([-1, 1])
        row[-1] = -side
    forms[64:80] = rng.integers(-1, 2, (16, 1))
    return forms


@pytest.mark.parametrize("operation", BINARY)
def test_binary_operations_are_right_on_every_pair_of_short_forms(operation):
    for x_width, y_width in [(1, 1), (1, 4), (2, 2), (3, 3), (5, 2), (4, 4), (4, 5)]:
        x, y = all_pairs(x_width, y_width)
        assert compute(operation, x, y) == BINARY[operation](value_of(x), value_of(y)).tolist()


@pytest.mark.parametrize("operation", UNARY)
def test_unary_operations_are_right_on_every_short_form(operation):
    for x in map(all_forms, range(1, 10)):
        assert compute(operation, x) == UNARY[operation](value_of(x)).tolist()


def test_rounding_sends_halves_up_in_every_short_form():
    for width in range(1, 8):
        x = all_forms(width)
        for digits in range(width + 3):
            assert compute(round_off, x, digits) == nearest(value_of(x), digits).tolist()


def test_scaling_is_right_on_every_short_form():
    x = all_forms(4)
    for scalar in [*range(-70, 71), *range(71, 4200, 37)]:
        assert compute(scale, x, scalar) == (value_of(x) * scalar).tolist()


@pytest.mark.parametrize("operation", [add, subtract, multiply, maximum])
@given(generators, widths, widths)
def test_binary_operations_are_right_up_to_32_digits(operation, rng, x_width, y_width):
    x, y = random_forms(rng, x_width), random_forms(rng, y_width)
    assert compute(operation, x, y) == BINARY[operation](value_of(x), value_of(y)).tolist()


@pytest.mark.parametrize("width", [16, 17, 18, 31, 32])
def test_products_are_right_where_karatsuba_starts_and_nests(width):
    rng = np.random.default_rng(width)
    x, y = random_forms(rng, width), random_forms(rng, width)
    assert compute(multiply, x, y) == (value_of(x) * value_of(y)).tolist()
    assert compute(square, x) == (value_of(x) ** 2).tolist()


@given(generators, widths, st.integers(0, 34), st.integers(-(2**64) + 1, 2**64 - 1))
def test_unary_operations_are_right_up_to_32_digits(rng, width, digits, scalar):
    x = random_forms(rng, width)
    for operation, expected in UNARY.items():
        assert compute(operation, x) == expected(value_of(x)).tolist()
    assert compute(round_off, x, digits) == nearest(value_of(x), digits).tolist()
    assert compute(scale, x, scalar) == (value_of(x) * scalar).tolist()


@settings(max_examples=150)
@given(generators)
def test_results_can_be_reused_whatever_digits_they_share_or_know(rng):
    pool = []
    for width in rng.integers(1, 6, 2):
        forms = random_forms(rng, width)
        number = number_of(forms)
        pool.append((number, value_of(forms)))
    # Digits that repeat one ciphertext, mixed with known ones.
    choices = [ZERO, Digit(1), Digit(-1), number.digits[0], -number.digits[0], number.digits[-1]]
    mixed = Number(choices[index] for index in rng.integers(len(choices), size=5))
    pool.append((mixed, np.array(read(mixed, LANES), dtype=object)))
    for _ in range(8):
        (x, a), (y, b) = (pool[index] for index in rng.integers(len(pool), size=2))
        scalar, digits = int(rng.integers(-20, 21)), int(rng.integers(5))
        steps = [(f, (x, y), BINARY[f](a, b)) for f in (add, subtract, multiply, maximum)]
        steps += [(f, (x,), expected(a)) for f, expected in UNARY.items()]
        steps += [(scale, (x, scalar), a * scalar), (round_off, (x, digits), nearest(a, digits))]
        operation, arguments, expected = steps[rng.integers(len(steps))]
        result, _ = evaluate(operation, *arguments)
        assert read(result, LANES) == expected.tolist()
        if result.width < 14:
            pool.append((result, expected))


def test_a_long_sum_grows_with_its_bound_and_not_with_its_length():
    rng = np.random.default_rng(0)
    terms = [random_forms(rng, 4) for _ in range(64)]
    for forms in terms:
        forms[0], forms[1] = 1, -1
    result, _ = evaluate(total, [number_of(forms) for forms in terms])
    assert read(result, LANES) == sum(map(value_of, terms)).tolist()
    assert result.width == (64 * 15).bit_length() + 1


@pytest.mark.parametrize(
    ("width", "adding", "multiplying", "squaring"),
    [(4, 8, 40, 24), (8, 16, 176, 122), (16, 32, 725, 488), (32, 64, 2617, 1837)],
)
def test_arithmetic_takes_no_more_bootstraps_than_in_the_paper(
    width, adding, multiplying, squaring
):
    x, y = unknown(width), unknown(width)
    assert 0 < cost(add, x, y) == cost(subtract, x, y) <= adding
    assert 0 < cost(multiply, x, y) <= multiplying
    assert 0 < cost(square, x) <= squaring


def test_the_other_operations_take_no_more_bootstraps_than_in_the_paper():
    x, y = unknown(32), unknown(32)
    assert 0 < cost(sign, x) <= 11
    assert 0 < cost(maximum, x, y) <= 109
    assert 0 < cost(round_off, x, 5) <= 56
    for scalar, bootstraps in {4095: 32, 4096: 0, 4097: 32, 805: 114, 3195: 114}.items():
        assert cost(scale, unknown(16), scalar) <= bootstraps


@pytest.mark.parametrize("width", [8, 12, 15, 16, 17, 18, 24])
def test_multiply_takes_the_cheaper_method(width):
    x, y = unknown(width), unknown(width)
    assert cost(multiply, x, y) == min(cost(schoolbook, x, y), cost(karatsuba, x, y))


def test_known_zeros_cost_nothing():
    x, y = unknown(6), unknown(6)
    assert cost(add, x, Number()) == cost(add, x, y << 6) == cost(add, x, x) == 0
    assert cost(subtract, x, x) == cost(multiply, x, Number()) == cost(scale, x, -8) == 0
    for operation in (add, multiply, maximum):
        assert cost(operation, x << 9, y << 9) == cost(operation, x, y)
    for operation in UNARY:
        assert cost(operation, x << 9) == cost(operation, x)
