"""A server behind a real nginx, with its default limits and the `location` of the guide."""

import contextlib
import os
import shutil
import socket
import subprocess

import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch._server.models import LocalEngine
from tests.server.parties import PATIENCE, SAMPLE, TOKEN, in_thread, network, wait_until

NGINX = shutil.which("nginx", path=f"{os.environ.get('PATH')}:/usr/sbin")
pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is absent: apt-get install nginx-light")

# Only the places of its files differ from Debian's settings, so that anyone may run it.
CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
events {{}}
http {{
    sendfile on; tcp_nopush on; gzip on;
    log_format statuses $status; access_log access.log statuses;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location /pcmm/ {{ proxy_pass {upstream}/; {settings} }}
    }}
}}
"""


@contextlib.contextmanager
def behind_nginx(server, folder, settings=""):
    """A model that is loaded through nginx, and the statuses that nginx has logged."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    text = CONFIGURATION.format(port=port, upstream=server.url, settings=settings)
    (folder / "nginx.conf").write_text(text)
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as nginx:
        try:
            wait_until(lambda: (folder / "nginx.pid").exists() or nginx.poll() is not None)
            url = f"http://127.0.0.1:{port}/pcmm/models/net"
            private = pcmm.load(url, model=network(), token=TOKEN, timeout=PATIENCE, compact=False)
            yield private, lambda: (folder / "access.log").read_text().split()
        finally:
            nginx.terminate()


def test_a_batch_over_its_mebibyte_is_split_once_and_for_all(server, local, tmp_path):
    x = torch.randn(700, *SAMPLE)
    with behind_nginx(server, tmp_path) as (private, statuses):
        assert torch.equal(private(x), local(x))
        refused = statuses().count("413")
        assert torch.equal(private(x[:400]), local(x[:400]))
        assert 1 <= refused == statuses().count("413") <= 2


def test_a_sample_over_its_limit_is_an_error_that_names_the_setting(server, tmp_path):
    with (
        behind_nginx(server, tmp_path, "client_max_body_size 1k;") as (private, _),
        pytest.raises(pcmm.ServerError, match=r"413: .*client_max_body_size"),
    ):
        private(torch.randn(2, *SAMPLE))


def test_after_its_time_out_the_work_is_stopped_and_sent_in_halves(
    bundle, local, tmp_path, monkeypatch
):
    answer, sizes, x = LocalEngine.answer, [], torch.randn(4, *SAMPLE)

    def slow_at_first(self, name, request, *, heed):
        sizes.append(len(request))
        if len(sizes) == 1:
            wait_until(heed)  # which raises once nginx has hung up
        return answer(self, name, request, heed=heed)

    monkeypatch.setattr(LocalEngine, "answer", slow_at_first)
    with in_thread(bundle) as server:
        with behind_nginx(server, tmp_path, "proxy_read_timeout 2s;") as (private, statuses):
            assert torch.equal(private(x), local(x))
            assert statuses().count("504") == 1
        wait_until(lambda: server.metric("pcmm_requests_total", status="499") == 1)
    assert sizes[1] < 0.6 * sizes[0]
