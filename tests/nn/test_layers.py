"""`EncryptedLinear` and `EncryptedConv` as torch modules."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import pcmm_torch as pcmm

KEY = pcmm.SecretKey.generate()
encrypt = KEY.public_key.encrypt


def assert_matches_its_float_twin(layer, enc, **options):
    """Against the rounded weights and the rounded input, only the bias's rounding remains."""
    result = layer(enc, **options)
    expected = layer.to_float().double()(KEY.decrypt(enc).double(), **options).detach()
    assert result.shape == expected.shape
    assert ((KEY.decrypt(result) - expected).abs() <= result.scale / 2 + 1e-5).all()


@pytest.mark.parametrize("shape", [(6,), (3, 6), (2, 1, 2, 6), (0, 6)])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_linear_layer_takes_any_batch_and_stays_near_the_float_one(shape, per_channel):
    linear, x = nn.Linear(6, 4), torch.rand(shape)
    layer = pcmm.EncryptedLinear.from_float(linear, per_channel=per_channel)
    assert_matches_its_float_twin(layer, encrypt(x, max_abs=1.0))
    result = KEY.decrypt(layer(encrypt(x, max_abs=1.0)))
    torch.testing.assert_close(result, linear(x), atol=0.01, rtol=0)


def test_layers_stack_with_no_round_trip():
    conv, linear, x = nn.Conv2d(1, 4, 5, stride=2), nn.Linear(144, 10), torch.rand(1, 1, 28, 28)
    between = (nn.AvgPool2d(2), nn.Flatten())
    stack = nn.Sequential(
        pcmm.EncryptedConv.from_float(conv), *between, pcmm.EncryptedLinear.from_float(linear)
    )
    result = KEY.decrypt(stack(encrypt(x, max_abs=1.0, bits=8)))
    torch.testing.assert_close(result, nn.Sequential(conv, *between, linear)(x), atol=0.01, rtol=0)
    with pytest.raises(pcmm.RangeError, match=r"weight_bits=8 .* Lower weight_bits"):
        stack(encrypt(x, max_abs=1.0, bits=16))


@pytest.mark.parametrize(
    "module",
    [nn.Linear(4, 3), nn.Conv1d(4, 6, 2, groups=2), nn.ConvTranspose1d(4, 6, 2, 2, groups=2)],
    ids=lambda module: type(module).__name__,
)
def test_scales_by_feature_are_refused_until_they_are_folded_in(module):
    is_linear = isinstance(module, nn.Linear)
    kind = pcmm.EncryptedLinear if is_linear else pcmm.EncryptedConv
    max_abs = torch.tensor([0.71, 1.9, 1.13, 3.7]).reshape((4,) if is_linear else (4, 1))
    x = torch.rand((2, 4) if is_linear else (2, 4, 5)) * max_abs
    enc = encrypt(x, max_abs=max_abs)
    with pytest.raises(pcmm.UnsupportedError, match=r"input_scale=enc\.scale"):
        kind.from_float(module)(enc)
    layer = kind.from_float(module, input_scale=enc.scale, weight_bits=12, per_channel=True)
    assert_matches_its_float_twin(layer, enc)
    torch.testing.assert_close(KEY.decrypt(layer(enc)), module(x), atol=0.005, rtol=0)
    with pytest.raises(pcmm.UnsupportedError):
        layer(encrypt(x, max_abs=4.0))


