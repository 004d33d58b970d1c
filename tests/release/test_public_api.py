"""The public names and signatures are those on record, and the reference has each name."""

import re

import pytest

from tests.isolation import ROOT

from .public_api import MODULES, listing, recorded

NEEDS = {
    "pcmm_torch.paillier": "gmpy2",
    "pcmm_torch.packed": "tenseal",
    "pcmm_torch.serve": "fastapi",
}


# The defaults that a release has made safer. CHANGELOG.md has the upgrade step for each.
CHANGED_DEFAULTS = {
    "weight_bits=8, activation_bits=12": "weight_bits='auto', activation_bits='auto'",
    "commit=False": "commit=True",
    "verify=False": "verify='auto'",
    "create_app(bundle, *, token=None": "create_app(bundle, *, token=Ellipsis",
}


def as_it_is_now(signature):
    for old, new in CHANGED_DEFAULTS.items():
        signature = signature.replace(old, new)
    return signature


def extends(new, old):
    """Whether a signature is an old one with more keyword-only options, each with a default."""
    (before, star, options), (same, _, old_options) = (
        s.rstrip(")").partition("*, ") for s in (new, old)
    )
    added = set(options.split(", ")) - set(old_options.split(", "))
    kept = set(old_options.split(", ")) <= {*options.split(", "), ""}
    return (
        bool(star)
        and before.rstrip(", ") == same.rstrip(", ")
        and kept
        and all("=" in a for a in added)
    )


def test_only_a_new_option_with_a_default_extends_a_signature():
    assert extends("f(a, *, b=1, c=2)", "f(a, *, b=1)")
    assert extends("f(a, *, c=2)", "f(a)")
    for new in (
        "f(a, *, b=2, c=2)",
        "f(a, *, b=1, c)",
        "f(z, *, b=1)",
        "f(a, *, c=2)",
        "f(a, b=1)",
    ):
        assert not extends(new, "f(a, *, b=1)")


@pytest.mark.parametrize("module", MODULES)
def test_nothing_public_is_lost_changed_or_added_by_accident(module):
    pytest.importorskip(NEEDS.get(module, "torch"))
    promised, present = set(map(as_it_is_now, recorded()[module])), set(listing(module))
    broken = [old for old in promised - present if not any(extends(new, old) for new in present)]
    assert not broken, "programs that are written against these would break"
    assert not present - promised, "make these private, or run python -m tests.release.public_api"


def test_the_reference_has_every_public_name():
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("api.md", "schemes.md"))
    quoted = " ".join(re.findall("`[^`\n]+`", pages))
    lines = [line.replace("summary().", "") for lines in recorded().values() for line in lines]
    names = {re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in lines}
    torch_hooks = {"forward", "extra_repr", "get_extra_state", "set_extra_state"}
    unnamed = {"CompactCost", "Report", "LayerReport", "Totals"}
    wanted = {name for name in names - torch_hooks - unnamed if not name.startswith("__")}
    assert not wanted - set(re.findall(r"\w+", quoted))
