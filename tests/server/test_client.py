"""`pcmm.load(url)`: what it sends, what it accepts, and how it meets a server that fails."""

import copy
import itertools
import json
import pickle
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch._client import http as client
from pcmm_torch._io.container import peek
from tests.server.parties import SAMPLE, TOKEN, altered, in_thread, network, self_signed, wait_until
from tests.server.relay import relay_to


def load(address, **options):
    return pcmm.load(
        address.url, **{"model": network(), "token": TOKEN, "compact": False} | options
    )


@pytest.fixture
def relay(server):
    with relay_to(server) as between:
        yield between


@pytest.fixture
def x():
    return torch.randn(7, *SAMPLE)


def evaluations(relay):
    return [exchange for exchange in relay.exchanges if "layers" in exchange.path]


def test_a_served_model_gives_the_local_result_over_one_connection(relay, local, x):
    private = load(relay)
    assert torch.equal(private(x), local(x))
    assert torch.equal(copy.deepcopy(private)(x[:1]), local(x[:1]))
    assert private(x[:0]).shape == (0, 5)
    assert len(evaluations(relay)) == 4
    assert len({exchange.client_port for exchange in relay.exchanges}) == 1


def test_the_traffic_has_no_plaintext_no_scale_and_no_weights(relay, bundle, key, x):
    private = load(relay, key=key)
    private(x)
    first = evaluations(relay)
    private(torch.randn_like(x) * torch.logspace(-6, 6, len(x)).view(-1, 1, 1, 1))

    # Other values at other scales leave every byte alone but the points and their checksum.
    for one, other in zip(first, evaluations(relay)[len(first) :], strict=True):
        assert one.head == other.head
        for a, b in [(one.request, other.request), (one.reply, other.reply)]:
            blank = np.zeros_like(peek(a).array("points"))
            assert altered(a, points=blank) == altered(b, points=blank)
            points = np.concatenate([peek(stored).array("points") for stored in (a, b)])
            assert len(set(map(bytes, points.reshape(-1, 33)))) == points.size // 33
            assert peek(a).array("scale") == 1

    def forms(tensor, *dtypes):
        return [
            torch.as_tensor(tensor).flatten()[:8].to(dtype).numpy().tobytes() for dtype in dtypes
        ]

    peaks = x.abs().amax((1, 2, 3)).double()
    rounded = key.decrypt(pcmm.EncryptedTensor.from_bytes(first[0].request))
    assert torch.equal(rounded, (x / peaks.view(-1, 1, 1, 1) * 2047).round().long())
    secrets = forms(x, torch.float32, torch.float64)
    secrets += forms(rounded, torch.int16, torch.int32, torch.int64)
    for scale in (peaks[:1], peaks[:1] / 2047):
        secrets += forms(scale, torch.float64)
    torch.manual_seed(1)  # the bundle's
    model, server_half = network(), (bundle / "server.safetensors").read_bytes()
    for kernel, layer in zip(pcmm.Evaluator(bundle)._kernels.values(), model[::3], strict=True):
        assert forms(kernel.weights, torch.int8)[0] in server_half  # so the search can find them
        secrets += forms(kernel.weights, torch.int8, torch.int16, torch.int64, torch.float32)
        secrets += forms(layer.weight.detach(), torch.float32, torch.float64)
    traffic = b"".join(b"".join(exchange[2:]) for exchange in relay.exchanges)
    assert forms(model[3].bias.detach(), torch.float32)[0] in traffic
    assert not [secret for secret in secrets if secret in traffic]
    half = peek(b"".join(e.reply for e in relay.exchanges if e.path == "/v1/client"))
    assert max(np.prod(half.shape(name)) for name in half.names) == 5  # a number for each output


@pytest.mark.parametrize(
    "limits", [{"max_body": 16_000}, {"max_reply": 14_000}, {"max_work": 50_000}]
)
def test_a_batch_is_split_to_fit_each_limit(bundle, local, x, limits):
    with in_thread(bundle, **limits) as server, relay_to(server) as relay:
        assert torch.equal(load(relay)(x), local(x))
        assert server.metric("pcmm_requests_total", status="413") == 0
    sizes = [peek(e.request).shape("points")[0] for e in evaluations(relay) if e.path[-1] == "0"]
    assert sizes == [2, 2, 2, 1]


