"""The routes as any HTTP client meets them: answers, tokens, and requests that are wrong."""

import http.client
import json
import random
import re
import socket
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pcmm_torch as pcmm
from pcmm_torch._io.container import peek
from tests.server.parties import CONV, LINEAR, SAMPLE, TOKEN, altered, in_thread, integers

GUARDED = ["/v1/manifest", "/v1/client", "/v1/limits", "/models", "/metrics"]


def test_a_reply_is_the_integer_product(server, bundle, key):
    kernels = list(pcmm.Evaluator(bundle)._kernels.values())
    for index, x, product in [
        (CONV, integers(3, *SAMPLE), F.conv2d),
        (LINEAR, integers(36), F.linear),
    ]:
        reply = server.evaluate(index, key.public_key.encrypt(x).to_bytes())
        got = key.decrypt(pcmm.EncryptedTensor.from_bytes(reply.content))
        assert torch.equal(
            got, product(x.double(), torch.tensor(kernels[index].weights).double()).long()
        )


def test_the_same_request_twice_gives_other_bytes_and_equal_values(server, key, body):
    replies = [server.evaluate(LINEAR, body).content for _ in range(2)]
    points = [set(map(bytes, peek(reply).array("points").reshape(-1, 33))) for reply in replies]
    assert len(points[0] | points[1]) == 2 * 3 * 5 * 2
    assert torch.equal(*(key.decrypt(pcmm.EncryptedTensor.from_bytes(r)) for r in replies))


def test_the_manifest_and_the_client_half_are_the_bundles_own(server, bundle):
    manifest = server.get("/v1/manifest")
    assert manifest.content == (bundle / "manifest.json").read_bytes()
    assert manifest.headers["pcmm-digest"] == manifest.json()["digest"]
    assert server.get("/v1/client").content == (bundle / "client.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("asked", "status", "part"),
    [
        ("bytes=0-0", 206, slice(1)),
        ("bytes=10-", 206, slice(10, None)),
        ("bytes=10-999999", 206, slice(10, None)),
        ("bytes=0-1,5-6", 200, slice(None)),
        ("bytes=999999-", 416, None),
    ],
)
def test_a_range_of_the_client_half_may_be_asked_for(server, bundle, asked, status, part):
    reply = server.get("/v1/client", headers=server.headers | {"range": asked})
    assert reply.status_code == status
    if part:
        assert reply.content == (bundle / "client.safetensors").read_bytes()[part]


def test_health_answers_a_head(server):
    reply = server.request("HEAD", "/healthz", headers={})
    assert (reply.status_code, reply.content) == (200, b"")


def test_no_route_gives_the_server_half(server):
    paths = server.get("/openapi.json").json()["paths"]
    assert set(paths) == {*GUARDED, "/healthz", "/v1/layers/{index}"}
    for path in ["/v1/server", "/server.safetensors", "/v1/client/..%2Fserver.safetensors"]:
        assert server.get(path).status_code == 404
    assert server.get("/v1/layers/0").status_code == 405


def test_the_docs_describe_every_route_and_load_nothing(server):
    schema = server.get("/openapi.json", headers={}).json()
    assert schema["components"]["securitySchemes"]["bearer"]["scheme"] == "bearer"
    page = server.get("/docs", headers={})
    assert not re.search(r"<script|<link|src=|https?:|//", page.text)
    assert page.headers["content-security-policy"].startswith("default-src 'none'")
    guide = (Path(__file__).parents[2] / "docs" / "formats.md").read_text()
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            for text in (f"{method.upper()} {path}", *operation["responses"]):
                assert text in page.text
                assert text in guide


@pytest.mark.parametrize(
    "authorization",
    [
        None,
        "Bearer",
        "Bearer wrong",
        f"Bearer {TOKEN[:-1]}",
        f"Bearer {TOKEN}x",
        TOKEN,
        b"Bearer \xff",
    ],
)
def test_only_health_and_the_docs_are_open_without_the_token(server, body, authorization):
    headers = {} if authorization is None else {"authorization": authorization}
    replies = [server.get(path, headers=headers) for path in [*GUARDED, "/absent"]]
    for reply in [*replies, server.evaluate(LINEAR, body, headers=headers)]:
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
        assert "token" in reply.json()["detail"]
        assert "pcmm-digest" not in reply.headers
    assert server.get("/healthz", headers=headers).json() == {"status": "ok"}


def test_a_refused_sender_that_reads_only_after_sending_still_learns_why(server):
    request = urllib.request.Request(f"{server.url}/v1/layers/1", bytes(20_000_000))
    with pytest.raises(urllib.error.HTTPError, match="401") as caught:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    with caught.value as reply:
        assert "token" in json.load(reply)["detail"]


def off_curve(body):
    points = peek(body).array("points").copy()
    points[1, 2, 0] = [2, *[0] * 31, 1]  # no point of P-256 has x = 1
    return altered(body, points=points)