def test_scales_on_axes_that_are_not_summed_pass_through():
    by_sample = encrypt(torch.rand(2, 3), max_abs=torch.tensor([[1.0], [1.777]]))
    assert_matches_its_float_twin(pcmm.EncryptedLinear(3, 2), by_sample)
    by_channel = encrypt(torch.rand(2, 2, 5), max_abs=torch.tensor([[1.0], [1.777]]))
    assert_matches_its_float_twin(pcmm.EncryptedConv(2, 4, 3, groups=2, dims=1), by_channel)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-12, 1e-8, 1e-6])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_bias_survives_zero_and_tiny_weights(size, per_channel):
    weight, bias, x = torch.randn(3, 4) * size, torch.tensor([0.37, -1.9, 0.0]), torch.rand(4)
    layer = pcmm.EncryptedLinear.from_float(weight, bias, per_channel=per_channel)
    result = KEY.decrypt(layer(encrypt(x, max_abs=1.0)))
    torch.testing.assert_close(result, weight @ x + bias, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("weight", "bias", "tolerance"),
    [([127.0, -1], 1000.5, 0), ([1.0, 1], 0.5, 0), ([90, 7.0], 0.2, 1e-3)],
)
def test_a_bias_is_not_lost_between_the_steps_of_integers(weight, bias, tolerance):
    layer = pcmm.EncryptedLinear.from_float([weight], [bias])
    result = KEY.decrypt(layer(encrypt([1, 0], max_abs=3)))
    assert result.item() == pytest.approx(weight[0] + bias, abs=tolerance)


def trained(norm):
    for tensor in (norm.weight, norm.running_var):
        tensor.data.uniform_(0.3, 2)
    norm.weight.data[0] *= -1
    norm.bias.data.normal_(), norm.running_mean.normal_()
    return norm.eval()


@pytest.mark.parametrize("dead", [1, 0, 1e-20])
def test_batch_norm_runs_on_a_layers_ciphertexts(dead):
    conv, norm, x = nn.Conv2d(1, 3, 2), trained(nn.BatchNorm2d(3)), torch.rand(2, 1, 3, 3)
    norm.weight.data[1] *= dead
    result = norm(pcmm.EncryptedConv.from_float(conv, weight_bits=12)(encrypt(x, max_abs=1.0)))
    torch.testing.assert_close(KEY.decrypt(result), norm(conv(x)), atol=0.003, rtol=0)
    with pytest.raises(pcmm.UnsupportedError, match=r"\.eval\(\)"):
        norm.train()(result)


def test_a_layer_takes_in_the_scales_of_a_batch_norm():
    first, norm, last = nn.Conv1d(1, 3, 2), trained(nn.BatchNorm1d(3)), nn.Linear(6, 2)
    model, x = nn.Sequential(first, norm, nn.Flatten(), last), torch.rand(2, 1, 3)
    expected = model(x)
    model[0], model[3] = pcmm.EncryptedConv.from_float(first), pcmm.EncryptedLinear.from_float(last)
    result = KEY.decrypt(model(encrypt(x, max_abs=1.0, bits=8)))
    torch.testing.assert_close(result, expected, atol=0.02, rtol=0)


def test_tiny_weights_count_when_the_input_is_large():
    weight, bias, x = torch.randn(3, 4) * 1e-9, torch.ones(3), torch.rand(4) * 1e9
    result = KEY.decrypt(pcmm.EncryptedLinear.from_float(weight, bias)(encrypt(x, max_abs=1e9)))
    torch.testing.assert_close(result, weight @ x + bias, atol=0.03, rtol=0)


def test_a_layer_follows_every_change_to_its_parameters():
    linear, layer = nn.Linear(3, 2), pcmm.EncryptedLinear(3, 2)
    x = torch.rand(3)
    enc = encrypt(x, max_abs=1.0)
    layer(enc)
    layer.load_state_dict(linear.state_dict())
    torch.testing.assert_close(KEY.decrypt(layer(enc)), linear(x), atol=0.01, rtol=0)
    layer.weight.data.zero_()
    torch.testing.assert_close(KEY.decrypt(layer(enc)), linear.bias)
    assert linear.weight.any()


@pytest.mark.parametrize(
    "layer",
    [pcmm.EncryptedLinear(4, 2, input_scale=0.5), pcmm.EncryptedConv(2, 2, 3, dims=1, bias=False)],
    ids=["linear", "conv"],
)
def test_a_used_layer_can_be_copied_pickled_and_run_in_inference_mode(layer):
    enc = encrypt(torch.rand(2, 4), max_abs=1.0)
    expected = KEY.decrypt(layer(enc))
    with torch.inference_mode():
        for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert torch.equal(KEY.decrypt(twin(enc)), expected)
    assert list(layer.state_dict()) == list(layer.to_float().state_dict())


