"""`pcmm serve` as a process: its signals, its death and return, and what it refuses to start on."""

import contextlib
import http.client
import json
import resource
import signal
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch._server.connections import Listener
from pcmm_torch.cli import main
from tests.isolation import linux_only
from tests.server.parties import (
    LINEAR,
    PATIENCE,
    SAMPLE,
    TOKEN,
    Address,
    in_process,
    in_thread,
    network,
    self_signed,
    wait_until,
)


def test_sigterm_answers_the_request_in_flight_and_the_token_is_never_printed(bundle, key, body):
    limits = ["--max-body", "1.5M", "--max-queue", "7", "--upload-timeout", str(PATIENCE)]
    with in_process("serve", bundle, "--port", 0, *limits) as server:
        stated = server.get("/v1/limits").json()
        assert (stated["max_body"], stated["max_queue"]) == (1_500_000, 7)
        assert server.get(f"/v1/limits?token={TOKEN}", headers={}).status_code == 401
        with server.connect() as idle, server.connect() as sending:
            sending.sendall(server.head(LINEAR, len(body)) + body[:100])
            wait_until(lambda: server.metric("pcmm_queue_requests") == 1)
            server.process.send_signal(signal.SIGTERM)
            assert idle.recv(1) == b""
            sending.sendall(body[100:])
            reply = http.client.HTTPResponse(sending)
            reply.begin()
            got = pcmm.EncryptedTensor.from_bytes(reply.read())
        assert server.process.wait(PATIENCE) == 0
        out, err = server.process.stdout.read(), server.process.stderr.read()
    evaluator = pcmm.Evaluator(bundle)
    expected = evaluator("3", pcmm.EncryptedTensor.from_bytes(body))
    assert torch.equal(key.decrypt(got), key.decrypt(expected))
    digest = read_manifest(bundle).digest
    address = f"{server.url}/models/net#{digest}"
    assert out == f"Digest {digest}\nAddress {address}\nA token is needed.\n"
    assert "Stopping, once the requests in flight are answered.\n" in err
    assert ("status=401" in err, "route=/v1/layers/{index} status=200" in err) == (True, True)
    assert TOKEN not in err


def test_a_second_signal_abandons_the_requests_in_flight(bundle):
    with in_process("serve", bundle, "--port", 0, "--upload-timeout", 10**5) as server:
        with server.connect() as idle, server.connect() as stalled:
            stalled.sendall(server.head(LINEAR, 1000))
            wait_until(lambda: server.metric("pcmm_queue_requests") == 1)
            for connection in (idle, stalled):
                server.process.send_signal(signal.SIGINT)
                assert connection.recv(1) == b""
            assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.process.stderr.read()


def test_killing_and_restarting_the_server_mid_run_gives_the_right_answer(bundle, local):
    x = torch.randn(300, *SAMPLE)
    with ThreadPoolExecutor() as pool:
        with in_process("serve", bundle, "--port", 0, "--max-body", "20k") as server:
            private = pcmm.load(server.url, model=network(), token=TOKEN, timeout=PATIENCE)
            result = pool.submit(private, x)  # over 150 requests
            wait_until(lambda: server.metric("pcmm_evaluation_seconds_count") >= 2)
            server.process.kill()
            server.process.wait()
        assert not result.done()
        with in_thread(bundle, port=server.port, token=TOKEN):
            assert torch.equal(result.result(), local(x))


def test_sighup_reloads_bundles_tokens_and_certificate_and_the_log_is_json(
    bundle, other_bundle, tmp_path
):
    (link := tmp_path / "current.pcmm").symlink_to(bundle)
    (clients := tmp_path / "clients.toml").write_text('[ann]\ntoken = "hush-a"')
    cert, key = self_signed(tmp_path)
    options = ["--clients", clients, "--log-format", "json", "--tls-cert", cert, "--tls-key", key]
    with in_process("serve", link, f"b={bundle}", "--port", 0, *options) as server:
        ann, ben = Address(server.url, "hush-a"), Address(server.url, "hush-b")
        assert server.get("/models").status_code == 401  # PCMM_TOKEN is set, and ignored
        assert list(ann.get("/models").json()) == ["current", "b"]
        link.unlink()
        link.symlink_to(other_bundle)
        clients.write_text('[ben]\ntoken = "hush-b"')
        self_signed(tmp_path)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: ben.get("/models").is_success and ben.metric("pcmm_reloads_total"))
        assert ann.get("/models").status_code == 401
        options = {"token": ben.token, "ca_file": cert, "digest": read_manifest(link).digest}
        pcmm.load(f"{server.url}/models/current", model=network(), **options)
        server.process.terminate()
        out, err = server.process.stdout.read(), server.process.stderr.read()
    assert f"Address {server.url}/models/current#{read_manifest(bundle).digest}\n" in out
    lines = [json.loads(line) for line in err.splitlines()]
    assert {line.get("client") for line in lines} == {None, "ann", "ben"}
    assert "Reloaded." in [line.get("message") for line in lines]
    assert "hush" not in err


