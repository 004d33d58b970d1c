"""The paper's tables from this package's compression, and the paper's three methods."""

import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import pcmm_torch as pcmm
from benchmarks.paper import baselines, timings
from benchmarks.paper.counts import counts
from pcmm_torch.cli.bench.survey import BITS, SIZES, pi5_seconds, unsigned_weights

PRIME = 2**61 - 1
entries = st.integers(-2, 2) | st.integers(-(2**16), 2**16)


@pytest.fixture(scope="module")
def published(test_data):
    with (test_data / "paper-tables.csv").open() as file:
        rows = [{key: float(cell) for key, cell in row.items()} for row in csv.DictReader(file)]
    return {(row["t"], row["n"]): row for row in rows}


def times(program, values):
    residues = program.run_modulo((values.ravel() % PRIME).astype(np.uint64), PRIME)
    return (residues.astype(np.int64) + PRIME // 2) % PRIME - PRIME // 2


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("bits", BITS)
def test_counts_are_the_papers(published, bits, size):
    ours, theirs = counts(size, bits), published[bits, size]
    for exact in ("t1_multiplications", "t5_schoolbook", "t6_schoolbook", "t6_strassen"):
        assert ours[exact] == theirs[exact]
    # Table 2 sums rounded means of random vectors. Tables 5 and 6 may differ by that alone.
    difference = ours["t2_additions"] - theirs["t2_additions"]
    assert abs(difference) <= 1
    assert ours["t5_cussen"] - theirs["t5_cussen"] == 2 * difference
    assert ours["t6_cussen"] - theirs["t6_cussen"] == 2 * difference * size**2
    assert pi5_seconds(size, bits) == theirs["t9_cussen_s"]


@given(
    st.sampled_from([1, 2, 4, 8]).flatmap(lambda n: arrays(np.int64, (2, n, n), elements=entries))
)
def test_strassen_multiplies(operands):
    weights, values = operands
    assert np.array_equal(times(baselines.strassen(weights, 4), values), (weights @ values).ravel())


@pytest.mark.parametrize("method", [baselines.schoolbook, baselines.cussen])
@given(arrays(np.int64, st.tuples(st.integers(2, 6), st.integers(1, 6)), elements=entries))
def test_a_matrix_times_a_column_is_right(method, operands):
    values, weights = operands[0], operands[1:]
    assert np.array_equal(times(method(weights, 4), values), weights @ values)


@pytest.mark.parametrize("bits", BITS)
def test_schoolbook_is_a_ladder_for_each_weight_less_its_unused_steps(bits):
    weights = unsigned_weights(16, 16, bits)
    # The upper rung is not needed in the last round, nor in one more for each trailing zero.
    unused = 1 + np.log2(weights & -weights).astype(int)
    sums, for_infinity = 16 * 15, 3
    expected = (2 * bits - unused).sum() + sums + for_infinity
    assert baselines.schoolbook(weights, bits).additions == expected


@pytest.mark.parametrize("bits", BITS)
def test_no_baseline_does_more_work_than_the_paper_counts(bits):
    size, weights = 16, unsigned_weights(16, 16, bits)
    counted = counts(size, bits)
    assert 0.85 < 2 * size * baselines.cussen(weights, bits).additions / counted["t6_cussen"] <= 1
    assert 0.85 < 2 * baselines.strassen(weights, bits).additions / counted["t6_strassen"] <= 1


@pytest.mark.skipif("miracl" not in pcmm.backends(), reason="built without MIRACL")
def test_every_method_runs_on_ciphertexts_and_a_part_is_marked(monkeypatch):
    assert timings.timings(8, 4)["extrapolated"] == []
    monkeypatch.setattr(timings, "MIRACL_ADDITIONS", 500)
    monkeypatch.setattr(timings, "LARGEST_STRASSEN", 8)
    assert timings.timings(16, 4)["extrapolated"] == ["schoolbook", "strassen", "cussen"]


def test_a_wrong_product_is_not_timed():
    weights, values = unsigned_weights(2, 2, 4), np.array([[1], [2]])
    with pytest.raises(ArithmeticError, match="is wrong"):
        timings.run_seconds(
            baselines.schoolbook(weights, 4), pcmm.backends()[0], values, -weights @ values
        )
