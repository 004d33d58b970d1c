"""`pcmm infer`, against numpy and onnxruntime on the plain inputs."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from PIL import Image

import pcmm_torch as pcmm
from pcmm_torch._client.links import InProcess
from tests.cli import small_models
from tests.cli.small_models import FLOAT, weights

RANDOM = np.random.default_rng(0)
BATCH = RANDOM.random((3, 1, 4, 5), np.float32)
PHOTO = RANDOM.integers(0, 256, (5, 6, 3), np.uint8)
GREY = PHOTO[..., 0]


def export(sh, *model):
    if model:
        small_models.flat(*model)
    return sh.json("export m.onnx -o m.pcmm --bits 14 --activation-bits 14")["digest"]


def infer(sh, arguments):
    sh(f"infer m.pcmm {arguments} -o y.npy")
    return np.load("y.npy")


def assert_dense(y, samples):
    """`y` is the float model's output for the samples, but for rounding to 14 bits."""
    rows = np.reshape(samples, (len(samples), -1)).astype(float)
    expected = rows @ weights(rows.shape[1], 3)
    np.testing.assert_allclose(y, expected, atol=3e-3 * np.abs(rows).max())


@pytest.mark.parametrize("batch", [1, "n"])
def test_every_form_of_a_batch_gives_the_same_bits_encrypted_or_simulated(sh, batch):
    export(sh, [batch, 1, 4, 5])
    np.save("full.npy", BATCH)
    np.save("squeezed.npy", BATCH[:, 0].astype(float))
    np.savez("named.npz", x=BATCH, labels=[1, 2, 3])
    np.savez("unnamed.npz", BATCH)
    np.savetxt("rows.csv", BATCH.reshape(3, -1), delimiter=";", header="Digits", encoding="utf-16")
    np.save("first.npy", BATCH[0])
    np.savetxt("second.csv", BATCH[1, 0])
    np.save("third.npy", BATCH[2].ravel())
    assert_dense(y := infer(sh, "full.npy"), BATCH)
    for files in ("squeezed.npy", "named.npz", "unnamed.npz", "rows.csv"):
        assert (infer(sh, f"{files} --simulate") == y).all()
    assert (infer(sh, "first.npy second.csv third.npy --simulate") == y).all()
    assert (np.loadtxt(io.StringIO(sh("infer m.pcmm rows.csv")), "f4", delimiter=",") == y).all()
    assert "Digits" in sh.notes
    facts = sh.json("infer m.pcmm full.npy")
    assert (facts["samples"], facts["simulated"]) == (3, False)
    assert (np.float32(facts["outputs"][0]["values"]) == y).all()


def test_a_model_with_no_batch_axis_gets_one_sample_at_a_time(sh):
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    small_models.save([node], [("x", FLOAT, [20])], [("y", FLOAT, [3])], {"w": weights(20, 3)})
    export(sh)
    np.save("many.npy", BATCH.reshape(3, 20))
    np.save("one.npy", BATCH[0].ravel())
    assert_dense(infer(sh, "many.npy"), BATCH)
    assert infer(sh, "one.npy").shape == (3,)
    assert sh("infer m.pcmm one.npy").count("\n") == 1


@pytest.mark.parametrize("batches", [(1, 1), ("n", "n"), (1, "n")], ids=str)
def test_several_inputs_and_outputs(sh, batches):
    small_models.two_by_two(*batches)
    export(sh)
    a, b = weights(5, 4), weights(5, 2)
    runs = [small_models.reference(a=a[i : i + 1], b=b[i : i + 1]) for i in range(5)]
    scores, labels = map(np.concatenate, zip(*runs, strict=True))
    np.save("a.npy", a)
    np.savetxt("b.csv", b)
    np.savez("both.npz", b=b, a=a)
    for files in ("a.npy b.csv", "b=b.csv a.npy", "both.npz"):
        np.testing.assert_allclose(infer(sh, files), scores, atol=3e-3)
        assert np.load("y.1.npy").tolist() == labels.tolist()
    sh("infer m.pcmm both.npz -o y.npz")
    with np.load("y.npz") as archive:
        assert list(archive) == ["scores", "label"]
    header, *rows = csv.reader(sh("infer m.pcmm both.npz").splitlines())
    assert header == ["scores[0]", "scores[1]", "scores[2]", "label"]
    assert [row[3] for row in rows] == [f"'{label}" for label in labels]


