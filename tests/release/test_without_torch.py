"""The client, the server and the commands neither need torch nor import it."""

import subprocess
import sys

import pytest

from tests.isolation import ROOT

from .golden import onnx_model

onnx = pytest.importorskip("onnx")
pytest.importorskip("fastapi")

SCRIPT = """
import contextlib, io, subprocess, sys
absent = sys.argv[1] == "absent"
if absent:
    sys.modules["torch"] = None
import numpy as np
import pcmm_torch as pcmm
from pcmm_torch.cli import main

key = pcmm.SecretKey.generate()
x = np.array([[1, 0, -9], [-2, 9, 4]])
enc = pcmm.EncryptedTensor.from_bytes(key.public_key.encrypt(x, max_abs=9).to_bytes())
assert enc.shape == (2, 3) and enc.shape.numel() == 6 and "int64" in repr(enc)
assert np.array_equal(key.decrypt_to_numpy((2 * enc + x) @ x.T), 3 * x @ x.T)
assert np.array_equal(key.decrypt_to_numpy(pcmm.Plan.compile(x.T) @ enc), x.T @ x)
assert key.decrypt_to_numpy(enc.mean(0)).tolist() == [-0.5, 4.5, -2.5]

assert "first" in str(pcmm.export("net.onnx", "net.pcmm", weight_bits=14))
assert pcmm.Evaluator("net.pcmm")("first", enc).shape == (2, 4)
client = pcmm.Client("net.pcmm")
w = np.array([[3, 0, -7], [0, 0, 0], [5, 5, -127], [1, -1, 0]])
assert [port.name for port in client.inputs] == ["x"]
assert np.allclose(client(x=x), np.maximum(x @ w.T + 1, 0) @ w, rtol=0.005, atol=0.1)
assert np.array_equal(client(x), pcmm.Client("net.pcmm", simulate=True)(x))

serve = '''import sys
sys.modules["torch"] = None
from pcmm_torch.cli import main
main("serve net.pcmm --port 0 --threads 1".split())'''
with subprocess.Popen([sys.executable, "-c", serve], stdout=subprocess.PIPE, text=True) as server:
    try:
        assert np.array_equal(pcmm.Client(server.stdout.readline().split()[-1])(x), client(x))
    finally:
        server.terminate()

np.savetxt("x.csv", x, "%d", ",")
for command in [
    "keygen -o key.pem",
    "encrypt x.csv --key key.pub.pem --max-abs 9 -o x.enc",
    "encrypt x.csv --key key.pub.pem --max-abs 9 -o again.enc",
    "apply x.csv x.enc again.enc --sum rows -o y.enc",
    "export net.onnx -o other.pcmm",
    "infer net.pcmm x.csv",
    *(f"inspect {path}" for path in ("net.pcmm", "y.enc", "key.pem")),
    "demo --count 1 --model mlp",
    "decrypt y.enc --key key.pem -o y.npy",
]:
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(command.split()) == 0, command
assert np.array_equal(np.load("y.npy"), 2 * x.sum(0, keepdims=True) @ x.T)
assert sys.modules.get("torch") is None

needing_torch = ["pcmm.convert", "pcmm.load", "pcmm.EncryptedLinear", "key.decrypt(enc)", "enc[0]"]
for expression in needing_torch * absent:
    try:
        eval(expression)
    except ImportError as error:
        assert "needs torch" in str(error) and "\\n" not in str(error)
    else:
        sys.exit(f"{expression} ran")
"""


@pytest.mark.parametrize("torch_is", ["absent", "installed"])
def test_all_that_needs_no_torch(tmp_path, monkeypatch, torch_is):
    onnx.save(onnx_model(), tmp_path / "net.onnx")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-c", SCRIPT, torch_is]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
