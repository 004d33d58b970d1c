"""One table in every format, and the names, gaps and classes of scikit-learn's models."""

import datetime
import io
import unicodedata
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC, LinearSVC

import pcmm_torch as pcmm


def exported(frame, *steps):
    """A regression on the frame, and its client."""
    columns = make_column_transformer(*steps, sparse_threshold=0)
    targets = np.random.default_rng(0).normal(0, 10, len(frame))
    pipeline = make_pipeline(columns, Ridge(0.01)).fit(frame, targets)
    pcmm.export(to_onnx(pipeline, frame[:1]), "m.pcmm", weight_bits=20, activation_bits=20)
    return pipeline, pcmm.Client("m.pcmm", simulate=True)


def categories(values):
    frame = pd.DataFrame({"kind": values}, dtype=object)
    return exported(frame, (OneHotEncoder(handle_unknown="ignore"), ["kind"]))


def inferred(sh, file):
    return np.loadtxt(io.StringIO(sh(f"infer m.pcmm {file} --simulate")), np.float32, ndmin=1)


def saved_every_way(frame):
    frame.to_csv("t.csv", index=False)
    frame.to_excel("t.xlsx", index=False)
    frame.to_parquet("t.parquet")
    return "t.csv", "t.xlsx", "t.parquet"


WORDS = ["x", " x", "X", "None", "a,b", 'say "no"', "two\nlines", "007", "1.234", "TRUE", "Zürich"]


def random_table(seed, count):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "size": (random.integers(-9000, 9000, count) / 8).astype("f4"),
            "word": random.choice(WORDS, count),
            "flag": random.random(count) < 0.5,
            "day": random.choice(["2024-01-31", "2024-02-01"], count),
            "visits": random.integers(0, 5, count),
        }
    )
    table.loc[1:, ["size", "word"]] = table[1:][["size", "word"]].mask(
        random.random((count - 1, 2)) < 0.2
    )
    return table


def test_one_table_gives_the_same_bits_from_every_file_and_frame(sh):
    encoded = OneHotEncoder(handle_unknown="ignore"), ["word", "day"]
    steps = (SimpleImputer(), ["size"]), encoded, ("passthrough", ["flag", "visits"])
    fitted = random_table(0, 200).astype({"flag": "f4", "visits": "f4"})
    pipeline, client = exported(fitted, *steps)
    for seed in range(1, 7):
        table = random_table(seed, 3 * seed)
        expected = client(table).ravel()
        np.testing.assert_allclose(expected, pipeline.predict(table), atol=0.01)
        table = table.assign(day=pd.to_datetime(table["day"]), unread=datetime.time(seed))
        table = table[np.random.default_rng(seed).permutation(table.columns)]
        results = [inferred(sh, file) for file in saved_every_way(table)]
        results += [client(table), client(table.convert_dtypes()), client(pl.from_pandas(table))]
        for result in results:
            assert result.ravel().tolist() == expected.tolist()


def test_a_header_that_has_the_models_names_needs_no_note(sh):
    categories(["a", "b"])
    for file in saved_every_way(pd.DataFrame({"Kind": ["b"], "other": [1]})):
        inferred(sh, file)
        assert sh.notes == ""


def test_a_number_in_a_sheet_is_the_category_that_spells_it(sh):
    pipeline, _ = categories(["007", "1.50", "x"])
    pd.DataFrame({"kind": [7, 1.5]}).to_excel("t.xlsx", index=False)
    expected = pipeline.predict(pd.DataFrame({"kind": ["007", "1.50"]}))
    np.testing.assert_allclose(inferred(sh, "t.xlsx"), expected, atol=0.01)


def test_a_csv_file_that_a_spreadsheet_saved_keeps_its_codes(sh):
    pipeline, _ = categories(["007", "1.50", "x"])
    Path("t.csv").write_text("kind\n7\n1.5\n")
    expected = pipeline.predict(pd.DataFrame({"kind": ["007", "1.50"]}))
    np.testing.assert_allclose(inferred(sh, "t.csv"), expected, atol=0.01)


@pytest.mark.parametrize("day", ["31/01/2024", "31 Jan 2024", "45322"])
def test_a_respelled_date_is_refused_and_a_new_one_is_a_new_category(sh, day):
    pipeline, _ = categories(["2024-01-31", "2024-02-01", np.nan])
    Path("t.csv").write_text(f"id,kind\nx,{day}\n")
    assert "line 2, column 2 ('kind') of 't.csv' is not a date" in sh.fails("infer m.pcmm t.csv")
    Path("t.csv").write_text("id,kind\nx,2024-03-01\n")
    expected = pipeline.predict(pd.DataFrame({"kind": ["2024-03-01"]}))
    np.testing.assert_allclose(inferred(sh, "t.csv"), expected, atol=0.01)


