"""Named tokens: their file, revoking them, and what the log says of them."""

import logging

import pytest

from pcmm_torch._server.clients import Grant, read_clients
from tests.server.parties import (
    LINEAR,
    Address,
    altered,
    in_thread,
    reply_on,
    wait_until,
)

ALICE = '[alice]\ntoken = "hush-a"\nquota = 7\n'
BOB = '[bob]\ntoken = "hush-b"\nmodels = ["net"]\n'


@pytest.fixture
def clients(tmp_path):
    (path := tmp_path / "clients.toml").write_text(ALICE + BOB)
    return path


def as_client(server, letter):
    return Address(server.url, f"hush-{letter}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_is_read_however_an_editor_saved_it(clients, encoding):
    clients.write_text(f"# ours\n{ALICE}\n{BOB}", encoding, newline="\r\n")
    assert read_clients(clients) == {
        "hush-a": Grant("alice", 7),
        "hush-b": Grant("bob", None, frozenset(["net"])),
    }


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("hush", "not valid TOML"),
        ("[a]\ntoken = hush", "not valid TOML.*line 2"),
        ('hush = "a"', r"begin with a line \[NAME\]"),
        ('["a\\u001b"]\ntoken = "hush"', r"begin with a line \[NAME\]"),
        ('[a.b]\ntoken = "hush"', "in quotes"),
        ("[a]", r"\[a\] needs token"),
        ('[a]\ntoken = ""', "needs token"),
        ('[a]\ntoken = "hush hush"', "no spaces"),
        ('[a]\ntoken = "hush"\nqouta = 5', "other than token, quota and models"),
        ('[a]\ntoken = "hush"\nquota = -1', "whole number"),
        ('[a]\ntoken = "hush"\nquota = true', "whole number"),
        ('[a]\ntoken = "hush"\nmodels = "net"', "list of names"),
        ('[a]\ntoken = "hush"\n[b]\ntoken = "hush"', r"\[b\] has the token of \[a\]"),
    ],
)
def test_a_bad_file_is_refused_without_quoting_a_token(clients, text, reason):
    clients.write_text(text)
    with pytest.raises(ValueError, match=reason) as caught:
        read_clients(clients)
    assert "hush" not in str(caught.value)


def test_a_token_is_revoked_by_a_reload_and_no_file_opens_the_server(bundle, clients):
    with in_thread(bundle, clients=clients) as server:

        def statuses_after(text):
            clients.write_text(text)
            server.service.reload()
            parties = as_client(server, "a"), as_client(server, "b"), server
            return [party.get("/v1/manifest").status_code for party in parties]

        assert statuses_after(ALICE + BOB) == [200, 200, 401]
        assert statuses_after(BOB) == [401, 200, 401]
        assert statuses_after("[broken") == [401, 200, 401]
        assert statuses_after("") == [401, 401, 401]


@pytest.mark.parametrize(
    ("after", "status"), [(BOB, 401), (ALICE + "models = []", 404), (ALICE.replace("7", "2"), 403)]
)
def test_a_grant_that_ends_during_an_upload_is_not_served(bundle, body, clients, after, status):
    with in_thread(bundle, clients=clients) as server, server.connect() as connection:
        connection.sendall(as_client(server, "a").head(LINEAR, len(body)) + body[:100])
        wait_until(lambda: server.service.queue.bytes)
        clients.write_text(after)
        assert server.service.reload()
        connection.sendall(body[100:])
        assert reply_on(connection)[0] == status


def test_a_token_sees_only_the_models_that_it_covers(bundle, other_bundle, clients):
    with in_thread({"net": bundle, "other": other_bundle}, clients=clients) as server:
        alice, bob = as_client(server, "a"), as_client(server, "b")
        assert list(alice.get("/models").json()) == ["net", "other"]
        assert list(bob.get("/models").json()) == ["net"]
        refused = bob.get("/models/other/v1/manifest")
    assert (refused.status_code, "pcmm-digest" in refused.headers) == (404, False)
    assert refused.json()["detail"].endswith("The names are: net.")
    with in_thread({"other": other_bundle}, clients=clients) as server:
        assert as_client(server, "b").get("/v1/manifest").status_code == 404


def test_each_request_and_refusal_is_one_line_with_a_name_and_no_secret(
    bundle, body, clients, caplog
):
    caplog.set_level(logging.INFO, "pcmm_torch.serve")
    with in_thread(bundle, clients=clients) as server:
        alice = as_client(server, "a")
        sent = len(alice.evaluate(LINEAR, body).content)
        alice.evaluate(LINEAR, altered(body, scheme="\x1b[2J\nhush-a"))
        alice.evaluate(LINEAR, b"hush-a")
        alice.evaluate("hush-a", body)
        alice.request("hush-a", "/hush-a?token=hush-a")
        alice.get("/models/hush-a/v1/limits")
        as_client(server, "c").get("/v1/limits")
        for data in (b"hush-a\r\n\r\n", alice.head(LINEAR, len(body))):
            with server.connect() as connection:
                connection.sendall(data)
                connection.shutdown(1)
                assert reply_on(connection)[0] == 400
    records = [record for record in caplog.records if hasattr(record, "request")]
    lines = [record.request for record in records]
    assert sorted((line["status"], line.get("client", "")) for line in lines) == [
        (200, "alice"),
        (400, ""),
        *[(400, "alice")] * 2,
        (401, ""),
        *[(404, "alice")] * 3,
        (422, "alice"),
    ]
    assert lines[0] == {
        "method": "POST",
        "route": "/v1/layers/{index}",
        "status": 200,
        "client": "alice",
        "peer": "127.0.0.1",
        "model": "net",
        "layer": 1,
        "samples": 3,
        "samples_left": 4,
        "received": len(body),
        "sent": sent,
        "ms": lines[0]["ms"],
    }
    for text in (record.getMessage() for record in records):
        assert (text.isprintable(), "hush" in text.lower(), len(text) < 500) == (True, False, True)
