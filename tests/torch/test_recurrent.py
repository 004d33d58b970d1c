"""Recurrent layers and their cells, against torch's own."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_sequence

import pcmm_torch as pcmm

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

KINDS = {
    "lstm": nn.LSTM,
    "projected": functools.partial(nn.LSTM, proj_size=2),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
}
STACKED = {"num_layers": 2, "bidirectional": True, "dropout": 0.5}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(
    ("options", "shape"),
    [({"bias": False}, (3, 2)), ({"batch_first": True, **STACKED}, (2, 3, 2))],
)
def test_a_sequences_inputs_take_one_round_and_its_states_one_each(kind, options, shape, check):
    model = kind(2, 3, **options).eval()
    x = torch.randn(shape)
    asked = check(model, x, model(x)[1])
    weights = [name for name, _ in model.named_parameters() if name.startswith("weight")]
    assert {name: asked.count(name) for name in asked} == {
        name: 1 if "_ih_" in name else 3 for name in weights
    }


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_packed_sequences_of_any_order(kind):
    model = kind(2, 3, **STACKED).eval()
    x = pack_sequence([torch.randn(length, 2) for length in (2, 4, 1)], enforce_sorted=False)
    expected, state = model(x, start := model(x)[1])
    got, its_state = pcmm.convert(model, weight_bits=14, simulate=True)(x, start)
    torch.testing.assert_close((got.data, its_state), (expected.data, state), rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "kind",
    [nn.LSTMCell, nn.GRUCell, nn.RNNCell, functools.partial(nn.RNNCell, nonlinearity="relu")],
)
@pytest.mark.parametrize("shape", [(2,), (4, 2)])
def test_a_cell_takes_two_rounds(kind, shape, check):
    cell, x = kind(2, 3), torch.randn(shape)
    assert check(cell, x, cell(x)) == ["weight_ih", "weight_hh"]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 4, bidirectional=True), nn.Linear(8, 2)
        parametrizations.weight_norm(self.lstm, "weight_hh_l0")

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(x)[0])


def test_a_recurrent_model_is_wholly_encrypted_and_can_be_kept(round_trip):
    x = torch.randn(3, 2, 4)
    assert not round_trip(Tagger, x).plain
    private = pcmm.convert(Tagger(), simulate=True)
    assert pcmm.summary(private, x).totals.encrypted_share == 1
    for twin in (copy.deepcopy(private), pickle.loads(pickle.dumps(private))):
        assert torch.equal(twin(x), private(x))
    assert private.double()(x.double()).dtype == torch.float64


def test_one_matrix_of_a_layer_can_be_excluded(check):
    assert check(nn.GRU(2, 3), torch.randn(4, 2), exclude="weight_hh*") == ["weight_ih_l0"]
