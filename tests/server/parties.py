"""Real servers on loopback, in a thread or a process, and a small model for them."""

import contextlib
import datetime
import http.client
import ipaddress
import json
import os
import socket
import subprocess
import sys
import threading
import time

import httpx
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from prometheus_client.parser import text_string_to_metric_families
from torch import nn

from pcmm_torch._bundle.protocol import Limits
from pcmm_torch._io.container import pack, peek
from pcmm_torch._server.clients import Tokens, read_clients
from pcmm_torch._server.connections import Listener
from pcmm_torch._server.models import BundleFolder
from pcmm_torch._server.server import open_server
from pcmm_torch._server.usage import UsageFile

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


def reply_on(connection):
    """A refusal's status, Retry-After and reason."""
    with http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.getheader("retry-after"), json.load(reply)["detail"]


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
def in_thread(bundle, *, port=0, tls=(None, None), token=None, clients=None, **options):
    """`bundle` is a folder, or folders by name. The address gets the server's `service`."""
    named = bundle.items() if isinstance(bundle, dict) else [(None, bundle)]
    sources = [BundleFolder(folder, name) for name, folder in named]
    tokens = Tokens(lambda: read_clients(clients)) if clients else Tokens.single(token)
    if clients:
        options["usage_file"] = UsageFile.of(clients, options.get("usage_file"))
    limits = Limits(**{name: options.pop(name) for name in vars(Limits()) if name in options})
    with (
        contextlib.closing(
            Listener("127.0.0.1", port, tls_cert=tls[0], tls_key=tls[1])
        ) as listener,
        open_server(sources, listener, tokens, limits, **options) as server,
    ):
        address = Address(listener.url, token)
        address.service = server.service
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
            assert not thread.is_alive()


def in_process(*arguments, variables=None, prefix=()):
    """`pcmm` with `arguments`, which must make it serve."""
    return serving([*prefix, sys.executable, "-m", "pcmm_torch", *arguments], variables)


@contextlib.contextmanager
def serving(command, variables=None, cwd=None):
    """The address that `command` prints. It gets the `process`."""
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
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


def self_signed(folder):
    secret, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, secret.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(names, critical=False).sign(secret, hashes.SHA256())
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(secret.private_bytes(pem, pkcs8, serialization.NoEncryption()))
    return folder / "cert.pem", folder / "key.pem"


def integers(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)
