"""Features in different units: what is balanced, how well, and what the client learns."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from models.networks import trained
from pcmm_torch._bundle.torch_half import TorchHalf
from pcmm_torch._torch.surgery import client_layers
from tests.model.tables import fitted, in_other_units, linear, tried
from tests.onnx.models import parse

UNITS = torch.tensor([1e-6, 1e5, 1.0, 1e6, 1e2, 1e-3], dtype=torch.float64)
PRICE = [0.15, 25000, 900]


def in_units(layer, shape):
    """The layer for inputs in `UNITS`, and such an input."""
    ones, layer = (1,) * (len(shape) - 2), copy.deepcopy(layer)
    if getattr(layer, "transposed", False):
        layer.weight /= UNITS.view(6, 1, *ones)
    else:
        by_group = UNITS.view(getattr(layer, "groups", 1), -1, *ones)
        layer.weight /= by_group.repeat_interleave(len(layer.weight) // len(by_group), 0)
    return layer, torch.randn(shape, dtype=torch.float64) * UNITS.view(6, *ones)


def test_two_features_in_different_units_both_count():
    result = pcmm.convert(linear([1e-5, 1]))(torch.tensor([1e5, 1]))
    assert result.item() == pytest.approx(2, rel=1e-4)


def test_a_price_from_area_rooms_and_year_is_right():
    result = pcmm.convert(linear(PRICE, -1.7e6))(torch.tensor([640000.0, 4, 1998]))
    assert result.item() == pytest.approx(294200, rel=1e-3)


def test_a_feature_that_a_lasso_dropped_does_not_drown_the_others():
    result = pcmm.convert(linear([0, 1, -2]))(torch.tensor([1e9, 1, 2]))
    assert result.item() == pytest.approx(-3, rel=1e-4)


@pytest.mark.parametrize(
    ("table", "kind"),
    [
        *(("breast cancer", kind) for kind in ("LDA", "ridge", "SVM", "MLP")),
        *(("wine", kind) for kind in ("logistic", "LDA", "ridge")),
        ("digits", "LDA"),
        ("diabetes", "linear"),
    ],
)
def test_models_of_tables_are_right_in_any_units(table, kind):
    model, x = fitted(table, kind)
    for case in ((model, x), *(in_other_units(model, x, seed) for seed in range(3))):
        error, labels, warned = tried(*case)
        assert (error < 0.01, labels >= 0.995, warned) == (True, True, False)


def test_every_kind_of_layer_is_balanced_and_stays_so_in_a_bundle(each_layer, tmp_path):
    layer, x = in_units(*each_layer)
    private = pcmm.convert(layer)
    torch.testing.assert_close(private(x), layer(x), rtol=0, atol=0.003)
    torch.testing.assert_close(private.state_dict()["weight"], layer.weight, rtol=0.2, atol=0)
    assert pcmm.summary(private, x).layers[0].error < 0.002
    pcmm.export(private, tmp_path / "b")
    assert torch.equal(pcmm.load(tmp_path / "b", model=each_layer[0])(x), private(x))


def test_one_column_that_dwarfs_the_rest_of_a_large_layer_is_found():
    layer, x = linear(torch.randn(300, 200)), torch.randn(4, 200)
    layer.weight.data[:, 7] *= 1e4
    x[:, 7] /= 1e4
    assert tried(layer, x, weight_bits=8)[0] < 0.015


def test_even_layers_are_left_as_they_are():
    wide, single = nn.Linear(784, 1), nn.Linear(64, 1)
    for model in (trained("mlp"), trained("cnn"), wide, single, nn.Conv2d(8, 8, 3, groups=8)):
        private = pcmm.convert(model, simulate=True)
        assert all(layer.balance is None for layer in client_layers(private))
    assert client_layers(pcmm.convert(single, balance=True))[0].balance is not None


@pytest.mark.parametrize("balance", ["auto", False])
def test_the_client_half_has_only_powers_of_4(balance, tmp_path):
    pcmm.export(pcmm.convert(linear(PRICE), balance=balance), tmp_path / "b")
    half = TorchHalf((tmp_path / "b" / "client.safetensors").read_bytes())
    factors = half.layer_arrays(["model"])["model"].get("balance", np.empty(0))
    assert factors.tolist() == ([4.0**-8, 1, 4.0**-2] if balance else [])


def test_a_plain_copy_of_balanced_weights_is_still_reported(tmp_path):
    model = nn.Sequential(nn.Embedding(2, 3), linear([PRICE, [0.3, 1e4, -200]]))
    model[0].weight = model[1].weight
    assert pcmm.export(pcmm.convert(model, only="1"), tmp_path / "b").exposed == {"1": "0.weight"}


@pytest.mark.parametrize("balance", ["auto", True])
def test_an_onnx_model_is_balanced_too(balance, tmp_path):
    weights = np.array([PRICE], np.float32).T
    model = parse("(float[n, 3] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=weights)
    pcmm.export(model, tmp_path / "b", balance=balance)
    x = np.array([[640000, 4, 1998]], np.float32)
    assert pcmm.Client(tmp_path / "b")(x) == pytest.approx(x @ weights, rel=1e-4)
    onnx.checker.check_model(onnx.load(tmp_path / "b" / "client.onnx"))


@pytest.mark.parametrize("balance", ["yes", 1, None])
def test_another_value_of_balance_is_refused(balance):
    with pytest.raises(ValueError, match='balance must be "auto", True or False'):
        pcmm.convert(linear(PRICE), balance=balance)
