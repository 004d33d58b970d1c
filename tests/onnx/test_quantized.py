"""Models that are quantized already keep their own integers."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import pcmm_torch as pcmm
from tests.onnx.models import integers, normal, parse

STEP = np.float32(0.02)


def stored_weights(bundle):
    return [kernel.weights for kernel in pcmm.Evaluator(bundle)._kernels.values()]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_qdq_keeps_the_integers_of_weights_and_inputs(check, bundle, key, dtype):
    w, zeros, steps = integers(dtype, 3, 8), integers(dtype, 3), np.float32([0.1, 0.03, 2])
    model = parse(
        """(float[N, 2, 4] x) => (float[N, 3] y) {
            q = QuantizeLinear(x, step, zero)
            d = DequantizeLinear(q, step, zero)
            rows = Flatten(d)
            floats = DequantizeLinear<axis = 0>(w, steps, zeros)
            columns = Transpose(floats)
            y = MatMul(rows, columns)
        }""",
        w=w, zeros=zeros, steps=steps, step=STEP, zero=dtype(100),
    )  # fmt: skip
    x = normal(5, 2, 4)
    report = check(model, x, tolerance=1e-6, weight_bits=2, activation_bits=2)
    assert (report.layers[0].weight_bits, report.layers[0].activation_bits) == (8, 8)
    np.testing.assert_array_equal(stored_weights(bundle), [w.astype(int) - zeros[:, None]])

    evaluator, sent = pcmm.Evaluator(bundle), []

    def watched(layer, request):
        sent.append(request)
        return evaluator(layer, request)

    pcmm.load(bundle, key=key, compact=False, evaluator=watched)(x)  # so that the key can decrypt
    limits = np.iinfo(dtype)
    expected = (np.rint(x / STEP) + 100).clip(limits.min, limits.max) - 100
    np.testing.assert_array_equal(key.decrypt(sent[0]), expected.reshape(5, 8))
    assert sent[0].bound == 255


def test_float_weights_behind_a_quantizer_become_its_integers(check, bundle):
    model = parse(
        """(float[N, 4] x) => (float[N, 3] y) {
            q = QuantizeLinear(w, step, zero)
            d = DequantizeLinear(q, step, zero)
            y = Gemm<transB = 1>(x, d)
        }""",
        w=normal(3, 4), step=STEP, zero=np.int8(0),
    )  # fmt: skip
    check(model, normal(2, 4))
    np.testing.assert_array_equal(stored_weights(bundle), [np.rint(normal(3, 4) / STEP)])


@pytest.mark.parametrize(
    ("attributes", "steps", "bits"),
    [("axis = 1", (3,), 4), ("axis = 0", (4,), 12), ("axis = 0, block_size = 2", (2, 3), 12)],
)
def test_steps_that_differ_within_an_output_are_rounded_again(check, attributes, steps, bits):
    model = parse(
        f"""(float[N, 4] x) => (float[N, 3] y) {{
            d = DequantizeLinear<{attributes}>(w, steps)
            y = MatMul(x, d)
        }}""",
        21,
        steps=abs(normal(*steps)),
    )
    w = onnx.helper.make_tensor("w", onnx.TensorProto.INT4, (4, 3), range(-6, 6))
    model.graph.initializer.append(w)
    floats = np.arange(-6, 6, dtype=np.float32).reshape(4, 3)
    floats *= abs(normal(*steps)).reshape(-1, 3 if 3 in steps else 1).repeat(1 + len(steps) // 2, 0)
    report = check(model, normal(2, 4), expected=[normal(2, 4) @ floats])
    assert report.layers[0].weight_bits == bits


@pytest.mark.parametrize("left", [False, True])
def test_zero_points_for_each_row_and_column_are_exact(check, left):
    a, b = integers(np.uint8, 3, 4), integers(np.int8, 4, 3)
    a_zero, b_zero = integers(np.uint8, 3), integers(np.int8, 3)
    variable, weights = ("int8[4, 3] b", {"a": a}) if left else ("uint8[3, 4] a", {"b": b})
    text = f"({variable}) => (int32[3, 3] y) {{ y = MatMulInteger(a, b, a_zero, b_zero) }}"
    expected = (a.astype(np.int32) - a_zero[:, None]) @ (b.astype(np.int32) - b_zero)
    check(
        parse(text, a_zero=a_zero, b_zero=b_zero, **weights), b if left else a, expected=[expected]
    )


def test_integers_too_wide_to_decrypt_at_once_go_as_limbs(check):
    model = parse(
        """(int16[1, 2000] x) => (float[1, 1] y) {
            a = DequantizeLinear(x, step)
            b = DequantizeLinear(w, step)
            y = MatMul(a, b)
        }""",
        21, w=integers(np.int16, 2000, 1), step=STEP,
    )  # fmt: skip
    check(model, integers(np.int16, 1, 2000), tolerance=1e-5)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": normal(8, 2, 5, 5)}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_what_onnxruntime_quantizes_gives_its_results(check, tmp_path, form, per_channel):
    model = parse(
        """(float[N, 2, 5, 5] x) => (float[N, 3] y) {
            c = Conv<pads = [1, 0, 1, 0], group = 2>(x, k, kb)
            r = Relu(c)
            f = Flatten(r)
            m = MatMul(f, w)
            a = Add(m, wb)
            y = Gemm<transB = 1>(a, v, vb)
        }""",
        k=normal(4, 1, 3, 3), kb=normal(4), w=normal(60, 6), wb=normal(6), v=normal(3, 6),
        vb=normal(3),
    )  # fmt: skip
    del model.opset_import[1:]
    path = tmp_path / "quantized.onnx"
    # Unsigned weights, since onnxruntime's signed products saturate on some processors.
    options = {"per_channel": per_channel, "weight_type": quantization.QuantType.QUInt8}
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, **options)
    else:
        options["activation_type"] = quantization.QuantType.QUInt8
        layout = quantization.QuantFormat[form]
        quantization.quantize_static(model, path, Calibration(), quant_format=layout, **options)
    report = check(path, normal(4, 2, 5, 5), tolerance=1e-6, weight_bits=2, activation_bits=2)
    assert [layer.weight_bits for layer in report.layers] == [8, 8, 8]
    assert not report.plain