def test_files_that_do_not_match_the_inputs_are_refused(sh):
    small_models.two_by_two(1, 1)
    export(sh)
    np.save("a.npy", weights(5, 4))
    np.save("b.npy", weights(2, 2))
    np.savez("half.npz", a=weights(5, 4))
    assert "2 inputs: 'a', 'b'" in sh.fails("infer m.pcmm a.npy")
    assert "2 inputs" in sh.fails("infer m.pcmm a=a.npy a=a.npy")
    assert "no input 'c'" in sh.fails("infer m.pcmm a.npy c=b.npy")
    assert "no array for the input 'b'" in sh.fails("infer m.pcmm half.npz")
    assert "5 samples, but 'b.npy' has 2" in sh.fails("infer m.pcmm a.npy b.npy")
    assert "only the images" in sh.fails("infer m.pcmm a.npy b.npy --mean 1")


def test_images_of_every_mode_are_one_batch(sh):
    export(sh, [1, 1, 5, 6])
    for mode in ("L", "RGB", "RGBA", "P"):
        Image.fromarray(GREY).convert(mode).save(f"{mode}.png")
    Image.fromarray(GREY.astype(np.uint16) * 257).save("deep.png")
    y = infer(sh, "L.png RGB.png RGBA.png P.png deep.png")
    assert_dense(y, [GREY / 255] * 5)
    assert (y == y[0]).all()


FIRST = PHOTO.transpose(2, 0, 1)
MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.25, 0.3])
NORMALISE = "--mean 0.4,0.5,0.6 --std 0.2,0.25,0.3"
NORMAL = (PHOTO / 255 - MEAN) / STD
SMALL = np.asarray(Image.fromarray(GREY).convert("F").resize((3, 3), Image.Resampling.BILINEAR))


@pytest.mark.parametrize(
    ("model", "arguments", "sample"),
    [
        ([[1, 3, 5, 6]], "photo.png", FIRST / 255),
        ([["n", 5, 6, 3]], "photo.png --divide-by 1", PHOTO),
        ([[1, 5, 6, 3], TensorProto.UINT8], "photo.png --bgr --invert", 255 - PHOTO[..., ::-1]),
        ([[1, 3, 5, 6]], f"photo.png {NORMALISE}", NORMAL.transpose(2, 0, 1)),
        ([[1, 3, 5, 6]], f"first.npy --divide-by 255 {NORMALISE}", NORMAL.transpose(2, 0, 1)),
        ([[1, 3, 5, 6]], "grey.png", np.stack([GREY] * 3) / 255),
        ([[1, 5, 6]], "grey.png", GREY / 255),
        ([[1, 30]], "grey.png", GREY / 255),
        ([[1, 9]], "grey.png --resize", SMALL / 255),
        ([[1, 1, 3, 3]], "grey.png --resize --channels first", SMALL / 255),
        ([[1, 30]], "clear.png --background 51", np.full(30, 0.2)),
    ],
    ids=range(11),
)
def test_pixels_are_laid_out_and_scaled_as_asked(sh, model, arguments, sample):
    export(sh, *model)
    Image.fromarray(PHOTO).save("photo.png")
    Image.fromarray(GREY).save("grey.png")
    Image.new("RGBA", (6, 5)).save("clear.png")
    np.save("first.npy", FIRST)
    assert_dense(infer(sh, f"{arguments} --simulate"), [sample])


