"""`create_app` inside a service of the user's, on a plain uvicorn."""

import contextlib
import socket
import subprocess
import sys
import threading

import pytest
import torch
import uvicorn
from fastapi import FastAPI

import pcmm_torch as pcmm
from pcmm_torch.serve import create_app
from tests.server.parties import PATIENCE, SAMPLE, TOKEN, Address, network


@contextlib.contextmanager
def running(app):
    server = uvicorn.Server(uvicorn.Config(app, lifespan="on", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        address = Address(f"http://127.0.0.1:{listener.getsockname()[1]}", TOKEN)
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


def test_it_answers_under_a_mount_behind_the_hosts_middleware(bundle, other_bundle, local):
    host, x = FastAPI(), torch.randn(2, *SAMPLE)
    host.mount("/one", create_app(str(bundle), token=TOKEN, max_body=20_000))
    host.mount("/many", create_app({"a": bundle, "b": other_bundle}, token=None))

    @host.middleware("http")
    async def stamp(request, proceed):
        reply = await proceed(request)
        reply.headers["host-stamp"] = "yes"
        return reply

    with running(host) as server:
        for path in ("/one", "/many/models/a"):
            assert torch.equal(
                pcmm.load(server.url + path, model=network(), token=TOKEN)(x), local(x)
            )
        assert server.get("/one/v1/limits").json()["max_body"] == 20_000
        for path, status in {"/one/healthz": 200, "/one/docs": 200, "/one/v1/client": 401}.items():
            reply = server.get(path, headers={})
            assert (reply.status_code, reply.headers["host-stamp"]) == (status, "yes")


def test_it_runs_by_itself_and_reloads_its_clients(bundle, tmp_path):
    (clients := tmp_path / "clients.toml").write_text(f'[a]\ntoken = "{TOKEN}"')
    with running(app := create_app(bundle, clients=clients)) as server:
        assert server.get("/v1/manifest").status_code == 200
        clients.write_text("")
        assert app.reload()
        assert server.get("/v1/manifest").status_code == 401


@pytest.mark.parametrize(
    ("names", "options", "reason"),
    [
        (["a"], {"token": ""}, "not empty"),
        (["a"], {"token": "a", "clients": "b"}, "not both"),
        (["a"], {"usage_file": "b"}, "clients=, which is not given"),
        (["a"], {"max_body": 0}, "max_body must be a positive number"),
        (["a"], {"concurrency": 0}, "concurrency"),
        (["a/b"], {}, "cannot be a model's name"),
        ([".."], {}, "cannot be a model's name"),
        ([], {}, "at least one bundle"),
    ],
)
def test_a_bad_argument_is_refused(bundle, names, options, reason):
    with pytest.raises(ValueError, match=reason):
        create_app(dict.fromkeys(names, bundle), **{"token": None} | options)


def test_the_caller_must_say_who_is_served(bundle):
    with pytest.raises(TypeError, match=r"token= or clients=.* pass token=None"):
        create_app(bundle)


def test_importing_the_module_loads_no_library():
    script = "import sys, pcmm_torch.serve; assert not {'numpy', 'fastapi'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
