"""Matrix and convolution nodes with random attributes, against onnxruntime and numpy."""

import numpy as np
import onnx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import pcmm_torch as pcmm
from tests.onnx.models import assert_close, normal, parse, reference, session


def one_node(operator, inputs, weights, kind="float", opset=18, **attributes):
    model = parse(f"({kind}[] x) => ({kind}[] y) {{ y = Identity(x) }}", opset, **weights)
    model.graph.node[0].CopyFrom(onnx.helper.make_node(operator, inputs, ["y"], "n", **attributes))
    return model


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((5, 2, 3, 4), (4, 2)),
        ((5, 1, 3, 4), (2, 4, 3)),
        ((2, 3, 4), (3, 1, 4, 2)),
        ((3, 4), (1, 1, 4, 2)),
    ],
)
def test_matmul_broadcasts_as_numpy_does_with_a_plan_for_each_matrix(check, a, b, left):
    a, b = normal(*a), normal(*b) + 1
    x, w = (b, a) if left else (a, b)
    model = one_node("MatMul", ["w", "x"] if left else ["x", "w"], {"w": w})
    report = check(model, x, expected=[np.asarray(a @ b)])
    assert len(report.layers) == np.prod(w.shape[:-2])


@given(
    st.booleans(), st.booleans(), st.booleans(), st.sampled_from([(), (1,), (5,), (3, 1), (3, 5)])
)
def test_gemm_takes_every_attribute(check, left, trans_a, trans_b, bias):
    a, b = normal(*(3, 4)[:: -1 if trans_a else 1]), normal(*(4, 5)[:: -1 if trans_b else 1])
    weights = {"w": a if left else b, "c": normal(*bias)}
    options = {"transA": int(trans_a), "transB": int(trans_b), "alpha": -0.5, "beta": 3.0}
    model = one_node("Gemm", [*("wx" if left else "xw"), "c"], weights, opset=7, **options)
    check(model, b if left else a)


@st.composite
def convolutions(draw):
    dims, groups, transposed = draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(st.booleans())

    def per_axis(low, high):
        return [draw(st.integers(low, high)) for _ in range(dims)]

    kernel, sizes = per_axis(1, 3), per_axis(3, 6 - dims)
    options = {"group": groups, "strides": per_axis(1, 3), "kernel_shape": kernel}
    options["auto_pad"] = draw(st.sampled_from(["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if options["auto_pad"] == "NOTSET":
        options |= {"pads": per_axis(0, 2) + per_axis(0, 2), "dilations": per_axis(1, 2)}
    if transposed:
        options["output_padding"] = [draw(st.integers(0, s - 1)) for s in options["strides"]]
        if draw(st.booleans()):
            spans = zip(sizes, options["strides"], kernel, per_axis(-2, 1), strict=True)
            options["output_shape"] = [(n - 1) * s + k + more for n, s, k, more in spans]
    w = normal(*((2 * groups, 3) if transposed else (3 * groups, 2)), *kernel)
    return "ConvTranspose" if transposed else "Conv", options, normal(2, 2 * groups, *sizes), w


@pytest.mark.parametrize("constant", ["filter", "image"])
@given(convolutions())
def test_convolutions_take_every_attribute(check, constant, case):
    operator, options, image, filters = case
    x, w, inputs = (image, filters, "xwb") if constant == "filter" else (filters, image, "wxb")
    model = one_node(operator, inputs, {"w": w, "b": normal(3 * options["group"])}, **options)
    try:
        expected = reference(session(model), x)
    except Exception:  # onnxruntime refuses some sizes, with errors that have no common class
        expected = None
    assume(expected and expected[0].size)
    check(model, x, expected=expected)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_follows_the_size_of_each_input(check, auto_pad):
    model = one_node("Conv", "xw", {"w": normal(2, 1, 3, 2)}, strides=[2, 3], auto_pad=auto_pad)
    for size in (4, 5, 6):
        check(model, normal(1, 1, size, size))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(("kernel", "stride"), [(1, 2), (1, 3), (2, 7), (3, 8)])
def test_same_padding_with_a_stride_past_the_kernel_reads_what_onnxruntime_does(
    bundle, auto_pad, operator, kernel, stride
):
    model = one_node(
        operator, "xw", {"w": normal(1, 1, kernel)}, strides=[stride], auto_pad=auto_pad
    )
    pcmm.export(model, bundle, weight_bits=14)
    client, oracle = pcmm.Client(bundle, simulate=True), session(model)
    for x in (normal(1, 1, size) + 9 for size in range(stride, 2 * stride + 1)):
        assert_close([client(x)], reference(oracle, x), 1e-3)


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_float_types_keep_their_type(check, kind, dtype):
    weights = {"w": normal(4, 3, dtype=dtype), "c": normal(3, dtype=dtype)}
    check(one_node("Gemm", "xwc", weights, kind), normal(2, 4, dtype=dtype))


def test_a_product_of_integer_tensors_is_exact_or_refused(check, bundle):
    w, x = np.arange(-6, 6).reshape(4, 3) * 1001, np.array([[2047, -2047, 3, 0]])
    check(one_node("MatMul", "xw", {"w": w}, "int64"), x, expected=[x @ w])
    with pytest.raises(pcmm.RangeError, match=r"outside ±2047.*activation_bits"):
        pcmm.load(bundle)(x + 1)


def test_an_input_that_does_not_fit_a_layer_names_both_shapes(bundle):
    pcmm.export(one_node("MatMul", "xw", {"w": normal(2, 4, 3)}), bundle)
    with pytest.raises(ValueError, match=r"\(3, 1, 4\).*\(2, 4, 3\)"):
        pcmm.load(bundle)(normal(3, 1, 4))
    with pytest.raises(ValueError, match=r"\(1, 5\).*\(\.\.\., 4\)"):
        pcmm.load(bundle)(normal(2, 1, 5))
