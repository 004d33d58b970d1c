"""Seeded models that rounding finds hard, each run with default options beside its float self."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn import cluster, discriminant_analysis, linear_model, naive_bayes, neural_network, svm
from torch import Tensor, nn

import pcmm_torch as pcmm

ESTIMATORS: dict[str, Callable[[], Any]] = {
    "linear": linear_model.LinearRegression,
    "ridge": linear_model.Ridge,
    "logistic": linear_model.LogisticRegression,
    "SVM": lambda: svm.LinearSVC(random_state=0),
    "discriminant": discriminant_analysis.LinearDiscriminantAnalysis,
    "naive Bayes": naive_bayes.MultinomialNB,
    "k-means": lambda: cluster.KMeans(4, n_init=1, random_state=0),
    "network": lambda: neural_network.MLPClassifier(16, max_iter=40, random_state=0),
}
FEATURES = ("offset", "collinear", "units")


class Outcome(NamedTuple):
    """`error` is None after an `AccuracyError`. The `floor` is onnxruntime's, in float32."""

    error: float | None
    equal_labels: float = 1.0
    floor: float = 0.0
    floor_labels: float = 1.0


def distance(got: Any, want: Any) -> float:
    got, want = (np.asarray(values, float).ravel() for values in (got, want))
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def table(features: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Positive features, and a target that depends on all of them."""
    random = np.random.default_rng(seed)
    width = int(random.integers(2, 20))
    x = random.normal(size=(400, width))
    target = x @ random.normal(size=width) + 0.3 * random.normal(size=len(x))
    x += 6
    if features == "offset":
        x += 10 ** random.uniform(1, 4, width)
    elif features == "collinear":
        x = np.c_[x, x[:, 0] * 1.8 + 32].round(2)
    else:
        x *= 10.0 ** random.integers(-6, 7, width)
    return x.astype(np.float32), target


def fitted_outcome(estimator: str, features: str, seed: int) -> Outcome:
    """A scikit-learn model through ONNX. The truth is scikit-learn's own result, in float64."""
    from skl2onnx import to_onnx

    from pcmm_torch._onnx import onnxruntime

    (x, target), model = table(features, seed), ESTIMATORS[estimator]()
    wide, is_regression = x.astype(float), estimator in ("linear", "ridge")
    with warnings.catch_warnings(action="ignore"):  # unscaled, most fits do not converge
        model.fit(wide, target if is_regression else np.digitize(target, [-1, 1]))
        has_map = hasattr(model, "predict_proba")
        graph = to_onnx(model, x[:1], options={"zipmap": False} if has_map else None)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    theirs = session.run(None, {graph.graph.input[0].name: x})
    try:
        ours = pcmm.convert(graph, simulate=True)(x)
    except pcmm.AccuracyError:
        return Outcome(None)
    if is_regression:
        truth = model.predict(wide)
        return Outcome(distance(ours, truth), floor=distance(theirs[0], truth))
    names = ("predict_proba", "decision_function", "transform")
    truth = next(getattr(model, name) for name in names if hasattr(model, name))(wide)
    errors = [distance(np.nan_to_num(np.asarray(each[1])), truth) for each in (ours, theirs)]
    labels = [np.mean(np.asarray(each[0]) == model.predict(wide)) for each in (ours, theirs)]
    return Outcome(errors[0], labels[0], errors[1], labels[1])


class LogSpectrum(nn.Module):
    """In decibels, of frames of 256 samples, and through `bands` mel filters if there are any."""

    def __init__(self, bands: int = 0) -> None:
        super().__init__()
        basis = torch.fft.rfft(torch.diag(torch.hann_window(256))).T
        self.dft = nn.Conv1d(1, 258, 256, 128, bias=False)
        self.dft.weight.data = torch.cat([basis.real, basis.imag])[:, None]
        self.mel: nn.Module = nn.Identity()
        if bands:
            mels = torch.log1p(torch.linspace(0, 8000, 129) / 700)
            places = mels / mels[-1] * (bands + 1) - torch.arange(1, bands + 1)[:, None]
            self.mel = nn.Linear(129, bands, bias=False)
            self.mel.weight.data = (1 - places.abs()).clamp(min=0)

    def forward(self, x: Tensor) -> Tensor:
        real, imaginary = self.dft(x).chunk(2, 1)
        return 10 * torch.log10(self.mel((real**2 + imaginary**2).mT) + 1e-10)


def tone(hiss: float) -> Tensor:
    noise = torch.randn(2048, generator=torch.Generator().manual_seed(0))
    return (torch.sin(torch.arange(2048) * 0.3) + hiss * noise)[None, None]


def _spoilt(x: Tensor, random: np.random.Generator) -> Tensor:
    """Features along axis 1 get offsets, other units, outliers, or a quiet stretch."""
    by_feature = (x.shape[1], *[1] * (x.dim() - 2))
    if random.random() < 0.4:
        x = x * torch.tensor(10 ** random.uniform(-1, 1, by_feature)).float()
    if random.random() < 0.4:
        x = x + 300 * torch.randn_like(x) * (torch.rand_like(x) < 0.002)
    if x.dim() == 3 and random.random() < 0.5:
        x = x * torch.linspace(0, 3.1, x.shape[2]).sin().pow(4).clamp(min=1e-3)
    if random.random() < 0.6:
        some = random.random(by_feature) < random.choice([0.2, 1])
        x = x + torch.tensor(some * 10 ** random.uniform(0, 3.3, by_feature)).float()
    return x


class _Recurrent(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.first, self.norm = nn.Conv1d(features, width, 1), nn.BatchNorm1d(width)
        self.states, self.head = nn.GRU(width, width, batch_first=True), nn.Linear(width, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.states(self.norm(self.first(x)).mT)[0])


def hard_network(seed: int) -> tuple[nn.Module, Tensor]:
    """Its norms have the statistics of the input, so they remove what the results share."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    features, width = int(random.choice([3, 8, 40, 120])), int(random.choice([16, 64, 256, 640]))
    kind, outputs = seed % 5, int(random.choice([1, 4, 10]))
    model: nn.Module
    if kind < 2:
        middle = nn.BatchNorm1d(width) if kind else nn.Identity()
        hidden = [nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()]
        layers = [nn.Linear(features, width), middle, nn.ReLU(), *hidden]
        model, shape = nn.Sequential(*layers, nn.Linear(width, outputs)), (96, features)
    elif kind == 2:
        width = min(width, 256)
        layers = [nn.Conv1d(features, width, 5, 2), nn.BatchNorm1d(width), nn.GELU()]
        layers += [nn.Conv1d(width, width, 5, 4), nn.GELU(), nn.Conv1d(width, outputs, 1)]
        model, shape = nn.Sequential(*layers), (2, features, 2000)
    elif kind == 3:
        width = min(width, 192)
        layers = [nn.Conv2d(features, width, 3), nn.BatchNorm2d(width), nn.ReLU()]
        layers += [nn.Conv2d(width, width, 3), nn.BatchNorm2d(width), nn.ReLU()]
        model, shape = nn.Sequential(*layers, nn.Conv2d(width, outputs, 1)), (4, features, 12, 12)
    else:
        model, shape = _Recurrent(features, min(width, 256)), (2, features, 100)
    x = _spoilt(torch.randn(shape), random)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
    with torch.no_grad():
        model(x)
    return model.eval(), x


@torch.no_grad()
def network_outcome(seed: int) -> Outcome:
    model, x = hard_network(seed)
    try:
        return Outcome(distance(pcmm.convert(model, simulate=True)(x), model(x)))
    except pcmm.AccuracyError:
        return Outcome(None)
