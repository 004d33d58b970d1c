"""The error of a model's outputs, and its share of equal labels."""

import math

import numpy as np
import pytest
import torch

from pcmm_torch._model.accuracy import Closeness

SCORES = np.array([[3.0, 0], [0, 4]])


def test_the_error_is_that_of_the_worst_output_over_all_calls():
    closeness = Closeness()
    for row, off in zip(torch.tensor(SCORES), (0, 1), strict=True):
        closeness.add({"a": (row + off * row / 4,), "b": row, "c": None}, [row, row])
    assert closeness.error == pytest.approx(1 / 5)
    assert closeness.equal_labels is None


def test_labels_are_the_models_own_or_else_the_best_scores():
    assert Closeness().add(SCORES + np.array([0, 5]), SCORES).equal_labels == 0.5
    both = Closeness().add((["a", "b"], SCORES), (["a", "c"], SCORES))
    assert (both.error, both.equal_labels) == (0, 0.5)
    assert Closeness().add(np.arange(4) // 2 * 2, np.array([0, 0, 2, 3])).error == 0.25


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([math.nan, math.inf, 3], [math.nan, math.inf, 2], 0.5),
        ([1e300, 2e300], [1e300, 1e300], 0.5**0.5),
        ([0.0], [0.0], 0),
        ([1.0], [0.0], math.inf),
        ([math.nan, 1], [1.0, 1], math.inf),
        ([1.0], [1.0, 1], math.inf),
    ],
)
def test_odd_values_never_pass_for_close(got, want, error):
    assert Closeness().add(np.array(got), np.array(want)).error == pytest.approx(error)
