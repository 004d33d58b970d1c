"""`pcmm export`, and `pcmm inspect` on the bundle."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import pcmm_torch as pcmm
from tests.cli import small_models

EXPORT = "export m.onnx -o m.pcmm"


def test_the_options_reach_the_bundle_and_the_report_says_what_stays_plain(sh):
    small_models.two_by_two(1, 1)
    facts = sh.json(f"{EXPORT} --bits 4 --activation-bits 9 --method cussen --only 'l*'")
    (layer,) = sh.json("inspect m.pcmm")["layers"]
    chosen = [layer[key] for key in ("name", "weight_bits", "activation_bits", "method")]
    assert chosen == ["left", 4, 9, "cussen"]
    assert len(facts["plain"]) == 1
    assert facts["plain"][0] in sh("inspect m.pcmm").partition("Stays plain")[2]
    assert len(sh.json(f"{EXPORT} --only left --only right --force")["layers"]) == 2


def test_inspect_gives_the_digest_the_ports_and_the_baselines(sh):
    small_models.flat(["n", 40])
    text = sh(EXPORT)
    facts = sh.json("inspect m.pcmm")
    assert facts["digest"] in text
    assert facts["digest"] in sh("inspect m.pcmm")
    pcmm.load("m.pcmm", digest=facts["digest"])
    assert facts["inputs"] == [{"name": "x", "shape": ["n", 40], "dtype": "float32"}]
    for method in ("cussen", "schoolbook"):
        (layer,) = sh.json(f"export m.onnx -o {method} --method {method}")["layers"]
        assert facts["layers"][0][f"{method}_additions"] == layer["additions"]


def test_inspect_takes_either_half_alone_and_refuses_a_damaged_one(sh):
    small_models.flat([1, 4])
    digest = sh.json(EXPORT)["digest"]
    assert "give the folder" in sh.fails("inspect m.pcmm/server.safetensors")
    Path("m.pcmm/server.safetensors").write_bytes(b"cut")
    assert "server.safetensors" in sh.fails("inspect m.pcmm")
    for half in ("server.safetensors", "client.onnx"):
        Path("m.pcmm", half).unlink()
        assert "not here" in sh("inspect m.pcmm")
        facts = sh.json("inspect m.pcmm")
        assert (facts["digest"], facts["layers"][0]["cussen_additions"]) == (digest, None)


def test_a_bundle_is_not_overwritten_without_force(sh):
    small_models.flat([1, 4])
    np.save("x.npy", np.ones(4))
    first = sh.json(EXPORT)["digest"]
    assert "--force" in sh.fails(EXPORT)
    assert "part of a bundle" in sh.fails("infer m.pcmm x.npy -o m.pcmm/client.onnx")
    assert sh.json(f"{EXPORT} --bits 3 --force")["digest"] != first


def test_a_layers_name_is_printed_as_text_and_is_no_path(sh):
    small_models.flat([1, 4], name="../x\x1b[2J\ny")
    for text in (sh(EXPORT), sh("inspect m.pcmm")):
        assert "../x\\x1b[2J\\ny" in text
    assert len([*Path().rglob("*")]) == 5


def external(location):
    small_models.flat([1, 4])
    model = onnx.load("m.onnx")
    Path("folder").mkdir()
    Path("outside").write_bytes(model.graph.initializer[0].raw_data)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    Path("folder/m.onnx").write_bytes(model.SerializeToString())
    return "folder/m.onnx"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Path("m.onnx").write_text("1,2,3\n") and None, "ONNX"),
        (lambda: "nothing.onnx", "No such file"),
        (lambda: external("gone.data"), "gone.data"),
        (lambda: external("../outside"), "outside"),
        (lambda: small_models.flat([1, 2], w=np.full((2, 3), np.nan, "f4")), "nan"),
        (lambda: small_models.flat([1, 2]) or "m.onnx --only nothing", "nothing"),
        (lambda: "m.onnx --bits 1", "from 2 to 24"),
    ],
    ids=["not onnx", "missing", "no side file", "side file outside", "nan", "no match", "bits"],
)
def test_a_bad_model_is_one_line_and_leaves_nothing(sh, make, words):
    assert words in sh.fails(f"export {make() or 'm.onnx'} -o m.pcmm")


def prices():
    small_models.flat(["n", 3], w=np.array([[0.15, 1, 2], [25000, 9e4, 1], [900, 70, 3]], "f4"))
    Path("rows.csv").write_text("area,rooms,year\n640000,4,1998\n120000,2,1954\n900000,7,2011\n")
    return np.loadtxt("rows.csv", "f4", delimiter=",", skiprows=1)


@pytest.mark.parametrize(
    ("options", "most"), [("", 1e-6), ("--tolerance 0.02%", 2e-4), ("--bits 4", 0.8)]
)
def test_check_gives_the_error_that_the_bundle_then_has(sh, options, most):
    x = prices()
    facts = sh.json(f"{EXPORT} --check rows.csv {options}")
    (expected,) = small_models.reference(x=x)
    pair = np.array([pcmm.Client("m.pcmm")(x), expected], float)
    error, of_differences = (
        np.linalg.norm(got - want) / np.linalg.norm(want)
        for got, want in (pair, pair - pair.mean(-1, keepdims=True))
    )
    assert facts["error"] == pytest.approx(max(error, of_differences), rel=1e-3)
    assert most / 100 < facts["error"] <= most
    assert facts["layers"][0]["error"] == pytest.approx(error, rel=0.2, abs=2e-7)
    assert facts["equal_labels"] == 1


@pytest.mark.filterwarnings("default::pcmm_torch.AccuracyWarning")
def test_a_drowned_result_is_a_warning_in_infer(sh):
    prices()
    assert "Output error" in sh(f"{EXPORT} --bits 8 --balance off --check rows.csv")
    sh("infer m.pcmm rows.csv")
    assert sh.notes.count("warning: rounding noise drowns the result of layer 'dense'") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tolerance 0.01", "Add --check"),
        ("--check rows.csv --tolerance 1% --bits 8", "Leave out --bits"),
        ("--check rows.csv --tolerance 1e-12", "no bits keep"),
        ("--check rows.csv --tolerance 0", "not above 0"),
        ("--check absent.csv", "absent.csv"),
    ],
)
def test_a_check_that_cannot_be_made_writes_no_bundle(sh, options, message):
    prices()
    assert message in sh.fails(f"{EXPORT} {options}")
