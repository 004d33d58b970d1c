"""The address with its digest, what a client will not do over plain HTTP, and a server's Host."""

import json
import socket
import sys

import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch.cli import main
from tests.release.golden import FILES
from tests.server.parties import SAMPLE, TOKEN, in_thread, network, serving
from tests.server.relay import relay_to

DIGEST = "0" * 64


class Connecting(Exception):
    pass


@pytest.fixture
def no_network(monkeypatch):
    """Ends a client at the moment when it would look a name up or connect."""

    def refuse(*arguments, **options):
        raise Connecting

    monkeypatch.setattr(socket, "create_connection", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


def test_the_address_that_serve_prints_loads_that_model_and_no_other_host_is_served(bundle, local):
    serve = [sys.executable, "-m", "pcmm_torch", "serve", bundle, "--port", 0]
    with serving(["env", "-u", "PCMM_TOKEN", *serve]) as server:
        server.process.stdout.readline()
        address, x = server.process.stdout.readline().split()[-1], torch.randn(2, *SAMPLE)
        assert address == f"{server.url}/models/net#{read_manifest(bundle).digest}"
        assert torch.equal(pcmm.load(address, model=network())(x), local(x))

        def status(host):
            return server.get("/v1/manifest", headers={"host": host}).status_code

        for host in ["localhost", "LocalHost.:80", "127.0.0.2:8000", "[::1]:8000"]:
            assert status(host) == 200
        for host in ["a.example", "localhost.a.example", "127.0.0.1.a.example", "a@localhost", "["]:
            assert status(host) == 421


def test_a_server_with_a_token_answers_to_any_name(server):
    assert server.get("/v1/manifest", headers=server.headers | {"host": "a.example"}).is_success


def test_the_digest_in_an_address_is_held_to_and_never_sent(server, bundle):
    digest, options = read_manifest(bundle).digest, {"model": network(), "token": TOKEN}
    with relay_to(server) as relay:
        pcmm.load(f"{relay.url}/#{digest.upper()}", digest=digest, **options)
        assert not [each for each in relay.exchanges if "#" in each.path]
        for in_address, given in [(DIGEST, None), (DIGEST, digest), (digest, DIGEST)]:
            with pytest.raises(pcmm.ServerError, match="not the expected 0000"):
                pcmm.load(f"{relay.url}#{in_address}", digest=given, **options)


@pytest.mark.parametrize("fragment", ["", "hush", DIGEST[1:], f"{DIGEST}#hush"])
def test_what_follows_the_hash_must_be_a_digest(no_network, fragment):
    with pytest.raises(ValueError, match="must be a digest") as caught:
        pcmm.Client(f"http://127.0.0.1#{fragment}")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("loader", ["load", "Client"])
@pytest.mark.parametrize("host", ["a.example", "localhost.a.example", "192.0.2.1", "[2001:db8::1]"])
def test_plain_http_beyond_loopback_takes_a_digest_and_no_token(no_network, loader, host):
    load = getattr(pcmm, loader)
    with pytest.raises(ValueError, match=r"swap the model.*#DIGEST.*insecure=True"):
        load(f"http://{host}")
    with pytest.raises(ValueError, match=r"read the token.*insecure=True"):
        load(f"http://{host}#{DIGEST}", token=TOKEN)
    for url, options in [
        (f"http://{host}#{DIGEST}", {}),
        (f"http://{host}", {"digest": DIGEST}),
        (f"http://{host}", {"token": TOKEN, "insecure": True}),
        (f"https://{host}", {"token": TOKEN}),
    ]:
        with pytest.raises(Connecting):
            load(url, **options)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "127.9.9.9", "[::1]"])
def test_loopback_needs_neither(no_network, host):
    with pytest.raises(Connecting):
        pcmm.Client(f"http://{host}:8000", token=TOKEN)


def test_only_true_is_insecure(no_network):
    with pytest.raises(TypeError, match="True or False"):
        pcmm.Client("http://a.example", insecure="no")


@pytest.mark.parametrize("command", [["inspect"], ["infer", __file__]])
def test_the_commands_refuse_the_same(no_network, capsys, command):
    assert main([command[0], "http://a.example", *command[1:]]) == 1
    assert "(--insecure)" in capsys.readouterr().err


def test_inspect_says_of_an_address_what_it_says_of_the_folder(tmp_path, monkeypatch, capsys):
    folder = FILES / "0.2.0" / "bundles" / "onnx.pcmm"
    (clients := tmp_path / "clients.toml").write_text(f'[a]\ntoken = "{TOKEN}"\nquota = 1200')
    monkeypatch.setenv("PCMM_TOKEN", TOKEN)

    def printed(*arguments):
        assert main(["inspect", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    with in_thread(folder, clients=clients) as server:
        here, there = (
            json.loads(printed(folder, "--json")),
            json.loads(printed(server.url, "--json")),
        )
        for key in ("digest", "inputs", "outputs", "client_bytes", "held"):
            assert here[key] == there[key]
        assert there["address"] == f"{server.url}#{here['digest']}"
        assert (there["has_server"], there["quota"], there["samples_left"]) == (False, 1200, 1200)
        assert "1,200 of 1,200 rows left" in printed(there["address"])
        assert main(["inspect", f"{server.url}#{DIGEST}"]) == 1
        assert "not the expected" in capsys.readouterr().err


def test_a_server_of_an_earlier_release_is_told_to_upgrade(server):
    """Such a server gives the manifest as it was stored."""
    stored = (FILES / "0.2.0" / "bundles" / "onnx.pcmm" / "manifest.json").read_bytes()
    with relay_to(server) as relay:
        relay.tamper = lambda path, body: {"body": stored}
        for verify in ("auto", False):
            with pytest.raises(pcmm.PcmmError, match=r"(?i)upgrade"):
                pcmm.Client(relay.url, token=TOKEN, verify=verify)
