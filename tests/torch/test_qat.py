"""`prepare_qat`: it rounds as `convert` does, it trains, and `convert` takes the result."""

import copy
import pickle
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from benchmarks import accuracy
from pcmm_torch._torch.surgery import client_layers


class ByHand(nn.Module):
    """It multiplies by its layers' weights in other ways than by calling them."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 5), nn.Linear(5, 4)

    def forward(self, x):
        hidden = torch.addmm(self.a.bias, x, self.a.weight.t()).tanh()
        return (self.b.weight.to(x.dtype) @ hidden.T).T


class ByKeyword(ByHand):
    def forward(self, x):
        hidden = torch.addmm(input=self.a.bias, mat1=x, mat2=torch.t(input=self.a.weight)).tanh()
        return torch.mm(input=hidden, mat2=self.b.weight.T)


class ToAMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, kdim=4, vdim=3)

    def forward(self, x):
        return self.attention(x, x[..., :4], x[..., 3:])[0]


def tied():
    model = nn.Sequential(nn.Embedding(7, 6), nn.Linear(6, 7))
    model[1].weight = model[0].weight
    return model


MODELS = {
    "mlp": lambda: (nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)), (2, 3, 6)),
    "conv": lambda: (
        nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular", groups=2),
        (2, 4, 4, 4),
    ),
    "transposed": lambda: (nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2), (4, 5)),
    "normed": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), (2, 6)),
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True), (2, 3, 8)),
    "by hand": lambda: (ByHand(), (3, 6)),
    "by keyword": lambda: (ByKeyword(), (3, 6)),
    "to a memory": lambda: (ToAMemory(), (3, 2, 6)),
    "tied": lambda: (tied(), None),
}


@pytest.mark.filterwarnings("ignore::pcmm_torch.AccuracyWarning")
@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_the_copy_computes_what_convert_will_before_and_after_a_step(kind, balance):
    model, shape = MODELS[kind]()
    model, options = model.double().eval(), {"weight_bits": 3, "activation_bits": 5}
    x = torch.arange(7) if shape is None else torch.randn(shape).double()
    tunable = pcmm.prepare_qat(model, **options, balance=balance)
    with torch.no_grad():
        before = tunable(x)
        assert not torch.allclose(before, model(x), atol=1e-3)
        same = pcmm.convert(model, **options, balance=balance, simulate=True, only="*")
        torch.testing.assert_close(before, same(x))
    optimizer = torch.optim.Adam(tunable.parameters(), 0.05)
    tunable(x).sin().sum().backward()
    optimizer.step()
    assert not torch.allclose(tunable(x), before, atol=1e-3)
    torch.testing.assert_close(pcmm.convert(tunable, simulate=True, only="*")(x), tunable(x))


def test_gradients_pass_straight_through():
    layer, x = nn.Linear(6, 3), torch.randn(4, 6, requires_grad=True)
    tunable = pcmm.prepare_qat(layer, 2, 24)
    tunable(x).sum().backward()
    rounded = pcmm.convert(tunable).state_dict()["weight"]
    assert rounded.abs().unique().numel() <= 4
    torch.testing.assert_close(tunable.weight.grad, x.sum(0).expand(3, 6))
    torch.testing.assert_close(x.grad, rounded.sum(0).expand(4, 6))
    assert layer.weight.grad is None


def test_the_copy_is_an_ordinary_model_to_save_and_to_cast(tmp_path):
    model, x = MODELS["mlp"]()[0], torch.randn(2, 6)
    tunable = pcmm.prepare_qat(model, weight_bits={"0": 3}, activation_bits=6)
    assert tunable.training
    torch.save(tunable.state_dict(), tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
    for twin in (copy.deepcopy(tunable), pickle.loads(pickle.dumps(tunable))):
        assert torch.equal(twin(x), tunable(x))
        assert torch.equal(twin.double()[0].weight, model[0].weight.double())
        layers = client_layers(pcmm.convert(twin, simulate=True))
        assert [(each.weight_bits, each.activation_bits) for each in layers] == [(3, 6), (12, 6)]
    pcmm.export(private := pcmm.convert(tunable), tmp_path / "b")
    for skeleton in (model, tunable):
        assert torch.equal(pcmm.load(tmp_path / "b", model=skeleton)(x), private(x))


def test_bits_given_to_convert_win_and_a_layer_left_out_is_float():
    model, x = MODELS["mlp"]()[0], torch.randn(2, 6)
    tunable = pcmm.prepare_qat(model, 2)
    private = pcmm.convert(tunable, weight_bits=12, only="0")
    torch.testing.assert_close(private(x), model(x), rtol=0, atol=0.002)
    assert torch.equal(pcmm.prepare_qat(tunable, 5)(x), pcmm.prepare_qat(model, 5)(x))


def test_what_cannot_be_prepared_is_refused():
    with pytest.raises(ValueError, match="nothing to prepare"):
        pcmm.prepare_qat(nn.ReLU())
    with pytest.raises(ValueError, match="converted already"):
        pcmm.prepare_qat(pcmm.convert(nn.Linear(2, 2)))
    with pytest.raises(ValueError, match="weight_bits must be from 2 to 24"):
        pcmm.prepare_qat(nn.Linear(2, 2), 1)


def test_the_example_wins_back_most_of_what_two_bits_lose(capsys):
    with pytest.warns(pcmm.AccuracyWarning):  # for the model that was not fine-tuned
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "few_bits.py"))
    full, coarse, tuned = map(float, re.findall(r"(\S+)% right", capsys.readouterr().out))
    assert full - tuned < (full - coarse) / 3


@pytest.mark.slow
@torch.no_grad()
def test_the_demos_cnn_keeps_its_accuracy_at_three_bits_and_most_at_two(test_data):
    scores = {row["weight_bits"]: float(row["fine-tuned"][:-1]) for row in accuracy.qat(test_data)}
    assert scores[3] >= 98
    assert scores[2] >= 88
