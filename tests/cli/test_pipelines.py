"""Tables and frames through exported pipelines, against scikit-learn's own predictions."""

import io
import re
import runpy
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import pcmm_torch as pcmm
from tests.cli.pipelines import KINDS, as_fitted, customers, fitted

TABLE, _ = customers(600, seed=1)
FEW = TABLE[:30]


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    for kind in KINDS:
        pcmm.export(fitted(kind)[1], folder / kind, weight_bits=12, activation_bits=14)
    return folder


def predictions(sh, bundle, arguments="t.csv"):
    return pd.read_csv(io.StringIO(sh(f"infer {bundle} {arguments} --simulate")))


@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_labels_its_csv_as_scikit_learn_does(sh, bundles, kind):
    TABLE.to_csv("t.csv", index=False)
    result, pipeline = predictions(sh, bundles / kind, "t.csv --keep id"), fitted(kind)[0]
    assert result["id"].tolist() == TABLE["id"].tolist()
    assert (result.iloc[:, 1] == pipeline.predict(as_fitted(kind, TABLE))).mean() >= 0.995
    assert list(result.columns[2:]) == ["leave", "pause", "stay"]
    if hasattr(pipeline, "predict_proba"):
        np.testing.assert_allclose(result.iloc[:, 2:], pipeline.predict_proba(TABLE), atol=0.02)


def text(table, **options):
    return table.to_csv(index=False, **options).encode()


def saved(save, **options):
    save(stream := io.BytesIO(), **options)
    return stream.getvalue()


SAVED = {
    "reversed": text(FEW[FEW.columns[::-1]]),
    "capitals": text(FEW.rename(columns=str.upper)),
    "exporter's names": text(FEW.rename(columns=lambda name: re.sub(r"\W", "_", name))),
    "extra columns": FEW.assign(note="1 2 3 4 5 6 7; total").to_csv().encode(),
    "no unused column": text(FEW.drop(columns="id")),
    "german": text(FEW, sep=";", decimal=",").decode().encode("cp1252"),
    "unicode text": text(FEW, sep="\t").decode().encode("utf-16"),
    "decomposed": unicodedata.normalize("NFD", text(FEW).decode()).encode(),
    "named gaps": text(FEW, na_rep="#N/A"),
    "titles": b"Customers,,,,,\nExported,2024-05-01\n\n" + text(FEW),
    "letter case": text(FEW).replace(b"basic", b"Basic"),
    "workbook": saved(FEW.to_excel, index=False, engine="openpyxl"),
    "parquet": saved(FEW.to_parquet),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_gives_one_result_however_it_is_saved(sh, bundles, form):
    Path("t.csv").write_bytes(text(FEW))
    Path("other").write_bytes(SAVED[form])
    assert predictions(sh, bundles / "svm", "other").equals(predictions(sh, bundles / "svm"))


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        (FEW.drop(columns="age"), "", "no column 'age', which the model takes; it has 'id'"),
        (FEW.assign(Plan=1, PLAN=2).drop(columns="plan"), "", "2 columns that could be"),
        (FEW.replace("plus", "gold"), "", r"column 3 \('plan'\) .* not a category .* 'basic'"),
        (FEW.assign(age="old"), "", r"line 2, column 2 \('age'\) .* is text"),
        (FEW.assign(**{"2nd visits": None}), "", "line 2, column 6 .* missing, but"),
        (FEW.assign(**{"2nd visits": 0.5}), "", "line 2, column 6 .* whole numbers"),
        (FEW.replace("C29", "Total"), "", "line 31 .*totals"),
        (FEW, "--columns age", "takes 5: 'age', 'plan'"),
        (FEW, "--keep name", "no column 'name'"),
        (FEW, "--keep id -o y.npy", "Write CSV"),
    ],
    ids=range(10),
)
def test_a_table_that_does_not_fit_says_where_and_why(sh, bundles, table, options, words):
    table.to_csv("t.csv", index=False)
    assert re.search(words, sh.fails(f"infer {bundles / 'svm'} t.csv {options}"))


def test_a_new_category_goes_to_an_encoder_that_ignores_it_with_a_note(sh, bundles):
    (table := FEW.replace("plus", "gold")).to_csv("t.csv", index=False)
    expected = fitted("logistic")[0].predict_proba(table)
    np.testing.assert_allclose(
        predictions(sh, bundles / "logistic").iloc[:, 1:], expected, atol=0.01
    )
    line = 2 + table["plan"].tolist().index("gold")
    assert re.search(f"line {line}, column 3 .* not a category that the model knows", sh.notes)


def test_columns_with_other_names_can_be_given_in_the_models_order(sh, bundles):
    FEW.to_csv("t.csv", index=False)
    FEW.set_axis(list("uvwxyz"), axis=1).to_csv("other.csv", index=False)
    other = predictions(sh, bundles / "svm", "other.csv --columns v,w,x,5,6")
    assert other.equals(predictions(sh, bundles / "svm"))


