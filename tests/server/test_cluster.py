"""`pcmm serve --ray` on real clusters, on loopback. Ray is imported only in child processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch._io.container import peek
from pcmm_torch._server import ray_node
from tests.server import three_hosts
from tests.server.parties import PATIENCE, TOKEN, altered, in_process, integers, wait_until
from tests.server.three_hosts import in_namespaces, network


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "wide.pcmm"
    pcmm.export(pcmm.convert(network(), weight_bits=8, activation_bits=12), path)
    return path


def load(server, compact=False):
    return pcmm.load(server.url, model=network(), token=TOKEN, timeout=PATIENCE, compact=compact)


def shards(server, outcome):
    return server.metric("pcmm_ray_shards_total", outcome=outcome)


@pytest.fixture
def two_nodes():
    """The cluster's facts, and a function that gives it a command."""
    program = [sys.executable, "-P", Path(__file__).with_name("two_nodes.py")]
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ray:

        def command(line):
            print(line, file=ray.stdin, flush=True)
            assert ray.stdout.readline() == "done\n"

        yield json.loads(ray.stdout.readline()), command
    assert ray.returncode == 0


def test_two_nodes_give_one_machines_result_and_survive_the_loss_of_either(
    two_nodes, wide, key, tmp_path
):
    """One test, because a cluster is dear to start and each loss leaves less of it."""
    cluster, command = two_nodes
    local, x = pcmm.load(wide, model=network(), simulate=True), torch.randn(3, 8, 20, 20)
    (link := tmp_path / "current.pcmm").symlink_to(wide)
    arguments = ["serve", link, "--port", 0, "--ray", cluster["address"]]
    with (
        in_process(*arguments, variables=cluster["variables"]) as server,
        ThreadPoolExecutor() as pool,
    ):
        private = load(server)
        assert server.metric("pcmm_ray_workers") == 2
        for batch in (x, x[:1]):  # by columns, and by rows
            assert torch.equal(private(batch), local(batch))
        assert shards(server, "answered") == 4
        assert torch.equal(private(x[..., :5, :5]), local(x[..., :5, :5]))  # too small to spread
        assert shards(server, "answered") == 4

        compact = load(server, compact=True)
        large = torch.randn(2, 8, 28, 28)
        for batch in (large, large[:1]):
            assert torch.equal(compact(batch), local(batch))
        assert (spread := shards(server, "answered")) >= 8

        body = key.public_key.encrypt(integers(2, 8, 20, 20)).to_bytes()
        refused = server.evaluate(0, altered(body, points=peek(body).array("points") | 4))
        assert (refused.status_code, server.metric("pcmm_ray_workers")) == (400, 2)

        link.unlink()
        link.symlink_to(tmp_path / "next.pcmm")
        successor = pcmm.convert(network(), weight_bits=8, activation_bits=12)
        pcmm.export(successor, tmp_path / "next.pcmm")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.metric("pcmm_reloads_total", outcome="complete"))
        local = pcmm.load(link, model=network(), simulate=True)
        private = load(server)
        assert torch.equal(private(x[:2]), local(x[:2]))
        assert shards(server, "answered") == spread + 2

        def survives(loss, batch):
            """The workers are frozen, so the loss comes while they hold the request."""
            lost = shards(server, "lost")
            command("freeze the workers")
            result = pool.submit(private, batch)
            wait_until(lambda: server.metric("pcmm_queue_requests") == 1)
            assert server.get("/healthz").status_code == 200
            command(loss)
            command("thaw the workers")
            assert torch.equal(result.result(), local(batch))
            assert shards(server, "lost") > lost

        survives("kill a worker", x[:2])
        wait_until(lambda: server.metric("pcmm_ray_workers") == 2)
        survives("kill a node", x[:1])
        assert shards(server, "local") == 0
        survives("kill the workers", x[:1])
        assert shards(server, "local") > 0

        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.process.stderr.read()


def test_a_local_cluster_gets_a_private_home_and_token_and_leaves_neither():
    before = dict(os.environ)
    with ray_node.private_environment():
        home = Path(os.environ["HOME"])
        assert (home.stat().st_mode & 0o777, os.environ["RAY_TMPDIR"]) == (0o700, str(home))
        assert (home / "ray_bootstrap_config.yaml").read_text() == "{}\n"
        assert os.environ["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1:")
        assert os.environ["RAY_AUTH_TOKEN"] != before.get("RAY_AUTH_TOKEN")
    assert (dict(os.environ), home.exists()) == (before, False)


@pytest.mark.slow
def test_no_answer_is_wrong_or_lost_when_one_of_three_hosts_is_cut_off(wide):
    seen = in_namespaces(three_hosts.cut_off_a_worker, wide)
    print(seen)
    assert (seen["right"], seen["wrong"]) == (three_hosts.CALLS, 0)
    assert seen["workers"] == [2, 1]
    assert (seen["lost_shards"] > 0, seen["local_shards"]) == (True, 0)
    assert min(seen["bytes_to_each_host"]) > 1_000_000


@pytest.mark.slow
def test_under_uv_run_nothing_is_uploaded_and_files_in_the_home_outlast_the_server(wide, tmp_path):
    seen = in_namespaces(three_hosts.serve_under_uv, wide, tmp_path)
    assert seen == {"uploaded": [], "reloads": 1}
    assert (tmp_path / "usage.db").exists()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_a_local_cluster_uses_no_address_but_loopback_and_ends_with_the_server(wide, tmp_path):
    trace, x = tmp_path / "trace", torch.randn(2, 8, 20, 20)
    strace = ["strace", "-D", "-f", "-qq", "--seccomp-bpf", "-s0", "-o", trace]
    strace += ["-e", "trace=bind,connect,sendto,sendmsg,sendmmsg"]
    with in_process("serve", wide, "--port", 0, "--ray", "local", prefix=strace) as server:
        got = load(server)(x)
        assert shards(server, "answered") == 2
        server.process.send_signal(signal.SIGTERM)
        server.process.communicate(timeout=PATIENCE)  # strace holds the pipes until all have ended
        assert server.process.returncode == 0
    assert torch.equal(got, pcmm.load(wide, model=network(), simulate=True)(x))
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
