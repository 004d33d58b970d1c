"""The arithmetic of a converted layer, and what passes between it and its evaluator."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._client import layers as client
from pcmm_torch._client.layers import Layer
from pcmm_torch._client.links import Link
from pcmm_torch._plan.geometry import LinearGeometry
from pcmm_torch._plan.kernel import Kernel
from pcmm_torch._tensor.products import apply_kernel
from pcmm_torch._torch.surgery import client_layers


def mlp():
    return nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3))


def rounded(rows, bits):
    scale = rows.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (rows / scale).round() * scale


@given(st.integers(1, 9), st.integers(1, 9), st.integers(2, 16), st.integers(2, 14))
def test_weights_are_rounded_by_output_and_inputs_by_row(inputs, outputs, weight_bits, bits):
    layer = nn.Linear(inputs, outputs).double()
    layer.weight.data += layer.weight.sign()  # even, so that there is nothing to balance
    x = torch.randn(3, inputs).double() * torch.tensor([[1e-6], [1.0], [1e6]])
    private = pcmm.convert(layer, weight_bits=weight_bits, activation_bits=bits)
    expected = rounded(x, bits) @ rounded(layer.weight, weight_bits).T + layer.bias
    torch.testing.assert_close(private(x), expected, rtol=1e-10, atol=1e-9)


def test_a_convolution_rounds_each_image_as_a_whole():
    conv, x = nn.Conv2d(2, 3, 3, padding=1).double(), torch.randn(2, 2, 4, 4).double()
    weight = rounded(conv.weight.flatten(1), 4).view_as(conv.weight)
    expected = torch.conv2d(rounded(x.flatten(1), 5).view_as(x), weight, conv.bias, padding=1)
    torch.testing.assert_close(pcmm.convert(conv, weight_bits=4, activation_bits=5)(x), expected)


@pytest.mark.parametrize("method", ["auto", "bitplane", "cussen", "schoolbook"])
def test_every_method_and_backend_equals_simulation(backend, method):
    model, x = mlp(), torch.randn(2, 6)
    private = pcmm.convert(model, method=method)
    assert torch.equal(private(x), pcmm.convert(model, simulate=True)(x))
    assert method in ("auto", pcmm.summary(private).layers[0].method)


def test_simulation_compiles_no_plan_even_for_a_summary():
    private = pcmm.convert(mlp(), simulate=True)
    private(torch.randn(6))
    pcmm.summary(private)
    assert not any(
        kernel.matrix.is_compiled for kernel in client_layers(private)[0].link.kernels.values()
    )


def test_a_result_does_not_depend_on_its_batch(monkeypatch, requests_of):
    private = pcmm.convert(mlp(), weight_bits=8)
    x = torch.randn(5, 6) * torch.logspace(-3, 3, 5)[:, None]
    together = private(x)
    assert torch.equal(together, torch.stack([private(row) for row in x]))
    monkeypatch.setattr(client, "REQUEST_VALUES", 12)
    log = requests_of(private)
    assert torch.equal(private(x), together)
    assert [enc.shape[0] for _, enc in log] == [2, 2, 1, 2, 2, 1]


def test_the_evaluator_sees_the_same_public_facts_whatever_the_data(requests_of):
    private = pcmm.convert(nn.Linear(6, 2), weight_bits=8, activation_bits=12, compact=False)
    log = requests_of(private)
    for x in (torch.zeros(2, 6), torch.randn(2, 6) * 1e-9, torch.randn(2, 6).double() * 1e9):
        private(x)
    facts = {(tuple(e.shape), e.bound, float(e.scale), e.dtype) for _, e in log}
    assert facts == {((2, 6), 2047, 1.0, torch.int64)}


def test_zero_samples_and_zero_filters_give_the_bias():
    conv, x = nn.Conv2d(1, 2, 2), torch.randn(2, 1, 3, 3)
    conv.weight.data[0], x[0] = 0, 0
    y, bias = pcmm.convert(conv)(x), conv.bias.view(2, 1, 1).expand(2, 2, 2)
    assert torch.equal(y[0], bias)
    assert torch.equal(y[1, 0], bias[0])
    conv.weight.data.zero_()
    assert torch.equal(pcmm.convert(conv)(x)[1], bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_models_dtype_is_kept(dtype):
    model, x = mlp().to(dtype), torch.randn(4, 6).to(dtype)
    torch.testing.assert_close(pcmm.convert(model)(x), model(x), rtol=0.03, atol=0.02)


def test_float16_does_not_overflow_on_the_way():
    layer = nn.Linear(64, 1, bias=False).half()
    layer.weight.data.fill_(0.5)
    assert pcmm.convert(layer)(torch.full((64,), 1000.0).half()).item() == 32000


@pytest.mark.parametrize("shape", [(0, 6), (2, 0, 6), (6,), (2, 1, 3, 6)])
def test_any_leading_dimensions_work(shape, check):
    assert bool(check(mlp(), torch.randn(shape))) == (0 not in shape)


def test_a_non_contiguous_input_works_and_is_left_alone(check):
    x = torch.randn(6, 4, dtype=torch.float64).T
    before = x.clone()
    check(mlp().double(), x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.zeros(2, 7), ValueError, r"layer '0'.*\(2, 7\)"),
        (torch.zeros(6, dtype=torch.int64), TypeError, "layer '0'.*int64"),
        (torch.eye(6).to_sparse(), pcmm.UnsupportedError, "layer '0'.*sparse"),
    ],
)
def test_bad_input_names_the_layer(simulate, x, error, message):
    with pytest.raises(error, match=message):
        pcmm.convert(mlp(), simulate=simulate)(x)


def test_a_paillier_key_needs_no_limbs():
    paillier = pytest.importorskip("pcmm_torch.paillier")
    key, layer, x = paillier.SecretKey.generate(bits=2048), nn.Linear(3, 2), torch.randn(3)
    private = pcmm.convert(layer, key=key, weight_bits=16, activation_bits=32)
    torch.testing.assert_close(private(x), layer(x), rtol=0, atol=1e-4)
    assert pcmm.summary(private, x).totals.bytes_sent == 3 * 512


WEIGHTS = torch.tensor([[1, -2, 3], [0, 5, -7]])


def weightless(evaluator):
    scale = np.array([0.5, 2.0])
    return Layer(
        "fc", LinearGeometry(3, 2), 12, scale, 4, 8, 127, Link(transport=evaluator, compact=False)
    )


def over_the_wire(name, enc):
    kernel = Kernel(LinearGeometry(3, 2), WEIGHTS)
    reply = apply_kernel(kernel, pcmm.EncryptedTensor.from_bytes(enc.to_bytes()))
    return pcmm.EncryptedTensor.from_bytes(reply.to_bytes())


def test_a_layer_works_with_no_weights_on_its_side():
    layer, x = weightless(over_the_wire), np.array([[127.0, -3, 20]])
    assert np.array_equal(layer.exact(x), x @ WEIGHTS.numpy().T * layer.scale)
    assert layer(x, np.array([1.0, 2.0])).tolist() == [[97.5, -308.0]]


def under_another_key(reply):
    return pcmm.SecretKey.generate().public_key.encrypt(torch.zeros(1, 2).long(), max_abs=1)


@pytest.mark.parametrize(
    "tamper",
    [
        lambda reply: torch.zeros(1, 2),
        lambda reply: reply.T,
        lambda reply: reply * 1000,
        lambda reply: reply * 0.5,
        under_another_key,
    ],
    ids=["no ciphertext", "shape", "bound", "scaled", "another key"],
)
def test_an_ordinary_reply_that_does_not_fit_is_refused(tamper):
    layer = weightless(lambda name, enc: tamper(over_the_wire(name, enc)))
    with pytest.raises(pcmm.ServerError, match="stopped for good"):
        layer(np.ones((1, 3)))


def test_the_given_key_is_used_and_fresh_keys_differ(requests_of):
    key, seen = pcmm.SecretKey.generate(), []
    for choice in (key, None, None):
        private = pcmm.convert(
            nn.Linear(2, 2), key=choice, weight_bits=8, activation_bits=12, compact=False
        )
        log = requests_of(private)
        private(torch.tensor([[1.0, -1.0]]))
        seen.append(log[0][1])
    assert key.decrypt(seen[0]).tolist() == [[2047, -2047]]
    assert len({enc.public_key for enc in seen}) == 3


def test_a_saved_model_works_again_and_holds_no_secret():
    key, x = pcmm.SecretKey.generate(), torch.randn(2, 6)
    private = pcmm.convert(mlp(), key=key)
    file = io.BytesIO()
    torch.save([private, private.state_dict()], file)
    for secret in (key._scalar, key._scalar[::-1], key.to_bytes().splitlines()[2]):
        assert secret not in file.getvalue()
    revived = pickle.loads(pickle.dumps(private))
    assert client_layers(revived)[0].link.key.public_key != key.public_key
    assert torch.equal(revived(x), private(x))


def test_a_deep_copy_works_and_has_its_own_evaluator(requests_of):
    private, x = pcmm.convert(mlp()), torch.randn(2, 6)
    twin = copy.deepcopy(private)
    log = requests_of(twin)
    assert torch.equal(twin(x), private(x))
    assert len(log) == 2


def test_many_threads_may_share_a_model():
    model, inputs = mlp(), [torch.randn(3, 6) * 10**power for power in range(-8, 8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(pcmm.convert(model), inputs))
    simulated = pcmm.convert(model, simulate=True)
    assert all(torch.equal(y, simulated(x)) for x, y in zip(inputs, results, strict=True))
