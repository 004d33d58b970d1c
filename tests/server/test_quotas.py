"""Quotas: what a row costs, what is free, what is refused in advance, and where counts are kept."""

import contextlib
import itertools
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch._client import masking
from pcmm_torch._client.splitting import limbs_in_a_row
from pcmm_torch._elgamal.compact import image_request
from pcmm_torch._elgamal.points import CURVES
from pcmm_torch._io.container import peek
from pcmm_torch._server.usage import FREE_REPEATS
from pcmm_torch._torch.surgery import client_layers
from pcmm_torch.cli import main
from pcmm_torch.serve import create_app
from tests.server.parties import (
    LINEAR,
    SAMPLE,
    TOKEN,
    Address,
    altered,
    in_thread,
    integers,
    network,
    wait_until,
)
from tests.server.relay import relay_to


@pytest.fixture
def clients(tmp_path):
    return tmp_path / "clients.toml"


@pytest.fixture
def served(clients):
    """Serves a bundle to alice, who has that quota."""

    @contextlib.contextmanager
    def serve(bundle, quota, **options):
        clients.write_text(f'[alice]\ntoken = "{TOKEN}"\nquota = {quota}')
        with in_thread(bundle, clients=clients, **options) as server:
            alice = Address(server.url, TOKEN)
            alice.service = server.service
            yield alice

    return serve


def left(server):
    return server.get("/v1/limits").json()["samples_left_by_layer"]


def load(server, model=None, **options):
    return pcmm.load(server.url, model=model or network(), token=TOKEN, **options)


def fresh_body(key, rows=3):
    return key.public_key.encrypt(integers(rows, 36)).to_bytes()


def test_a_quota_is_of_rows_through_the_model_and_can_be_raised(bundle, local, served, clients):
    x = torch.randn(4, *SAMPLE)
    with served(bundle, 7) as server:
        private = load(server)
        private(x)
        with pytest.raises(pcmm.ServerError, match=r"403: .*'alice' has 3 left of its quota of 7"):
            private(x)
        assert torch.equal(private(x[:3]), local(x[:3]))
        assert server.get("/v1/limits").json()["samples_left"] == 0
        clients.write_text(clients.read_text().replace("7", "11"))
        server.service.reload()
        assert torch.equal(private(x), local(x))
        with pytest.raises(pcmm.ServerError, match="has 0 left"):
            private(x[:1])


@pytest.mark.parametrize("compact", ["auto", True, False])
def test_a_quota_pays_for_as_many_clients_of_one_row_each(bundle, local, served, compact):
    with served(bundle, 4) as server:
        for x in torch.randn(4, 1, *SAMPLE):
            assert torch.equal(load(server, compact=compact, cache=False)(x), local(x))
        assert left(server) == [0, 0]


def test_a_row_counts_once_however_many_limbs_and_requests_it_takes(served, tmp_path):
    model, x = nn.Sequential(nn.Linear(300, 40)), torch.randn(3, 300)
    wide = pcmm.convert(model, weight_bits=24, activation_bits=24)
    pcmm.export(wide, tmp_path / "wide.pcmm")
    limbs = client_layers(wide)[0].input_limbs.count
    with served(tmp_path / "wide.pcmm", 3, max_body=8192 + 300 * 66) as server:
        assert torch.equal(load(server, model, compact=False)(x), wide(x))
        assert server.metric("pcmm_evaluation_seconds_count") == 3 * limbs > 3
        assert server.get("/v1/limits").json()["samples_left"] == 0


