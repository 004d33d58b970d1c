"""Installs the last commit in each way that a user would, outside the checkout, and runs the demo.

Each case compiles the core, and needs the dependency group `release`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.isolation import ROOT

pytestmark = pytest.mark.slow


def environment(cargo):
    """This one, less all that would steer the build or lead back to the checkout."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PCMM_", "PYTHON", "VIRTUAL"))}
    folders = [
        folder
        for folder in os.get_exec_path()
        if not Path(folder).is_relative_to(ROOT) and (cargo or not Path(folder, "cargo").exists())
    ]
    kept["PATH"] = os.pathsep.join(folders)
    if cargo and not shutil.which("cargo"):
        pytest.skip("cargo is not installed")
    if not shutil.which("c++", path=kept["PATH"]):
        pytest.skip("cargo shares a folder with the compiler, so it cannot be hidden")
    return kept


@pytest.fixture
def folder():
    """Removed at once, unlike `tmp_path`: an environment with torch takes gigabytes."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.mark.parametrize("cargo", [True, False], ids=["cargo", "no_cargo"])
@pytest.mark.parametrize("source", ["sdist", "wheel", "git"])
def test_a_clean_environment_installs_it_and_runs_the_demo(source, cargo, folder):
    variables = environment(cargo)

    def run(*command):
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    clone, programs = folder / "clone", folder / "venv" / "bin"
    run("git", "clone", ROOT, clone)
    run(sys.executable, "-m", "venv", programs.parent)
    # uv links the dependencies from its cache in seconds, where pip would unpack them for minutes.
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", programs / "python"]
    run(*uv, "--requirement", clone / "pyproject.toml")
    if source == "git":
        run(programs / "pip", "install", f"git+{clone.as_uri()}")
    else:
        run(sys.executable, "-m", "build", f"--{source}", "--outdir", folder / "dist", clone)
        (artifact,) = (folder / "dist").iterdir()
        if source == "wheel":
            names = zipfile.ZipFile(artifact).namelist()
            assert {"pcmm_torch/py.typed", "pcmm_torch/_native.pyi"} <= set(names)
            assert all(name.startswith("pcmm_torch") for name in names)
        run(programs / "pip", "install", artifact)
    shutil.rmtree(clone)

    for model in ("mlp", "cnn"):
        demo = json.loads(
            run(programs / "pcmm", "demo", "--model", model, "--count", "5", "--json")
        )
        assert demo["images"] == 5
        assert demo["accuracy"] == demo["float_accuracy"]
    backends = run(programs / "python", "-c", "import pcmm_torch; print(pcmm_torch.backends())")
    assert ("miracl" in backends) == cargo