def test_a_note_is_given_once_however_many_inputs_the_model_has(sh):
    frame = pd.DataFrame(np.eye(3, dtype="f4"), columns=list("abc"))
    exported(frame, ("passthrough", list(frame)))
    Path("t.csv").write_text("Title\na,b,c\n1,2,3\n")
    assert len(sh.json("infer m.pcmm t.csv")["notes"]) == 1


def test_parquets_text_is_exact(sh):
    pipeline, _ = categories(["basic", "plus", np.nan])
    (table := pd.DataFrame({"kind": ["Basic", "NA", "plus ", np.nan]})).to_parquet("t.parquet")
    np.testing.assert_allclose(inferred(sh, "t.parquet"), pipeline.predict(table), atol=0.01)


@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        (["None", "Brick", "Stone"], [np.nan, None, "None"]),
        (["None", "Brick"], [np.nan, "None"]),
        (["None", "Brick", np.nan], [np.nan, "None"]),
        (["brick", None], [None, "brick"]),
        (["brick", None, np.nan], [None, np.nan]),
    ],
    ids=str,
)
def test_a_gap_is_what_scikit_learn_takes_it_for(sh, fitted, given):
    pipeline, client = categories(fitted)
    frame = pd.DataFrame({"kind": given}, dtype=object)
    np.testing.assert_allclose(client(frame).ravel(), pipeline.predict(frame), atol=0.01)


def test_none_is_refused_where_the_model_does_not_show_what_it_means(sh):
    _, client = categories(["Brick", None])
    with pytest.raises(pcmm.FormatError, match="category 'None' is that or a word"):
        client(pd.DataFrame({"kind": [None]}, dtype=object))


@pytest.mark.parametrize(
    "names",
    [
        ["age<30", "age>30", "age=30"],
        ["a b", "a_b", "a_b1"],
        ["variable", "label", "2nd"],
        [unicodedata.normalize("NFD", "é"), "é", "½ cup"],
    ],
    ids=str,
)
@pytest.mark.parametrize("used", [1, 3])
def test_a_pipeline_takes_the_frame_that_it_was_fitted_to(sh, names, used):
    frame = pd.DataFrame(np.random.default_rng(0).random((5, 3), "f4"), columns=names)
    pipeline, client = exported(frame, ("passthrough", names[:used]))
    np.testing.assert_allclose(client(frame).ravel(), pipeline.predict(frame), atol=0.01)
    frame.to_csv("t.csv", index=False)
    assert inferred(sh, "t.csv").tolist() == client(frame).ravel().tolist()


def test_numbered_names_are_refused_in_another_order(sh):
    frame = pd.DataFrame(np.eye(3, dtype="f4"), columns=["age<30", "age>30", "bill"])
    _, client = exported(frame, ("passthrough", list(frame)))
    with pytest.raises(pcmm.FormatError, match="no column 'age_301'"):
        client(frame[frame.columns[::-1]])


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (SVC(kernel="linear"), 2),
        (SVC(kernel="linear"), 3),
        (SVC(kernel="linear", decision_function_shape="ovo"), 3),
        (SVC(kernel="linear", decision_function_shape="ovo"), 4),
        (SVC(kernel="linear", probability=True, random_state=0), 3),
        (LinearSVC(), 2),
        (OneVsRestClassifier(LinearSVC()), 3),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("renamed", [False, True])
def test_the_first_class_is_the_models_label(sh, model, count, renamed):
    x = np.random.default_rng(0).standard_normal((90, 2)).astype("f4")
    with warnings.catch_warnings(action="ignore"):
        model.fit(x, np.digitize(x[:, 0], [0, 0.6, 1][: count - 1]) + 1)
        graph = to_onnx(model, x[:1])
    names = np.array(list("abcd"[:count]) if renamed else model.classes_)
    pcmm.export(
        graph, "m.pcmm", weight_bits=20, activation_bits=20, classes=names if renamed else None
    )
    np.save("x.npy", x)
    top = pd.read_csv(io.StringIO(sh("infer m.pcmm x.npy --top 3 --simulate")))
    assert top["class_1"].tolist() == names[model.predict(x) - 1].tolist()
    if isinstance(model, OneVsRestClassifier):
        ranked = names[np.argsort(-model.decision_function(x))]
        assert top[["class_1", "class_2", "class_3"]].to_numpy().tolist() == ranked.tolist()
    if "score_2" in top and count == 2:
        np.testing.assert_allclose(top["score_1"], abs(model.decision_function(x)), atol=0.01)


def test_a_legacy_encoding_is_named_and_a_stated_one_is_strict(sh):
    categories(["a", "b"])
    Path("t.csv").write_bytes("name,kind\n{},a\n".format("Жилищ").encode("cp1251"))
    sh("infer m.pcmm t.csv --keep name")
    assert "as Windows-1252; give --encoding" in sh.notes
    assert "Жилищ" in sh("infer m.pcmm t.csv --keep name --encoding cp1251")
    assert "line 2 of 't.csv' is not utf-8" in sh.fails("infer m.pcmm t.csv --encoding utf-8")
