"""Large requests, stalled transfers and idle connections leave room for everyone else."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pcmm_torch._server import connections, queue
from pcmm_torch._server.models import LocalEngine
from tests.server.parties import (
    LINEAR,
    PATIENCE,
    altered,
    in_thread,
    integers,
    reply_on,
    self_signed,
    wait_until,
)


def test_a_small_request_passes_large_ones_that_fill_the_threads_and_the_queue(
    bundle, body, monkeypatch, request
):
    large, answer = altered(body, points=np.zeros((700, 36, 2, 33), np.uint8)), LocalEngine.answer
    brake = request.getfixturevalue("brake")
    held = LocalEngine.answer

    def answer_unless_large(self, name, data, **options):
        return (held if len(data) == len(large) else answer)(self, name, data, **options)

    monkeypatch.setattr(LocalEngine, "answer", answer_unless_large)
    with in_thread(bundle, max_queue=8) as server, ThreadPoolExecutor(7) as pool:
        waiting = [pool.submit(server.evaluate, LINEAR, large) for _ in range(7)]
        wait_until(lambda: server.service.queue.turns == 7)
        statuses = [server.evaluate(LINEAR, data).status_code for data in (large, body)]
        entered = brake.entered
        brake.release.set()
        assert {future.result().status_code for future in waiting} == {200}
    assert (statuses, entered) == ([503, 200], 2)


def test_uploads_that_never_come_take_no_room(bundle, body):
    with in_thread(bundle, max_queue=4) as server, contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(server.connect()).sendall(server.head(LINEAR, 128_000_000) + b"x")
        wait_until(lambda: server.metric("pcmm_queue_bytes") == 8)
        assert server.evaluate(LINEAR, body).status_code == 200


def test_an_upload_that_stalls_gives_way_only_when_its_memory_is_needed(bundle, body, monkeypatch):
    with in_thread(bundle, max_queue_bytes=100_000) as server, server.connect() as stalled:
        monkeypatch.setattr(queue, "_STALLED_SECONDS", PATIENCE)
        stalled.sendall(server.head(LINEAR, 100_000) + bytes(99_000))
        wait_until(lambda: server.metric("pcmm_queue_bytes") == 99_000)
        assert server.evaluate(LINEAR, body).status_code == 503
        monkeypatch.setattr(queue, "_STALLED_SECONDS", 0)
        assert server.evaluate(LINEAR, body).status_code == 200
        assert reply_on(stalled)[:2] == (408, "1")
        wait_until(lambda: server.metric("pcmm_queue_bytes") == 0)


def test_a_reader_that_stalls_gives_way_too(expanding, key, monkeypatch):
    monkeypatch.setattr(queue, "_STALLED_SECONDS", 0)
    large, small = (key.public_key.encrypt(integers(1, 1, n, n)).to_bytes() for n in (9, 1))
    with in_thread(expanding, max_queue_bytes=10**6) as server, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", server.port))
        stalled.sendall(server.head(0, len(large)) + large)
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert server.evaluate(0, small).status_code == 200
        wait_until(lambda: server.metric("pcmm_queue_bytes") == 0)


@pytest.mark.parametrize("kind", ["idle", "head", "refused body", "handshake"])
def test_connections_are_capped_and_those_that_stall_make_way(
    bundle, body, kind, monkeypatch, tmp_path
):
    monkeypatch.setattr(connections, "_GRACE_SECONDS", 0.2)
    tls = self_signed(tmp_path) if kind == "handshake" else (None, None)
    with (
        in_thread(bundle, max_connections=4, upload_timeout=10 * PATIENCE, tls=tls) as server,
        contextlib.ExitStack() as stack,
    ):
        starts = {"head": b"GET /", "refused body": server.head(9, 1000)}
        for _ in range(10):
            stack.enter_context(server.connect()).sendall(starts.get(kind, b""))
        assert server.evaluate(LINEAR, body).status_code == 200
        assert server.metric("pcmm_connections") <= 4


def test_a_connection_whose_request_is_being_computed_never_makes_way(
    bundle, body, brake, monkeypatch, caplog
):
    monkeypatch.setattr(connections, "_GRACE_SECONDS", 0.01)
    with in_thread(bundle, max_connections=1) as server, server.connect() as busy:
        busy.sendall(server.head(LINEAR, len(body)) + body)
        wait_until(lambda: brake.entered)
        with server.connect():
            wait_until(lambda: "connections are taken" in caplog.text)
            brake.release.set()
            assert busy.recv(12) == b"HTTP/1.1 200"
