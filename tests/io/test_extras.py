"""What a user is told to run when a package is missing."""

import shlex
import sys
import tomllib

import pytest

from pcmm_torch._io.extras import require
from tests.isolation import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def hint(monkeypatch, extra, package, *also_missing):
    for name in (package, *also_missing):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError) as caught:
        require(extra, "numpy", package, purpose="this")
    assert caught.value.name == package
    return str(caught.value)


def test_with_torch_the_hint_names_the_extra(monkeypatch):
    message = hint(monkeypatch, "images", "PIL")
    assert message == "this needs pillow. In a clone, run: pip install '.[images]'"


@pytest.mark.parametrize(
    ("extra", "package"), [("paillier", "gmpy2"), ("images", "PIL"), ("ray", "ray")]
)
def test_without_torch_the_hint_installs_the_extra_and_not_this_package(
    monkeypatch, extra, package
):
    command = shlex.split(hint(monkeypatch, extra, package, "torch").partition("Run: ")[2])
    assert command == ["pip", "install", *(r for r in EXTRAS[extra] if "pcmm" not in r)]


def test_a_package_of_no_extra_is_named_alone(monkeypatch):
    assert hint(monkeypatch, None, "torch") == "this needs torch. Run: pip install torch"
