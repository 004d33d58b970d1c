"""Real servers on loopback, in a thread or a process, and a small model for them."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time

import httpx
import torch
from prometheus_client.parser import text_string_to_metric_families
from torch import nn

from pcmm_torch._bundle.protocol import Limits
from pcmm_torch._io.container import pack, peek
from pcmm_torch._server.listener import Listener
from pcmm_torch._server.server import open_server

TOKEN = "s3cret-of-the-tests"
PATIENCE = 300  # only a broken test waits this long

CONV, LINEAR = 0, 1
SAMPLE = (2, 5, 5)


def network():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 5))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def altered(stored, **changes):
    """A stored tensor with other fields or arrays, and the checksum to match."""
    container = peek(stored)
    fields = dict(container.fields)
    arrays = {name: container.array(name) for name in container.names}
    for name, value in changes.items():
        (arrays if name in arrays else fields)[name] = value
    return pack(fields.pop("format"), fields.pop("version"), fields, arrays)


class Address:
    """A server as a plain HTTP client sees it."""

    def __init__(self, url, token=None):
        self.url, self.port, self.token = url, int(url.rpartition(":")[2]), token
        self.headers = {"authorization": f"Bearer {token}"} if token else {}

    def request(self, method, path, **options):
        options = {"headers": self.headers, "timeout": PATIENCE} | options
        return httpx.request(method, self.url + path, verify=False, trust_env=False, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def evaluate(self, index, body, **options):
        return self.request("POST", f"/v1/layers/{index}", content=body, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def head(self, index, length):
        """The start of a request to evaluate, for a test that sends the body at its own pace."""
        lines = [f"POST /v1/layers/{index} HTTP/1.1", "Host: test", f"Content-Length: {length}"]
        lines += [f"{name}: {value}" for name, value in self.headers.items()]
        return "\r\n".join([*lines, "", ""]).encode()


@contextlib.contextmanager
def in_thread(bundle, *, port=0, tls=(None, None), token=None, paillier=False, **limits):
    listener = Listener("127.0.0.1", port, tls_cert=tls[0], tls_key=tls[1])
    options = {"limits": Limits(**limits), "token": token, "paillier": paillier}
    with contextlib.closing(listener), open_server(bundle, listener, **options) as server:
        thread = threading.Thread(target=server.run, args=[[listener.socket]], daemon=True)
        thread.start()
        try:
            yield Address(listener.url, token)
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
            assert not thread.is_alive()


@contextlib.contextmanager
def in_process(*arguments, variables=None, prefix=()):
    """`pcmm` with `arguments`, which must make it serve. The address gets its `process`."""
    with subprocess.Popen(
        [*prefix, sys.executable, "-m", "pcmm_torch", *map(str, arguments)],
        env=os.environ | {"PCMM_TOKEN": TOKEN} | (variables or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Serving at "), process.communicate()[1]
            address = Address(line.split()[-1], TOKEN)
            address.process = process
            yield address
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()


def integers(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)
