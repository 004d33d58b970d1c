"""What rounding costs in accuracy, and what balancing, limbs, `choose_bits` and fine-tuning give.

With balance=False and up to 16 bits, the results are those of the first release. Needs
scikit-learn; "mnist", "onnx" and "qat" need --data, and "pretrained" transformers and timm.
"""

import copy
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from sklearn import datasets, discriminant_analysis, linear_model, neural_network, svm
from torch import Tensor, nn

import pcmm_torch as pcmm
from models.networks import as_input, trained
from pcmm_torch._client import splitting
from pcmm_torch._model import rounding
from pcmm_torch._model.accuracy import Closeness
from pcmm_torch._plan.quantize import WHOLE
from pcmm_torch._torch.surgery import client_layers
from pcmm_torch.cli.mnist.digits import load_digits

from . import pretrained
from .harness import Row, parser, report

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


def tables(_: Path) -> Iterator[Row]:
    for table in TABLES:
        for kind in REGRESSORS if table == "diabetes" else CLASSIFIERS:
            model, x = fitted(table, kind)
            unbalanced, default = tried(model, x, balance=False), tried(model, x)
            rescaled = [tried(*in_other_units(model, x, seed)) for seed in range(5)]
            yield {
                "table": table,
                "model": kind,
                "unbalanced_%": 100 * unbalanced[0],
                "warned": unbalanced[2],
                "default_%": 100 * default[0],
                "labels_%": f"{100 * default[1]:.1f}",
                "rescaled_%": 100 * max(each[0] for each in rescaled),
                "their_labels_%": f"{100 * min(each[1] for each in rescaled):.1f}",
            }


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
            self.mel = linear((1 - places.abs()).clamp(min=0))

    def forward(self, x: Tensor) -> Tensor:
        real, imaginary = self.dft(x).chunk(2, 1)
        return 10 * torch.log10(self.mel((real**2 + imaginary**2).mT) + 1e-10)


def tone(hiss: float) -> Tensor:
    noise = torch.randn(2048, generator=torch.Generator().manual_seed(0))
    return (torch.sin(torch.arange(2048) * 0.3) + hiss * noise)[None, None]


SPECTRA = {"log spectrum": (0, 1e-4), "40 mel bands": (40, 1e-3)}


def seconds(private: nn.Module, x: Tensor) -> float:
    """Of the processor, for the quickest of several calls: the first ones build tables."""
    return min(timeit.repeat(lambda: private(x), timer=time.process_time, number=1, repeat=5))


def spectra(_: Path) -> Iterator[Row]:
    for name, (bands, hiss) in SPECTRA.items():
        model, x = LogSpectrum(bands), tone(hiss)
        options = pcmm.choose_bits(model, x)
        default, chosen = (pcmm.convert(model, compact=False, **each) for each in ({}, options))
        yield {
            "model": name,
            "default_%": 100 * tried(model, x)[0],
            "chosen_%": 100 * tried(model, x, **options)[0],
            "bits": [
                f"{each.weight_bits}/{each.activation_bits}" for each in client_layers(chosen)
            ],
            "times_the_default's_time": seconds(chosen, x) / seconds(default, x),
        }


def limbs(_: Path) -> Iterator[Row]:
    """One encrypted layer of 768 × 768, against the same with limbs turned off."""
    layer, x = linear(torch.randn(768, 768)), torch.randn(2, 768)
    for weights, inputs in ((8, 12), (12, 14), (14, 16), (16, 16), (24, 32)):
        bits = {"weight_bits": weights, "activation_bits": inputs, "compact": True}
        private = pcmm.convert(layer, **bits)
        (split,), taken = client_layers(private), seconds(private, x)
        counts = [split.weight_limbs.count, split.input_limbs.count]
        row = {"bits": f"{weights}/{inputs}", "limbs": counts, "seconds": taken}
        if weights + inputs <= 32:
            whole = splitting.Split(WHOLE, WHOLE, 0)
            with mock.patch.object(rounding, "cheapest_split", return_value=whole):
                unsplit = pcmm.convert(layer, **bits)
            assert torch.equal(unsplit(x), private(x))
            row["times_faster_than_whole"] = seconds(unsplit, x) / taken
        yield row


def against_unbalanced(name: str, model: Any, inputs: dict[str, Any], run: Any) -> Row:
    row: dict[str, object] = {"model": name}
    additions = []
    for title, balance in {"unbalanced": False, "default": "auto"}.items():
        private = pcmm.convert(model, simulate=True, balance=balance)
        with warnings.catch_warnings(record=True, action="always") as caught:
            row[f"{title}_%"] = 100 * Closeness().add(run(private), run(model)).error
        additions.append(pcmm.summary(private, **inputs).totals.additions)
    warned = any(each.category is pcmm.AccuracyWarning for each in caught)
    return row | {"times_the_additions": additions[1] / additions[0], "warned": warned}


