"""A NaN or an infinity spoils what depends on it, and nothing else."""

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("balance", [False, True])
def test_the_outputs_that_are_not_finite_in_torch_are_nan(each_layer, value, balance):
    layer, x = each_layer[0], torch.randn(each_layer[1], dtype=torch.float64)
    private = pcmm.convert(layer, balance=balance, simulate=True)
    clean = private(x)
    x[0, 1].view(-1)[0] = value
    y, expected = private(x), layer(x)
    assert torch.equal(y.isnan(), ~expected.isfinite())
    assert torch.equal(y[1:], clean[1:])
    torch.testing.assert_close(y[~y.isnan()], expected[~y.isnan()], rtol=0, atol=0.03)


def test_the_server_sees_the_same_requests(requests_of):
    private = pcmm.convert(nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)))
    log, x = requests_of(private), torch.randn(2, 3)
    private(x)
    x[1, 2] = torch.nan
    assert private(x).isnan().tolist() == [[False, False], [True, True]]
    seen = [(name, enc.shape, len(enc.to_bytes())) for name, enc in log]
    assert seen[:2] == seen[2:]