def test_the_manifest_implies_each_layers_limbs(tmp_path):
    model, counts = nn.Sequential(nn.Linear(200, 8), nn.Linear(8, 3)), set()
    for weights, inputs in itertools.product([4, 8, 16, "auto"], [2, 8, 12, 17, "auto"]):
        private = pcmm.convert(model, weight_bits=weights, activation_bits=inputs)
        pcmm.export(private, tmp_path / "net.pcmm", overwrite=True)
        layers = read_manifest(tmp_path / "net.pcmm").layers
        for layer in client_layers(private):
            assert limbs_in_a_row(layers[layer.name]) == layer.input_limbs.count
            counts.add(layer.input_limbs.count)
    assert len(counts) > 1


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_only_the_points_g_are_free(bundle, served, curve):
    layers = list(read_manifest(bundle).layers.values())
    with served(bundle, 0) as server:
        for index, layer in enumerate(layers):
            body = image_request(curve, layer.geometry).to_bytes()
            points = peek(body).array("points")
            assert server.evaluate(index, body).status_code == 200
            changed = points.copy()
            changed.reshape(-1, curve.point_bytes)[-1] = points.reshape(-1, curve.point_bytes)[0]
            for others in (changed, np.concatenate([points, points])):
                assert server.evaluate(index, altered(body, points=others)).status_code == 403


def test_a_layer_is_set_up_only_with_rows_to_spare(bundle, local, served):
    x = torch.randn(400, *SAMPLE)
    for quota, sets_up in [(400, False), (1_000_000, True)]:
        with served({f"of{quota}": bundle}, quota) as server:
            assert torch.equal(load(server)(x), local(x))
            assert (min(left(server)) < quota - 400) == sets_up


def test_a_large_convolutions_set_up_is_part_of_its_job(served, tmp_path, monkeypatch):
    monkeypatch.setattr(masking, "_MOST_MASKS", 1000)
    model, x = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Conv1d(1, 4, 3)), torch.randn(1, 1, 400)
    private = pcmm.convert(model, weight_bits=8, activation_bits=12, simulate=True)
    pcmm.export(private, tmp_path / "conv.pcmm")
    with served(tmp_path / "conv.pcmm", 5) as server:
        with pytest.raises(pcmm.ServerError, match=r"layer '1', of which \d+ set up"):
            load(server, model)(x)
        assert left(server) == [5, 5]
    with served(tmp_path / "conv.pcmm", 50) as server:
        loaded = load(server, model)
        assert torch.equal(loaded(x), private(x))
        first, second = left(server)
        assert first == 49 > second
        assert torch.equal(loaded(x), private(x))
        assert left(server) == [first - 1, second - 1]


class Tokens(nn.Module):
    """Its second layer gets five rows for each of the first's."""

    def __init__(self):
        super().__init__()
        self.spread, self.each = nn.Linear(4, 10), nn.Linear(2, 1)

    def forward(self, x):
        return self.each(self.spread(x).reshape(-1, 5, 2)).sum(1)


