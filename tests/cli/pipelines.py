"""A table with mixed columns and gaps, and scikit-learn pipelines that are fitted to it."""

import functools
import io
import warnings

import numpy as np
import pandas as pd
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, OrdinalEncoder, StandardScaler

NUMBERS, TEXTS = ["age", "Income (€)", "2nd visits"], ["plan", "home city"]


def customers(count, seed=0):
    """The table as pandas reads it from CSV, and a label for each row."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "id": [f"C{row}" for row in range(count)],
            "age": random.uniform(18, 80, count).round(),
            "plan": random.choice(["basic", "plus", "average"], count),
            "Income (€)": random.lognormal(8, 0.4, count).round(2),
            "home city": random.choice(["Zürich", "São Paulo", "Bath, UK"], count),
            "2nd visits": random.integers(0, 9, count),
        }
    )
    score = (table["age"] - 50) / 15 + (table["plan"] == "plus") - table["2nd visits"] / 6
    score += table["Income (€)"] / 3000 - (table["home city"] == "Zürich")
    labels = np.array(["leave", "pause", "stay"])[np.digitize(score, [-0.5, 0.8])]
    for name in ("age", "Income (€)", "plan"):
        table.loc[random.random(count) < 0.08, name] = np.nan
    kinds = dict.fromkeys(NUMBERS[:2], np.float32)
    return pd.read_csv(io.StringIO(table.to_csv(index=False)), dtype=kinds), labels


def _columns(scaler, encoder):
    return make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), scaler()), NUMBERS[:2]),
        (encoder, TEXTS),
        (OneHotEncoder(handle_unknown="ignore"), NUMBERS[2:]),
    )


def _lenient():
    return OneHotEncoder(handle_unknown="ignore")


def _imputed():
    return make_pipeline(SimpleImputer(missing_values="?", strategy="most_frequent"), _lenient())


KINDS = {
    "logistic": lambda: (_columns(StandardScaler, _lenient()), LogisticRegression()),
    "svm": lambda: (_columns(MinMaxScaler, OneHotEncoder()), SGDClassifier(random_state=0)),
    "ridge": lambda: (_columns(StandardScaler, _imputed()), RidgeClassifier()),
    "lda": lambda: (
        _columns(StandardScaler, OrdinalEncoder(encoded_missing_value=-1)),
        LinearDiscriminantAnalysis(),
    ),
    "mlp": lambda: (
        _columns(StandardScaler, _lenient()),
        MLPClassifier((8,), solver="lbfgs", alpha=1, max_iter=60, random_state=0),
    ),
}


def as_fitted(kind, table):
    """skl2onnx takes an imputer of text only if a string marks the gaps."""
    return table.fillna({"plan": "?"}) if kind == "ridge" else table


@functools.cache
def fitted(kind):
    """The pipeline, and its ONNX model."""
    table, labels = customers(400)
    table, steps = as_fitted(kind, table), KINDS[kind]()
    steps[0].sparse_threshold = 0
    with warnings.catch_warnings(action="ignore"):
        pipeline = make_pipeline(*steps).fit(table, labels)
        return pipeline, to_onnx(pipeline, table.dropna()[:1])