@pytest.mark.parametrize(
    ("model", "content", "options", "words"),
    [
        ([[1, 3, 5, 6]], PHOTO[None], "", r"\(1, 5, 6, 3\), but .* \(1, 3, 5, 6\)"),
        ([["n", 4]], np.ones((2, 5)), "", r"\(2, 5\), but .* \(any, 4\)"),
        ([["n", 4]], np.ones(8), "", r"\(8,\), but"),
        ([["n", 4]], np.ones((0, 4)), "", "no values"),
        ([[1, 2]], np.array([[1, 2], [3, np.nan]]), "", r"index \[1, 1\] .* nan"),
        ([[1, 2]], np.array([1e300, 1]), "", "float32, which ends at"),
        ([[1, 2]], np.array(["a", "b"]), "", "holds text"),
        ([[1, 2], TensorProto.UINT8], np.array([1, 256]), "", r"index \[1\] .* from 0 to 255"),
        ([[1, 2], TensorProto.INT64], np.array([1, 0.5]), "", r"index \[1\] .* whole numbers"),
        ([[1, 1, 8, 8]], Image.fromarray(GREY), "", r"\(5, 6\).* \(1, 1, 8, 8\).*--resize"),
        ([[1, 3, 3, 3]], Image.fromarray(GREY), "--resize", "--channels"),
        ([[1, 7]], Image.fromarray(GREY), "--resize", "no image's"),
        ([[1, 30]], Image.fromarray(GREY), "--mean 1,2", "--mean has 2 values"),
        ([[1, 2]], np.ones(2), "--digest " + "0" * 64, "not the expected"),
        ([[1, 2]], np.ones(2), "--ca-file x", "for a server"),
        ([[1, 2]], np.ones(2), "-o x", "also an input"),
    ],
    ids=range(16),
)
def test_bad_input_is_one_line_and_writes_nothing(sh, model, content, options, words):
    export(sh, *model)
    with Path("x").open("wb") as file:
        np.save(file, content) if isinstance(content, np.ndarray) else content.save(file, "PNG")
    assert re.search(words, sh.fails(f"infer m.pcmm x -o y.npy {options}"))


def test_a_bundle_from_pytorch_is_described_but_needs_python_to_run(sh):
    pcmm.export(pcmm.convert(torch.nn.Sequential(torch.nn.Linear(2, 2))), "m.pcmm")
    np.save("x.npy", np.ones(2))
    assert sh.json("inspect m.pcmm")["source"] == "pytorch"
    assert "only from Python" in sh.fails("infer m.pcmm x.npy")


def test_the_flags_choose_the_kind_of_ciphertext_and_not_the_result(sh, monkeypatch):
    evaluate, kinds = InProcess.__call__, []

    def watched(self, layer, x):
        kinds.append(type(x))
        return evaluate(self, layer, x)

    monkeypatch.setattr(InProcess, "__call__", watched)
    export(sh, ["n", 1, 4, 5])
    np.save("few.npy", BATCH)
    np.save("many.npy", BATCH.repeat(100, axis=0))
    for arguments, kind in [
        ("few.npy", pcmm.CompactTensor),
        ("few.npy --compact", pcmm.CompactTensor),
        ("many.npy", pcmm.CompactTensor),
        ("many.npy --no-compact", pcmm.EncryptedTensor),
    ]:
        y = infer(sh, arguments)
        assert kinds[-1] is kind
        assert (y == infer(sh, f"{arguments.split()[0]} --simulate")).all()


def test_results_are_checked_unless_the_user_says_otherwise(sh, monkeypatch):
    export(sh, ["n", 1, 4, 5])
    np.save("x.npy", BATCH)
    right = sh("infer m.pcmm x.npy --simulate")
    assert sh("infer m.pcmm x.npy") == sh("infer m.pcmm x.npy --verify") == right
    assert "compact" in sh.fails("infer m.pcmm x.npy --verify --no-compact")
    sh("export m.onnx -o bare.pcmm --no-commit --bits 14 --activation-bits 14")
    assert "--no-verify" in sh.fails("infer bare.pcmm x.npy")
    assert sh("infer bare.pcmm x.npy --no-verify") == right

    sh("export m.onnx -o other.pcmm --bits 7")
    monkeypatch.setattr(InProcess, "__call__", pcmm.Evaluator("other.pcmm"))
    assert "other weights" in sh.fails("infer m.pcmm x.npy")


def test_a_server_gives_the_local_result_to_a_client_with_its_token_and_digest(sh, monkeypatch):
    from tests.server.parties import TOKEN, in_thread

    digest = export(sh, [1, 1, 4, 5])
    np.save("x.npy", BATCH)
    Path("token").write_text(f"{TOKEN}\n")
    local = sh("infer m.pcmm x.npy")
    with in_thread(Path("m.pcmm"), token=TOKEN) as server:
        line = f"infer {server.url} x.npy"
        assert sh(f"{line} --token-file token --digest {digest} --timeout 300") == local
        assert "token" in sh.fails(line)
        monkeypatch.setenv("PCMM_TOKEN", TOKEN)
        assert sh(line) == local
        assert "not the expected" in sh.fails(f"{line} --digest {'0' * 64}")
        assert "--simulate" in sh.fails(f"{line} --simulate")
        assert "no.pem" in sh.fails(f"{line.replace('http', 'https')} --ca-file no.pem")
