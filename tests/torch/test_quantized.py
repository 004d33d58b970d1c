"""Models that come in another shape: quantized, swapped by hand, or exported by torch."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization

import pcmm_torch as pcmm

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range|must run observer|float16)"),
]


def layers(private):
    return {layer.name: layer.weight_bits for layer in pcmm.summary(private).layers}


def assert_has_these_weights(private, weights):
    """Rounding them again would move them by far more."""
    state = private.state_dict()
    for name, weight in weights.items():
        torch.testing.assert_close(state[name], weight.detach(), rtol=1e-5, atol=1e-8)


def mlp():
    return nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.mark.parametrize("name", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_a_dynamically_quantized_model_keeps_its_integers(name, round_trip):
    def make():
        return quantization.quantize_dynamic(mlp(), {nn.Linear: getattr(quantization, name)})

    model, x = make(), torch.randn(4, 64)
    private = pcmm.convert(model)
    assert layers(private) == {"0": 8, "2": 8}
    assert_has_these_weights(
        private, {f"{i}.weight": model[i].weight().dequantize() for i in (0, 2)}
    )
    torch.testing.assert_close(private(x), model(x), rtol=0, atol=0.02)
    assert layers(pcmm.convert(model, weight_bits={"0": 4})) == {"0": 4, "2": 8}
    assert round_trip(make, x, meta=False, exclude="2").plain == ["2"]


@pytest.mark.parametrize(
    "kind",
    [lambda: nn.LSTM(4, 6, 2, bidirectional=True), lambda: nn.GRU(4, 6), lambda: nn.GRUCell(4, 6)],
)
def test_a_quantized_recurrent_layer_keeps_its_integers(kind):
    model, x = quantization.quantize_dynamic(nn.Sequential(kind())), torch.randn(3, 2, 4)
    x = x[0] if "Cell" in type(model[0]).__name__ else x
    private = pcmm.convert(model, simulate=True)
    weights = {f"0.{name}": w.dequantize() for name, w in model[0].get_weight().items()}
    assert_has_these_weights(private, weights)
    torch.testing.assert_close(private(x), model(x), rtol=0, atol=0.03)


@pytest.mark.skipif("onednn" not in torch.backends.quantized.supported_engines, reason="no oneDNN")
@pytest.mark.parametrize("scheme", [torch.per_tensor_symmetric, torch.per_tensor_affine])
def test_signed_activations_keep_their_sign(scheme, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "onednn")
    observer, x = (
        quantization.MinMaxObserver.with_args(dtype=torch.qint8, qscheme=scheme),
        torch.randn(32, 16),
    )
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(16, 8), nn.Linear(8, 4)).eval()
    # Without VNNI, oneDNN's sums of 16 bits overflow unless the weights have only 7.
    weights = quantization.default_weight_observer.with_args(quant_min=-64, quant_max=63)
    model.qconfig = quantization.QConfig(observer, weights)
    model = quantization.prepare(model)
    model(x)
    model = quantization.convert(model)
    got, expected = pcmm.convert(model, simulate=True)(x), model(x)
    assert got.dtype == expected.dtype == torch.qint8
    assert (got.int_repr().int() - expected.int_repr().int()).abs().max() <= 2


def in_training():
    stubs = quantization.QuantStub(), quantization.DeQuantStub()
    body = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    model = nn.Sequential(stubs[0], *body, stubs[1])
    model[2].weight.data.normal_()
    model.qconfig = quantization.get_default_qat_qconfig(torch.backends.quantized.engine)
    model = quantization.prepare_qat(quantization.fuse_modules_qat(model, ["1", "2", "3"]))
    model(torch.randn(32, 2, 4, 4))
    return model.apply(quantization.disable_observer).eval()


@pytest.mark.parametrize("finish", [lambda model: model, quantization.convert])
def test_a_model_from_quantization_aware_training_keeps_its_integers(finish, round_trip):
    trained, x = in_training(), torch.randn(4, 2, 4, 4)
    model = finish(copy.deepcopy(trained))
    private = pcmm.convert(model)
    assert layers(private) == {"1": 8, "5": 8}
    head = model[5]
    own = (
        head.weight().dequantize() if callable(head.weight) else head.weight_fake_quant(head.weight)
    )
    assert_has_these_weights(private, {"5.weight": own})
    step = float(trained[5].activation_post_process.scale)
    torch.testing.assert_close(private(x), model(x), rtol=0, atol=1.01 * step)
    round_trip(lambda: finish(in_training()), x, meta=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("configure", "bits", "regrouped"),
    [
        (lambda q: q.Int8WeightOnlyConfig(), 8, False),
        (lambda q: q.Int8DynamicActivationInt8WeightConfig(), 8, False),
        (lambda q: q.IntxWeightOnlyConfig(torch.int4), 4, False),
        (lambda q: q.IntxWeightOnlyConfig(torch.int4, granularity=q.PerGroup(8)), 24, True),
        (lambda q: q.Float8WeightOnlyConfig(), 24, True),
        (
            lambda q: q.qat.QATConfig(
                weight_config=q.qat.IntxFakeQuantizeConfig(torch.int4, "per_channel")
            ),
            4,
            False,
        ),
    ],
)
def test_torchaos_models_convert(configure, bits, regrouped, round_trip):
    torchao = pytest.importorskip("torchao.quantization")
    pytest.importorskip("torchao.quantization.qat")

    def make():
        torchao.quantize_(model := nn.Sequential(nn.Linear(64, 8)), configure(torchao))
        return model

    model, x = make(), torch.randn(4, 64)
    private = pcmm.convert(model)
    assert layers(private) == {"0": bits}
    assert private[0].weight.layers[0].regrouped == regrouped
    torch.testing.assert_close(private(x), model(x), rtol=0, atol=0.02)
    if not regrouped:
        weight = (model(torch.eye(64)) - model[0].bias).T
        torch.testing.assert_close(private.state_dict()["0.weight"], weight, rtol=0.005, atol=1e-6)
    round_trip(make, x, meta=False)


def swapped():
    return nn.Sequential(
        pcmm.EncryptedConv(2, 3, 2, padding=1, padding_mode="reflect", dims=1),
        nn.Flatten(),
        nn.Linear(15, 4),
        nn.Tanh(),
        pcmm.EncryptedLinear(4, 2, weight_bits=11),
    )


def in_float(model):
    return nn.Sequential(*(getattr(m, "to_float", lambda m=m: m)() for m in model))


def test_layers_that_were_swapped_by_hand_convert_with_their_bits(round_trip):
    model, x = swapped(), torch.randn(3, 2, 4)
    private = pcmm.convert(model)
    assert layers(private) == {"0": 8, "2": 24, "4": 11}
    assert type(model[4]) is pcmm.EncryptedLinear
    torch.testing.assert_close(private(x), in_float(model)(x), rtol=0, atol=0.01)
    assert layers(pcmm.convert(model, weight_bits=6))["4"] == 6
    assert not round_trip(swapped, x).plain


@pytest.mark.parametrize("skeleton", [swapped, lambda: in_float(swapped())])
def test_export_takes_the_layers_that_were_swapped(skeleton, tmp_path):
    model, x = swapped(), torch.randn(3, 2, 4)
    assert pcmm.export(model, tmp_path / "b").plain == ["2"]
    loaded = pcmm.load(tmp_path / "b", model=skeleton())
    torch.testing.assert_close(loaded(x), in_float(model)(x), rtol=0, atol=0.01)


def test_a_model_that_encrypts_by_itself_goes_on_doing_so():
    class ByHand(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.body, self.head = body, pcmm.EncryptedLinear(4, 2)
            self.key = pcmm.SecretKey.generate()

        def forward(self, x):
            hidden = self.key.public_key.encrypt(self.body(x).tanh(), max_abs=1.0)
            return self.key.decrypt(self.head(hidden))

    model, x = ByHand(nn.Linear(4, 4)), torch.randn(4)
    torch.testing.assert_close(pcmm.convert(model)(x), model(x), rtol=0, atol=0.01)
    with pytest.raises(ValueError, match=r"nothing to convert.*secret key"):
        pcmm.convert(ByHand(nn.Identity()))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript_is_named_as_the_cause():
    with pytest.raises(ValueError, match=r"nothing to convert.*TorchScript"):
        pcmm.convert(torch.jit.trace(nn.Linear(2, 2), torch.ones(2)))


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 4, 3, padding="same"), nn.BatchNorm1d(4)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.gru, self.mix = nn.GRU(4, 4, batch_first=True), nn.Parameter(torch.randn(4, 3))

    def forward(self, x, *, options):
        hidden = self.block(self.norm(self.conv(x)).mT)
        return {"scores": self.gru(hidden)[0] @ self.mix.float() * options["gain"]}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program_converts_exports_and_loads(decomposed, tmp_path):
    x, named = torch.randn(2, 2, 5), {"options": {"gain": torch.tensor(2.0)}}

    def program():
        exported = torch.export.export(Everything().eval(), (x,), named)
        return exported.run_decompositions() if decomposed else exported

    original = program()
    private = pcmm.convert(original, weight_bits=14)
    torch.testing.assert_close(
        private(x, **named), original.module()(x, **named), rtol=0, atol=0.02
    )
    report = pcmm.export(private, tmp_path / "b")
    assert {"conv", "block.linear1", "gru.weight_hh_l0", "mix"} <= layers(private).keys()
    assert not [name for name in report.plain if "norm" not in name and "bias" not in name]
    loaded = pcmm.load(tmp_path / "b", model=program())
    torch.testing.assert_close(loaded(x, **named), private(x, **named), rtol=0, atol=0)
