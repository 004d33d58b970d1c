"""Installs the last commit in each way that a user would, outside the checkout, and runs the demo.

Most cases compile the core, and all need the dependency group `release`.
"""

import json
import os
import re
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


def runner(folder, variables):
    def run(*command):
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    run("git", "clone", ROOT, "clone")
    run(sys.executable, "-m", "venv", "venv")
    return run


def built(run, folder, kind):
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", "dist", "clone")
    (artifact,) = (folder / "dist").iterdir()
    return artifact


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Without MIRACL."""
    folder = tmp_path_factory.mktemp("wheel")
    return built(runner(folder, environment(cargo=False)), folder, "wheel")


def check_the_demo(run, folder):
    shutil.rmtree(folder / "clone")
    for model in ("mlp", "cnn"):
        demo = json.loads(run("venv/bin/pcmm", "demo", "--model", model, "--count", "5", "--json"))
        assert demo["images"] == 5
        assert demo["accuracy"] == demo["float_accuracy"]


def test_the_wheel_holds_the_package_alone_with_its_types_and_data(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    wanted = ["py.typed", "_native.pyi", "cli/mnist/data/README.md"]
    assert {f"pcmm_torch/{name}" for name in wanted} <= set(names)
    assert all(name.startswith("pcmm_torch") for name in names)


@pytest.mark.parametrize(("source", "cargo"), [("sdist", True), ("git", False), ("wheel", False)])
def test_pip_installs_it_with_torch(source, cargo, folder, request):
    run = runner(folder, environment(cargo))
    # uv links the dependencies from its cache in seconds, where pip would unpack them for minutes.
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", "venv"]
    run(*uv, "--requirement", "clone/pyproject.toml")
    if source == "git":
        target = f"git+{(folder / 'clone').as_uri()}"
    else:
        target = (
            built(run, folder, source) if source == "sdist" else request.getfixturevalue(source)
        )
    run("venv/bin/pip", "install", target)
    assert re.search(r"^Requires: .*\btorch\b", run("venv/bin/pip", "show", "pcmm-torch"), re.M)
    check_the_demo(run, folder)
    backends = run("venv/bin/python", "-c", "import pcmm_torch; print(pcmm_torch.backends())")
    assert ("miracl" in backends) == cargo


@pytest.mark.parametrize("source", ["clone", "wheel", "git"])
def test_the_documented_command_installs_it_without_torch(source, folder, request):
    run = runner(folder, environment(cargo=False))
    (command,) = re.findall(r"^echo torch .*", (ROOT / "docs/tutorial.md").read_text(), re.M)
    if source == "wheel":
        command = command.replace(".[", f"{request.getfixturevalue(source)}[")
    elif source == "git":
        command = command.replace(".[", f"git+{(folder / 'clone').as_uri()}[")
    run("bash", "-ec", f". venv/bin/activate; pip install uv; cd clone; {command}")
    installed = {row["name"] for row in json.loads(run("venv/bin/pip", "list", "--format=json"))}
    assert {"onnxruntime", "fastapi"} <= installed
    assert "torch" not in installed
    check_the_demo(run, folder)
