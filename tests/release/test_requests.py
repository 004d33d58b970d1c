"""The very bytes that an earlier release's client sent get the answers that they got then."""

import http.client
import json

import pytest
import torch

import pcmm_torch as pcmm

from .golden import FILES, PASSWORD

pytest.importorskip("fastapi")

from tests.server.parties import in_thread


@pytest.mark.parametrize("release", sorted(FILES.iterdir()), ids=lambda path: path.name)
def test_recorded_requests(release):
    key = pcmm.SecretKey.load(release / "elgamal" / "secret")
    paths = sorted((release / "requests").glob("*.request"))
    assert len(paths) >= 6
    bundle = release / "bundles" / "pytorch.pcmm"
    with in_thread(bundle, token=PASSWORD) as server, server.connect() as connection:
        for path in paths:
            request, then = path.read_bytes(), path.with_suffix(".reply").read_bytes()
            connection.sendall(request)
            with http.client.HTTPResponse(connection) as reply:
                reply.begin()
                assert reply.status == 200
                now = reply.read()
            if request.startswith(b"POST"):
                old, new = map(pcmm.EncryptedTensor.from_bytes, (then, now))
                assert torch.equal(key.decrypt(new), key.decrypt(old))
                assert new.bound == old.bound
            elif request.startswith(b"GET /v1/limits"):
                assert json.loads(then).items() <= json.loads(now).items()
            else:
                assert now == then
