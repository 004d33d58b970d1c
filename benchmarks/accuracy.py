"""How close the default bits come to float, and what limbs, `choose_bits` and fine-tuning give.

Needs scikit-learn and skl2onnx; "onnx" and "qat" need --data, and "choose" transformers and timm.
"""

import time
import timeit
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from sklearn import datasets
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
from .hard_models import ESTIMATORS, FEATURES, fitted_outcome, network_outcome
from .harness import Row, parser, report


def seconds(private: nn.Module, x: Tensor) -> float:
    """Of the processor, for the quickest of several calls: the first ones build tables."""
    return min(timeit.repeat(lambda: private(x), timer=time.process_time, number=1, repeat=5))


def fitted(_: Path) -> Iterator[Row]:
    """The worst of 33 tables for each kind of model, beside onnxruntime's worst in float32."""
    for estimator in ESTIMATORS:
        outcomes = [
            fitted_outcome(estimator, kind, seed) for kind in FEATURES for seed in range(11)
        ]
        answered = [each for each in outcomes if each.error is not None]
        yield {
            "model": estimator,
            "refused": len(outcomes) - len(answered),
            "error_%": 100 * max(each.error for each in answered),
            "onnxruntime's_%": 100 * max(each.floor for each in answered),
            "labels_%": f"{100 * min(each.equal_labels for each in answered):.1f}",
            "its_labels_%": f"{100 * min(each.floor_labels for each in answered):.1f}",
        }


def networks(_: Path) -> Iterator[Row]:
    outcomes = [network_outcome(seed).error for seed in range(300)]
    errors = [error for error in outcomes if error is not None]
    yield {
        "networks": len(outcomes),
        "refused": len(outcomes) - len(errors),
        "median_%": 100 * np.median(errors),
        "worst_%": 100 * max(errors),
    }


def limbs(_: Path) -> Iterator[Row]:
    """One encrypted layer of 768 × 768, against the same with limbs turned off."""
    layer, x = nn.Linear(768, 768), torch.randn(2, 768)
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


def onnx(data: Path) -> Iterator[Row]:
    """On uniform noise, since the models prepare their inputs in many ways."""
    for path in sorted((data / "onnx").rglob("*.onnx")):
        private, random = pcmm.convert(path, simulate=True), np.random.default_rng(0)
        shape = [size if isinstance(size, int) else 1 for size in private.inputs[0].shape]
        x = random.random(shape).astype(private.inputs[0].dtype)
        yield {"model": path.stem, "default_%": 100 * pcmm.summary(private, x).error}


def chosen_bits(_: Path) -> Iterator[Row]:
    """MiniLM on four reviews and ResNet-18 on two views of a photograph; then on other inputs."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder, tokens = pretrained.from_hub("AutoModel", name, pretrained.REVIEWS)
    resnet = pretrained.resnet(18)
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
    "fitted": fitted,
    "networks": networks,
    "limbs": limbs,
    "onnx": onnx,
    "qat": qat,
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
    if options.data is None and {"onnx", "qat"}.intersection(parts):
        arguments.error("that part needs --data")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    report(options, {part: list(PARTS[part](options.data)) for part in parts})


if __name__ == "__main__":
    main()