def test_requests_start_small_and_grow_with_the_servers_pace(relay, local, x, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_WORK", 50_000)
    assert torch.equal(load(relay, timeout=10**6)(x), local(x))
    assert [peek(e.request).shape("points")[0] for e in evaluations(relay)] == [2, 5, 7]


def test_a_sample_that_cannot_fit_names_the_limit_and_is_not_sent(bundle, x):
    with in_thread(bundle, max_work=1000) as server:
        with pytest.raises(pcmm.ServerError, match=r"one sample .* of 1,000 \(--max-work\)"):
            load(server)(x)
        assert server.metric("pcmm_requests_total", route="/v1/layers/{index}") == 0


def test_a_restart_with_lower_limits_is_followed_and_one_with_another_model_is_not(
    bundle, other_bundle, local, x
):
    with in_thread(bundle) as server:
        private = load(server)
    with in_thread(bundle, port=server.port, max_body=16_000):
        assert torch.equal(private(x), local(x))
    with in_thread(other_bundle, port=server.port) as changed:
        with pytest.raises(pcmm.ModelChangedError, match="has changed: its digest was"):
            private(x)
        assert changed.metric("pcmm_work_total") == 0


def test_a_busy_server_is_tried_again_after_the_time_that_it_asks(bundle, local, x, brake):
    with in_thread(bundle, max_queue=1) as server, ThreadPoolExecutor() as pool:
        private, start = load(server), time.monotonic()
        results = [pool.submit(private, part) for part in (x[:3], x[3:])]
        wait_until(lambda: server.metric("pcmm_requests_total", status="503"))
        brake.release.set()
        assert torch.equal(torch.cat([result.result() for result in results]), local(x))
        assert time.monotonic() - start >= 1


def test_retries_back_off_and_end(relay, x):
    private = load(relay, timeout=1)
    relay.tamper = lambda path, body: {"status": 502, "headers": {}, "body": b"<html>"}
    with pytest.raises(pcmm.ServerError, match=r"after trying for 1 s, .* 502: Bad Gateway"):
        private(x)
    assert 2 <= len(evaluations(relay)) <= 8


@pytest.mark.parametrize(("status", "remedy"), [(413, "max_body_size"), (504, "read_timeout")])
def test_a_proxys_refusal_halves_the_requests_down_to_one_sample(relay, local, x, status, remedy):
    def samples():
        return [peek(e.request).shape("points")[0] for e in evaluations(relay) if e.path[-1] == "0"]

    private, refusal = load(relay), {"status": status, "headers": {}, "body": b"<html>"}
    relay.tamper = lambda path, body: refusal if len(samples()) == 1 else None
    assert torch.equal(private(x), local(x))
    assert samples()[:2] == [7, 3]
    private = load(relay)
    relay.exchanges.clear()
    relay.tamper = lambda path, body: refusal
    with pytest.raises(pcmm.ServerError, match=f"{status}: .*A proxy.*{remedy}"):
        private(x)
    assert samples() == [7, 3, 1]


def test_requests_grow_back_after_one_504(relay, local):
    private, x = load(relay), torch.randn(8, *SAMPLE)
    refusals = iter([{"status": 504, "headers": {}, "body": b""}])
    relay.tamper = lambda path, body: next(refusals, None)
    assert torch.equal(private(x), local(x))
    assert len(evaluations(relay)) <= 5
    relay.exchanges.clear()
    assert torch.equal(private(x), local(x))
    assert len(evaluations(relay)) == 2


def test_a_time_out_that_is_real_is_met_more_and_more_rarely(relay, local):
    def too_slow(path, body):
        if path.endswith("0") and peek(body).shape("points")[0] > 1:
            refused.append(len(relay.exchanges))
            return {"status": 504, "headers": {}, "body": b""}
        return None

    private, x, refused, relay.tamper = load(relay), torch.randn(50, *SAMPLE), [], too_slow
    assert torch.equal(private(x), local(x))
    gaps = np.diff(refused)
    assert len(refused) <= 9
    assert gaps[-1] > 3 * gaps[-2] > 3


def test_a_server_that_refuses_what_its_limits_allow_is_not_asked_for_ever(relay, x):
    def tamper(path, body):
        if path.endswith("limits"):
            return {"body": json.dumps(json.loads(body) | {"max_queue": next(turns)}).encode()}
        return {"status": 413}

    private, turns, relay.tamper = load(relay), itertools.count(1), tamper
    with pytest.raises(pcmm.ServerError, match="413"):
        private(x)
    assert len(evaluations(relay)) == 1


def test_a_dead_server_is_a_server_error_in_bounded_time(bundle, x, monkeypatch):
    with in_thread(bundle) as server:
        private = load(server, timeout=0.5)
    monkeypatch.setattr(client, "_FIRST_CONTACT_SECONDS", 0.2)
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", server.port))
        with pytest.raises(pcmm.ServerError, match=r"for 0.5 s, .*Connection refused"):
            private(x)
        with pytest.raises(pcmm.ServerError, match=r"for 0.2 s, .*Connection refused"):
            load(server)
        held.listen()  # now it accepts, and says nothing
        with pytest.raises(pcmm.ServerError, match=r"did not answer within 0\.5 s"):
            private(x)


@pytest.mark.parametrize(
    ("start", "drop"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n", b" "),
        (b"HTTP/1.1 200 OK\r\nLong: ", b"x"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n", b"a: b\r\n"),
    ],
)
def test_a_reply_that_trickles_is_given_up(start, drop):
    def trickle():
        with listener.accept()[0] as connection, pytest.raises(ConnectionError):  # noqa: PT012
            connection.sendall(start)
            while True:
                connection.sendall(drop)
                time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        with pytest.raises(pcmm.ServerError, match=r"did not answer within 0\.3 s"):
            pcmm.load(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=0.3)


def other_key(body):
    return altered(body, public_key=pcmm.SecretKey.generate().public_key._scheme.key_bytes.hex())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda body: altered(body, points=peek(body).array("points")[1:]),
        other_key,
        lambda body: altered(body, bound=str(2 * int(peek(body).text("bound")))),
        lambda body: altered(body, dtype="float32", scale=np.array(2.0)),
        lambda body: altered(body, points=peek(body).array("points") | 4),
        lambda body: body[:-1],
        lambda body: body + bytes(10_000),
    ],
)
def test_a_reply_that_does_not_fit_the_manifest_stops_the_model(relay, x, spoil):
    private = load(relay)
    relay.tamper = lambda path, body: {"body": spoil(body)}
    with pytest.raises(pcmm.ServerError, match="stopped for good"):
        private(x)
    assert len(evaluations(relay)) == 2


