"""Whole graphs: what is encrypted, what stays with the client, and what the report says."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from tests.onnx.models import client_holds, normal, parse

W, X = normal(4, 4), normal(3, 4)
SIGNATURE = "(float[N, 4] x) => (float[N, 4] y)"


def names(report):
    return [layer.name for layer in report.layers]


def chain(opset=18):
    body = "{ [first] h = MatMul(x, w)  r = Relu(h)  [second] y = Gemm(r, v, b) }"
    return parse(f"{SIGNATURE} {body}", opset, w=W, v=W.T * 2, b=normal(4))


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 21, onnx.defs.onnx_opset_version()])
def test_every_opset_works(check, bundle, opset):
    expected = np.maximum(X @ W, 0) @ W.T * 2 + normal(4)
    assert names(check(chain(opset), X, expected=[expected])) == ["first", "second"]
    assert not client_holds(bundle, W)
    onnx.checker.check_model(bundle / "client.onnx", full_check=True)


@pytest.mark.parametrize(
    ("steps", "stored"),
    [
        ("w = Transpose(s)", W.T),
        ("shape = Constant<value_ints = [4, 4]>()  w = Reshape(s, shape)", W.ravel()),
        ("w = Cast<to = 1>(s)", W.astype(np.float16)),
        ("c = Constant<value = float {2}>()  t = Mul(s, c)  w = Identity(t)", W),
        ("w, rest = Split<num_outputs = 2>(s)", np.vstack([W, W + 1])),
        ("a, b = Split<num_outputs = 2>(s)  w = Concat<axis = 0>(b, a)", W),
        (
            "q = SplitToSequence<keepdims=0>(s)  i = Constant<value_int=1>()  w = SequenceAt(q, i)",
            np.stack([W + 1, W]),
        ),
        ("w = CastLike(s, x)", W.astype(np.float64)),
        ("n = Shape<start = 1>(x)  m = Concat<axis = 0>(n, n)  w = Reshape(s, m)", W.ravel()),
    ],
)
def test_weights_are_found_behind_constant_nodes(check, bundle, steps, stored):
    report = check(parse(f"{SIGNATURE} {{ {steps}  y = MatMul(x, w) }}", s=stored), X)
    assert (len(report.layers), report.plain, report.exposed) == (1, [], {})
    assert [t.dims for t in onnx.load(bundle / "client.onnx").graph.initializer] == [[4]]


@pytest.mark.parametrize("place", ["input", "constant", "sparse", "unordered"])
def test_weights_are_found_however_they_are_stored(check, bundle, place):
    model = chain()
    graph, w = model.graph, model.graph.initializer[0]
    if place == "input":
        graph.input.insert(0, helper.make_tensor_value_info("w", w.data_type, w.dims))
    elif place == "sparse":
        parts = numpy_helper.from_array(W.ravel()[::3], "w"), numpy_helper.from_array(np.r_[:16:3])
        graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, w.dims))
    else:
        graph.node.insert(
            0 if place == "constant" else 3, helper.make_node("Constant", [], "w", value=w)
        )
    if place != "input":
        del graph.initializer[0]
    assert names(check(model, X)) == ["first", "second"]
    assert not client_holds(bundle, W)


@pytest.mark.parametrize(("axis", "layers"), [(1, ["first", "cut"]), (0, ["first"])])
def test_a_weight_sliced_by_a_size_is_constant_if_the_size_is_fixed(check, axis, layers):
    model = parse(
        """(float[N, 4] x) => (float[N, M] y) {
            [first] h = MatMul(x, w)
            shape = Shape(h)
            size = Gather(shape, axis)
            part = Slice(wide, zero, size, one)
            [cut] y = MatMul(h, part)
        }""",
        w=W, wide=normal(4, 9), axis=[axis], zero=[0], one=[1],
    )  # fmt: skip
    assert names(check(model, X)) == layers


def test_branches_and_several_inputs_and_outputs(check):
    model = parse(
        """(float[N, 4] a, float[N, 4] b, bool[1] flag)
            => (float[N, 4] y, float[N, 4] p, int64[N] best, float[N, 4] b, float[4] c) {
            p = MatMul(a, w)
            q = MatMul(b, v)
            kept = SequenceConstruct(a, b)
            s = Add(p, q)
            t = MatMul(s, w)
            all = ConcatFromSequence<axis = 0>(kept)
            top = ReduceMax<keepdims = 0>(all)
            longer = SequenceInsert(kept, t)
            last = Constant<value = int64 {2}>()
            u = SequenceAt(longer, last)
            scaled = Mul(u, top)
            y = Where(flag, scaled, a)
            best = ArgMax<axis = 1, keepdims = 0>(y)
        }""",
        w=W, v=W + 1, c=normal(4),
    )  # fmt: skip
    assert names(check(model, X, X + 1, np.array([True]))) == ["MatMul_0", "MatMul_1", "MatMul_4"]


def test_tied_nodes_share_a_plan(check, bundle):
    check(parse(f"{SIGNATURE} {{ h = MatMul(x, w)  y = MatMul(h, w) }}", w=W), X)
    assert [layer.plan for layer in read_manifest(bundle).layers.values()] == [0, 0]
    assert not client_holds(bundle, W)


@pytest.mark.parametrize("copied", [False, True])
def test_a_tied_embedding_stays_and_is_reported(check, copied):
    steps, weights = ("", {"w": normal(6, 4).T}) if copied else ("w = Transpose(table)", {})
    model = parse(
        f"""(int64[N] x) => (float[N, 6] y) {{
            [embed] e = Gather(table, x)  {steps}  [head] y = MatMul(e, w)
        }}""",
        table=normal(6, 4),
        **weights,
    )
    report = check(model, np.array([1, 5]), only="head")
    assert (report.plain, report.exposed) == (["embed"], {"head": "table"})


@pytest.mark.parametrize(
    ("w", "exposed"),
    [
        (np.hstack([normal(4, 2), normal(6, 4).T]), True),
        (normal(6, 4)[1:4].T, True),
        (np.hstack([normal(4, 2), normal(6, 4).T[::-1]]), False),
    ],
)
def test_a_folded_slice_or_concatenation_of_an_embedding_is_reported(bundle, w, exposed):
    text = "(int64[N] x) => (float[N, K] y) { e = Gather(table, x)  [head] y = MatMul(e, w) }"
    report = pcmm.export(parse(text, table=normal(6, 4), w=w), bundle, only="head")
    assert report.exposed == ({"head": "table"} if exposed else {})


def test_reading_the_shape_or_another_part_of_a_weight_keeps_it_from_the_client(check, bundle):
    model = parse(
        f"""{SIGNATURE} {{
            w, b = Split(packed, sizes)
            h = MatMul(x, w)
            shape = Shape(w)
            ones = ConstantOfShape<value = float[1] {{1}}>(shape)
            count = ReduceSum<keepdims = 0>(ones)
            g = Div(h, count)
            y = Add(g, b)
        }}""",
        packed=np.vstack([W, normal(1, 4)]),
        sizes=[4, 1],
    )
    assert not check(model, X).exposed
    assert not client_holds(bundle, W)


def test_functions_are_inlined(check):
    function = '<domain: "local", opset_import: ["" : 18]> Dense (a, b) => (c) { c = MatMul(a, b) }'
    model = parse(f"{SIGNATURE} {{ y = local.Dense(x, w) }} {function}", w=W)
    assert len(check(model, X).layers) == 1


def test_random_values_and_products_of_two_inputs_are_no_layers(bundle):
    body = "{ r = RandomNormal<shape = [4, 4]>()  h = MatMul(x, r)  g = MatMul(h, w)"
    model = parse(f"{SIGNATURE} {body}  y = Gemm<transB = 1>(g, r) }}", w=W)
    assert names(pcmm.export(model, bundle)) == ["MatMul_2"]
    totals = pcmm.summary(pcmm.load(bundle), X).totals
    assert (totals.encrypted_macs, totals.plain_macs) == (48, 96)


@pytest.mark.parametrize("only", [["sec*"], "second", lambda name, node: node.op_type == "Gemm"])
def test_only_chooses_nodes_and_the_rest_is_reported(check, only):
    report = check(chain(), X, only=only)
    assert (names(report), report.plain) == (["second"], ["first"])
    assert "1 MatMul: first" in str(report)


def test_bits_and_method_reach_each_layer(bundle):
    options = {"weight_bits": {"f*": 4}, "activation_bits": {"second": 9}, "method": "cussen"}
    layers = pcmm.export(chain(), bundle, **options).layers
    found = [(layer.weight_bits, layer.activation_bits, layer.method) for layer in layers]
    assert found == [(4, 12, "cussen"), (13, 9, "cussen")]
    assert abs(pcmm.Evaluator(bundle)._kernels["first"].weights).max() == 7


def test_names_are_text_and_stay_distinct(check, bundle):
    model = chain()
    model.graph.node[0].name = model.graph.node[2].name = "../../\x1b[2J\n"
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "pcmm/0"
    report = check(model, X, expected=[np.maximum(X @ W, 0) @ W.T * 2 + normal(4)])
    assert len(set(names(report))) == 2
    assert "\x1b" not in str(report)
    assert len(list(bundle.parent.rglob("*"))) == 4


def test_the_same_model_gives_the_same_bundle_and_is_left_as_it_was(tmp_path):
    model = chain()
    for name in "ab":
        pcmm.export(model, tmp_path / name)
    assert read_manifest(tmp_path / "a").digest == read_manifest(tmp_path / "b").digest
    assert model == chain()


@pytest.mark.parametrize(
    ("body", "weights", "error", "message"),
    [
        ("y = Relu(x)", {}, ValueError, "nothing to encrypt.*Relu"),
        ("[fc] y = MatMul(x, w)", {"w": W * np.nan}, pcmm.RangeError, "layer 'fc'.*nan"),
        ("y = MatMul(x, w)", {"w": W * np.inf}, pcmm.RangeError, "inf"),
        ("y = Gemm(x, w, b)", {"w": W, "b": W[0] * np.nan}, pcmm.RangeError, "'b' hold nan"),
        ("y = Gemm(x, w, b)", {"w": W, "b": np.float32(["nan"])}, pcmm.RangeError, "'b' hold nan"),
        ("y = MatMul(x, w)", {}, pcmm.FormatError, "reads the value 'w'"),
        ("z = MatMul(x, w)", {"w": W}, pcmm.FormatError, "never defines its output 'y'"),
        ("[g] y = Gemm(x, w)", {"w": W[0]}, pcmm.FormatError, "Gemm node 'g' is not valid"),
        ('y = Gemm<alpha = "x">(x, w)', {"w": W}, pcmm.FormatError, "not valid"),
        ("y = Conv<group = 0>(x, w)", {"w": W[None]}, pcmm.FormatError, "not valid"),
        ("h = MatMul(x, w)  y = local.Peek(h)", {"w": W}, pcmm.UnsupportedError, "'local.Peek'"),
        ("h = MatMul(x, w)  y = Not(h)", {"w": W}, pcmm.UnsupportedError, "cannot run"),
    ],
)
def test_a_bad_model_gets_one_line_and_leaves_nothing(bundle, capfd, body, weights, error, message):
    with pytest.raises(error, match=message) as caught:
        pcmm.export(parse(f"{SIGNATURE} {{ {body} }}", **weights), bundle)
    assert str(caught.value).isprintable()
    assert not list(bundle.parent.iterdir())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("inputs", "body", "message"),
    [
        (
            ", float[4, 4] v",
            "y = MatMul(x, v)",
            "'n' takes 'v' from the model's inputs.*export_params",
        ),
        ("", "y = MatMul(x, t)  t = Transpose(x)", "'n' has no stored weights: 't' is computed"),
        ("", "c = MatMul(w, w)  y = Add(x, c)", "'n' works on constants alone"),
        ("", "y = DeformConv(x, w, x)", "DeformConv node 'n' has no encrypted form"),
        ("", 'y = ai.onnx.ml.SVMRegressor<kernel_type = "RBF", n_supports = 1>(x)', "kernel 'RBF'"),
    ],
)
def test_nothing_to_encrypt_gives_the_true_cause(bundle, inputs, body, message):
    model = parse(f"(float[N, 4] x {inputs}) => (float[N, 4] y) {{ [n] {body} }}", 19, w=W)
    with pytest.raises(ValueError, match=f"^nothing to encrypt: .*{message}"):
        pcmm.export(model, bundle)


def test_a_client_half_is_not_cut_again(bundle, tmp_path):
    pcmm.export(chain(), bundle)
    with pytest.raises(ValueError, match="this is the client half of a bundle"):
        pcmm.export(bundle / "client.onnx", tmp_path / "again")


@pytest.mark.parametrize("exclude", [["f*"], "first", lambda name, node: node.op_type == "MatMul"])
def test_exclude_leaves_nodes_out(bundle, exclude):
    report = pcmm.export(chain(), bundle, exclude=exclude, weight_bits={"first": 4})
    assert (names(report), report.plain) == (["second"], ["first"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": ["frist"]}, "matches no .* 'first'"),
        ({"weight_bits": 1}, "from 2 to 24"),
        ({"exclude": ["frist"]}, "exclude= has 'frist', which matches no"),
        ({"only": "first", "exclude": "f*"}, "every layer that only= chooses"),
        ({"method": "fast"}, "method must be"),
        ({"activation_bits": 33}, "from 2 to 32"),
    ],
)
def test_bad_options_are_refused(bundle, options, message):
    with pytest.raises(ValueError, match=message):
        pcmm.export(chain(), bundle, **options)
