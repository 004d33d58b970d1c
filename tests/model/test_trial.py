"""`choose_bits`."""

import numpy as np
import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from benchmarks.hard_models import LogSpectrum, tone
from tests.model.tables import tried
from tests.onnx.models import distance, normal, parse, reference, session


def mlp():
    return nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 10))


@pytest.mark.parametrize(("bands", "hiss"), [(0, 1e-4), (40, 1e-3)])
def test_a_log_spectrum_comes_within_the_tolerance(bands, hiss):
    model, x = LogSpectrum(bands), tone(hiss)
    assert tried(model, x, weight_bits=8)[0] > 0.1
    assert tried(model, x, **pcmm.choose_bits(model, x))[0] <= 0.01


@pytest.mark.parametrize("tolerance", [0.05, 1e-4])
def test_the_bits_are_enough_on_other_inputs_and_one_is_spare(tolerance):
    model, x = mlp(), torch.randn(64, 40)
    options = pcmm.choose_bits(model, x, tolerance=tolerance)
    assert tried(model, x, **options)[0] <= tolerance
    assert tried(model, torch.randn(64, 40), **options)[0] <= tolerance
    bare = {kind: {name: n - 1 for name, n in bits.items()} for kind, bits in options.items()}
    for name, bits in bare["weight_bits"].items():
        fewer = bare | {"weight_bits": bare["weight_bits"] | {name: bits - 1}}
        assert tried(model, x, **fewer)[0] > 0.9 * tolerance


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.idle, self.plain = (nn.Linear(64, 64) for _ in range(4))

    def forward(self, x, *, mix):
        x += 1
        return {"y": self.plain(self.loud(x) + mix * self.quiet(x))}


def test_bits_go_where_they_matter_and_the_options_come_back():
    x = torch.zeros(16, 64).normal_()
    before = x.clone()
    options = pcmm.choose_bits(Branches(), x, mix=0.02, exclude=iter(["plain"]), balance=False)
    assert torch.equal(x, before)
    assert options["weight_bits"].keys() == {"loud", "quiet"}
    assert options["weight_bits"]["quiet"] <= options["weight_bits"]["loud"] - 3
    assert (options["exclude"], options["balance"]) == (["plain"], False)


def test_the_options_for_an_onnx_model_are_exports(tmp_path):
    text = "(float[n, 8] x) => (float[2, n, 4] y) { h = MatMul(x, a) y = MatMul(h, b) }"
    model, x = parse(text, a=normal(8, 6), b=normal(2, 6, 4)), normal(20, 8)
    pcmm.export(model, tmp_path / "b", **pcmm.choose_bits(model, x, tolerance=1e-5))
    (expected,) = reference(session(model), x)
    assert 1e-6 < distance(np.asarray(pcmm.Client(tmp_path / "b")(x)), expected) <= 1e-5


def test_it_says_so_if_no_bits_are_enough():
    with pytest.raises(pcmm.RangeError, match=r"no bits .* 1e-12: with 24 and 32 bits"):
        pcmm.choose_bits(mlp(), torch.randn(4, 40), tolerance=1e-12)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ((), {}, TypeError, "needs samples"),
        ((torch.ones(0, 40),), {}, ValueError, "no values to compare"),
        ((torch.full((1, 40), torch.nan),), {}, ValueError, "no values to compare"),
        ((torch.ones(40),), {"tolerance": 0}, ValueError, "above 0"),
        ((torch.ones(40),), {"tolerance": torch.nan}, ValueError, "above 0"),
        ((torch.ones(40),), {"tolerance": "1%"}, TypeError, "must be a number"),
    ],
)
def test_a_call_that_can_measure_nothing_is_refused(inputs, options, error, message):
    with pytest.raises(error, match=message):
        pcmm.choose_bits(mlp(), *inputs, **options)
