"""Today's client and server, each against the other half of the first release's own code."""

import io
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import pcmm_torch as pcmm
from pcmm_torch import _native
from tests.release.golden import FILES
from tests.server.parties import PATIENCE, TOKEN, in_thread, serving

COMMIT = "c9f2817722a95877eba8a93d38b97389085d9cf9"
BUNDLE = FILES / "0.1.0" / "bundles" / "onnx.pcmm"

# One process plays both parts, as importing that release takes seconds.
CLIENT_THEN_SERVER = """
import os, sys, numpy, pcmm_torch
from pcmm_torch.cli import main

assert pcmm_torch.__file__.startswith(os.getcwd()) and not hasattr(pcmm_torch, "CompactTensor")
bundle, *urls = sys.argv[1:]
for index, url in enumerate(urls):
    private = pcmm_torch.load(url, token=os.environ["PCMM_TOKEN"], timeout=300)
    numpy.save(f"y{index}.npy", private(numpy.load("x.npy")))
sys.exit(main(["serve", bundle, "--port", "0"]))
"""


@pytest.fixture
def release(tmp_path):
    """Its Python, on today's extension module, which still has every function that it calls."""
    command = ["git", "-C", Path(__file__).parents[2], "archive", "--format=zip", COMMIT]
    try:
        archive = subprocess.run([*command, "pcmm_torch"], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("git, or the first release's commit, is absent")
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path)
    shutil.copy(_native.__file__, tmp_path / "pcmm_torch")
    return tmp_path


def test_either_client_gets_the_exact_result_from_either_server(release, bundle):
    simulated = pcmm.Client(BUNDLE, simulate=True)
    x = np.random.default_rng(0).standard_normal((400, *simulated.inputs[0].shape[1:]), "f")
    np.save(release / "x.npy", x)
    with (
        in_thread(BUNDLE, token=TOKEN, max_body=50_000) as single,
        in_thread({"a": bundle, "b": BUNDLE}, token=TOKEN) as several,
    ):
        urls = single.url, f"{several.url}/models/b"
        with serving([sys.executable, "-c", CLIENT_THEN_SERVER, BUNDLE, *urls], cwd=release) as old:
            received = []
            for server in (old, single):
                before = server.metric("pcmm_received_bytes_total")
                client = pcmm.Client(server.url, token=TOKEN, timeout=PATIENCE)
                np.testing.assert_array_equal(client(x), simulated(x))
                received.append(server.metric("pcmm_received_bytes_total") - before)
            with pytest.raises(pcmm.UnsupportedError, match="does not take compact"):
                pcmm.Client(old.url, token=TOKEN, compact=True)
    assert received[1] < 0.7 * received[0]  # so the old bundle gains from a new server
    for index in range(len(urls)):
        np.testing.assert_array_equal(np.load(release / f"y{index}.npy"), simulated(x))