def reshaped(*shape):
    return lambda body: altered(body, points=np.zeros((*shape, 2, 33), np.uint8))


@pytest.mark.parametrize(
    ("spoil", "status", "reason"),
    [
        (lambda body: b"", 400, "not in the safetensors format"),
        (lambda body: random.Random(0).randbytes(5000), 400, "not in the safetensors format"),
        (lambda body: body[:100], 400, "cut short"),
        (lambda body: body[:-1], 400, "cut short by 1 bytes"),
        (lambda body: body + b"\0", 400, "past its end"),
        (lambda body: body[:-1] + bytes([body[-1] ^ 1]), 400, "checksum"),
        (off_curve, 400, "point"),
        (lambda body: altered(body, public_key="00" * 33), 400, "public_key"),
        (lambda body: altered(body, format="pcmm.plan"), 400, "pcmm.plan"),
        (lambda body: altered(body, note="x" * 10_000), 400, "header has 10,"),
        (lambda body: altered(body, scheme="rsa"), 422, "rsa"),
        (lambda body: altered(body, bound=str(2**40)), 422, "can be decrypted only"),
        (lambda body: altered(body, dtype="float32", scale=np.ones((3, 1))), 422, "scales"),
        (reshaped(3, 35), 422, r"shape \(3, 35\).*takes \(\.\.\., 36\)"),
        (reshaped(), 422, r"shape \(\)"),
        (reshaped(0, 1000, 36), 422, "empty"),
    ],
)
def test_a_bad_body_gets_its_reason_and_the_server_goes_on(server, body, spoil, status, reason):
    reply = server.evaluate(LINEAR, spoil(body))
    assert reply.status_code == status
    assert re.search(reason, reply.json()["detail"])
    assert server.evaluate(LINEAR, body).status_code == 200
    assert server.metric("pcmm_queue_bytes") == server.metric("pcmm_queue_requests") == 0


def test_no_bound_in_a_reply_or_a_refusal_shows_more_of_the_weights_than_the_manifest(
    bundle, other_bundle, body
):
    evaluators = [pcmm.Evaluator(each) for each in (bundle, other_bundle)]
    (stated,) = {each._manifest.layers["3"].gain for each in evaluators}
    norms = sorted({each._kernels["3"].gain for each in evaluators})
    assert len(norms) == 2
    edges = [power // gain for power in (2**24, 2**40) for gain in (*norms, stated)]
    requests = [altered(body, bound=str(edge + step)) for edge in edges for step in (0, 1)]

    def seen(folder):
        with in_thread(folder) as server:
            replies = [server.evaluate(LINEAR, request) for request in requests]
        assert {reply.status_code for reply in replies} == {200, 422}
        return [peek(r.content).text("bound") if r.is_success else r.text for r in replies]

    assert seen(bundle) == seen(other_bundle)


@pytest.mark.parametrize("index", ["2", "-1", "01", "scores", "9" * 5000, "%1B%5B2J"])
def test_an_unknown_layer_is_404(server, body, index):
    reply = server.evaluate(index, body)
    assert reply.status_code == 404
    assert re.fullmatch(r"there is no layer '[ -~]{1,80}'.* from 0 to 1\.", reply.json()["detail"])


@pytest.mark.parametrize("kind", ["not valid HTTP", "ended before its stated length"])
def test_broken_http_is_400(server, body, kind):
    with server.connect() as connection:
        cut = server.head(LINEAR, len(body)) + body[:1000]
        connection.sendall(b"\x16\x03\x01 hello\r\n\r\n" if "HTTP" in kind else cut)
        connection.shutdown(socket.SHUT_WR)
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        assert reply.status == 400
        assert kind in json.load(reply)["detail"]
    assert server.evaluate(LINEAR, body).status_code == 200


def test_a_request_for_another_model_is_409(server, body):
    reply = server.evaluate(LINEAR, body, headers=server.headers | {"pcmm-digest": "0" * 64})
    assert reply.status_code == 409
    assert reply.headers["pcmm-digest"] in reply.json()["detail"]


def test_the_metrics_count_what_happened_and_no_clients_text(bundle, body):
    with in_thread(bundle) as server:
        reply = server.evaluate(LINEAR, body)
        server.evaluate("my-own-words", body)
        server.get("/my-own-words")
        route = {"route": "/v1/layers/{index}"}
        assert server.metric("pcmm_requests_total", status="200", **route) == 1
        assert server.metric("pcmm_requests_total", status="404") == 2
        assert server.metric("pcmm_received_bytes_total") == len(body)
        assert server.metric("pcmm_sent_bytes_total") == len(reply.content)
        assert server.metric("pcmm_evaluation_seconds_count") == 1
        assert "my-own-words" not in server.get("/metrics").text
