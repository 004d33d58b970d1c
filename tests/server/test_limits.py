"""Each limit refuses before any work is done, and a busy server still answers health checks."""

import itertools
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import gmpy2
import numpy as np
import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch import paillier
from tests.server.parties import (
    LINEAR,
    SAMPLE,
    TOKEN,
    altered,
    in_thread,
    integers,
    network,
    reply_on,
    wait_until,
)


def test_the_limits_are_stated(bundle):
    with in_thread(bundle, max_work=123) as server:
        stated = server.get("/v1/limits").json()
    assert (stated["max_work"], stated["upload_timeout"]) == (123, 30)


def test_a_large_body_is_refused_unread_or_as_soon_as_it_shows(bundle, body, brake):
    with in_thread(bundle, max_body=len(body) - 1) as server:
        with server.connect() as connection:
            connection.sendall(server.head(LINEAR, 10**15))
            status, _, reason = reply_on(connection)
        assert status == 413
        assert f"limit of {len(body) - 1:,} (--max-body)" in reason
        assert server.evaluate(LINEAR, iter([body[:5000], body[5000:]])).status_code == 413
    assert brake.entered == 0


def test_a_body_at_the_limit_is_taken_whole_or_chunked(bundle, body):
    with in_thread(bundle, max_body=len(body), max_queue_bytes=1) as server:
        for content in (body, iter([body[:5000], body[5000:]])):
            assert server.evaluate(LINEAR, content).status_code == 200


@pytest.mark.parametrize(
    ("limits", "option"), [({}, "--max-reply"), ({"max_reply": 10**12}, "--max-work")]
)
def test_a_small_body_does_not_buy_a_huge_convolution(expanding, key, brake, limits, option):
    body = key.public_key.encrypt(integers(1, 1, 60, 60)).to_bytes()
    with in_thread(expanding, **limits) as server:
        reply = server.evaluate(0, body)
    assert (reply.status_code, brake.entered) == (413, 0)
    assert option in reply.json()["detail"]


def test_a_stalled_or_trickling_sender_gets_408_and_an_idle_one_is_let_go(bundle, body):
    with in_thread(bundle, upload_timeout=0.5) as server:
        head = server.head(LINEAR, len(body))
        with server.connect() as idle, server.connect() as a, server.connect() as b:
            a.sendall(head[:-4])
            b.sendall(head + body[:100])
            with server.connect() as trickling:
                trickling.sendall(head)
                while not select.select([trickling], [], [], 0.07)[0]:
                    trickling.sendall(b"x")
                for connection in (a, b, trickling):
                    status, retry_after, reason = reply_on(connection)
                    assert (status, retry_after) == (408, "1")
                    assert "--upload-timeout" in reason
            assert idle.recv(1) == b""
        assert server.metric("pcmm_slow_peers_total") == 3
        assert server.metric("pcmm_queue_requests") == 0


def test_a_reader_that_stalls_loses_its_place(expanding, key):
    body = key.public_key.encrypt(integers(1, 1, 9, 9)).to_bytes()  # for a reply of 10 MB
    with in_thread(expanding, upload_timeout=0.5) as server, socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(server.head(0, len(body)) + body)
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: server.metric("pcmm_queue_bytes") == 0)
        assert server.metric("pcmm_slow_peers_total") == 1


@pytest.mark.parametrize(
    ("limits", "option"),
    [({"max_queue": 2}, "(--max-queue)"), ({"max_queue_bytes": 36_000}, "(--max-queue-bytes)")],
)
def test_a_full_queue_gives_503_while_health_is_answered(bundle, body, brake, limits, option):
    with in_thread(bundle, **limits) as server, ThreadPoolExecutor() as pool:
        held = [pool.submit(server.evaluate, LINEAR, body) for _ in range(2)]
        wait_until(lambda: brake.entered == 2)
        refused, health = server.evaluate(LINEAR, body), server.get("/healthz")
        brake.release.set()
        assert [future.result().status_code for future in held] == [200, 200]
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert option in refused.json()["detail"]
    assert (health.status_code, brake.entered) == (200, 2)


def test_waiting_for_the_server_is_not_held_against_a_client(bundle, body, brake):
    with in_thread(bundle, upload_timeout=0.3) as server, ThreadPoolExecutor() as pool:
        held = pool.submit(server.evaluate, LINEAR, body)
        wait_until(lambda: brake.entered)
        for _ in range(2):
            with server.connect() as idle:
                assert idle.recv(1) == b""  # so a whole time-out has passed
        brake.release.set()
        assert held.result().status_code == 200


def test_a_request_whose_client_has_left_is_not_computed(bundle, body, brake):
    with in_thread(bundle) as server, ThreadPoolExecutor() as pool:
        held = [pool.submit(server.evaluate, LINEAR, body) for _ in range(2)]
        wait_until(lambda: brake.entered == 2)
        with server.connect() as connection:
            connection.sendall(server.head(LINEAR, len(body)) + body)
            wait_until(lambda: server.metric("pcmm_queue_requests") == 3)
            connection.shutdown(socket.SHUT_WR)
            assert connection.recv(1) == b""
        server.get("/healthz")
        brake.release.set()
        assert [future.result().status_code for future in held] == [200, 200]
        wait_until(lambda: server.metric("pcmm_requests_total", status="499") == 1)
    assert brake.entered == 2


def paillier_body(bits, count=1):
    """Encryptions of zero under a modulus of `bits` bits that has no plain flaw."""
    sieve = gmpy2.primorial(2**18)
    odd = itertools.count(3 << (bits - 2) | 1, 2)
    public_key = paillier.PublicKey(next(n for n in odd if gmpy2.gcd(n, sieve) == 1))
    ones = public_key._scheme.zeros(36 * count)
    x = pcmm.EncryptedTensor(public_key, ones, (count, 36), np.array(1.0), 1, "int64", fresh=True)
    return x.to_bytes()


def test_paillier_is_taken_only_when_the_server_is_told_to(server, bundle, local):
    key, x = paillier.SecretKey.generate(bits=2048), torch.randn(1, *SAMPLE)
    with pytest.raises(pcmm.ServerError, match=r"422: .*--paillier"):
        pcmm.load(server.url, model=network(), token=TOKEN, key=key)(x)
    with in_thread(bundle, paillier=True) as told:
        assert torch.equal(pcmm.load(told.url, model=network(), key=key)(x), local(x))


def test_paillier_keys_are_of_2048_to_4096_bits_and_weigh_by_their_size(bundle, body):
    with in_thread(bundle, paillier=True, max_work=5_000_000) as server:
        replies = {
            bits: server.evaluate(LINEAR, paillier_body(bits)) for bits in (2047, 2048, 4096, 4097)
        }
        assert [reply.status_code for reply in replies.values()] == [422, 200, 413, 422]
        assert "has 2047 bits, and this server takes 2048 to 4096" in replies[2047].text
        assert "--max-work" in replies[4096].text
        assert server.evaluate(LINEAR, paillier_body(2048, count=4)).status_code == 413
        many = altered(body, points=np.zeros((1000, 36, 2, 33), np.uint8))
        assert server.evaluate(LINEAR, many).status_code == 200
    with in_thread(bundle, paillier=True) as server:
        assert server.evaluate(LINEAR, paillier_body(4096)).status_code == 200


def test_a_paillier_key_that_anyone_could_break_is_refused(bundle):
    weak = altered(paillier_body(2048), public_key=f"{2**2047 + 1:x}")
    with in_thread(bundle, paillier=True) as server:
        reply = server.evaluate(LINEAR, weak)
    assert (reply.status_code, "has a factor below" in reply.text) == (400, True)
