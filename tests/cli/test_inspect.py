"""`pcmm inspect` on plans, ciphertexts and keys. Bundles are with `pcmm export`."""

from pathlib import Path

import pytest
import torch

import pcmm_torch as pcmm


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo])
@pytest.mark.parametrize("method", ["bitplane", "cussen"])
def test_a_plans_additions_stand_beside_cussens_and_schoolbooks(sh, method, layout):
    weights = torch.randint(-127, 128, (20, 30))
    plan = pcmm.Plan.compile(
        weights if layout == torch.strided else weights.to_sparse(), method=method
    )
    plan.save("w.plan")
    facts, text = sh.json("inspect w.plan"), sh("inspect w.plan")
    assert (facts["shape"], facts["method"]) == ([20, 30], method)
    assert (facts["additions"], facts["nonzero"]) == (plan.additions, weights.count_nonzero())
    for baseline in ("cussen", "schoolbook"):
        additions = pcmm.Plan.compile(weights, method=baseline).additions
        assert facts[f"{baseline}_additions"] == additions
        assert [baseline, f"{additions:,}"] in [line.split()[:2] for line in text.splitlines()]


def test_a_ciphertext_and_both_keys_show_one_fingerprint_and_no_secret(sh):
    sh("keygen -o k.pem")
    key = pcmm.PublicKey.load("k.pub.pem")
    key.encrypt(torch.zeros(2, 3), max_abs=127, bits=8).save("x.enc")
    for name, kind in {
        "k.pem": "secret key",
        "k.pub.pem": "public key",
        "x.enc": "ciphertext",
    }.items():
        facts, text = sh.json(f"inspect {name}"), sh(f"inspect {name}")
        assert (facts["kind"], facts["fingerprint"]) == (kind, key.fingerprint)
        assert key.fingerprint in text
        assert not any(line in text for line in Path("k.pem").read_text().splitlines())
    assert (facts["shape"], facts["scale"], facts["bound"]) == ([2, 3], 1, 127)


def test_anything_else_is_refused(sh):
    Path("a.csv").write_text("1,2")
    Path("a.onnx").touch()
    pcmm.Plan.compile(torch.eye(2).int()).save("w.plan")
    Path("w.plan").write_bytes(Path("w.plan").read_bytes()[:-1])
    assert "not a bundle, a plan, a ciphertext or a key" in sh.fails("inspect a.csv")
    assert "pcmm export" in sh.fails("inspect a.onnx")
    assert "cut short" in sh.fails("inspect w.plan")
    assert "not a bundle" in sh.fails("inspect .")
    assert "No such file" in sh.fails("inspect nothing")