def test_a_good_reply_from_another_model_or_from_no_model_is_refused(relay, x):
    private = load(relay, timeout=1)
    relay.tamper = lambda path, body: {"headers": {"pcmm-digest": "0" * 64}}
    with pytest.raises(pcmm.ModelChangedError, match="has changed"):
        private(x)
    relay.tamper = lambda path, body: {"headers": {}}
    with pytest.raises(pcmm.ServerError, match="pcmm serve"):
        private(x)


def test_the_digest_is_checked_before_the_client_half_is_fetched(relay, bundle, other_bundle):
    with pytest.raises(pcmm.ServerError, match="not the expected"):
        load(relay, digest=read_manifest(other_bundle).digest)
    assert [exchange.path for exchange in relay.exchanges] == ["/v1/manifest"]
    load(relay, digest=read_manifest(bundle).digest)


@pytest.mark.parametrize(
    ("route", "spoil", "reason"),
    [
        ("manifest", lambda body: body.replace(b"2047", b"1023"), "altered"),
        ("manifest", lambda body: b"<html>", "manifest from .* is refused"),
        ("client", lambda body: body[:-1] + bytes([body[-1] ^ 1]), "checksum"),
        ("client", lambda body: body + b" ", "cut, altered or from another bundle"),
        ("client", lambda body: body + bytes(10_000), "sent more than"),
        ("limits", lambda body: json.dumps({"max_body": -1}).encode(), "max_body"),
    ],
)
def test_a_download_that_was_altered_is_refused(relay, route, spoil, reason):
    relay.tamper = lambda path, body: {"body": spoil(body)} if path == f"/v1/{route}" else None
    with pytest.raises(pcmm.ServerError, match=reason):
        load(relay)


