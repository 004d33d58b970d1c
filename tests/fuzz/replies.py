"""A fuzz target for a server's replies, from their first byte, as a real client reads them."""

import contextlib
import http.server
import json
import re
import threading

import torch
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._io.container import peek
from tests.server.parties import in_thread
from tests.server.relay import relay_to

from .mutation import mutate_bytes, mutate_container, mutate_json
from .target import Target

INPUT = torch.tensor([[0.5, -1.0, 0.25]])
LAYER, LIMITS = b"/v1/layers/0", b"/v1/limits"
GIVE_UP = b"HTTP/1.1 400 \r\ncontent-length: 0\r\n\r\n"
PIECES = [
    *(b"\r\n", b"\n", b"\r\n\r\n", b":", b"-", b"\0", b"\xff", b"\x1b[2J", b"9" * 30),
    *(b"transfer-encoding: chunked\r\n", b"content-length: 1\r\n", b"connection: close\r\n"),
    *(b"HTTP/1.1 100 \r\n\r\n", b"HTTP/1.1 101 \r\n\r\n", b"content-encoding: gzip\r\n"),
]
STATUSES = [100, 101, 204, 301, 304, 401, 409, 413, 502, 504, 999]


def framed(head, body):
    return re.sub(rb"content-length: \d+", b"content-length: %d" % len(body), head) + body


class _Handler(http.server.BaseHTTPRequestHandler):
    """Gives each route's reply once, and hangs up."""

    def reply(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        with contextlib.suppress(ConnectionError):
            self.wfile.write(self.server.replies.pop(self.path.encode(), GIVE_UP))

    do_GET = do_POST = reply


class Replies(Target):
    """An input is a route, a space, and its reply. Only other ciphertexts give another result."""

    def __init__(self, folder):
        super().__init__(folder)
        self.model, self.key = nn.Sequential(nn.Linear(3, 2)), pcmm.SecretKey.generate()
        private = pcmm.convert(self.model, weight_bits=4, activation_bits=4)
        pcmm.export(private, folder / "bundle")
        with in_thread(folder / "bundle") as server, relay_to(server) as relay:
            self.expected = self.run(relay.url)
        digest = json.loads(relay.exchanges[0].reply)["digest"].encode()
        head = b"HTTP/1.1 200 OK\r\npcmm-digest: %s\r\ncontent-length: 0\r\n" % digest
        head += b"connection: close\r\n\r\n"
        self.replies = {each.path.encode(): framed(head, each.reply) for each in relay.exchanges}
        self.points = peek(relay.exchanges[-1].reply).array("points").tobytes()
        self.seeds = [b"%s %s" % item for item in self.replies.items()]
        self.server = self.enter_context(http.server.HTTPServer(("127.0.0.1", 0), _Handler))
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        self.callback(self.server.shutdown)

    def run(self, url):
        return pcmm.load(url, model=self.model, key=self.key, compact=False)(INPUT)

    def mutate(self, data, rng):
        route, _, reply = data.partition(b" ")
        head, gap, body = reply.partition(b"\r\n\r\n")
        if (roll := rng.random()) < 0.25:
            return b"%s %s" % (route, mutate_bytes(head + gap, rng, PIECES) + body)
        if roll < 0.4:
            head = head.replace(b"200", b"%d" % rng.choice(STATUSES), 1)
            body = json.dumps(mutate_json({"detail": "no"}, rng)).encode()
        elif route == LIMITS:
            with contextlib.suppress(ValueError):
                body = json.dumps(mutate_json(json.loads(body), rng)).encode()
        else:
            body = mutate_container(body, rng)
        return b"%s %s" % (route, framed(head + gap, body))

    def check(self, data):
        route, _, reply = data.partition(b" ")
        self.server.replies = self.replies | {route: reply}
        try:
            result = self.run(f"http://127.0.0.1:{self.server.server_port}")
        except pcmm.PcmmError as error:
            assert str(error).isprintable()  # noqa: PT017
            raise
        assert result.shape == self.expected.shape
        assert torch.equal(result, self.expected) or (route == LAYER and self.points not in reply)
