"""`AccuracyError`: it comes for a drowned result, after the pass, and never for a chance zero."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from tests.model.tables import linear
from tests.onnx.models import normal, parse


def blind_to_offsets(inputs, outputs):
    """Each row sums to zero, so that an offset in the input cancels."""
    layer = nn.Linear(inputs, outputs).double().requires_grad_(False)
    layer.weight -= layer.weight.mean(1, keepdim=True)
    return layer


def rows(count, width, offset=0.0):
    return offset + torch.randn(count, width, dtype=torch.float64)


@pytest.mark.parametrize(("inputs", "outputs", "offset"), [(8, 6, 1e9), (600, 600, 1e3)])
def test_it_comes_every_time_with_the_layer_the_remedy_and_the_rows(inputs, outputs, offset):
    private = pcmm.convert(nn.Sequential(blind_to_offsets(inputs, outputs)), simulate=True)
    x = rows(20, inputs)
    private(x)
    x[[3, 11]] += offset
    for _ in range(2):
        with pytest.raises(pcmm.AccuracyError, match=r"layer '0'.*choose_bits.*exclude") as caught:
            private(x)
        assert np.flatnonzero(caught.value.rows).tolist() == [3, 11]
    with pytest.raises(pcmm.AccuracyError):
        private(x[3])
    private(x[4:11])


def test_one_large_output_does_not_hide_the_others():
    layer = blind_to_offsets(64, 4)
    layer.weight[3] = 0.1
    with pytest.raises(pcmm.AccuracyError):
        pcmm.convert(layer, simulate=True)(rows(50, 64, 1e8))


def test_nor_do_most_outputs_hide_a_third():
    layer = blind_to_offsets(600, 600)
    layer.weight[200:] += 0.01
    with pytest.raises(pcmm.AccuracyError):
        pcmm.convert(layer, simulate=True)(rows(20, 600, 1e3))


def test_it_waits_for_the_last_request_and_survives_a_bundle(requests_of, tmp_path):
    model = nn.Sequential(blind_to_offsets(8, 6), nn.Linear(6, 2).double())
    pcmm.export(pcmm.convert(model), tmp_path / "b")
    private = pcmm.load(tmp_path / "b", model=model, compact=False)
    log = requests_of(private)
    private(rows(4, 8))
    with pytest.raises(pcmm.AccuracyError) as caught:
        private(rows(4, 8, 1e9))
    seen = [(name, enc.shape) for name, enc in log]
    assert seen == seen[:2] * 2
    assert pickle.loads(pickle.dumps(caught.value)).layers == ("0",)


def test_bits_that_were_set_get_a_warning_and_measuring_gets_neither():
    layer, x = blind_to_offsets(8, 6), rows(20, 8, 1e9)
    with pytest.warns(pcmm.AccuracyWarning):
        pcmm.convert(layer, weight_bits=24, simulate=True)(x)
    assert pcmm.summary(pcmm.convert(layer), x).error > 0.5
    with pytest.raises(pcmm.RangeError, match="no bits"):
        pcmm.choose_bits(layer, x)


def test_a_result_that_is_near_zero_by_chance_is_no_error():
    line = pcmm.convert(linear([0.3, -0.7], 0.1), simulate=True)
    for first in torch.linspace(-5, 5, 50):  # each of these lies on the boundary
        x = torch.stack([first, (0.3 * first + 0.1) / 0.7])
        assert abs(line(x)) < 1e-5
        assert line(torch.cat([x.repeat(100, 1), torch.randn(3, 2)])).shape == (103, 1)
    wide = pcmm.convert(nn.Linear(600, 600), simulate=True)
    for x in (torch.zeros(9, 600), torch.randn(600), 5 + torch.randn(40, 600)):
        wide(x)


def test_nor_is_one_that_is_exactly_zero():
    pruned = nn.Linear(600, 600, bias=False).requires_grad_(False)
    pruned.weight[100:] = 0
    assert not pcmm.convert(pruned, simulate=True)(torch.randn(50, 600))[:, 100:].any()
    edges = nn.Conv2d(1, 8, 3, bias=False).requires_grad_(False)
    edges.weight -= edges.weight.mean((2, 3), keepdim=True)
    assert pcmm.convert(edges, simulate=True)(torch.ones(30, 1, 9, 9)).abs().max() < 1e-5


@pytest.mark.parametrize("steps", ["y = Gemm(x, w, b)", "h = MatMul(x, w) y = Add(b, h)"])
def test_a_graphs_bias_counts(steps, tmp_path):
    text = f"(double[n, 8] x) => (double[n, 6] y) {{ {steps} }}"
    w, x = normal(8, 6).astype(float), normal(20, 8).astype(float) + 1e9
    pcmm.export(parse(text, w=w, b=-1e9 * w.sum(0)), tmp_path / "cancels")
    with pytest.raises(pcmm.AccuracyError) as caught:
        pcmm.Client(tmp_path / "cancels", simulate=True)(x)
    assert caught.value.outputs.shape == (20, 6)
    pcmm.export(parse(text, w=w - w.mean(0), b=np.full(6, 1e9)), tmp_path / "covers")
    assert pcmm.Client(tmp_path / "covers", simulate=True)(x) == pytest.approx(1e9, rel=1e-5)
