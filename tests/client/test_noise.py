"""`AccuracyWarning`: when it comes, when it does not, and that the server sees nothing of it."""

import pickle
import warnings

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import pcmm_torch as pcmm
from models.networks import as_input, trained
from pcmm_torch.cli.mnist import DATA
from pcmm_torch.cli.mnist.digits import load_digits
from tests.model.tables import CLASSIFIERS, fitted, linear, tried

NARROW = {"weight_bits": 8, "activation_bits": 12, "balance": False}
DROWNED, FINE = torch.tensor([[1e5, 1]]), torch.tensor([[1.0, 1]])


@pytest.fixture
def model():
    return nn.Sequential(linear([[1e-5, 1], [2e-5, -1]]), linear([[1.0, 1], [1, -1]]))


@pytest.mark.parametrize("table", ["breast cancer", "wine"])
@pytest.mark.parametrize("kind", ["logistic", "LDA", "ridge", "SVM"])
def test_a_table_that_is_far_off_gets_a_warning(table, kind, monkeypatch):
    # The default solver stops short, at a model whose error depends on the CPU's BLAS.
    converging = LogisticRegression(solver="newton-cholesky")
    monkeypatch.setitem(CLASSIFIERS, "logistic", lambda: converging)
    error, _, warned = tried(*fitted(table, kind), **NARROW)
    assert (error > 0.1, warned) == (True, True)


def test_rows_that_come_one_at_a_time_are_judged_together():
    model, x = fitted("wine", "logistic")
    private = pcmm.convert(model, simulate=True, **NARROW)
    with pytest.warns(pcmm.AccuracyWarning):
        list(map(private, x))


def test_it_comes_once_and_names_the_layer_and_the_remedy(model, tmp_path):
    pcmm.export(pcmm.convert(model, **NARROW), tmp_path / "b")
    private = pcmm.load(tmp_path / "b", model=model)
    private(FINE)
    pcmm.summary(private, DROWNED)
    with pytest.warns(pcmm.AccuracyWarning, match="layer '0'.*balance=True.*choose_bits") as caught:
        private(DROWNED), private(DROWNED)
    assert len(caught) == 1


def test_even_as_an_error_it_changes_no_request(model, requests_of):
    private = pcmm.convert(model, **NARROW)
    log = requests_of(private)
    private(FINE)
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(pcmm.AccuracyWarning):
            private(DROWNED)
    seen = [(name, enc.shape) for name, enc in log]
    assert seen == seen[:2] * 3


def test_a_pickle_holds_nothing_of_the_inputs(model):
    private = pcmm.convert(model, simulate=True)
    private(FINE)
    before = pickle.dumps(private)
    private(FINE * 7)
    assert pickle.dumps(private) == before


def test_a_convolution_is_judged_group_by_group():
    conv, x = nn.Conv1d(4, 4, 1, groups=2, bias=False), torch.rand(8, 4, 50) + 1
    conv.weight.data[:] = 1
    conv.weight.data[:2] *= 1e-3
    x[:, :2] *= 100
    assert not tried(conv, x, **NARROW)[2]
    conv.weight.data[2:, 0] *= 1e-4
    x[:, 2] *= 1e3
    assert tried(conv, x, **NARROW)[2]


@pytest.mark.parametrize("name", ["mlp", "cnn"])
@pytest.mark.parametrize("bits", [8, 4, 3])
def test_digits_get_none(name, bits):
    x = as_input(load_digits(DATA)[0][::10])
    assert not any(tried(trained(name), each, weight_bits=bits)[2] for each in (x, x[:1], x * 0))


def test_weights_that_are_mostly_exact_zeros_get_none(tmp_path):
    layer, x = linear(torch.eye(1500)), torch.randn(1, 1500)
    pcmm.export(pcmm.convert(layer, simulate=True, weight_bits=8), tmp_path / "b")
    with warnings.catch_warnings(action="error"):
        y = pcmm.load(tmp_path / "b", model=layer, simulate=True)(x)
    torch.testing.assert_close(y, x, rtol=0, atol=0.002)
