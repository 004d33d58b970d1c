"""What a bundle records for its users, and how `pcmm infer` matches files and names results."""

import argparse
import csv
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from PIL import Image

import pcmm_torch as pcmm
from pcmm_torch._onnx.run.client_half import Metadata
from pcmm_torch.cli import _inputs
from pcmm_torch.cli._inputs import read_samples
from pcmm_torch.cli._options import add_csv_options, add_metadata_options
from tests.cli import small_models

DIGIT = np.pad(np.full((8, 8), 255, np.uint8), 10)


def export(sh, shape, options=""):
    small_models.flat(shape)
    return sh.json(f"export m.onnx -o m.pcmm --force {options}")["digest"]


def infer(sh, arguments, **files):
    for name, text in files.items():
        Path(name).write_text(text)
    return sh(f"infer m.pcmm {arguments} --simulate")


def rows(text):
    return list(csv.reader(text.splitlines()))


@pytest.mark.parametrize("batch", [1, "n"])
def test_recorded_features_find_their_columns(sh, batch):
    export(sh, [batch, 2], "--features 'Body mass,age<30'")
    expected = infer(sh, "a", a="1,2\n3,4\n")
    assert "no header, and took the columns as 'Body mass', 'age<30'" in sh.notes
    assert infer(sh, "b", b="AGE<30,note,body_mass\n2,x,1\n4,y,3\n") == expected
    Path("c").write_text("Body mass,age>30\n1,2\n")
    assert "no column 'age<30'" in sh.fails("infer m.pcmm c")
    client, frame = pcmm.Client("m.pcmm", simulate=True), pd.read_csv("b")[:1]
    assert (client(frame) == client(np.float32([[1, 2]]))).all()


def test_without_features_headers_are_matched_to_each_other_or_refused(sh):
    export(sh, ["n", 2])
    first, second = infer(sh, "a b", a="a,b\n1,2\n", b="B,A\n2,1\n").splitlines()
    assert first == second
    for header in ("b,c", "a,c", "c,d"):
        Path("c").write_text(f"{header}\n1,2\n")
        assert "the same names" in sh.fails("infer m.pcmm a c")
    assert infer(sh, "a c --columns 1,2").splitlines() == [first, first]


def test_a_kept_column_is_no_feature_and_stays_as_it_was_written(sh):
    export(sh, ["n", 2])
    plain = rows(infer(sh, "a", a="1,2\n" * 3))
    header, *kept = rows(infer(sh, "b --keep y", b="a,y,b\n1,1001,2\n1,007,2\n1,=A1,2\n"))
    assert header == ["input y", "y[0]", "y[1]", "y[2]"]
    assert [row[0] for row in kept] == ["1001", "'007", "'=A1"]
    assert [row[1:] for row in kept] == plain


def test_classes_head_the_scores_and_are_ranked(sh):
    Path("classes.txt").write_text("tabby, striped\ndog\neel\n")
    export(sh, ["n", 2], "--classes classes.txt")
    header, (label, *scores) = rows(infer(sh, "a", a="1,2\n"))
    assert header == ["label", "tabby, striped", "dog", "eel"]
    ranked = sorted(zip(header[1:], scores, strict=True), key=lambda pair: -float(pair[1]))
    assert label == ranked[0][0]
    assert rows(infer(sh, "a --top 2")) == [
        ["class_1", "score_1", "class_2", "score_2"],
        [*ranked[0], *ranked[1]],
    ]
    assert json.loads(infer(sh, "a --json"))["outputs"][0]["classes"] == header[1:]
    infer(sh, "a -o y.npy")
    assert np.load("y.npy").tolist() == [np.float32(scores).tolist()]


def test_recorded_preprocessing_needs_no_flags_and_is_under_the_digest(sh):
    Image.fromarray(DIGIT).resize((40, 50)).save("x.png")
    flags = "--resize --invert --mean 0.1 --std 0.3"
    digest = export(sh, [1, 1, 28, 28])
    inverted, upright = (infer(sh, f"x.png {flags} {more}") for more in ("", "--no-invert"))
    assert export(sh, [1, 1, 28, 28], flags) != digest
    assert (infer(sh, "x.png"), infer(sh, "x.png --no-invert")) == (inverted, upright)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_an_array_of_raw_pixels_is_refused_with_the_flags_that_scale_it(sh, dtype):
    export(sh, [1, 1, 28, 28], "--mean=-0.1 --std 0.3")
    Image.fromarray(DIGIT).save("x.png")
    np.save("raw.npy", DIGIT.astype(dtype))
    np.save("scaled.npy", (DIGIT / 255 + 0.1) / 0.3)
    flags = re.search("give `pcmm infer` (.*), or", sh.fails("infer m.pcmm raw.npy"))[1]
    assert infer(sh, f"raw.npy {flags}") == infer(sh, "scaled.npy") == infer(sh, "x.png")
    assert infer(sh, "raw.npy --divide-by 1") != infer(sh, "x.png")


