"""An ONNX model in memory: converted, rounded again, and beside its float form."""

import copy

import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch._onnx.export import draft
from tests.onnx.models import distance, normal, parse

W, X = normal(4, 4), normal(3, 4)
MODEL = parse(
    """(float[N, 4] x) => (float[2, N, 4] y) {
        [embed] e = Add(x, b)
        [first] h = MatMul(e, w)  [second] y = MatMul(h, pair)
    }""",
    w=W, b=normal(4), pair=normal(2, 4, 4),
)  # fmt: skip


def test_a_converted_model_has_each_layer_s_error_and_exports_as_the_file_does(tmp_path, key):
    private = pcmm.convert(MODEL, weight_bits=5, key=key)
    errors = [layer.error for layer in pcmm.summary(private, X).layers]
    assert len(errors) == 3
    assert all(0.005 < error < 0.1 for error in errors)
    pcmm.export(copy.deepcopy(private), tmp_path / "a")
    pcmm.export(MODEL, tmp_path / "b", weight_bits=5)
    assert read_manifest(tmp_path / "a").digest == read_manifest(tmp_path / "b").digest
    assert torch.equal(pcmm.load(tmp_path / "a", simulate=True)(X), private(X))
    with pytest.raises(ValueError, match="give it to convert"):
        pcmm.export(private, tmp_path / "c", exclude="first")


def test_other_bits_are_tried_without_cutting_the_model_again(monkeypatch):
    cuts, cut = [], draft.draft_graph
    monkeypatch.setattr(draft, "draft_graph", lambda *args: cuts.append(args) or cut(*args))
    options = pcmm.choose_bits(MODEL, X, tolerance=1e-3)
    assert len(cuts) == 1
    expected = (X + normal(4)) @ W @ normal(2, 4, 4)
    assert distance(pcmm.convert(MODEL, simulate=True, **options)(X), expected) < 1e-3


def test_each_matrix_of_a_stack_has_its_own_bits():
    expected = (X + normal(4)) @ W @ normal(2, 4, 4)
    coarse = pcmm.convert(MODEL, simulate=True, weight_bits={"*": 14, "second.1": 3})(X)
    assert distance(coarse[1], expected[1]) > 0.03
    assert distance(coarse[0], expected[0]) < 1e-3
