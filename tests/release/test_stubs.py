"""The extension's stubs against the extension, by mypy's stubtest."""

import subprocess
import sys

import pytest

from tests.isolation import ROOT

CONFIGURATION = "[mypy]\ncache_dir = /dev/null\n[mypy-pcmm_torch.*]\nfollow_imports = skip\n"
# pybind11 gives every class its own metaclass, and an __init__ that raises where none is bound.
EXPECTED = ("metaclass differs", "Program.__init__", "Nonces.__init__")


def test_the_stubs_name_what_the_extension_has(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "mypy.ini").write_text(CONFIGURATION)
    command = [sys.executable, "-m", "mypy.stubtest", "pcmm_torch._native", "--concise"]
    command += ["--mypy-config-file", tmp_path / "mypy.ini"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    findings = done.stdout.splitlines()
    assert findings or done.returncode == 0, done.stderr
    assert [line for line in findings if not any(text in line for text in EXPECTED)] == []
