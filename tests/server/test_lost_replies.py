"""A reply that did not come whole stops no model, and no framing turns that into an oracle."""

import gzip

import numpy as np
import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch._io.container import peek
from tests.server.parties import SAMPLE, TOKEN, altered, network
from tests.server.relay import relay_to

PAGE = b"<html>" + b"Please sign in. " * 1300


@pytest.fixture
def relay(server):
    with relay_to(server) as between:
        yield between


def load(relay, **options):
    return pcmm.load(relay.url, model=network(), token=TOKEN, cache=False, **options)


def ours(digest, **others):
    return {"pcmm-digest": digest} | {k.replace("_", "-"): v for k, v in others.items()}


LOSSES = {
    "page": lambda body, digest: {"headers": {}, "body": PAGE},
    "long page": lambda body, digest: {"headers": {}, "body": PAGE * 20, "framing": "close"},
    "page under our head": lambda body, digest: {
        "headers": ours(digest, content_type="text/html"),
        "body": PAGE,
    },
    "compressed": lambda body, digest: {
        "headers": ours(digest, content_encoding="gzip"),
        "body": gzip.compress(body),
    },
    "cut": lambda body, digest: {"body": body[:-1], "framing": "close"},
    "cut in its header": lambda body, digest: {"body": body[:20], "framing": "close"},
    "empty": lambda body, digest: {"body": b"", "framing": "close"},
    "cut and then chunked": lambda body, digest: {"body": body[:-40], "framing": "chunks"},
}


@pytest.mark.parametrize("loss", LOSSES)
def test_each_request_whose_reply_is_lost_is_sent_again_as_it_was(relay, bundle, local, loss):
    digest, x = read_manifest(bundle).digest, torch.randn(2, *SAMPLE)

    def every_other(path, body):
        is_first = len(relay.exchanges) % 2 == 0
        return LOSSES[loss](body, digest) if is_first else None

    relay.tamper = every_other  # all but the manifest
    assert torch.equal(load(relay)(x), local(x))
    lost, repeated = relay.exchanges[1::2], relay.exchanges[2::2]
    assert [(e.path, e.request) for e in lost] == [(e.path, e.request) for e in repeated]
    assert len(lost) >= 6


@pytest.mark.parametrize("loss", ["page", "cut"])
def test_a_model_outlives_a_loss_that_lasts(relay, bundle, local, loss):
    private, x = load(relay, timeout=1), torch.randn(2, *SAMPLE)
    relay.tamper = lambda path, body: LOSSES[loss](body, read_manifest(bundle).digest)
    with pytest.raises(pcmm.ServerError, match=r"after trying for 1 s, .* was not heard") as caught:
        private(x)
    assert not isinstance(caught.value, pcmm.FormatError)
    relay.tamper = lambda path, body: None
    assert torch.equal(private(x), local(x))


def test_a_page_in_place_of_the_manifest_is_a_wrong_address_at_once(relay):
    relay.tamper = lambda path, body: {"headers": {}, "body": PAGE}
    with pytest.raises(pcmm.ServerError, match="address is that of `pcmm serve`"):
        load(relay)
    assert len(relay.exchanges) == 1


def forged(body):
    """Well formed, so that only decrypting it shows the fault."""
    return altered(body, points=np.roll(peek(body).array("points"), 33))


@pytest.mark.parametrize("framing", ["length", "close", "chunks"])
def test_a_whole_reply_is_taken_and_a_whole_forgery_stops_the_model_in_any_framing(
    relay, local, framing
):
    private, x = load(relay), torch.randn(2, *SAMPLE)
    relay.tamper = lambda path, body: {"framing": framing}
    assert torch.equal(private(x), local(x))
    relay.tamper = lambda path, body: {"body": forged(body), "framing": framing}
    with pytest.raises(pcmm.DecryptionError):
        private(x)
    assert not [each for each in relay.exchanges if b"pcmm-retry" in each.head]
    relay.tamper, before = lambda path, body: None, len(relay.exchanges)
    with pytest.raises(pcmm.DecryptionError):
        private(x)
    assert len(relay.exchanges) == before


@pytest.mark.parametrize(
    "disguise",
    [
        lambda body: {"headers": {}, "body": body},
        lambda body: {"status": 503, "headers": {}, "body": body},
        lambda body: {"body": body + b" ", "framing": "close"},
    ],
    ids=["no digest", "a refusal", "too long, with no length"],
)
def test_a_server_sees_the_same_whether_a_reply_that_looks_lost_would_decrypt(relay, disguise):
    private, x, seen = load(relay, compact=True), torch.randn(2, *SAMPLE), []
    private(x)
    for content in (bytes, forged):
        relay.exchanges.clear()
        relay.tamper = lambda path, body, content=content: (
            disguise(content(body)) if len(relay.exchanges) == 1 else None
        )
        private(x)
        seen.append([(each.head, len(each.request)) for each in relay.exchanges])
    assert seen[0] == seen[1]
    assert len(seen[0]) == 3


def test_limits_that_cannot_be_read_in_mid_run_stop_no_model(relay, local):
    private, x = load(relay), torch.randn(2, *SAMPLE)
    relay.tamper = lambda path, body: {"body": b"[]"} if "limits" in path else {"status": 413}
    with pytest.raises(pcmm.ServerError, match=r"limits .* cannot be read"):
        private(x)
    relay.tamper = lambda path, body: None
    assert torch.equal(private(x), local(x))
