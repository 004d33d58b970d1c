"""Models that were fitted to scikit-learn's tables in their natural units, as torch modules."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn import datasets, discriminant_analysis, linear_model, neural_network, svm
from torch import Tensor, nn

import pcmm_torch as pcmm

TABLES: dict[str, Callable[[], Any]] = {
    "breast cancer": datasets.load_breast_cancer,
    "wine": datasets.load_wine,
    "iris": datasets.load_iris,
    "digits": datasets.load_digits,
    "diabetes": lambda: datasets.load_diabetes(scaled=False),
}
CLASSIFIERS: dict[str, Callable[[], Any]] = {
    "logistic": lambda: linear_model.LogisticRegression(max_iter=1000),
    "LDA": discriminant_analysis.LinearDiscriminantAnalysis,
    "ridge": linear_model.RidgeClassifier,
    "SVM": lambda: svm.LinearSVC(random_state=0),
    "MLP": lambda: neural_network.MLPClassifier(32, random_state=0),
}
REGRESSORS: dict[str, Callable[[], Any]] = {
    "linear": linear_model.LinearRegression,
    "ridge": linear_model.Ridge,
    "MLP": lambda: neural_network.MLPRegressor(hidden_layer_sizes=32, random_state=0),
}


def linear(weight: Any, bias: Any = 0.0) -> nn.Linear:
    weight = torch.atleast_2d(torch.as_tensor(weight, dtype=torch.float32))
    layer = nn.Linear(*weight.shape[::-1])
    layer.weight.data, layer.bias.data[:] = weight, torch.as_tensor(bias)
    return layer


def fitted(table: str, kind: str) -> tuple[nn.Sequential, Tensor]:
    """A model that was fitted to a table in its natural units, and that table."""
    data = TABLES[table]()
    with warnings.catch_warnings(action="ignore"):  # unscaled, most fits do not converge
        fit = (REGRESSORS if table == "diabetes" else CLASSIFIERS)[kind]().fit(
            data.data, data.target
        )
    if kind == "MLP":
        first, last = map(linear, (weight.T for weight in fit.coefs_), fit.intercepts_)
        return nn.Sequential(first, nn.ReLU(), last), torch.tensor(data.data).float()
    return nn.Sequential(linear(fit.coef_, fit.intercept_)), torch.tensor(data.data).float()


def in_other_units(model: nn.Sequential, x: Tensor, seed: int) -> tuple[nn.Sequential, Tensor]:
    """The same function, with each feature times a power of ten from 1e-6 to 1e6."""
    units = torch.tensor(10.0 ** np.random.default_rng(seed).integers(-6, 7, x.shape[1])).float()
    model = copy.deepcopy(model)
    model[0].weight.data /= units
    return model, x * units


def tried(model: nn.Module, x: Tensor, **options: Any) -> tuple[float, float, bool]:
    """The error, the share of equal labels, and whether there was a warning."""
    with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        got, want = pcmm.convert(model, simulate=True, **options)(x), model(x)
    labels = [y.argmax(1) if y.shape[1] > 1 else y[:, 0] > 0 for y in (got, want)]
    warned = any(each.category is pcmm.AccuracyWarning for each in caught)
    return (
        float((got - want).norm() / want.norm()),
        float(torch.eq(*labels).double().mean()),
        warned,
    )
