"""Layers inside `If`, `Loop` and `Scan`, against onnxruntime."""

import signal
import threading

import numpy as np
import onnx
import pytest

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from tests.onnx.models import client_holds, normal, parse

W, V, X = normal(4, 4) / 2, normal(4, 4).T + 1, normal(3, 4)


def decoder():
    """As exporters merge one: both branches have the same names, and weights of their own too."""
    model = parse(
        """(float[N, 4] x, bool[1] flag) => (float[N, 4] y, float[N, 4] kept) {
            [outer] h = MatMul(x, v)
            c, kept = If(flag) <
                then_branch = yes () => (float[N, 4] a, float[N, 4] k) {
                    t = Transpose(w)
                    [fc] m = MatMul(h, t)
                    k = Relu(m)
                    [own] a = MatMul(k, u)
                },
                else_branch = no () => (float[N, 4] a, float[N, 4] k) {
                    t, b = Split(packed, sizes)
                    [fc] a = Gemm(h, t, b)
                    t2 = Transpose(w)
                    [tied] k = MatMul(x, t2)
                }>
            y = Add(c, x)
        }""",
        w=W, v=V, packed=np.vstack([W * 3, normal(1, 4)]), sizes=[4, 1],
    )  # fmt: skip
    model.graph.node[1].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(V * 3, "u"))
    return model


def test_both_branches_are_encrypted_and_only_the_one_taken_is_asked_for(check, bundle):
    for flag in (True, False):
        report = check(decoder(), X, np.array([flag]), reveal_path=True)
    layers = read_manifest(bundle).layers
    assert list(layers) == ["outer", "fc", "own", "fc_1", "tied"]
    assert layers["fc"].plan == layers["tied"].plan
    assert (report.plain, report.exposed) == ([], {})
    assert not any(client_holds(bundle, weights) for weights in (W, V, W * 3, V * 3))
    onnx.checker.check_model(bundle / "client.onnx")
    assert pcmm.summary(pcmm.load(bundle, reveal_path=True), X, [True]).unused == ["fc_1", "tied"]


def test_only_a_call_in_a_subgraph_shuts_out_the_first_clients(check, bundle):
    report = check(decoder(), X, np.array([True]), only="outer")
    assert report.plain == ["fc", "own", "fc_1", "tied"]
    report = check(decoder(), X, np.array([True]), exclude="tied", reveal_path=True)
    assert (report.plain, report.exposed) == (["fc", "tied"], {})
    report = check(decoder(), X, np.array([True]), only="*", exclude="tied", reveal_path=True)
    assert (report.plain, report.exposed) == (["tied"], {"fc": "w"})


@pytest.mark.parametrize(("turns", "limit"), [(0, 9), (3, 9), (9, 1)])
def test_a_loop_keeps_its_count_its_condition_and_its_stacked_results(simulated, turns, limit):
    model = parse(
        """(float[3, 4] x, int64 turns, int64 limit) => (float[3, 4] y, float[T, 3, 4] all) {
            y, all = Loop(turns, , x) <
                body = turn (int64 i, bool go, float[3, 4] s)
                    => (bool more, float[3, 4] t, float[3, 4] each) {
                    more = Less(i, limit)
                    first = Equal(i, zero)
                    t = If(first) <
                        then_branch = yes () => (float[3, 4] a) { a = MatMul(s, w) },
                        else_branch = no () => (float[3, 4] a) { m = MatMul(x, v)  a = Add(m, s) }>
                    each = Neg(t)
                }>
        }""",
        w=W, v=V, zero=np.int64(0),
    )  # fmt: skip
    private = simulated(model, X, np.array(turns), np.array(limit))
    assert len(pcmm.summary(private).layers) == 2


def test_a_scan_keeps_its_axes_and_directions(simulated):
    model = parse(
        """(float[3, T, 4] x) => (float[3, 4] y, float[3, 4, T] all) {
            y, all = Scan(start, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [0],
                body = turn (float[3, 4] s, float[3, 4] item) => (float[3, 4] t, float[3, 4] each) {
                    each = MatMul(s, w)
                    t = Add(each, item)
                }>
        }""",
        w=W, start=X,
    )  # fmt: skip
    assert len(pcmm.summary(simulated(model, normal(3, 2, 4))).layers) == 1


def test_the_scan_of_opset_8_stays_with_the_client(check):
    model = parse(
        """(float[1, T, 4] x) => (float[1, T, 4] y) {
            [outer] h = MatMul(x, v)
            y = Scan("", h) <num_scan_inputs = 1,
                body = turn (float[4] item) => (float[4] each) { [fc] each = MatMul(item, w) }>
        }""",
        8, w=W, v=V,
    )  # fmt: skip
    assert check(model, X[None]).plain == ["fc"]


@pytest.mark.parametrize("body", ["", "more = Identity(go)  t = Neg(s)"])
def test_an_endless_loop_obeys_ctrl_c(bundle, body):
    results = "bool more, float[N, 4] t" if body else "bool go, float[N, 4] s"
    model = parse(
        f"""(float[N, 4] x) => (float[N, 4] y) {{
            h = MatMul(x, w)
            y = Loop(turns, , h) <body = turn (int64 i, bool go, float[N, 4] s) => ({results}) {{
                {body}
            }}>
        }}""",
        w=W, turns=np.int64(2**62),
    )  # fmt: skip
    pcmm.export(model, bundle)
    client = pcmm.Client(bundle, simulate=True)
    signal.siginterrupt(signal.SIGINT, False)  # as importing polars does: waits are not cut short
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        client(X)
    assert not any(thread.name.startswith("pcmm-onnx") for thread in threading.enumerate())
