"""An ONNX model in memory: converted, rounded again, and beside its float form."""

import copy

import numpy as np
import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch._client.links import Link
from pcmm_torch._onnx.export.draft import Draft, float_graph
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


def test_one_draft_is_rounded_in_several_ways(key):
    draft, expected = Draft.of(MODEL), float_graph(MODEL)(X)
    np.testing.assert_allclose(expected, (X + normal(4)) @ W @ normal(2, 4, 4), atol=1e-5)
    coarse, fine = (
        draft.private(Link(key=key, simulate=True), weight_bits={"*": 14, "second.1": bits})
        for bits in (3, 14)
    )
    assert distance(coarse(X)[1], expected[1]) > 0.03
    assert distance(coarse(X)[0], expected[0]) < 1e-3 > distance(fine(X), expected)
