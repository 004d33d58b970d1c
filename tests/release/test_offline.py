"""A local run opens no network connection.

strace sees the calls of native libraries too, and makes each fail, so nothing leaves even then.
"""

import importlib.util
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch.cli import main
from tests.isolation import ROOT, command

from .golden import onnx_model


def run_locally(folder, port):
    """Every local route, and then one attempt on the test's own port, which must be seen."""
    os.chdir(folder)
    np.save("x.npy", np.ones((2, 3), np.float32))
    np.save("w.npy", np.ones((1, 3), np.int8))
    commands = [
        "demo --count 1 --json",
        "keygen -o key.pem",
        "encrypt x.npy --key key.pub.pem --max-abs 1 -o x.enc",
        "apply w.npy x.enc -o y.enc",
        "decrypt y.enc --key key.pem",
    ]
    if importlib.util.find_spec("onnxruntime"):
        Path("net.onnx").write_bytes(onnx_model().SerializeToString())
        commands += ["export net.onnx -o net.pcmm", "inspect net.pcmm", "infer net.pcmm x.npy"]
    for line in commands:
        assert main(line.split()) == 0, line
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    pcmm.export(pcmm.convert(model), "torch.pcmm")
    pcmm.load("torch.pcmm", model=model)(torch.ones(3))
    with pytest.raises(OSError, match="unreachable"):
        socket.create_connection(("127.0.0.1", int(port)))


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_a_local_run_addresses_nobody(tmp_path):
    tracer = ["strace", "--follow-forks", "--seccomp-bpf", "--output", tmp_path / "calls"]
    calls = "connect,sendto,sendmsg,sendmmsg"
    tracer += [f"--trace={calls},listen", f"--inject={calls}:error=ENETUNREACH"]
    # The package must switch onnxruntime's telemetry off by itself.
    variables = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        run = [*tracer, *command(run_locally, tmp_path, port)]
        done = subprocess.run(run, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    (only,) = re.findall(r".*(?:AF_INET|listen\().*", (tmp_path / "calls").read_text())
    assert f"htons({port})" in only
