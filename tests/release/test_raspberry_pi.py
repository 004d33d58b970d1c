"""The package without torch on an emulated Raspberry Pi 4, in each role of docs/raspberry-pi.md.

`make test-pi` installs it there and runs these. The other party is this machine.
"""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest

import pcmm_torch as pcmm
from pcmm_torch.cli import main
from tests.isolation import ROOT

from .golden import WEIGHTS, onnx_model

PI = ROOT / "build/pi/venv/bin"
HERE = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "pcmm_torch"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (PI / "pcmm").exists(), reason="`make test-pi` has not been run"),
]


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def on_pi(program, *arguments):
    done = subprocess.run([PI / program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@contextlib.contextmanager
def serving(*command):
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


@pytest.fixture
def samples():
    """Rows for net.pcmm, which is written too. They are enough to pay for a compact set-up."""
    pcmm.export(onnx_model(), "net.pcmm", weight_bits=14)
    return np.random.default_rng(0).uniform(-9, 9, (100, 3)).astype(np.float32)


def check(outputs, samples):
    weights = WEIGHTS.numpy()
    assert np.array_equal(outputs, pcmm.Client("net.pcmm", simulate=True)(samples))
    assert np.allclose(outputs, np.maximum(samples @ weights.T + 1, 0) @ weights, 0.01, atol=60)


def test_it_has_neon_and_no_torch_and_lacks_what_a_pi_4_lacks():
    code = """if True:
        import ctypes, importlib.util, pcmm_torch
        print(*pcmm_torch.backends(), importlib.util.find_spec("torch"))
        print(ctypes.CDLL(None).getauxval(16))"""
    *found, capabilities = on_pi("python", "-c", code).split()
    assert set(found) == {"neon", "portable", "None"}
    assert not int(capabilities) & 1 << 8  # ARMv8.1's atomics


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_the_demo(model):
    demo = json.loads(on_pi("pcmm", "demo", "--model", model, "--count", "2", "--json"))
    assert (demo["images"], demo["accuracy"], demo["float_accuracy"]) == (2, 1, 1)


def test_as_a_client(samples):
    np.save("x.npy", samples)
    with serving(*HERE, "serve", "net.pcmm") as url:
        on_pi("pcmm", "infer", url, "x.npy", "-o", "y.npy")
    check(np.load("y.npy"), samples)


def test_as_a_sensor():
    readings, weights = np.array([[21, 40, 1013], [-3, 85, 998]]), np.array([[5, -2, 1]])
    np.savetxt("readings.csv", readings, "%d", ",")
    np.save("weights.npy", weights)
    assert main(["keygen", "-o", "key.pem"]) == 0
    encrypt = "encrypt readings.csv --key key.pub.pem --max-abs 1100 -o x.enc"
    on_pi("pcmm", *encrypt.split())
    for command in ("apply weights.npy x.enc -o y.enc", "decrypt y.enc --key key.pem -o y.npy"):
        assert main(command.split()) == 0
    assert np.array_equal(np.load("y.npy"), readings @ weights.T)


def test_as_a_server(samples):
    with serving(PI / "pcmm", "serve", "net.pcmm") as url:
        check(pcmm.Client(url)(samples), samples)
