"""onnxruntime's own operators, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import pcmm_torch as pcmm
from tests.onnx.models import client_holds, integers, normal, parse

STEP = np.float32(0.02)


def own(operator, inputs, weights, signature="(float[] x) => (float[] y)", **attributes):
    model = parse(f"{signature} {{ }}", **weights)
    outputs = [value.name for value in model.graph.output]
    node = helper.make_node(operator, inputs, outputs, "n", domain="com.microsoft", **attributes)
    model.graph.node.append(node)
    return model


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("LeakyRelu", [0.3]),
        ("Clip", [-1.0, 2]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_a_fused_convolution_keeps_its_sum_and_its_activation(simulated, name, values):
    weights = {"w": normal(3, 2, 2, 2), "b": normal(3), "z": normal(1, 3, 2, 2)}
    options = {"activation_params": np.float32(values)} if values else {}
    model = own("FusedConv", "xwbz", weights, strides=[2, 2], activation=name, **options)
    simulated(model, normal(1, 2, 4, 4))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Sigmoid", {}),
        ("Elu", {"alpha": 0.3}),
        ("Selu", {"alpha": 0.3, "gamma": 2.0}),
        ("ScaledTanh", {"alpha": 0.3, "beta": 2.0}),
        ("ParametricSoftplus", {"alpha": 0.3, "beta": 2.0}),
    ],
)
def test_a_fused_gemm_keeps_its_activation(simulated, name, values):
    options = {f"activation_{key}": value for key, value in values.items()}
    weights = {"w": normal(3, 4), "b": normal(3)}
    model = own("FusedGemm", "xwb", weights, transB=1, alpha=0.5, activation=name, **options)
    simulated(model, normal(2, 4))


@pytest.mark.parametrize("inputs", ["xw", "wx"])
@pytest.mark.parametrize("flags", ["A", "B", "BatchA B", "A BatchA BatchB"])
def test_a_fused_matmul_keeps_its_transpositions(simulated, inputs, flags):
    options = {f"trans{flag}": 1 for flag in flags.split()}
    model = own("FusedMatMul", inputs, {"w": normal(3, 3, 3) + 1}, alpha=0.5, **options)
    simulated(model, normal(3, 3, 3))


def test_quantized_products_keep_their_integers(simulated):
    weights = {"w": integers(np.uint8, 4, 3), "s": abs(normal(3)), "z": integers(np.uint8, 3)}
    weights |= {"b": normal(3)}
    simulated(own("DynamicQuantizeMatMul", "xwszb", weights), normal(2, 4), tolerance=1e-6)
    weights |= {"t": STEP, "u": np.uint8(9)}
    model = own("MatMulIntegerToFloat", "xwtsuzb", weights, "(uint8[] x) => (float[] y)")
    simulated(model, integers(np.uint8, 2, 4), tolerance=1e-6)


@pytest.mark.parametrize("quantized", [False, True])
def test_the_projections_of_fused_attention_are_encrypted(check, bundle, quantized):
    signature = "[2, 3, 4] x, int32[2] mask) => (float[] y)"
    weights, x = {"w": normal(4, 12) / 2, "b": normal(12)}, normal(2, 3, 4)
    model = own("Attention", [*"xwb", "mask"], weights, "(float" + signature, num_heads=2)
    if quantized:
        weights |= {"w": integers(np.uint8, 4, 12), "s": np.float32(0.01), "z": np.uint8(120)}
        inputs, x = [*"xwbss", "mask", *"zz"], integers(np.uint8, 2, 3, 4)
        model = own("QAttention", inputs, weights, "(uint8" + signature, num_heads=2)
    report = check(model, x, np.int32([3, 2]))
    assert ([layer.weight_shape for layer in report.layers], report.plain) == ([(12, 4)], [])
    assert weights["w"].tobytes() not in (bundle / "client.onnx").read_bytes()


def in_blocks(bits, inputs, zeros, outputs=3, block=16):
    blocks = -(-inputs // block)
    weights = {
        "w": integers(np.uint8, outputs, blocks, block * bits // 8),
        "s": normal(outputs, blocks),
        "b": normal(outputs),
    }
    if zeros == "packed":
        weights["z"] = integers(np.uint8, outputs, -(-blocks * bits // 8))
    elif zeros:
        weights["z"] = normal(outputs, blocks) + 2
    names = [*"xws", "z" * bool(zeros), "", "b"]
    return own("MatMulNBits", names, weights, K=inputs, N=outputs, bits=bits, block_size=block)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed"])
@pytest.mark.parametrize("inputs", [13, 40])
def test_blocks_keep_their_integers_unless_an_output_has_several(simulated, bits, zeros, inputs):
    private = simulated(in_blocks(bits, inputs, zeros), normal(2, 2, inputs))
    assert pcmm.summary(private).layers[0].weight_bits == (bits if inputs <= 16 else 15)


def test_blocks_may_have_float_zero_points_or_an_order_of_their_own(simulated):
    simulated(in_blocks(4, 16, "float"), normal(2, 16))
    model = in_blocks(4, 32, "float")
    model.graph.node[0].input[4] = "order"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int32([1, 0] * 16), "order"))
    simulated(model, normal(2, 32))


def test_what_the_optimiser_saves_is_encrypted(check, bundle, tmp_path):
    model = parse(
        """(float[1, 2, 4, 4] x) => (float[1, 3] y) {
            c = Conv(x, k, kb)  r = Relu(c)  f = Flatten(r)
            g = Gemm(f, w, b)  t = Tanh(g)
            m = MatMul(t, v)  y = Mul(m, half)
        }""",
        k=normal(2, 2, 3, 3), kb=normal(2), w=normal(8, 5) / 9, b=normal(5), v=normal(5, 3),
        half=np.float32(0.5),
    )  # fmt: skip
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    operators = {node.op_type for node in onnx.load(path).graph.node}
    assert operators >= {"FusedConv", "FusedGemm", "FusedMatMul"}
    report = check(path, normal(1, 2, 4, 4))
    assert (len(report.layers), report.plain) == (3, [])
    assert not any(client_holds(bundle, normal(*shape)) for shape in ((2, 2, 3, 3), (5, 3)))


def test_other_weights_of_its_operators_are_reported(check):
    model = parse(
        """(float[1, 2, 4] x) => (float[1, 2, 4] y) {
            h = MatMul(x, w)
            g = com.microsoft.FastGelu(h)
            [skip] s = com.microsoft.SkipLayerNormalization(g, x, gamma)
            [rms] y = SimplifiedLayerNormalization(s, gamma)
        }""",
        w=normal(4, 4), gamma=normal(4),
    )  # fmt: skip
    assert check(model, normal(1, 2, 4)).plain == ["skip", "rms"]


@pytest.mark.parametrize(
    ("operator", "message"),
    [("EPContext", "a client does not run"), ("nchwc.Conv", "one processor.*ORT_ENABLE_EXTENDED")],
)
def test_those_that_read_files_or_fit_one_processor_are_refused(bundle, operator, message):
    model = parse(f"(float[] x) => (float[] y) {{ y = com.microsoft.{operator}(x) }}")
    with pytest.raises(pcmm.UnsupportedError, match=message):
        pcmm.export(model, bundle)