def test_inspect_shows_what_is_recorded(sh):
    export(sh, ["n", 2])
    assert not re.search("Features|Classes|Pixels", sh("inspect m.pcmm"))
    export(sh, ["n", 2], "--features 'mass,age\x1b[2J' --classes cat,dog,eel --divide-by 255")
    text, facts = sh("inspect m.pcmm"), sh.json("inspect m.pcmm")
    assert re.search(r"Features +'mass', 'age.*\nClasses +'cat', 'dog', 'eel'\nPixels +div", text)
    assert "\x1b" not in text
    assert (facts["classes"], facts["pixels"]) == ({"y": ["cat", "dog", "eel"]}, {"divide_by": 255})


def test_only_a_digit_that_is_dark_on_light_gets_a_hint(sh):
    export(sh, [1, 784])
    for pixels, options, hinted in (
        (255 - DIGIT, "", 1),
        (255 - DIGIT, "--invert", 0),
        (DIGIT, "", 0),
    ):
        Image.fromarray(pixels).save("x.png")
        infer(sh, f"x.png {options}")
        assert sh.notes.count("give --invert") == hinted


def test_a_folder_of_images_is_run_in_order_though_few_are_held(sh, monkeypatch):
    export(sh, [1, 1, 28, 28])
    Path("d").mkdir()
    Path("d/notes.txt").write_text("no image")
    for index in range(3):
        Image.fromarray(DIGIT // (index + 1)).save(f"d/{index}.png")
    expected = infer(sh, "d/0.png d/1.png d/2.png --top 1")
    assert [row[0] for row in rows(expected)] == ["file", "d/0.png", "d/1.png", "d/2.png"]
    monkeypatch.setattr(_inputs, "_HELD_BYTES", 4000)
    assert infer(sh, "d --top 1") == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"features": ["a"]}, "takes 2 values to a sample, but 1 features"),
        ({"features": ["a", "a"]}, "repeated"),
        ({"features": "ab"}, "takes a list"),
        ({"classes": ["a", "b"]}, "2 classes are named, but .* 'y' has 3"),
        ({"pixels": {"size": 3}}, "'size', which is none of"),
        ({"pixels": {"std": 0}}, "numbers above 0"),
    ],
)
def test_names_that_do_not_fit_the_model_are_refused_at_export(sh, options, words):
    small_models.flat(["n", 2])
    with pytest.raises((ValueError, TypeError), match=words):
        pcmm.export("m.onnx", "m.pcmm", **options)
    assert not Path("m.pcmm").exists()


@pytest.mark.parametrize("damage", [{"classes": {"y": [[1]]}}, {"pixels": {"mean": "0"}}])
def test_a_damaged_metadata_is_a_format_error(damage):
    Metadata([], {}, {}, False)._replace(**damage).add_to(model := onnx.ModelProto())
    with pytest.raises(pcmm.FormatError, match="metadata"):
        Metadata.of(model)


def test_a_model_whose_rows_depend_on_each_other_is_never_run_in_batches(sh):
    signature = "g (float[N, 1] x) => (float[N, 1] y) <float[1, 1] w = {1}>"
    text = f"{signature} {{ z = MatMul(x, w) y = Softmax<axis = 0>(z) }}"
    pcmm.export(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]>{text}'), "m.pcmm")
    shares = np.float64(re.findall(r"\S+", infer(sh, "a", a="1\n" * 5000)))
    assert shares.sum() == pytest.approx(1, rel=1e-3)


def test_samples_are_read_for_a_model_that_is_not_yet_exported(sh):
    small_models.flat(["n", 2])
    Path("t.csv").write_text("b,id,a\n2,x,1\n")
    add_metadata_options(parser := argparse.ArgumentParser())
    add_csv_options(parser)
    options = parser.parse_args(["--features", "a,b"], argparse.Namespace(model="m.onnx"))
    (call,) = read_samples(["t.csv"], options)
    assert call.inputs[0].tolist() == [[1, 2]]
