"""Builds and tests the last commit with each dependency at the lowest version that it admits.

Run it as `python -m tests.release.lower_bounds [PYTEST ARGUMENTS]`, with the dependency group
`release`. The tests' own tools may be of any version that suits the rest.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.isolation import ROOT


def lowest(requirements):
    return [text.replace(">=", "==") for text in requirements if not text.startswith("pcmm")]


def main():
    with tempfile.TemporaryDirectory() as name:
        clone, python = Path(name, "clone"), Path(name, "venv", "bin", "python")
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        settings = tomllib.loads((clone / "pyproject.toml").read_text())
        project = settings["project"]
        extras = [text for texts in project["optional-dependencies"].values() for text in texts]
        pins = lowest([*settings["build-system"]["requires"], *project["dependencies"], *extras])
        print("Trying", *pins, flush=True)
        uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", python]
        # torchao follows the newest torch. Its tests are skipped without it.
        tools = ["--group", "test", "--excludes", "-"]
        subprocess.run([*uv, *pins, *tools], input=b"torchao", cwd=clone, check=True)
        subprocess.run([*uv, "--no-deps", "--no-build-isolation", "-e", clone], check=True)
        variables = {"PCMM_TEST_DATA": str(ROOT.parent / "shared" / "data"), **os.environ}
        tests = subprocess.run([python, "-m", "pytest", *sys.argv[1:]], cwd=clone, env=variables)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
