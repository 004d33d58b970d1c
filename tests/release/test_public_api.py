"""The public names and signatures are those on record, and the reference has each name."""

import re

import pytest

from tests.isolation import ROOT

from .public_api import MODULES, listing, recorded

NEEDS = {"pcmm_torch.paillier": "gmpy2", "pcmm_torch.packed": "tenseal"}


@pytest.mark.parametrize("module", MODULES)
def test_nothing_public_is_lost_changed_or_added_by_accident(module):
    pytest.importorskip(NEEDS.get(module, "torch"))
    promised, present = set(recorded()[module]), set(listing(module))
    assert not promised - present, "programs that are written against these would break"
    assert not present - promised, "make these private, or run python -m tests.release.public_api"


def test_the_reference_has_every_public_name():
    quoted = " ".join(re.findall("`[^`\n]+`", (ROOT / "docs" / "api.md").read_text()))
    lines = [line.replace("summary().", "") for lines in recorded().values() for line in lines]
    names = {re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in lines}
    torch_hooks = {"forward", "extra_repr", "get_extra_state", "set_extra_state"}
    unnamed = {"Report", "LayerReport", "Totals"}
    wanted = {name for name in names - torch_hooks - unnamed if not name.startswith("__")}
    assert not wanted - set(re.findall(r"\w+", quoted))
