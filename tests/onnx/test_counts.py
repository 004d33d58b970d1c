"""What the report learns from a client half: the weights that it holds, and its work."""

import numpy as np
import onnx
import pytest

import pcmm_torch as pcmm
from pcmm_torch._client.product import Rehearsal, rehearsal
from pcmm_torch._onnx.run.client_weights import held_weights
from tests.onnx.models import integers, normal, parse

X = normal(3, 4)
BRANCHES = """If(flag) <
    then_branch = yes () => (float[] a) {{ a = {} }},
    else_branch = no () => (float[] b) {{ b = Neg(h) }}>"""


class Tally(Rehearsal):
    def __init__(self):
        self.macs, self.unknown = 0, []

    def count_plain(self, macs):
        self.macs += macs

    def count_unknown(self, kind):
        self.unknown.append(kind)


def after_a_layer(steps, opset=23):
    weights = {"w": normal(4, 4), "v": normal(4, 5), "r": normal(1, 4, 4), "flag": np.True_}
    weights |= {"three": [1, 3, 4], "nibbles": integers(np.uint8, 5, 1, 8), "s": normal(5)}
    body = f"[first] h = MatMul(x, w)  g = Reshape(h, three)  {steps}"
    return parse(f"(float[3, 4] x) => (float[] y) {{ {body} }}", opset, **weights)


@pytest.mark.parametrize(
    ("steps", "macs", "unknown"),
    [
        ("y = Gemm<transA = 1>(h, h)", 48, []),
        ("y = com.microsoft.FusedMatMul<transB = 1>(g, g)", 36, []),
        (
            "y = com.microsoft.MatMulNBits<K = 4, N = 5, bits = 4, block_size = 16>(h, nibbles, s)",
            60,
            [],
        ),
        ('y = Einsum<equation = "...id,jd">(g, h)', 36, []),
        ("y = Attention<q_num_heads = 2, kv_num_heads = 2>(g, g, g)", 72, []),
        ("y = " + BRANCHES.format("Relu(h)"), 0, []),
        ("y = " + BRANCHES.format("MatMul(h, v)"), 0, ["If"]),
        ('y = Einsum<equation = "ij,ik,il->jkl">(h, h, h)', 0, ["Einsum"]),
        ("y = RNN<hidden_size = 4>(g, r, r)", 0, ["RNN"]),
        ("y = com.microsoft.MultiHeadAttention<num_heads = 2>(g, g, g)", 0, ["MultiHeadAttention"]),
        (
            "y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0, 3.0, 4.0]>(h)",
            0,
            ["LinearRegressor"],
        ),
    ],
)
def test_work_in_the_clear_is_counted_or_called_unknown(bundle, steps, macs, unknown):
    pcmm.export(after_a_layer(steps), bundle, only="first")
    client, token = pcmm.Client(bundle, simulate=True), rehearsal.set(tally := Tally())
    try:
        client(X)
    finally:
        rehearsal.reset(token)
    assert (tally.macs, tally.unknown) == (macs, unknown)


def test_a_classical_model_that_only_finishes_scores_is_neither_work_nor_weights(bundle):
    options = "coefficients = [1.0, 2.0, 3.0, 4.0], rho = [0.5], kernel_params = [0.0, 0.0, 0.0]"
    pcmm.export(
        parse(f"(float[3, 4] x) => (float[] y) {{ y = ai.onnx.ml.SVMRegressor<{options}>(x) }}"),
        bundle,
    )
    assert pcmm.summary(pcmm.load(bundle), X).totals.encrypted_share == 1
    assert not held_weights((bundle / "client.onnx").read_bytes())


def test_weights_are_counted_wherever_a_client_half_stores_them():
    model = after_a_layer(
        f"""t = Transpose(v)
        [moved] m = Gemm<transB = 1>(h, t)
        c = Constant<value_floats = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]>()
        [listed] l = Add(m, c)
        [packed] p = com.microsoft.MatMulNBits<K = 4, N = 5, block_size = 16>(h, nibbles, s)
        [model] o = ai.onnx.ml.Scaler<offset = [1.0, 2.0, 3.0, 4.0], scale = [1.0, 2.0, 3.0]>(h)
        y = {BRANCHES.format("Mul(h, inner)")}"""
    )
    branch = model.graph.node[-1].attribute[0].g
    branch.initializer.append(onnx.numpy_helper.from_array(normal(3, 4), "inner"))
    counts = {"packed": 85, "moved": 20, "first": 16, "inner": 12, "model": 7, "listed": 6}
    assert list(held_weights(model.SerializeToString()).items()) == list(counts.items())
