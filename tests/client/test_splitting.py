"""Wide weights and inputs go as limbs, and give the exact product with short logarithms."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch._bundle.torch_half import TorchHalf
from pcmm_torch._client import layers as client
from pcmm_torch._client.layers import Layer
from pcmm_torch._client.links import Link
from pcmm_torch._client.splitting import Split
from pcmm_torch._model import rounding
from pcmm_torch._plan.quantize import WHOLE
from pcmm_torch._torch.surgery import client_layers

WIDEST = {"weight_bits": 24, "activation_bits": 32, "balance": False}


def unsplit(model, **options):
    with mock.patch.object(rounding, "cheapest_split", return_value=Split(WHOLE, WHOLE, 0)):
        return pcmm.convert(model, **options)


def limbs(private):
    (layer,) = client_layers(private)
    return layer.weight_limbs.count, layer.input_limbs.count


def test_the_widest_bits_work_on_every_kind_of_layer_and_of_ciphertext(each_layer, tmp_path):
    layer, x = each_layer[0], torch.randn(each_layer[1], dtype=torch.float64)
    private = pcmm.convert(layer, **WIDEST)
    assert min(limbs(private)) > 1
    torch.testing.assert_close(y := private(x), layer(x), rtol=0, atol=1e-6)
    torch.testing.assert_close(private.state_dict()["weight"], layer.weight, rtol=0, atol=1e-7)
    report = pcmm.summary(private, x)
    assert (report.layers[0].error < 1e-6, report.layers[0].output_shape) == (True, y.shape)
    pcmm.export(private, tmp_path / "b", commit=True)
    for options in ({"simulate": True}, {"verify": True}):
        assert torch.equal(pcmm.load(tmp_path / "b", model=layer, **options)(x), y)


def test_the_result_is_the_product_of_the_integers_rounded_once():
    random = np.random.default_rng(0)
    w, x = random.integers(-(2**22), 2**22, (3, 2000)), random.integers(0, 2**30, (2, 2000))
    w[0], w[:, 0], x[:, 0] = np.abs(w[0]), 2**23 - 1, 2**31 - 1  # so that all scales are exact
    layer = nn.Linear(2000, 3, bias=False).double()
    layer.weight.data = torch.tensor(w).double()
    (converted,) = client_layers(pcmm.convert(layer, simulate=True, **WIDEST))
    expected = (x.astype(object) @ w.T.astype(object)).astype(float)
    assert expected.max() > 2**60
    assert np.array_equal(converted.exact(x.astype(float)), expected)


@pytest.mark.parametrize("fan_in", [1, 100, 2**14, 2**20])
@pytest.mark.parametrize("bits", [(24, 32), (16, 16), (2, 32), (24, 2), (8, 12)])
def test_no_logarithm_is_slow_on_any_fan_in(fan_in, bits):
    layer = nn.Linear(fan_in, 1, bias=False)
    layer.weight.data.uniform_(0.9, 1)
    private = pcmm.convert(layer, weight_bits=bits[0], activation_bits=bits[1], simulate=True)
    (converted,) = client_layers(private)
    assert converted.gain * converted.request_bound <= 2**34


def test_limbs_that_only_save_time_change_no_bit():
    layer, x = nn.Linear(256, 64), torch.randn(3, 256)
    options = {"weight_bits": 14, "activation_bits": 16, "simulate": True}
    assert limbs(private := pcmm.convert(layer, **options)) == (2, 1)
    assert torch.equal(private(x), unsplit(layer, **options)(x))
    assert limbs(pcmm.convert(nn.Linear(4608, 64), weight_bits=8, simulate=True)) == (1, 1)


def test_a_paillier_key_gives_the_same_bits_with_fewer_limbs():
    paillier = pytest.importorskip("pcmm_torch.paillier")
    layer, x = nn.Linear(3, 2).double(), torch.randn(3).double()
    private = pcmm.convert(layer, key=paillier.SecretKey.generate(bits=2048), **WIDEST)
    assert limbs(private) == (1, 1)
    assert torch.equal(private(x), pcmm.convert(layer, **WIDEST)(x))


def test_limbs_share_a_request_or_if_need_be_go_one_by_one(monkeypatch, requests_of):
    private, x = pcmm.convert(nn.Linear(6, 1), **WIDEST), torch.randn(2, 6)
    log, count = requests_of(private), limbs(private)[1]
    y, _ = private(x), private(x * 0)
    assert [enc.shape for _, enc in log] == [(2 * count, 6)] * 2
    monkeypatch.setattr(client, "REQUEST_VALUES", 6)
    assert torch.equal(private(x), y)
    assert [enc.shape[0] for _, enc in log[2:]] == [1] * 2 * count


def test_a_bundle_with_no_limbs_has_its_inputs_split_when_that_is_faster(tmp_path):
    layer, x = nn.Linear(256, 4), torch.randn(2, 256)
    private = unsplit(layer, weight_bits=16, activation_bits=16, simulate=True)
    pcmm.export(private, tmp_path / "b")
    assert limbs(loaded := pcmm.load(tmp_path / "b", model=layer)) == (1, 2)
    assert torch.equal(loaded(x), private(x))


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("value", [-1, 0, 1, 2**62])
def test_stored_limbs_that_do_not_fit_are_refused(place, value, tmp_path):
    pcmm.export(pcmm.convert(nn.Linear(6, 2), **WIDEST), tmp_path / "b")
    half = TorchHalf((tmp_path / "b" / "client.safetensors").read_bytes())
    arrays, manifest = half.layer_arrays(["model"]), read_manifest(tmp_path / "b")
    assert Layer.all_of(manifest, arrays, Link())[0].geometry.out_features == 2
    arrays["model"]["limbs"][place] = value
    with pytest.raises(pcmm.FormatError, match="limbs do not fit layer 'model'"):
        Layer.all_of(manifest, arrays, Link())
