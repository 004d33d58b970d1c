"""A small file cannot make export do a large job."""

import numpy as np
import onnx
import pytest

import pcmm_torch as pcmm
from tests.data import swollen
from tests.onnx.models import normal, parse

SIGNATURE = "(float[N, M] x) => (float[N, K] y)"
DOUBLING = " ".join(f"d{i + 1} = Concat<axis = 0>(d{i}, d{i})" for i in range(30))


@pytest.fixture
def small_limits():
    pcmm.set_limits(max_elements=2**16, max_layers=5)
    yield
    pcmm.set_limits(max_elements=None, max_layers=None)


@pytest.mark.parametrize(
    "steps",
    [
        "w = ConstantOfShape(huge)",
        "h = Add(huge, huge)  w = Expand(d0, h)",
        "w = Tile(d0, huge)",
        "p = Concat<axis = 0>(huge, huge)  w = Pad(d0, p)",
        "w = Resize(d0, , , huge)",
        "r = Range(zero, many, one)  w = Cast<to = 1>(r)",
        "c = Expand(d0, tall)  r = Transpose(c)  w = MatMul(c, r)",
        "b = ConstantOfShape(huge)  t = ReduceSum(b)  w = Add(d0, t)",
        f"{DOUBLING}  w = Identity(d30)",
    ],
)
def test_a_constant_is_sized_before_it_is_computed(bundle, small_limits, steps):
    """Each of these would take terabytes."""
    sizes = {"huge": [10**6] * 2, "tall": [4000, 1], "zero": 0, "one": 1, "many": 10**12}
    model = parse(f"{SIGNATURE} {{ {steps}  y = MatMul(x, w) }}", d0=normal(1, 1), **sizes)
    with pytest.raises(pcmm.RangeError, match=r"'w' would make \d+ values.*max_elements"):
        pcmm.export(model, bundle)


def test_the_limit_holds_for_all_constants_together(bundle, small_limits):
    steps = " ".join(f"w{i} = Expand(s, shape)  h{i + 1} = MatMul(h{i}, w{i})" for i in range(3))
    text = f"(float[N, 60] h0) => (float[N, 60] h3) {{ {steps} }}"
    with pytest.raises(pcmm.RangeError, match="'w2' would make"):
        pcmm.export(parse(text, s=normal(1), shape=[60, 60]), bundle)
    assert pcmm.export(parse(text.replace("60", "9"), s=normal(1), shape=[9, 9]), bundle).layers


@pytest.mark.parametrize("way", ["sparse", "empty", "functions"])
def test_other_ways_to_describe_much_with_little_are_refused(bundle, way):
    names = ["Neg", *(f"local.F{i}" for i in range(39))] * (way == "functions")
    functions = " ".join(
        f"""<domain: "local", opset_import: ["" : 18, "local" : 1]>
        F{i} (a) => (c) {{ b = {name}(a)  c = {name}(b) }}"""
        for i, name in enumerate(names)
    )
    last = "local.F39" if functions else "Neg"
    model = parse(f"{SIGNATURE} {{ h = MatMul(x, w)  y = {last}(h) }} {functions}", w=normal(1, 1))
    if way == "sparse":
        parts = model.graph.initializer.pop(), onnx.numpy_helper.from_array(np.int64([0]))
        parts[0].dims[:] = [1]
        model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [10**4] * 2))
    elif way == "empty":
        model.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("w", 1, [0, 10**12], []))
    with pytest.raises(pcmm.RangeError, match="values that the model does not store"):
        pcmm.export(model, bundle)


def test_layers_are_counted_before_any_is_rounded(bundle, small_limits):
    """Rounding would stop at the first layer's nan."""
    body = "{ h = MatMul(x, w)  y = MatMul(h, many) }"
    model = parse(
        f"(float[] x) => (float[] y) {body}", w=normal(2, 2) * float("nan"), many=normal(5, 2, 2)
    )
    with pytest.raises(pcmm.RangeError, match="at least 6 layers, past the limit max_layers=5"):
        pcmm.export(model, bundle)


def test_axes_that_double_at_each_node_are_refused(bundle):
    with pytest.raises(pcmm.RangeError, match="shapes in the ONNX graph grow without reason"):
        pcmm.export(swollen.chained_gathers(40, stored=False), bundle)


@pytest.mark.parametrize("simulate", [False, True])
def test_padding_is_sized_before_it_is_added(bundle, simulate):
    pcmm.export(swollen.padded_convolution(20_000), bundle)
    with pytest.raises(pcmm.RangeError, match="would spread one sample"):
        pcmm.Client(bundle, simulate=simulate)(np.ones((1, 1, 2, 2), "f4"))
