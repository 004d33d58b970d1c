"""`--curve gls254`, through each command that takes it or its keys."""

from pathlib import Path

import numpy as np

from pcmm_torch._client.links import InProcess
from tests.cli import small_models


def test_a_key_takes_its_curve_through_the_one_way_commands(sh):
    Path("password").write_text("open sesame\n")
    sh("keygen -o k.pem --curve gls254 --password-file password")
    np.save("x.npy", np.array([[1, -2], [30, 4]], np.int8))
    np.save("w.npy", np.array([[5, 6], [-7, 8]]))
    sh("encrypt x.npy --key k.pub.pem --max-abs 30 --step 1 -o x.enc")
    sh("apply w.npy x.enc -o y.enc")
    assert sh("decrypt y.enc --key k.pem --password-file password") == "-7,-23\n174,-178\n"
    assert {sh.json(f"inspect {name}")["scheme"] for name in ("k.pub.pem", "y.enc")} == {
        "ec-elgamal-gls254"
    }
    sh("keygen -o standard.pem")
    assert "was encrypted for the key" in sh.fails("decrypt y.enc --key standard.pem")
    assert "has no curve" in sh.fails("keygen -o other.pem --scheme paillier --curve gls254")


def test_infer_sends_points_of_the_chosen_curve_and_gets_the_same_result(sh, monkeypatch):
    evaluate, curves = InProcess.__call__, set()

    def watched(self, layer, request):
        curves.add(request.curve)
        return evaluate(self, layer, request)

    monkeypatch.setattr(InProcess, "__call__", watched)
    small_models.flat(["n", 4])
    sh("export m.onnx -o m.pcmm")
    np.save("x.npy", np.random.default_rng(0).random((3, 4), np.float32))
    assert sh("infer m.pcmm x.npy --curve gls254") == sh("infer m.pcmm x.npy --simulate")
    assert curves == {"gls254"}


def test_the_demo_runs_on_it(sh):
    results = sh.json("demo --count 2 --curve gls254")
    assert results["curve"] == "gls254"
    assert results["backend"].startswith("gls254-")
    assert "client's to give" in sh.fails("demo --serve --curve gls254")
