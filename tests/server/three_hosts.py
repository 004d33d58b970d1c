"""Ray in network namespaces. Each function runs in a new one, which has loopback and no way out.

The head stays there. Each worker gets a namespace of its own, joined to the head's by a veth pair.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._server.ray_node import NODE, private_environment
from tests import isolation
from tests.server.parties import TOKEN, in_process, serving, wait_until

IP = shutil.which("ip", path=f"{os.environ.get('PATH')}:/usr/sbin")
HEAD, WORKERS = "10.77.0.1", {"first": "10.77.0.2", "second": "10.77.0.3"}
PORT = 6379
CALLS = 24


def network():
    """One sample is enough work to be spread."""
    return nn.Sequential(nn.Conv2d(8, 16, 5))


def in_namespaces(function, *arguments):
    """What `function` prints where it has only loopback, and where its processes end with it."""
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    if not (shutil.which("unshare") and IP):
        pytest.skip("unshare or ip is absent: apt-get install util-linux iproute2")
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    program = [*unshare, *isolation.command(function, *arguments)]
    done = subprocess.run(program, cwd=isolation.ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def ip(words):
    return subprocess.run([IP, *words.split()], check=True, capture_output=True, text=True).stdout


def raise_loopback():
    assert os.getpid() == 1, "this must run in namespaces of its own"
    assert ip("route show table all") == "", "this namespace must have no way out"
    ip("link set lo up")


def join_hosts():
    # The namespaces' names go in a /run of our own.
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    for name, address in WORKERS.items():
        ip(f"netns add {name}")
        ip(f"link add {name} type veth peer name cable netns {name}")
        ip(f"address add {HEAD} peer {address} dev {name}")
        ip(f"link set {name} up")
        ip(f"-n {name} address add {address} peer {HEAD} dev cable")
        ip(f"-n {name} link set cable up")
        ip(f"-n {name} link set lo up")
        for other in set(WORKERS.values()) - {address}:
            ip(f"-n {name} route add {other} via {HEAD}")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")  # of this namespace alone


# `ray start` joins a head only if Ray may look for its own address, by way of a public one. So a
# node is started as `ray.cluster_utils` does it, which here is told its address.
START_NODE = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

options = json.loads(sys.argv[1])
Node(RayParams(**options), "gcs_address" not in options, shutdown_at_exit=False, spawn_reaper=False)
"""


def start_node(address, prefix=(), **options):
    options |= NODE | {"node_ip_address": address, "object_store_memory": 100_000_000}
    options |= {"include_dashboard": False, "node_manager_port": 0}
    program = [*prefix, sys.executable, "-c", START_NODE, json.dumps(options)]
    subprocess.run(program, check=True, stdout=subprocess.DEVNULL)


def bytes_sent(name):
    return json.loads(ip(f"-json -statistics link show {name}"))[0]["stats64"]["tx"]["bytes"]


def cut_off_a_worker(bundle):
    """Two clients with the default time-out keep calling, while a worker's cable is pulled."""
    raise_loopback()
    join_hosts()
    model = network()
    local = pcmm.load(bundle, model=model, simulate=True)
    batches = [torch.randn(1 + call % 3, 8, 28, 28) for call in range(CALLS)]  # by rows and samples
    with private_environment():
        start_node(HEAD, num_cpus=0, gcs_server_port=PORT)
        for name, address in WORKERS.items():
            there = [IP, "netns", "exec", name]
            start_node(address, there, num_cpus=1, gcs_address=f"{HEAD}:{PORT}")
        with (
            in_process("serve", bundle, "--port", 0, "--ray", f"{HEAD}:{PORT}") as server,
            ThreadPoolExecutor(2) as pool,
        ):
            private = pcmm.load(server.url, model=model, token=TOKEN)

            def call(x):
                start = time.monotonic()
                return torch.equal(private(x), local(x)), time.monotonic() - start

            workers = [server.metric("pcmm_ray_workers")]
            results = [pool.submit(call, x) for x in batches]
            results[CALLS // 3].result()
            ip("-n second link set cable down")  # no reset comes: its packets just vanish
            outcomes, seconds = zip(*(result.result() for result in results), strict=True)
            seen = {
                "right": outcomes.count(True),
                "wrong": outcomes.count(False),
                "slowest_seconds": max(seconds),
                "workers": [*workers, server.metric("pcmm_ray_workers")],
                "lost_shards": server.metric("pcmm_ray_shards_total", outcome="lost"),
                "local_shards": server.metric("pcmm_ray_shards_total", outcome="local"),
                "bytes_to_each_host": [bytes_sent(name) for name in WORKERS],
            }
    print(json.dumps(seen))


def serve_under_uv(bundle, home):
    """Ray knows `uv run` by an ancestor's command line, so a shell of that name stands in."""
    raise_loopback()
    home = Path(home)
    (home / "secret.pem").write_text("a key")
    (home / "clients.toml").write_text(f'[a]\ntoken = "{TOKEN}"\nquota = 5')
    (home / "uv").symlink_to("/bin/sh")
    (home / "run").write_text('"$@" &\necho $! > pid\nwait\n')
    files = ["--clients=~/clients.toml", "--usage-file=~/usage.db"]
    serve = [sys.executable, "-m", "pcmm_torch", "serve", bundle, "--port", 0, "--ray", "local"]
    with serving([home / "uv", "run", *serve, *files], {"HOME": str(home)}, cwd=home) as server:
        pid = int((home / "pid").read_text())
        os.kill(pid, signal.SIGHUP)
        wait_until(lambda: server.metric("pcmm_reloads_total"))
        seen = {"reloads": server.metric("pcmm_reloads_total", outcome="complete")}
        seen["uploaded"] = [str(path) for path in ray_folder().rglob("secret.pem")]
        os.kill(pid, signal.SIGTERM)
        server.process.wait()
    print(json.dumps(seen))


def ray_folder():
    """From the environment of one of Ray's processes. This namespace shows no others."""
    for process in Path("/proc").glob("[0-9]*"):
        for variable in (process / "environ").read_bytes().split(b"\0"):
            if variable.startswith(b"RAY_TMPDIR="):
                return Path(variable.partition(b"=")[2].decode())
    raise LookupError("Ray is not running")