@pytest.fixture(scope="module")
def tokens_onnx(tmp_path_factory):
    text = """<ir_version: 8, opset_import: ["": 17]> tokens (float[n,4] x) => (float[n,1] y) {
        wide = MatMul(x, spread)  rows = Reshape(wide, shape)  scores = MatMul(rows, each)
        y = ReduceMean<axes = [1], keepdims = 0>(scores) }"""
    model, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    arrays = {"spread": random.random((4, 10), "f"), "each": random.random((2, 1), "f")}
    for name, array in (arrays | {"shape": np.array([-1, 5, 2])}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    pcmm.export(model, path := tmp_path_factory.mktemp("served") / "tokens.pcmm")
    return path


@pytest.mark.parametrize("source", ["pytorch", "onnx"])
def test_a_call_that_a_later_layer_cannot_afford_spends_nothing(
    served, tokens_onnx, tmp_path, source
):
    if source == "pytorch":
        pcmm.export(pcmm.convert(Tokens()), tmp_path / "tokens.pcmm")
    with served(tokens_onnx if source == "onnx" else tmp_path / "tokens.pcmm", 20) as server:
        if source == "onnx":
            private, x = pcmm.Client(server.url, token=TOKEN), np.ones((5, 4), "f")
        else:
            private, x = load(server, Tokens()), torch.ones(5, 4)
        with pytest.raises(pcmm.ServerError, match=r"has 20 left .* this job needs 25 for layer"):
            private(x)
        assert left(server) == [20, 20]
        private(x[:4])
        assert left(server) == [16, 0]


def test_a_graph_that_routes_is_not_charged_for_the_path_of_blank_inputs(served, tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]> low (float[n,1] x) => (float[m,1] y)
        <float[1,1] w = {2}, float one = {1}> {
        flat = ReduceMax<axes = [1], keepdims = 0>(x)  low = Less(flat, one)
        rows = Compress<axis = 0>(x, low)  y = MatMul(rows, w) }"""
    pcmm.export(onnx.parser.parse_model(text), tmp_path / "low.pcmm", reveal_path=True)
    with served(tmp_path / "low.pcmm", 1) as server:
        private = pcmm.Client(server.url, token=TOKEN, reveal_path=True)
        assert private(np.array([[5], [0.5], [7]], "f")).tolist() == [[1]]


def test_a_call_knows_what_other_processes_have_spent(bundle, served):
    with served(bundle, 10, max_body=16_000) as server:
        first, second = load(server), load(server)
        first(torch.randn(4, *SAMPLE))
        with pytest.raises(pcmm.ServerError, match="has 6 left"):
            second(torch.randn(8, *SAMPLE))
        assert left(server) == [6, 6]


def test_infer_refuses_files_that_fit_only_one_by_one(
    served, tokens_onnx, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("PCMM_TOKEN", TOKEN)
    np.save(tmp_path / "rows.npy", np.ones((30_000, 4), "f"))
    with served(tokens_onnx, 149_999) as server:
        assert main(["infer", server.url, str(tmp_path / "rows.npy")]) == 1
        assert "this job needs 150,000" in capsys.readouterr().err
        assert left(server) == [149_999] * 2


def test_the_same_bytes_are_free_a_few_times_and_only_for_their_sender(
    bundle, body, served, clients
):
    with served(bundle, 100) as server:
        rows = [server.evaluate(LINEAR, body).headers["pcmm-samples-left"] for _ in range(6)]
        assert rows == ["97"] * (1 + FREE_REPEATS) + ["94", "91"]
        retry = server.evaluate(LINEAR, body, headers=server.headers | {"pcmm-retry": "1"})
        assert (retry.status_code, left(server)[LINEAR]) == (403, 91)
        clients.write_text('[bob]\ntoken = "b"\nquota = 2')
        server.service.reload()
        assert Address(server.url, "b").evaluate(LINEAR, body).status_code == 403


def test_the_same_bytes_are_paid_for_again_on_other_weights(bundle, other_bundle, body, served):
    for folder, rows in [(bundle, 7), (other_bundle, 4)]:
        with served(folder, 10) as server:
            assert server.evaluate(LINEAR, body).status_code == 200
            assert left(server)[LINEAR] == rows


def test_leaving_one_of_two_copies_does_not_make_the_other_free(bundle, body, served, brake):
    with served(bundle, 10) as server, ThreadPoolExecutor() as pool:
        with server.connect() as paid:
            paid.sendall(server.head(LINEAR, len(body)) + body)
            wait_until(lambda: brake.entered == 1)
            free = pool.submit(server.evaluate, LINEAR, body)
            wait_until(lambda: brake.entered == 2)
        assert server.get("/healthz").is_success  # by now the server has seen the first one leave
        brake.release.set()
        assert free.result().status_code == 200
        wait_until(lambda: server.metric("pcmm_requests_total", status="499"))
        assert left(server)[LINEAR] == 7


def test_replies_that_are_lost_cost_a_call_its_rows_once(bundle, local, served):
    x, lost = torch.randn(10, *SAMPLE), {"status": 502, "headers": {}, "body": b""}
    with served(bundle, 100) as server, relay_to(server) as relay:
        private, turns = load(relay, compact=False), itertools.count(1)

        def two_in_three(path, body):
            return lost if "layers" in path and next(turns) % 3 else None

        relay.tamper = two_in_three
        assert torch.equal(private(x), local(x))
        assert left(server) == [90, 90]
        relay.tamper = lambda path, body: lost if b"pcmm.tensor" in body else None
        with pytest.raises(pcmm.ServerError, match="loses the replies"):
            private(x)
        assert left(server) == [80, 90]


def test_a_quota_holds_across_threads_replicas_and_restarts_and_a_refusal_is_free(
    bundle, body, key, served
):
    off_curve = altered(body, points=peek(body).array("points") | 4)
    with served(bundle, 7) as one, served(bundle, 7) as other, ThreadPoolExecutor(6) as pool:
        assert one.evaluate(LINEAR, off_curve).status_code == 400
        replies = pool.map(lambda each: each.evaluate(LINEAR, fresh_body(key)), [one, other] * 3)
        assert sorted(reply.status_code for reply in replies) == [200] * 2 + [403] * 4
    with served(bundle, 7) as again:
        assert again.get("/v1/limits").json()["samples_left"] == 1


def test_a_usage_file_of_the_last_release_keeps_its_counts(bundle, body, served, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "usage")) as store:
        store.executescript("""
            PRAGMA journal_mode = WAL;
            CREATE TABLE usage (client TEXT, model TEXT, layer INTEGER, samples INTEGER,
                PRIMARY KEY (client, model, layer));
            INSERT INTO usage VALUES ('alice', 'net', 0, 40), ('alice', 'net', 1, 25);
        """)
    with served(bundle, 100, usage_file=tmp_path / "usage") as server:
        server.evaluate(LINEAR, body)
        assert left(server) == [60, 72]


def test_a_locked_usage_file_holds_up_only_those_with_quotas(bundle, key, served, tmp_path):
    with (
        served(bundle, 100, usage_file=tmp_path / "usage") as server,
        contextlib.closing(sqlite3.connect(tmp_path / "usage")) as other,
        ThreadPoolExecutor(8) as pool,
    ):
        other.execute("BEGIN IMMEDIATE")
        waiting = [pool.submit(server.evaluate, LINEAR, fresh_body(key)) for _ in range(8)]
        # Only an event loop that runs can have let a second request in while the first waits.
        wait_until(lambda: server.service.queue.turns > 1 or all(each.done() for each in waiting))
        assert not all(each.done() for each in waiting)
        assert [each.result().status_code for each in waiting] == [503] * 8
        other.rollback()
        assert left(server) == [100, 100]


def test_each_list_of_clients_has_a_file_in_the_state_folder_once_it_has_a_quota(
    bundle, tmp_path, monkeypatch
):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / ".local" / "state" / "pcmm"
    for count, name in enumerate(["one.toml", "other.toml"]):
        (tmp_path / name).write_text('[a]\ntoken = "a"\n')
        app = create_app(bundle, clients=tmp_path / name)
        assert len(list(folder.glob("*.db"))) == count
        (tmp_path / name).write_text('[a]\ntoken = "a"\nquota = 5')
        assert app.reload()
        assert len(list(folder.glob("*.db"))) == count + 1
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_server_that_cannot_keep_counts_does_not_start(
    bundle, clients, tmp_path, monkeypatch, capsys
):
    clients.write_text(text := '[a]\ntoken = "a"\nquota = 5')
    monkeypatch.setenv("XDG_STATE_HOME", str(clients))  # a file, which can hold no folder
    for path in (None, clients, tmp_path, tmp_path / "absent" / "usage"):
        named = [] if path is None else ["--usage-file", str(path)]
        assert main(["serve", str(bundle), "--port", "0", "--clients", str(clients), *named]) == 1
        assert "With --usage-file" in capsys.readouterr().err
    assert clients.read_text() == text
