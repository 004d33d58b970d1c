"""With no options and no samples, results are right, or else they are an error."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from benchmarks.hard_models import (
    ESTIMATORS,
    FEATURES,
    LogSpectrum,
    distance,
    fitted_outcome,
    network_outcome,
    tone,
)
from pcmm_torch._torch.surgery import client_layers
from tests.onnx.models import normal, parse, reference, session

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def bits(model, **options):
    private = pcmm.convert(model, simulate=True, **options)
    return [(layer.weight_bits, layer.activation_bits) for layer in client_layers(private)]


def large():
    return nn.Sequential(nn.Linear(40, 600), nn.Linear(600, 600), nn.Linear(600, 10))


def test_cheap_and_narrow_layers_get_float32s_bits_and_large_ones_fewer():
    assert bits(nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))) == [(24, 24)] * 2
    assert bits(large()) == [(24, 24), (12, 16), (24, 24)]
    assert bits(nn.Conv1d(300, 300, 3)) == [(12, 22)]


def test_onnx_follows_the_same_rule():
    steps = "g = MatMul(x, a) h = MatMul(g, b) y = MatMul(h, c)"
    text = f"(float[n, 40] x) => (float[n, 10] y) {{ {steps} }}"
    model = parse(text, a=normal(40, 600), b=normal(600, 600), c=normal(600, 10))
    assert bits(model) == bits(large())


def test_bits_that_are_set_are_kept_and_the_other_width_follows_them():
    assert bits(nn.Linear(3, 2), weight_bits=8) == [(8, 12)]
    assert bits(nn.Linear(3, 2), activation_bits=16) == [(20, 16)]
    assert bits(large(), weight_bits={"*": 4, "2": "auto"}) == [(4, 12), (4, 12), (24, 24)]
    assert bits(nn.Sequential(pcmm.EncryptedLinear(3, 2))) == [(8, 12)]
    with pytest.raises(TypeError, match='an integer or "auto"'):
        bits(nn.Linear(3, 2), weight_bits="8")


def check_fitted(estimator, features, seed):
    outcome = fitted_outcome(estimator, features, seed)
    assert outcome.error is not None
    assert outcome.error <= max(0.01, 2 * outcome.floor)
    assert outcome.equal_labels >= min(0.995, 1 - 2 * (1 - outcome.floor_labels))


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_fitted_model_is_as_right_as_float32(estimator, features):
    check_fitted(estimator, features, 0)


@pytest.mark.slow
@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_many_fitted_models_are(estimator, features):
    for seed in range(1, 11):
        check_fitted(estimator, features, seed)


@pytest.mark.parametrize("count", [15, pytest.param(300, marks=pytest.mark.slow)])
def test_hard_networks_are_right_or_an_error(count):
    errors = [network_outcome(seed).error for seed in range(count)]
    assert errors.count(None) <= 0.03 * count
    assert {seed: error for seed, error in enumerate(errors) if error and error > 0.02} == {}


def test_a_year_before_batch_norm_in_a_large_model():
    norm = nn.BatchNorm1d(600, momentum=1.0)
    model = nn.Sequential(nn.Linear(8, 600), norm, nn.ReLU(), nn.Linear(600, 600))
    x = torch.randn(200, 8)
    x[:, 0] = (2010 + 3 * x[:, 0]).round()
    model(x)
    assert distance(pcmm.convert(model.eval(), simulate=True)(x), model(x)) < 0.01


def test_a_large_layer_is_wide_if_its_batch_norm_shows_an_offset():
    model = nn.Sequential(*large()[:2], nn.BatchNorm1d(600, momentum=1.0)).requires_grad_(False)
    model(torch.randn(50, 40))
    assert bits(model) == [(24, 24), (12, 16)]
    model(1000 + torch.randn(50, 40))
    assert bits(model) == [(24, 24), (24, 24)]
    steps = "g = MatMul(x, a) h = MatMul(g, b) y = BatchNormalization(h, one, one, mean, one)"
    text = f"(float[n, 40] x) => (float[n, 600] y) {{ {steps} }}"
    tensors = {"a": normal(40, 600), "b": normal(600, 600), "one": np.ones(600, "f4")}
    assert bits(parse(text, **tensors, mean=normal(600)))[1] == (12, 16)
    assert bits(parse(text, **tensors, mean=100 * normal(600)))[1] == (24, 24)


@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_an_offset_that_inputs_share_adds_little_error(kind):
    layer = nn.Linear(600, 600) if kind == "linear" else nn.Conv2d(180, 180, 3)
    x = torch.ones(1, 600) if kind == "linear" else torch.rand(1, 180, 1, 1).expand(-1, -1, 3, 3)
    ours, nearest = (
        distance(pcmm.convert(layer, simulate=True, **options)(x), layer(x))
        for options in ({}, {"weight_bits": 12})
    )
    assert ours < nearest / 2


def test_a_few_huge_outputs_of_an_inner_layer_are_no_error():
    model, x = large(), torch.randn(1, 40)
    model[0].bias[0] = 15000
    model[1].weight[2:, 0] *= 1e-3
    model[1].weight[:2, 0] = 1
    assert distance(pcmm.convert(model, simulate=True, balance=False)(x), model(x)) < 0.01
    with pytest.raises(pcmm.AccuracyError):
        pcmm.convert(model[1:], simulate=True, balance=False)(model[0](x))


def test_a_spectrum_in_decibels_is_right():
    model, x = LogSpectrum(), tone(1e-4)
    assert distance(pcmm.convert(model, simulate=True)(x), model(x)) < 0.02


def test_mel_bands_far_below_the_loudest_are_an_error():
    model, x = LogSpectrum(40), tone(1e-3)
    with pytest.raises(pcmm.AccuracyError, match="'mel'"):
        pcmm.convert(model, simulate=True)(x)
    assert pcmm.summary(pcmm.convert(model), x).error > 0.02


def test_the_public_onnx_models(test_data):
    for path in sorted((test_data / "onnx").glob("*.onnx")):
        private = pcmm.convert(path, simulate=True)
        (port,) = private.inputs
        shape = [size if isinstance(size, int) else 1 for size in port.shape]
        x = np.random.default_rng(0).random(shape).astype(port.dtype)
        ours, theirs = private(x), reference(session(onnx.load(path)), x)
        for got, want in zip(ours if isinstance(ours, tuple) else [ours], theirs, strict=True):
            if isinstance(want, np.ndarray) and want.dtype.kind == "f":
                assert distance(got, want) < 0.01, path.name


class Tied(nn.Module):
    def __init__(self, copied):
        super().__init__()
        self.words, self.body, self.head = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9)
        self.head.weight = nn.Parameter(self.words.weight.clone()) if copied else self.words.weight

    def forward(self, tokens):
        return self.head(self.body(self.words(tokens)))


@pytest.mark.parametrize("copied", [False, True])
def test_a_layer_whose_weights_the_client_holds_stays_plain_unless_it_is_named(copied, tmp_path):
    model, tokens = Tied(copied), torch.arange(9)
    private = pcmm.convert(model)
    for report in (pcmm.summary(private), pcmm.export(private, tmp_path / "a")):
        assert ([layer.name for layer in report.layers], report.exposed) == (["body"], {})
        assert "head, whose weights the client holds anyway" in str(report)
    loaded = pcmm.load(tmp_path / "a", model=Tied(copied))
    torch.testing.assert_close(loaded(tokens), model(tokens))
    named = pcmm.export(pcmm.convert(model, only=["body", "head"]), tmp_path / "b")
    assert named.exposed == {"head": "words.weight"}
    with pytest.raises(ValueError, match=r"nothing to encrypt.*'head'.*only="):
        pcmm.convert(model, exclude="body")


@pytest.mark.parametrize(
    "head", ["t = Transpose(e) [head] y = MatMul(h, t)", "[head] y = MatMul(h, f)"]
)
def test_so_does_a_node(head, tmp_path):
    words = normal(9, 4)
    steps = f"g = Gather(e, x) [body] h = MatMul(g, w) {head}"
    text = f"(int64[n] x) => (float[n, 9] y) {{ {steps} }}"
    model = parse(text, e=words, f=words.T.copy(), w=normal(4, 4))
    report = pcmm.export(model, tmp_path / "a")
    assert ([layer.name for layer in report.layers], report.exposed) == (["body"], {})
    assert "head, whose weights the client holds anyway" in str(report)
    expected = words @ normal(4, 4) @ words.T
    assert distance(pcmm.Client(tmp_path / "a")(np.arange(9)), expected) < 1e-5
    assert pcmm.export(model, tmp_path / "b", only="*").exposed == {"head": "e"}


def test_a_layer_that_the_client_holds_only_in_part_is_encrypted(tmp_path):
    steps = "g = Gather(e, x) w = Concat<axis = 0>(e, more) [head] y = Gemm<transB = 1>(g, w)"
    text = f"(int64[n] x) => (float[n, 12] y) {{ {steps} }}"
    report = pcmm.export(parse(text, e=normal(9, 4), more=normal(3, 4) + 1), tmp_path / "a")
    assert report.exposed == {"head": "e"}


def test_summary_and_export_agree_on_what_the_client_holds(tmp_path):
    model = nn.ModuleDict({"words": nn.Embedding(24, 8), "attention": nn.MultiheadAttention(8, 2)})
    model.words.weight = model.attention.in_proj_weight
    private = pcmm.convert(model, only="attention")
    before, written = pcmm.summary(private), pcmm.export(private, tmp_path / "a")
    assert before.held_share == written.held_share == (24 * 8 + 32) / (24 * 8 + 32 + 64)
    assert before.exposed == written.exposed


def test_a_scikit_learn_model_is_sent_to_skl2onnx(tmp_path):
    with pytest.raises(TypeError, match="skl2onnx"):
        pcmm.export(ESTIMATORS["ridge"](), tmp_path / "a")
