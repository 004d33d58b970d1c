"""A graph whose requests would show the input's values is refused, at export and at load."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import pcmm_torch as pcmm
from pcmm_torch._onnx.graphs import first_custom
from pcmm_torch._onnx.run import paths
from pcmm_torch._onnx.run.calls import MatMulCall
from pcmm_torch._onnx.run.client import Graph
from pcmm_torch._onnx.run.client_half import Metadata, write_half
from pcmm_torch._plan.geometry import LinearGeometry
from tests.onnx.models import normal, parse

CONSTANTS = {
    "w": normal(3, 3),
    "zero": np.int64(0),
    "two": np.int64(2),
    "first": [0],
    "second": [1],
    "three": [3],
    "rows": [-1, 3],
    "half": np.float32(0.5),
}
AGE = "row = Gather(x, zero)  value = Gather(row, first)  age = Cast<to = 7>(value)"
OLD = "top = ReduceMax<keepdims = 0>(x)  old = Greater(top, half)"
KEPT = "column = Gather<axis = 1>(x, zero)  keep = Greater(column, half)"
SOME = f"{KEPT}  g = Compress<axis = 0>(x, keep)"
ASK = "[fc] y = MatMul(h, w)"


def graph(steps):
    return parse(f"(float[N, 3] x) => (float[] y) {{ {steps} }}", **CONSTANTS)


def branch(condition, then, otherwise="Neg(x)", name=""):
    return f"""If({condition}) <then_branch = t () => (float[] a) {{ {name} a = {then} }},
        else_branch = e () => (float[] b) {{ b = {otherwise} }}>"""


def loop(count, steps, state="x"):
    return f"""Loop({count}, , {state}) <body = turn (int64 i, bool go, float[] s)
        => (bool more, float[] t) {{ {steps} }}>"""


LEAKS = {
    "a repetition": f"{AGE}  s = Concat<axis = 0>(age, three)  h = Expand(row, s)  {ASK}",
    "a slice": f"{AGE}  h = Slice(x, first, age)  {ASK}",
    "a mask": f"{KEPT}  h = Compress<axis = 0>(x, keep)  {ASK}",
    "places": f"{KEPT}  p = NonZero(keep)  h = Gather(x, p)  {ASK}",
    "distinct rows": f"h = Unique<axis = 0>(x)  {ASK}",
    "the best rows": f"{AGE}  h, places = TopK<axis = 0>(x, age)  {ASK}",
    "an axis that may be squeezed": f"{AGE}  g = Slice(x, first, age)  h = Squeeze(g)  {ASK}",
    "a size of a size": f"""{KEPT}  p = NonZero(keep)  n = Shape<start = 1>(p)
        s = Concat<axis = 0>(n, three)  h = ConstantOfShape(s)  {ASK}""",
    "a size that is left over": f"{SOME}  h = Reshape(g, rows)  {ASK}",
    "the other axis reduced": f"{SOME}  h = ReduceSum(g, second)  {ASK}",
    "an earlier answer": f"g = MatMul(x, w)  h = Unique<axis = 0>(g)  {ASK}",
    "a condition around": f"{OLD}  y = {branch('old', 'MatMul(x, w)', name='[fc]')}",
    "a condition before": f"{OLD}  h = {branch('old', 'Abs(x)')}  {ASK}",
    "a condition beside": f"""{OLD}  g = {branch("old", "Abs(x)")}
        [fc] m = MatMul(x, w)  y = Add(g, m)""",
    "a count before": f"{AGE}  h = {loop('age', 'more = Identity(go)  t = Neg(s)')}  {ASK}",
    "a count around": f"{AGE}  y = {loop('age', 'more = Identity(go)  [fc] t = MatMul(s, w)')}",
    "a loop's own condition": "y = "
    + loop("two", "[fc] t = MatMul(s, w)  m = ReduceMax<keepdims = 0>(t)  more = Less(m, half)"),
    "a shape from the turn before": "y = "
    + loop("two", "more = Identity(go)  [fc] m = MatMul(s, w)  t = Unique<axis = 0>(m)"),
    "a value from the turn before": "y = "
    + loop(
        "two",
        """more = Identity(go)  n = Cast<to = 7>(s)  k = Unsqueeze(n, first)  h = Slice(x, first, k)
        [fc] m = MatMul(h, w)  t = ReduceMax<keepdims = 0>(m)""",
        "half",
    ),
    "a scan's length": f"""{SOME}  y = Scan(g) <num_scan_inputs = 1,
        body = turn (float[3] item) => (float[3] each) {{ [fc] each = MatMul(item, w) }}>""",
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_graph_that_shows_values_is_refused(bundle, name):
    model, refusal = graph(LEAKS[name]), r"layer 'fc'.* node '.*exclude=.*reveal_path=True"
    with pytest.raises(pcmm.UnsupportedError, match=refusal):
        pcmm.export(model, bundle)
    assert not bundle.exists()
    pcmm.export(model, bundle, reveal_path=True)
    with pytest.raises(pcmm.UnsupportedError, match=refusal):
        pcmm.Client(bundle)
    assert pcmm.Client(bundle, reveal_path=True).inputs


def test_only_a_server_is_a_cause_to_refuse(bundle):
    model, x = graph(LEAKS["a repetition"]), np.float32([[4, 0, 1]])
    converted = pcmm.convert(model)
    assert pcmm.summary(converted, x).layers[0].input_shape == (4, 3)
    with pytest.raises(pcmm.UnsupportedError, match="the Expand node 'Expand_4'"):
        pcmm.export(converted, bundle)
    pcmm.export(converted, bundle, reveal_path=True)
    with pytest.raises(pcmm.UnsupportedError, match="reveal_path"):
        pcmm.load(bundle)
    for options in ({"simulate": True}, {"reveal_path": True}):
        np.testing.assert_array_equal(pcmm.load(bundle, **options)(x), converted(x))
        np.testing.assert_array_equal(pcmm.Client(bundle, **options)(x), converted(x))


BY_SHAPE = "n = Size(x)  large = Greater(n, two)"
SAFE = {
    "a condition on a shape": f"{BY_SHAPE}  y = {branch('large', 'MatMul(x, w)')}",
    "a count by shape": f"n = Size(x)  y = {loop('n', 'more = Less(i, two)  t = MatMul(s, w)')}",
    "a condition afterwards": f"{OLD}  m = MatMul(x, w)  y = {branch('old', 'Abs(m)', 'Neg(m)')}",
    "a mask afterwards": f"{KEPT}  m = MatMul(x, w)  y = Compress<axis = 0>(m, keep)",
    "a picked row": f"best = ArgMax<axis = 0, keepdims = 0>(x)  h = Gather(x, best) {ASK}",
    "rows that values overwrite": f"""{KEPT}  p = NonZero(keep)  at = Transpose(p)
        g = GatherND(x, at)  new = Neg(g)  h = ScatterND(x, at, new)  {ASK}""",
    "a sum over a mask": f"{SOME}  h = ReduceSum(g, first)  {ASK}",
}


def requests(bundle, *inputs):
    """What the server is asked for, for each input."""
    evaluator, seen = pcmm.Evaluator(bundle), []

    def watch(name, request):
        seen[-1].append((name, tuple(request.shape)))
        return evaluator(name, request)

    client = pcmm.Client(bundle, evaluator=watch, compact=False)
    for x in inputs:
        seen.append([])
        client(x)
    return seen


@pytest.mark.parametrize("name", SAFE)
def test_a_graph_that_passes_asks_for_the_same_whatever_the_values(bundle, name):
    pcmm.export(graph(SAFE[name]), bundle)
    first, *others = requests(bundle, normal(4, 3), np.ones((4, 3)), np.zeros((4, 3)))
    assert first
    assert others == [first, first]


def test_an_operator_that_is_not_known_may_make_a_shape_of_any_value(bundle, monkeypatch):
    model = graph(f"h = Concat<axis = 0>(x, x)  {ASK}")
    pcmm.export(model, bundle)
    monkeypatch.delitem(paths._SIZING, "Concat")
    with pytest.raises(pcmm.UnsupportedError, match="the Concat node"):
        pcmm.Client(bundle)


def as_served(model):
    """A client half as a server may write it, which asks for `h` and is answered with `y`."""
    model.graph.input.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None))
    model.graph.output.append(helper.make_tensor_value_info("h", onnx.TensorProto.FLOAT, None))
    call = MatMulCall("h", "y", ["fc"], False, [3, 3], False, False)
    half = write_half(model, [call], Metadata((), {}, {}, False))
    return Graph(half, {}, {"fc": LinearGeometry(3, 3)})


def test_a_sparse_tensor_hides_no_shape_from_the_analysis():
    model = graph(f"""{AGE}  always = Equal(zero, zero)  h = If(always)
        <then_branch = t () => (float[] a) {{ s = Concat<axis = 0>(age, one)  a = Tile(x, s) }},
        else_branch = e () => (float[] b) {{ b = Neg(x) }}>""")
    values, places = (numpy_helper.from_array(np.array([n]), "one") for n in (1, 0))
    then = model.graph.node[-1].attribute[0].g
    then.sparse_initializer.append(helper.make_sparse_tensor(values, places, [1]))
    with pytest.raises(pcmm.UnsupportedError, match="layer 'fc'"):
        as_served(model).check_path()


def test_a_name_that_nothing_defines_is_taken_to_depend_on_the_input():
    model = graph(f"always = Equal(zero, zero)  h = {branch('always', 'Tile(x, absent)')}")
    assert paths._Flow(model.graph, [])["h"].shape


def test_an_attribute_that_is_given_twice_is_refused():
    model = graph("h = Concat<axis = 0>(x, x)")
    model.graph.node[0].attribute.append(helper.make_attribute("axis", 1))
    with pytest.raises(pcmm.FormatError, match="two attributes of one name"):
        as_served(model)


def test_every_operator_that_is_listed_exists():
    for name in (*paths._SIZING, *paths._BY_AXIS):
        domain, _, kind = name.rpartition(".")
        nodes = [onnx.NodeProto(op_type=kind, domain=each) for each in (domain, "ai.onnx.ml")]
        assert not all(first_custom([node]) for node in nodes), name


def words(pooling):
    return parse(
        f"""(string[N] x) => (float[] y) {{
            tokens, counts = StringSplit(x)
            ids = ai.onnx.ml.CategoryMapper<cats_strings = ["a", "b"], cats_int64s = [1, 2],
                default_int64 = 0>(tokens)
            vectors = Gather(table, ids)  h = {pooling}  {ASK}
        }}""",
        20, table=normal(3, 3) + 1, **CONSTANTS,
    )  # fmt: skip


def test_a_count_of_tokens_is_refused_only_where_a_request_has_that_axis(bundle):
    with pytest.raises(pcmm.UnsupportedError, match="the StringSplit node"):
        pcmm.export(words("ReduceSum(vectors, first)"), bundle)
    pcmm.export(words("ReduceSum<keepdims = 0>(vectors, second)"), bundle)
    short, long = requests(bundle, ["a", "b"], ["a b b a", "c"])
    assert short == long


def test_a_text_pipeline_runs_with_no_american_locale(bundle):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    texts = np.array(["Works WELL", "Arrived broken", "ÉTÉ très BON"], object)
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, [1, 0, 1])
    options = {TfidfVectorizer: {"tokenexp": r"[\pL\d_]+"}}
    pcmm.export(skl2onnx.to_onnx(model, texts[:1, None], options=options), bundle)
    _, probabilities = pcmm.Client(bundle)(texts[:, None])
    np.testing.assert_allclose(probabilities, model.predict_proba(texts), atol=2e-3)
    first, *others = requests(bundle, [["works"]], [[""]], [["arrived broken, works well"]])
    assert others == [first, first]


def test_a_decoder_s_empty_cache_is_an_ordinary_input(check):
    model = parse(
        """(float[1, N, 3] x, float[1, P, 3] past) => (float[1, T, 3] y, float[1, P, 3] old) {
            new = MatMul(x, w)  y = Concat<axis = 1>(past, new)  old = MatMul(past, w)
        }""",
        w=normal(3, 3),
    )
    check(model, normal(1, 2, 3), normal(1, 0, 3))
