"""Limbs against Python's own integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcmm_torch._plan.quantize import Limbs, join_products


@st.composite
def matrices(draw, most_bits, columns):
    bound = draw(st.integers(2, 2**most_bits))
    values = st.sampled_from([bound, -bound]) | st.integers(-bound, bound)
    rows = draw(st.lists(st.lists(values, min_size=columns, max_size=columns), min_size=1))
    count = draw(st.integers(1, (bound.bit_length() + 1) // 2))
    return np.array(rows), Limbs.of(bound, count), bound


@given(matrices(32, 3))
def test_limbs_are_within_their_bound_and_add_up(case):
    values, limbs, bound = case
    parts = limbs.split(values)
    assert np.abs(parts).max() <= limbs.bound(bound)
    assert np.array_equal(limbs.join(parts), values)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
@pytest.mark.parametrize("bound", [2**16, 2**24])
def test_narrow_values_keep_narrow_limbs_over_many_blocks(dtype, bound):
    every = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)
    values, limbs = np.resize(every, (3000, 1000)), Limbs.of(bound, 2)
    parts = limbs.split(values)
    assert parts.itemsize <= 2
    assert np.abs(parts, dtype=np.int64).max() <= limbs.bound(bound)
    assert np.array_equal(limbs.join(parts), values)


@given(matrices(32, 4), matrices(28, 4))
def test_joined_products_are_the_whole_product_rounded_once(inputs, weights):
    (x, of_x, _), (w, of_w, _) = inputs, weights
    joined = join_products(of_x.split(x) @ of_w.split(w).T, of_x, of_w)
    assert joined.tolist() == (x.astype(object) @ w.T.astype(object)).astype(float).tolist()


def test_a_sum_past_64_bits_is_rounded_once():
    x, w = np.full((1, 4096), 2**31 - 1), np.full((1, 4096), -(2**23) + 1)
    of_x, of_w = Limbs.of(2**31 - 1, 3), Limbs.of(2**23 - 1, 2)
    joined = join_products(of_x.split(x) @ of_w.split(w).T, of_x, of_w)
    assert joined.item() == float(-4096 * (2**31 - 1) * (2**23 - 1))
