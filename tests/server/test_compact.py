"""Compact ciphertexts over HTTP: their cost, and replies that fail."""

import json

import numpy as np
import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch._client.http import Remote
from pcmm_torch._io.container import peek
from tests.client.servers import STOPPED
from tests.server.parties import LINEAR, SAMPLE, TOKEN, altered, in_thread, network
from tests.server.relay import relay_to


def load(address, **options):
    return pcmm.load(address.url, **{"model": network(), "token": TOKEN, "compact": True} | options)


@pytest.fixture
def relay(server):
    with relay_to(server) as between:
        yield between


def requests(relay, index):
    """The format and the count of samples of each request for a layer."""
    sent = [peek(e.request) for e in relay.exchanges if e.path == f"/v1/layers/{index}"]
    return [(each.text("format"), each.shape("points")[0]) for each in sent]


def compact_body(*shape):
    return pcmm.CompactTensor(np.zeros((np.prod(shape, dtype=int), 8), np.uint64), shape).to_bytes()


def test_each_layer_is_set_up_once_and_any_replica_answers_after(relay, bundle, local):
    private, x = load(relay), torch.randn(3, *SAMPLE)
    assert torch.equal(private(x), local(x))
    with in_thread(bundle, token=TOKEN) as relay.target:
        assert torch.equal(private(x[:1]), local(x[:1]))
    for index in (0, 1):
        kinds, (image, set_up, *samples) = zip(*requests(relay, index), strict=True)
        assert set(kinds) == {"pcmm.compact"}
        assert (image, set_up >= 17, samples) == (1, True, [3, 1])


def test_nothing_that_a_server_says_turns_the_checks_off(relay):
    def lie(path, body):
        if path == "/v1/limits":
            return {"body": json.dumps(json.loads(body) | {"compact": False}).encode()}
        if path.startswith("/v1/layers"):
            return {"body": altered(body, points=np.roll(peek(body).array("points"), 33))}
        return None

    relay.tamper = lie
    with pytest.raises(pcmm.ServerError, match=STOPPED):
        load(relay, compact="auto")(torch.randn(1, *SAMPLE))
    assert {kind for kind, _ in requests(relay, 0)} == {"pcmm.compact"}


@pytest.mark.parametrize("limit", ["max_body", "max_reply", "max_work"])
def test_twice_the_samples_fit_each_limit_and_a_set_up_is_split_to_fit(bundle, local, limit):
    most = {"max_body": 8192 + 10 * 36 * 66, "max_reply": 8192 + 10 * 5 * 66}
    layer = pcmm.Evaluator(bundle)._manifest.layers["3"]
    most["max_work"] = 10 * (layer.additions + 256 * 5)
    with in_thread(bundle, **{limit: most[limit]}) as server:
        fit = Remote(server.url).fit
        assert [fit("3", (99, 36), 256, compact) for compact in (False, True)] == [10, 20]
        assert server.evaluate(LINEAR, compact_body(20, 36)).status_code == 200
        assert server.evaluate(LINEAR, compact_body(30, 36)).status_code == 413
    with in_thread(bundle, **{limit: most[limit] * (1 + 3 * (limit == "max_work"))}) as server:
        x = torch.randn(3, *SAMPLE)
        assert torch.equal(load(server)(x), local(x))
        assert server.metric("pcmm_requests_total", status="413") == 0


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (compact_body(2, 35), 422),
        (compact_body(0, 36), 422),
        (compact_body(), 422),
        (compact_body(2, 36)[:-1], 400),
        (altered(compact_body(1, 36), points=np.full((1, 36, 33), 5, np.uint8)), 400),
        (altered(compact_body(1, 36), points=np.zeros((1, 36, 32), np.uint8)), 400),
        (altered(compact_body(1, 36), version="2"), 400),
    ],
    ids=["shape", "empty", "scalar", "cut", "no point", "narrow", "version"],
)
def test_a_bad_compact_body_is_refused(server, body, status):
    assert server.evaluate(LINEAR, body).status_code == status


@pytest.mark.parametrize("stage", ["image", "later"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda body: altered(body, points=np.roll(peek(body).array("points"), 33)),
        lambda body: altered(body, points=np.zeros((0, 2**40, 2, 33), np.uint8)),
        lambda body: altered(body, format="pcmm.tensor", scheme="rsa"),
        lambda body: body[:-1],
        lambda body: body + bytes(10_000),
    ],
    ids=["shifted", "vast", "scheme", "cut", "long"],
)
def test_a_bad_200_ends_the_model(relay, spoil, stage):
    private, x = load(relay), torch.randn(2, *SAMPLE)
    if stage == "later":
        private(x)
    relay.tamper = lambda path, body: {"body": spoil(body)}
    with pytest.raises(pcmm.ServerError, match=STOPPED):
        private(x)
    relay.tamper, before = lambda path, body: None, len(relay.exchanges)
    with pytest.raises(pcmm.ServerError, match=STOPPED):
        private(x)
    assert len(relay.exchanges) == before


def test_a_refusal_does_not_end_the_model_and_a_retry_sends_the_same_bytes(relay, local):
    private, x = load(relay), torch.randn(2, *SAMPLE)
    private(x)
    statuses = iter([502, 403])
    relay.tamper = lambda path, body: {"status": next(statuses, 200)}
    with pytest.raises(pcmm.ServerError, match="403"):
        private(x)
    assert relay.exchanges[-1].request == relay.exchanges[-2].request
    assert torch.equal(private(x), local(x))