def test_neither_a_redirect_nor_a_proxy_leads_to_another_address(relay, server, monkeypatch):
    with relay_to(server) as elsewhere:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        relay.tamper = lambda path, _: {
            "status": 307,
            "headers": {"location": elsewhere.url + path},
        }
        with pytest.raises(pcmm.ServerError, match="Redirects are not followed"):
            load(relay)
    assert elsewhere.exchanges == []


def test_a_servers_words_cannot_drive_the_terminal(relay):
    relay.tamper = lambda *_: {"status": 400, "body": json.dumps({"detail": "\x1b[2J\n"}).encode()}
    with pytest.raises(pcmm.ServerError, match=r"400: \\x1b\[2J\\n"):
        load(relay)


def test_the_token_is_asked_for_and_never_shown(server):
    for token in (None, "mistaken"):
        with pytest.raises(pcmm.ServerError, match=r"401: .*token=") as caught:
            load(server, token=token)
        assert "mistaken" not in str(caught.value)
    private = load(server)
    assert TOKEN not in repr(private) + repr(client.Remote(server.url, token=TOKEN))
    with pytest.raises(TypeError, match="its token would be written out"):
        pickle.dumps(private)


@pytest.mark.parametrize(
    ("url", "options", "reason"),
    [
        ("http://user:hush@127.0.0.1:{}", {}, "no user, password"),
        ("http://127.0.0.1:{}/?token=hush", {}, "no user, password"),
        ("http://", {}, "not a server's address"),
        ("http://127.0.0.1:99999", {}, "not a server's address"),
        ("http://127.0.0.1:{}", {"token": "hush\r\nx: y"}, "printable ASCII"),
        ("http://127.0.0.1:{}", {"token": ""}, "not empty"),
        ("http://127.0.0.1:{}", {"timeout": 0}, "timeout must be"),
        ("http://127.0.0.1:{}", {"timeout": float("nan")}, "timeout must be"),
        ("http://127.0.0.1:{}", {"ca_file": __file__}, "does not use TLS"),
        ("https://127.0.0.1:{}", {"ca_file": __file__}, "no certificate"),
    ],
)
def test_a_bad_argument_is_refused_without_quoting_a_secret(server, url, options, reason):
    with pytest.raises(ValueError, match=reason) as caught:
        pcmm.load(url.format(server.port), **options)
    assert "hush" not in str(caught.value)


LIGHT_CLIENT = """
import os, sys
sys.modules.update(dict.fromkeys(["fastapi", "prometheus_client", "ray", "starlette", "uvicorn"]))
import torch, pcmm_torch as pcmm
from torch import nn

torch.set_num_threads(1)
model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 5))
private = pcmm.load(sys.argv[1], model=model, token=sys.argv[2], compact=True)
x = torch.randn(2, 2, 5, 5)
expected = private(x)
if not os.fork():
    os._exit(not torch.equal(private(x), expected))
assert os.wait()[1] == 0 and torch.equal(private(x), expected)
"""


def test_a_client_needs_no_server_package_and_a_forked_one_has_its_own_connection(relay):
    subprocess.run([sys.executable, "-c", LIGHT_CLIENT, relay.url, TOKEN], check=True)
    *_, before, child, _, after, _ = (exchange.client_port for exchange in evaluations(relay))
    assert before == after != child


def test_tls_needs_a_certificate_that_the_client_trusts(server, bundle, local, x, tmp_path):
    tls = self_signed(tmp_path)
    with in_thread(bundle, tls=tls) as secure:
        assert torch.equal(load(secure, ca_file=tls[0])(x), local(x))
        with pytest.raises(pcmm.ServerError, match=r"cannot be trusted .*ca_file="):
            load(secure)
    with pytest.raises(pcmm.ServerError, match="http:// or https://"):
        pcmm.load(server.url.replace("http", "https"))
