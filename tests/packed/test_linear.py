"""The linear layer with encrypted weights."""

import copy

import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch import packed
from tests.packed.parties import key_for, sent


def encrypted(linear, scheme="ckks"):
    public_key = key_for(scheme).public_key
    return packed.EncryptedLinear.from_float(linear, public_key, max_abs=(3, 1), batch=6)


def run(layer, x, scheme="ckks"):
    key, job = key_for(scheme), sent(layer.job)
    reply = layer(sent(job.encrypt_left(x, key.public_key)), key.evaluation_key(job))
    return job.decrypt(sent(reply), key)


@pytest.mark.parametrize(("scheme", "tolerance"), [("bfv", 3e-3), ("ckks", 1e-5)])
@pytest.mark.parametrize(("shape", "bias"), [((10,), True), ((2, 3, 10), True), ((4, 10), False)])
def test_it_matches_the_torch_layer(shape, bias, scheme, tolerance):
    linear, x = torch.nn.Linear(10, 7, bias=bias), torch.rand(shape) * 6 - 3
    y = run(sent(encrypted(linear, scheme)), x, scheme)
    torch.testing.assert_close(y, linear(x).detach(), atol=tolerance, rtol=0)


def test_its_state_dict_and_its_copies_carry_the_weights():
    linear, x = torch.nn.Linear(4, 2), torch.rand(4)
    layer = encrypted(torch.nn.Linear(4, 2))
    layer.load_state_dict(copy.deepcopy(encrypted(linear)).state_dict())
    torch.testing.assert_close(run(layer, x), linear(x).detach())


def test_what_does_not_fit_is_refused():
    linear, key = torch.nn.Linear(4, 2), key_for("ckks")
    layer = encrypted(linear)
    with pytest.raises(ValueError, match=r"7 samples.*batch=6"):
        run(layer, torch.zeros(7, 4))
    with pytest.raises(ValueError, match=r"not \(\.\.\., 4\)"):
        run(layer, torch.zeros(5))
    with pytest.raises(TypeError, match="encrypt it with"):
        layer(torch.zeros(4), key.evaluation_key(layer.job))
    with pytest.raises(TypeError, match="not Conv1d"):
        encrypted(torch.nn.Conv1d(1, 1, 1))
    torch.nn.init.constant_(linear.bias, 10)
    with pytest.raises(pcmm.RangeError, match=r"bias\[0\] is over its max_abs of 1"):
        encrypted(linear)