@linux_only
def test_neither_few_file_descriptors_nor_a_log_that_nobody_reads_stops_the_server(bundle, body):
    few_files = ["sh", "-c", 'ulimit -n 40 && exec "$@"', "sh"]
    with in_process("serve", bundle, "--port", 0, prefix=few_files) as server:
        for files in (40, 20):  # the second leaves too few for the connections that it takes
            resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (files, 40))
            with contextlib.ExitStack() as stack:
                for _ in range(files):
                    stack.enter_context(server.connect())
                assert server.evaluate(LINEAR, body).status_code == 200
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as asking:
            for _ in range(500):  # more lines than a pipe holds
                asking.request("GET", "/v1/limits")
                assert b"token" in asking.getresponse().read()
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        err = server.process.stderr.read()
    assert "`ulimit -n` is 40, so the server takes 20 connections" in err
    assert (err.count("connections are taken"), "Traceback" in err) == (1, False)


def test_a_server_imports_no_torch_and_no_cluster_code(bundle, body):
    variables = {"PYTHONPROFILEIMPORTTIME": "1"}
    with tempfile.NamedTemporaryFile("r") as report:
        into = ["sh", "-c", 'exec "$@" 2>"$0"', report.name]
        with in_process("serve", bundle, "--port", 0, variables=variables, prefix=into) as server:
            assert server.evaluate(LINEAR, body).status_code == 200
        imported = {line.split()[-1] for line in report if line.startswith("import time")}
    assert "pcmm_torch._server.app" in imported
    assert not imported & {"torch", "ray", "onnx", "pcmm_torch._server.cluster"}


@pytest.fixture
def refusal(capsys, monkeypatch, bundle):
    """The one line with which `pcmm serve` declines to start."""
    monkeypatch.delenv("PCMM_TOKEN", raising=False)

    def run(*arguments, path=bundle):
        try:
            status = main(["serve", str(path), "--port", "0", *map(str, arguments)])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        assert (bool(status), out, err.count("\n")) == (True, "", 1)
        return err

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "there is no token. Set PCMM_TOKEN"),
        (["--host", "::"], "--allow-no-token"),
        (["--port", "65536"], "from 0 to 65535"),
        (["--max-work", "0"], "'0' is not an amount"),
        (["--max-body", "12 parsecs"], "is not an amount"),
        (["--upload-timeout", "nan"], "is not a number of seconds"),
        (["--tls-cert", __file__], "go together"),
        (["--tls-cert", __file__, "--tls-key", "absent.pem"], "absent.pem: No such file"),
        (["--tls-cert", __file__, "--tls-key", __file__], "are not a certificate and its key"),
        (["--token-file", __file__], "must hold only the token"),
        (["--clients", __file__], "not valid TOML"),
        (["--clients", "absent.toml"], "absent.toml: No such file"),
        (["--clients", "a", "--token-file", "b"], "not allowed with"),
        (["--usage-file", "usage"], "needs --clients"),
        (["--ray-workers", "2"], "needs --ray"),
        (["--ray", "auto"], "`local`, or the HOST:PORT"),
        (["--ray", "ray://127.0.0.1:10001"], "`local`, or the HOST:PORT"),
    ],
)
def test_a_bad_option_is_one_line(refusal, arguments, message):
    assert message in refusal(*arguments)


def test_two_bundles_of_one_name_are_refused(capsys, bundle, other_bundle):
    assert main(["serve", str(bundle), str(other_bundle), "--port", "0"]) == 1
    assert "would both be served as 'net'" in capsys.readouterr().err


def test_a_token_or_consent_opens_the_other_interfaces(refusal, monkeypatch, tmp_path):
    # The port is bound first and listens last, so a missing bundle stops it in between.
    options = {"path": tmp_path / "absent.pcmm"}
    assert "absent.pcmm" in refusal("--host", "0.0.0.0", "--allow-no-token", **options)
    monkeypatch.setenv("PCMM_TOKEN", TOKEN)
    assert "absent.pcmm" in refusal("--host", "0.0.0.0", **options)


def test_a_port_in_use_or_an_absent_ray_head_is_one_line(refusal, server):
    assert "already in use. Choose another --port" in refusal("--port", server.port)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        assert "no Ray cluster answers" in refusal("--ray", f"127.0.0.1:{held.getsockname()[1]}")


@pytest.mark.parametrize(
    ("package", "arguments", "extra"),
    [
        ("fastapi", [], "serve"),
        ("uvicorn", [], "serve"),
        ("ray", ["--ray", "local"], "ray"),
        ("gmpy2", ["--paillier"], "paillier"),
    ],
)
def test_a_missing_extra_is_named(refusal, monkeypatch, package, arguments, extra):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install '.[{extra}]'" in refusal(*arguments)


def test_a_client_without_h11_names_the_extra(monkeypatch, server):
    monkeypatch.setitem(sys.modules, "h11", None)
    monkeypatch.delitem(sys.modules, "pcmm_torch._client.http", raising=False)
    with pytest.raises(ImportError, match=r"pip install '\.\[serve\]"):
        pcmm.load(server.url)


def test_accepted_connections_are_ones_that_asyncio_sends_on_without_delay():
    listener = Listener("127.0.0.1", 0)
    listener.close()
    assert listener.socket.proto == socket.IPPROTO_TCP
