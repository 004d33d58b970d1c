"""The bytes that an earlier release's client sent, and those that its server answered with."""

import http.client
import json

import pytest
import torch

import pcmm_torch as pcmm

from .golden import FILES, PASSWORD, torch_model

pytest.importorskip("fastapi")

from tests.server.parties import in_thread
from tests.server.relay import relay_to


@pytest.fixture(params=sorted(FILES.iterdir()), ids=lambda path: path.name)
def release(request):
    return request.param


def unchecked(path):
    """The releases whose manifests have no hashes of images."""
    return (
        json.loads((path / "bundles" / "pytorch.pcmm" / "manifest.json").read_text())["version"] < 2
    )


OLD = [pytest.param(path, id=path.name) for path in sorted(FILES.iterdir()) if unchecked(path)]


def recorded(release, start):
    """Each request that begins so, and its reply's body."""
    paths = sorted((release / "requests").glob("*.request"))
    pairs = [(path.read_bytes(), path.with_suffix(".reply").read_bytes()) for path in paths]
    found = [pair for pair in pairs if pair[0].startswith(start)]
    assert found
    return found


def test_recorded_ciphertexts_get_the_answers_that_they_got_then(release):
    key = pcmm.SecretKey.load(release / "elgamal" / "secret")
    with in_thread(release / "bundles" / "pytorch.pcmm") as server:
        for request, then in recorded(release, b"POST"):
            index = int(request.split()[1].rpartition(b"/")[2])
            now = server.evaluate(index, request.partition(b"\r\n\r\n")[2]).content
            old, new = map(pcmm.EncryptedTensor.from_bytes, (then, now))
            if isinstance(old, pcmm.CompactTensor):
                assert now == then
            else:  # an ordinary reply is randomised anew
                assert torch.equal(key.decrypt(new), key.decrypt(old))
                assert new.bound == old.bound


@pytest.mark.parametrize("release", OLD)
def test_an_old_client_gets_a_version_that_it_knows_to_ask_an_upgrade_for(release):
    ((request, then),) = recorded(release, b"GET /v1/manifest")
    bundle = release / "bundles" / "pytorch.pcmm"
    with in_thread(bundle, token=PASSWORD) as server, server.connect() as connection:
        connection.sendall(request)
        with http.client.HTTPResponse(connection) as reply:
            reply.begin()
            assert json.loads(reply.read())["version"] > json.loads(then)["version"]


@pytest.mark.parametrize("options", [{}, {"verify": False}, {"compact": False}])
@pytest.mark.parametrize("release", OLD)
def test_an_old_server_is_refused_with_the_remedy(release, options):
    ((_, then),) = recorded(release, b"GET /v1/manifest")
    with in_thread(release / "bundles" / "pytorch.pcmm") as server, relay_to(server) as relay:
        relay.tamper = lambda path, body: {"body": then}
        with pytest.raises(pcmm.UnsupportedError, match=r"earlier release.*upgrade it"):
            pcmm.load(relay.url, model=torch_model(), **options)