def test_from_float_takes_arrays_and_half_precision_and_draws_no_random_numbers():
    half, state = nn.Linear(2, 2).bfloat16(), torch.get_rng_state()
    assert pcmm.EncryptedLinear.from_float(half).to_float().weight.dtype == torch.bfloat16
    layer = pcmm.EncryptedLinear.from_float(np.array([[127, -1]]), [2.0])
    assert KEY.decrypt(layer(encrypt([1, 3], max_abs=3))).tolist() == [126.0]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_convolution_takes_torch_arguments_and_output_size():
    layer = pcmm.EncryptedConv(2, 3, 3, 2, 1, 1, dims=1, transposed=True, per_channel=True)
    assert layer.output_padding == (1,)
    enc = encrypt(torch.rand(1, 2, 4), max_abs=1.0)
    for options in ({}, {"output_size": [7]}, {"output_size": (1, 3, 8)}):
        assert_matches_its_float_twin(layer, enc, **options)
    assert_matches_its_float_twin(layer, enc[:0])
    assert_matches_its_float_twin(pcmm.EncryptedConv(2, 3, 3, padding=1, dims=1), enc[:0])
    with pytest.raises(ValueError, match=r"from \(7,\) to \(8,\)"):
        layer(enc, output_size=[9])


def test_the_repr_gives_sizes_and_bits():
    assert repr(pcmm.EncryptedLinear(784, 128, weight_bits=4)) == (
        "EncryptedLinear(in_features=784, out_features=128, bias=True, weight_bits=4)"
    )
    assert repr(pcmm.EncryptedConv(3, 8, 3)) == (
        "EncryptedConv(3, 8, kernel_size=(3, 3), stride=(1, 1), dims=2, weight_bits=8)"
    )


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pcmm.EncryptedLinear(2, 2)(torch.ones(2)), TypeError, "takes an EncryptedTensor"),
        (lambda: pcmm.EncryptedConv(1, 1, 1)(torch.ones(1, 1, 1)), TypeError, "EncryptedTensor"),
        (lambda: pcmm.EncryptedLinear(2, 2)(encrypt([1], max_abs=1)), ValueError, r"\(1,\).*2\)"),
        (lambda: pcmm.EncryptedConv(2, 1, 1)(encrypt([[[1]]], max_abs=1)), ValueError, "batch, 2"),
        (lambda: pcmm.EncryptedLinear(2, 2, weight_bits=17), ValueError, "from 2 to 16"),
        (lambda: pcmm.EncryptedLinear(2, 2, method="fast"), ValueError, "method"),
        (lambda: pcmm.EncryptedLinear(2, 2, input_scale=0), ValueError, "positive"),
        (lambda: pcmm.EncryptedLinear(2, 2, input_scale=[[1], [2]]), ValueError, "each input"),
        (lambda: pcmm.EncryptedConv(1, 1, 3, dims=4), ValueError, "dims"),
        (lambda: pcmm.EncryptedConv(1, 1, (3, 3, 3)), ValueError, "set dims"),
        (lambda: pcmm.EncryptedConv.from_float(nn.Linear(1, 1)), TypeError, "not a Linear"),
        (lambda: pcmm.EncryptedLinear.from_float(nn.ReLU()), TypeError, "not a ReLU"),
        (lambda: pcmm.EncryptedLinear.from_float(Doubled(1, 1)), pcmm.UnsupportedError, "convert"),
        (lambda: pcmm.EncryptedLinear.from_float(nn.LazyLinear(1)), ValueError, "no weights yet"),
        (lambda: pcmm.EncryptedLinear.from_float([[np.inf]]), pcmm.RangeError, "inf"),
        (lambda: pcmm.EncryptedLinear.from_float([[1.0]], [np.nan]), pcmm.RangeError, "bias"),
        (lambda: pcmm.EncryptedLinear.from_float([[1.0]], [1, 2]), ValueError, r"not \(2,\)"),
        (lambda: pcmm.EncryptedLinear(1, 1, device="meta").to_float(), ValueError, "meta"),
    ],
)
def test_misuse_is_refused_with_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
