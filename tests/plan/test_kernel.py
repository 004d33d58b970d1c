"""The integer kernel against torch's convolutions, and its geometry."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._plan.geometry import ConvGeometry, LinearGeometry, geometry_from_json
from pcmm_torch._plan.kernel import Kernel, float_product
from pcmm_torch._plan.quantize import quantize_weights
from pcmm_torch._tensor.products import apply_kernel

KEY = pcmm.SecretKey.generate()


def simulated(kernel, x, bound):
    return torch.from_numpy(kernel.simulate(x.numpy(), bound))


def encrypted(kernel, x):
    return KEY.decrypt(apply_kernel(kernel, KEY.public_key.encrypt(x, max_abs=7)))


uneven_same = pytest.mark.filterwarnings("ignore:Using padding='same':UserWarning")


@st.composite
def convolutions(draw):
    """A float64 torch convolution whose weights are 4-bit integers, and an input that fits."""
    dims, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def each_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * dims))

    channels = [groups * draw(st.integers(1, 2)) for _ in range(2)]
    options = {"stride": each_axis(1, 3), "padding": each_axis(0, 2), "dilation": each_axis(1, 2)}
    if transposed := draw(st.booleans()):
        limits = map(max, options["stride"], options["dilation"])
        options["output_padding"] = [draw(st.integers(0, limit - 1)) for limit in limits]
    else:
        options["padding_mode"] = draw(
            st.sampled_from(["zeros", "reflect", "replicate", "circular"])
        )
        if named := draw(st.sampled_from([None, "same", "valid"])):
            options |= {"padding": named, "stride": 1}
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    conv = kind(*channels, each_axis(1, 5 - dims), groups=groups, dtype=torch.float64, **options)
    conv.requires_grad_(False).weight.random_(-7, 8).view(-1)[0] = 7
    conv.bias.random_(-99, 100)
    batch = draw(st.sampled_from([(), (1,), (2,)]))
    x = torch.randint(-7, 8, (*batch, channels[0], *each_axis(1, 9 - 2 * dims)))
    try:
        assume(conv(x.double()).numel())
    except RuntimeError:
        with pytest.raises(ValueError, match="too small"):
            ConvGeometry.of(conv).output_shape(x.shape)
        assume(False)
    return conv, x


@uneven_same
@settings(max_examples=200)
@given(convolutions())
def test_every_convolution_equals_torch_on_integers(case):
    conv, x = case
    layer = pcmm.EncryptedConv.from_float(conv, weight_bits=4)
    result = KEY.decrypt(layer(KEY.public_key.encrypt(x, max_abs=7)))
    assert torch.equal(result.double(), conv(x.double()))
    assert torch.equal(layer.to_float()(x.double()), conv(x.double()))


@uneven_same
@settings(max_examples=100)
@given(convolutions())
def test_a_simulation_equals_torch_and_compiles_nothing(case):
    conv, x = case
    conv.bias = None
    geometry = ConvGeometry.of(conv)
    assert geometry_from_json(json.loads(json.dumps(geometry.to_json()))) == geometry
    kernel = Kernel(geometry, conv.weight.long())
    assert torch.equal(simulated(kernel, x, 7).double(), conv(x.double()))
    assert not kernel.matrix.is_compiled
    assert np.array_equal(Kernel.from_matrix(geometry, kernel.matrix).weights, conv.weight)
    assert torch.equal(geometry.from_output(geometry.by_output(conv.weight)), conv.weight)


@given(convolutions())
def test_the_gain_is_reached_on_a_large_enough_input(case):
    conv, _ = case
    geometry = ConvGeometry.of(conv)
    ones = np.ones((conv.in_channels, *[12] * geometry.dims))
    largest = float_product(geometry, ones, conv.weight.abs().numpy()).max()
    assert Kernel(geometry, conv.weight.long()).gain == largest


def test_padding_may_be_uneven_or_negative_and_weights_wide():
    w, x = torch.randint(-300, 300, (2, 3, 2, 2)), torch.randint(-7, 8, (1, 3, 5, 4))
    kernel = Kernel(ConvGeometry(3, 2, (2, 2), (1, 1), ((0, 0), (0, 0)), (1, 1)), w)
    kernel = kernel.with_geometry(ConvGeometry(3, 2, (2, 2), (2, 1), ((0, 3), (-1, 2)), (1, 1)))
    expected = F.conv2d(F.pad(x, (-1, 2, 0, 3)).double(), w.double(), stride=(2, 1)).long()
    assert torch.equal(encrypted(kernel, x), expected)
    assert torch.equal(simulated(pickle.loads(pickle.dumps(kernel)), x, 7), expected)


def test_a_transposed_convolution_pays_nothing_for_its_stride():
    w, shape = torch.randint(-127, 128, (8, 8, 4, 4)), (1, 8, 6, 6)
    geometries = [ConvGeometry.of(nn.ConvTranspose2d(8, 8, 4, stride)) for stride in (1, 2, 4)]
    additions = [Kernel(geometry, w).additions(shape) for geometry in geometries]
    assert additions == sorted(additions, reverse=True)
    assert {geometry.work(shape) for geometry in geometries} == {w.numel() * 36}


@settings(max_examples=100)
@given(
    st.integers(1, 7), st.integers(1, 6), st.integers(1, 6), st.tuples(*[st.integers(-3, 6)] * 2)
)
def test_a_transposed_convolution_adds_only_what_overlaps(taps, stride, dilation, padding):
    assume(4 * stride + dilation * (taps - 1) + 1 > sum(padding))
    geometry = ConvGeometry(1, 1, (taps,), (stride,), (padding,), (dilation,), transposed=True)
    w, x = torch.randint(-7, 8, (1, 1, taps)), torch.randint(-7, 8, (1, 5))
    kernel, crop = Kernel(geometry, w), (-padding[0], -padding[1])

    def reference(x, w):
        full = F.conv_transpose1d(x.double(), w.double(), stride=stride, dilation=dilation)
        return F.pad(F.pad(full, (9, 9)), (crop[0] - 9, crop[1] - 9)).long()

    assert torch.equal(encrypted(kernel, x), reference(x, w))
    assert torch.equal(simulated(kernel, x, 7), reference(x, w))
    terms = reference(torch.ones_like(x), torch.ones_like(w))
    assert kernel.additions(x.shape) == 5 * kernel.matrix.additions + (terms - 1).clamp(min=0).sum()


def test_a_simulation_is_exact_past_float64_and_checks_its_range():
    w, x = torch.randint(-(2**31), 2**31, (3, 8)), torch.randint(-(2**28), 2**28, (5, 8))
    kernel = Kernel(LinearGeometry(8, 3), w)
    assert torch.equal(simulated(kernel, x, 2**28), x @ w.T)
    with pytest.raises(pcmm.RangeError):
        simulated(kernel, x, 2**32)


def test_a_plan_must_fit_the_geometry():
    grouped = ConvGeometry.of(nn.Conv1d(2, 2, 1, groups=2))
    with pytest.raises(ValueError, match="does not fit"):
        Kernel.from_matrix(grouped, pcmm.Plan.compile([[1, 2]])._matrix)
    with pytest.raises(ValueError, match="join the layer's 2 groups"):
        Kernel.from_matrix(grouped, pcmm.Plan.compile([[1, 2], [0, 1]])._matrix)


@pytest.mark.parametrize(
    "change",
    [
        {"kind": ["conv"]},
        {"stride": [0]},
        {"stride": [1, 1]},
        {"padding": [1]},
        {"groups": 3},
        {"in_channels": 2.0},
        {"padding_mode": "mirror"},
        {"transposed": "no"},
        {"surplus": 1},
    ],
)
def test_an_odd_stored_geometry_is_a_format_error(change):
    with pytest.raises(pcmm.FormatError):
        geometry_from_json(ConvGeometry.of(nn.Conv1d(2, 2, 3)).to_json() | change)


@pytest.mark.parametrize("bits", range(2, 17))
def test_weights_fill_their_bits_and_round_to_the_nearest(bits):
    w = torch.randn(4, 9) * torch.tensor([[1.0], [1e-6], [0.0], [1e6]])
    integers, scale = map(torch.from_numpy, quantize_weights(LinearGeometry(9, 4), w.numpy(), bits))
    largest = 2 ** (bits - 1) - 1
    assert integers.abs().amax(1).tolist() == [largest, largest, 0, largest]
    assert ((integers * scale[:, None] - w).abs() <= scale[:, None] * 0.500001).all()
    with pytest.raises(pcmm.RangeError, match="output 0 hold nan"):
        quantize_weights(LinearGeometry(9, 4), w.numpy() * math.nan, bits)


@uneven_same
@given(convolutions())
def test_a_simulation_is_the_same_in_any_pieces(case):
    conv, x = case
    kernel = Kernel(ConvGeometry.of(conv), conv.weight.long())
    whole = simulated(kernel, x, 7)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pcmm_torch._plan.kernel._AT_ONCE", 50)
        assert torch.equal(simulated(kernel, x, 7), whole)