def test_as_many_tables_as_inputs_are_still_tables(sh, bundles):
    FEW.to_csv("t.csv", index=False)
    count = len(pcmm.Client(bundles / "svm").inputs)
    result = predictions(sh, bundles / "svm", "t.csv " * count + "--top 1 --keep id")
    assert list(result.columns) == ["file", "id", "class_1", "score_1"]
    assert (
        result["class_1"].tolist() == predictions(sh, bundles / "svm").iloc[:, 0].tolist() * count
    )


@pytest.mark.parametrize(
    "frame",
    [
        FEW,
        FEW[FEW.columns[::-1]].rename(columns=str.upper).convert_dtypes(),
        FEW.astype({"plan": "category", "2nd visits": float}),
        pl.read_csv(text(FEW)),
    ],
    ids=range(4),
)
def test_a_frame_is_taken_by_name(bundles, frame):
    labels, scores = pcmm.Client(bundles / "logistic", simulate=True)(frame)
    assert labels.tolist() == fitted("logistic")[0].predict(FEW).tolist()
    np.testing.assert_allclose(scores, fitted("logistic")[0].predict_proba(FEW), atol=0.01)


def test_the_torch_module_takes_a_frame_and_encrypts_it(bundles):
    labels, _ = pcmm.load(bundles / "ridge")(FEW)
    assert labels == fitted("ridge")[0].predict(as_fitted("ridge", FEW)).tolist()


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (FEW.drop(columns="plan"), "the frame has no column 'plan'"),
        (FEW.assign(age="40"), "position 0 of the frame's column 'age' is a str"),
        (FEW.assign(**{"2nd visits": 1.5}), "is a number, but the model takes only whole"),
        (FEW.assign(plan="Basic"), "not a category that the model knows"),
    ],
    ids=range(4),
)
def test_a_frame_that_does_not_fit_says_why(bundles, frame, words):
    with pytest.raises(pcmm.FormatError, match=words):
        pcmm.Client(bundles / "svm", simulate=True)(frame)


@pytest.mark.parametrize("features", [None, ["a", "b"]])
def test_gaps_in_a_matrix_go_to_its_imputer(sh, features):
    x = np.float32([[1, 2], [np.nan, 5], [3, np.nan], [4, 1]])
    pipeline = make_pipeline(SimpleImputer(), LinearRegression()).fit(x, [1, 2, 3, 5])
    pcmm.export(to_onnx(pipeline, x[:1]), "m.pcmm", weight_bits=14, features=features)
    pd.DataFrame(x, columns=["a", "b"]).to_csv("t.csv", index=False)
    np.save("x.npy", x)
    for file in ("t.csv", "x.npy"):
        y = np.loadtxt(io.StringIO(sh(f"infer m.pcmm {file}")))
        np.testing.assert_allclose(y, pipeline.predict(x), atol=0.01)


@pytest.mark.parametrize(
    ("second", "words"), [([1], r"index \[1, 1\] .* nan"), ([0, 1], "sample 2 has a missing")]
)
def test_a_gap_that_no_imputer_fills_is_refused(sh, second, words):
    columns = make_column_transformer((SimpleImputer(), [0]), ("passthrough", second))
    pipeline = make_pipeline(columns, LinearRegression()).fit(x := np.eye(2, dtype="f4"), [1, 2])
    pcmm.export(to_onnx(pipeline, x[:1]), "m.pcmm")
    x[1, second[0]] = np.nan
    np.save("x.npy", x)
    assert re.search(words, sh.fails("infer m.pcmm x.npy"))


def test_a_table_of_text_alone_has_a_header_too(sh):
    texts = TABLE[["home city", "plan"]].dropna()
    columns = make_column_transformer((OneHotEncoder(), list(texts)), sparse_threshold=0)
    pipeline = make_pipeline(columns, LinearRegression()).fit(texts, texts["plan"].str.len())
    pcmm.export(to_onnx(pipeline, texts[:1]), "m.pcmm", weight_bits=14)
    texts[:20].to_csv("t.csv", index=False)
    y = np.loadtxt(io.StringIO(sh("infer m.pcmm t.csv")))
    np.testing.assert_allclose(y, pipeline.predict(texts[:20]), atol=0.01)
    texts[:20].to_csv("t.csv", index=False, header=["town", "tariff"])
    assert "no column 'home_city', 'plan'" in sh.fails("infer m.pcmm t.csv")


def test_a_long_table_runs_in_batches_with_the_bits_of_one_call(sh, bundles):
    (table := pd.concat([TABLE] * 8)).to_csv("t.csv", index=False)
    sh(f"infer {bundles / 'mlp'} t.csv --simulate -o y.npy")
    assert (np.load("y.1.npy") == pcmm.Client(bundles / "mlp", simulate=True)(table)[1]).all()


def test_the_example_agrees_with_scikit_learn_over_http(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "churn_pipeline.py"))
    assert "same as scikit-learn: 100 of 100" in capsys.readouterr().out