def mnist(data: Path) -> Iterator[Row]:
    x = as_input(load_digits(data / "mnist")[0])
    for name in ("mlp", "cnn"):
        yield against_unbalanced(name, trained(name), {"input": x[:1]}, lambda model: model(x))


def onnx(data: Path) -> Iterator[Row]:
    """On uniform noise, since the models prepare their inputs in many ways."""
    for path in sorted((data / "onnx").rglob("*.onnx")):
        private, random = pcmm.convert(path, simulate=True), np.random.default_rng(0)
        shape = [size if isinstance(size, int) else 1 for size in private.inputs[0].shape]
        x = random.random(shape).astype(private.inputs[0].dtype)
        yield {"model": path.stem, "default_%": 100 * pcmm.summary(private, x).error}


def pretrained_models(_: Path) -> Iterator[Row]:
    for name, make in pretrained.TASKS.items():
        task = make()
        yield against_unbalanced(name, task.model, task.inputs, task.run)


def chosen_bits(_: Path) -> Iterator[Row]:
    """MiniLM on four reviews and ResNet-18 on two views of a photograph; then on other inputs."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder, tokens = pretrained.from_hub("AutoModel", name, pretrained.REVIEWS)
    resnet = pretrained.resnet18()
    flower = torch.tensor(datasets.load_sample_image("flower.jpg")).permute(2, 0, 1)
    photographs = resnet.inputs["x"], F.interpolate(flower[None] / 64 - 1.8, 224, mode="area")
    images = {"x": torch.cat([each for x in photographs for each in (x, x.flip(-1))])}
    for name, model, inputs in (("minilm", encoder, tokens), ("resnet18", resnet.model, images)):
        seen, unseen = ({k: v.chunk(2)[half] for k, v in inputs.items()} for half in (0, 1))
        start = time.process_time()
        options = pcmm.choose_bits(model, **seen, tolerance=0.01)
        taken, private = time.process_time() - start, pcmm.convert(model, simulate=True, **options)
        errors = [100 * Closeness().add(private(**x), model(**x)).error for x in (seen, unseen)]
        spans = [f"{min(bits.values())}-{max(bits.values())}" for bits in options.values()]
        yield {
            "model": name,
            "seconds": taken,
            "bits": spans,
            "seen_%": errors[0],
            "unseen_%": errors[1],
        }


@torch.enable_grad()
def fine_tuned(model: nn.Module, x: Tensor, labels: Tensor, bits: int, epochs: int) -> nn.Module:
    torch.manual_seed(0)
    tunable = pcmm.prepare_qat(model, weight_bits=bits).train()
    optimizer = torch.optim.Adam(tunable.parameters())
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(x)).split(50)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(tunable(x[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return tunable


def qat(data: Path) -> Iterator[Row]:
    """The CNN, fine-tuned on the even ones of MNIST's test digits and judged on the odd ones."""
    images, digits = load_digits(data / "mnist")
    model, x, labels = trained("cnn"), as_input(images), torch.tensor(digits).long()

    def accuracy(private: nn.Module) -> str:
        with warnings.catch_warnings(action="ignore", category=pcmm.AccuracyWarning):
            return f"{(private(x[1::2]).argmax(1) == labels[1::2]).double().mean():.2%}"

    for bits in (8, 4, 3, 2):
        tuned = pcmm.convert(fine_tuned(model, x[::2], labels[::2], bits, 10), simulate=True)
        yield {
            "weight_bits": bits,
            "converted": accuracy(pcmm.convert(model, weight_bits=bits, simulate=True)),
            "fine-tuned": accuracy(tuned),
            "additions": pcmm.summary(tuned, x[:1]).totals.additions,
        }


PARTS = {
    "tables": tables,
    "spectra": spectra,
    "limbs": limbs,
    "mnist": mnist,
    "onnx": onnx,
    "qat": qat,
    "pretrained": pretrained_models,
    "choose": chosen_bits,
}


@torch.no_grad()
def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "--part", action="append", choices=PARTS, help="default: the first three"
    )
    arguments.add_argument("--data", type=Path, help="a folder that has mnist/ and onnx/")
    options = arguments.parse_args()
    parts = options.part or list(PARTS)[:3]
    if options.data is None and {"mnist", "onnx", "qat"}.intersection(parts):
        arguments.error("that part needs --data")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    report(options, {part: list(PARTS[part](options.data)) for part in parts})


if __name__ == "__main__":
    main()
