"""Matrices that are picked or repeated at run time, against onnxruntime."""

import numpy as np
import pytest

import pcmm_torch as pcmm
from tests.onnx.models import client_holds, normal, parse

EXPERTS, X = normal(3, 4, 4) + 1, normal(5, 4, 4)
BATCH = "n = Shape<end = 1>(x)  s = Concat<axis = 0>(n, ones)"


def picking(steps, operands="x, w", stack=EXPERTS):
    text = f"""(float[N, 4, 4] x, int64[N] ids) => (float[N, 4, 4] y) {{
        {steps}  [e] y = MatMul({operands})
    }}"""
    return parse(text, stack=stack, ones=[1, 1], last=[-1])


@pytest.mark.parametrize("operands", ["x, w", "w, x"])
@pytest.mark.parametrize(
    ("steps", "stack"),
    [
        ("w = Gather(stack, ids)", EXPERTS),
        (
            "i = Unsqueeze(ids, last)  g = GatherND(stack, i)  w = Transpose<perm=[0,2,1]>(g)",
            EXPERTS,
        ),
        ("i = ReduceMax<keepdims = 0>(ids)  g = Gather(stack, i)  w = Transpose(g)", EXPERTS),
        (f"{BATCH}  w = Expand(stack, s)", EXPERTS[0]),
        ("s = Shape(x)  w = Expand(stack, s)", EXPERTS[:1]),
        (f"{BATCH}  w = Tile(stack, s)", EXPERTS[:1]),
    ],
)
def test_each_stored_matrix_is_a_layer(simulated, steps, stack, operands):
    private = simulated(picking(steps, operands, stack), X, np.array([2, 0, -1, 0, 0]))
    report = pcmm.summary(private)
    assert (len(report.layers), report.plain) == (stack.size // 16, [])


def test_an_expert_gets_only_its_own_rows_where_the_path_may_be_revealed(check, bundle):
    model = picking("w = Gather(stack, ids)")
    with pytest.raises(pcmm.UnsupportedError, match=r"'e\.0', 'e\.1', 'e\.2'.*reveal_path"):
        pcmm.export(model, bundle)
    report = check(model, X, np.array([2, 0, 2, 2, 2]), reveal_path=True)
    assert not report.exposed
    assert not client_holds(bundle, EXPERTS)
    private = pcmm.load(bundle, reveal_path=True)
    report = pcmm.summary(private, X, [2, 0, 2, 2, 2])
    shapes = {layer.name: layer.input_shape for layer in report.layers}
    assert (shapes, report.totals.encrypted_share) == ({"e.0": (4, 4), "e.2": (16, 4)}, 1)
    with pytest.raises(ValueError, match="cannot run on this input"):
        private(X, [3, 0, 2, 2, 2])


def test_a_matrix_that_is_repeated_for_the_batch_shows_no_path(check):
    check(picking(f"{BATCH}  w = Expand(stack, s)", stack=EXPERTS[0]), X, np.zeros(5, int))


@pytest.mark.parametrize(
    "steps", ["w = Gather<axis = 1>(stack, ids)", "s = Shape(x)  w = Tile(stack, s)"]
)
def test_a_step_that_changes_the_matrices_leaves_them_plain(bundle, steps):
    with pytest.raises(ValueError, match="'w' is computed from the input"):
        pcmm.export(picking(steps), bundle)
