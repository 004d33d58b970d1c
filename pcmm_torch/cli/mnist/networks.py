"""Two small MNIST classifiers on numpy, and a trial of one for its accuracy, time and bytes.

Both take (batch, 1, 28, 28) pixels between 0 and 1.
"""

import functools
import json
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from safetensors.numpy import load_file

from ..._bundle.manifest import Manifest
from ..._bundle.torch_half import TorchHalf, write_torch_half
from ..._client.layers import Layer
from ..._client.links import Link
from ..._errors import AccuracyWarning
from ..._io.terminal import ProgressBar
from ..._model.draft import Draft, DraftLayer, RoundedModel
from ..._model.rounding import Options, round_layers
from ..._model.writing import write
from ..._plan.geometry import Array, ConvGeometry, Geometry, LinearGeometry
from ..._plan.kernel import float_product
from ..._plan.quantize import Limbs
from ..bench.elgamal import MeteredLink
from . import DATA

_ACTIVATION_BITS = 12


def _conv(inputs: int, outputs: int) -> ConvGeometry:
    """Strides in place of pooling, since every output of a layer has to be decrypted."""
    return ConvGeometry(inputs, outputs, (5, 5), (2, 2), ((0, 0), (0, 0)), (1, 1))


# Each step is a layer's geometry, or the name of a torch module that has no weights.
ARCHITECTURES: dict[str, dict[str, Geometry | str]] = {
    "mlp": {
        "flatten": "Flatten",
        "hidden": LinearGeometry(784, 128),
        "relu": "ReLU",
        "scores": LinearGeometry(128, 10),
    },
    "cnn": {
        "conv1": _conv(1, 8),
        "relu1": "ReLU",
        "conv2": _conv(8, 16),
        "relu2": "ReLU",
        "flatten": "Flatten",
        "scores": LinearGeometry(256, 10),
    },
}
_PLAIN_STEPS: dict[str, Callable[[Array], Array]] = {
    "Flatten": lambda x: x.reshape(len(x), -1),
    "ReLU": lambda x: np.maximum(x, 0),
}


def _geometries(name: str) -> dict[str, Geometry]:
    return {key: step for key, step in ARCHITECTURES[name].items() if not isinstance(step, str)}


def architecture_of(manifest: Manifest) -> str | None:
    """The name of the network that has the bundle's layers, whatever their bits."""

    def fits(own: Geometry, served: Geometry) -> bool:
        count = served.output_features // own.output_features
        return count > 0 and Limbs(count).widened(own) == served

    for name in ARCHITECTURES if manifest.source == "pytorch" else ():
        own = _geometries(name)
        if own.keys() == manifest.layers.keys() and all(
            fits(own[key], layer.geometry) for key, layer in manifest.layers.items()
        ):
            return name
    return None


def _classify(name: str, images: Array, layer: Callable[[str, Array], Array]) -> Array:
    x = images[:, None] / np.float32(255)
    for key, step in ARCHITECTURES[name].items():
        x = _PLAIN_STEPS[step](x) if isinstance(step, str) else layer(key, x)
    digits: Array = x.argmax(1)
    return digits


@functools.cache
def _trained(name: str) -> dict[str, Array]:
    return load_file(DATA / f"{name}.safetensors")


def float_digits(name: str, images: Array) -> Array:
    """What the network `name` reads in (count, 28, 28) bytes, with nothing rounded."""
    tensors, geometries = _trained(name), _geometries(name)

    def layer(key: str, x: Array) -> Array:
        bias = tensors[f"{key}.bias"].reshape(geometries[key].channel_shape)
        return float_product(geometries[key], x, tensors[f"{key}.weight"]) + bias

    return _classify(name, images, layer)


class Private(NamedTuple):
    """A network whose layers are encrypted."""

    name: str
    layers: Mapping[str, Layer]
    biases: Mapping[str, Array]

    @classmethod
    def rounded(cls, name: str, link: Link, bits: int, method: str) -> Self:
        """With the shipped weights behind `link`."""
        tensors = _trained(name)
        layers = [
            DraftLayer((key,), geometry, tensors[f"{key}.weight"], tie=key)
            for key, geometry in _geometries(name).items()
        ]
        biases = {f"{layer.name}.bias": tensors[f"{layer.name}.bias"] for layer in layers}
        draft = Draft(layers, [], lambda rounded: cls._of(name, rounded, biases))
        options = Options(bits, _ACTIVATION_BITS, method=method)
        return draft.bind(round_layers(draft, options, link))

    @classmethod
    def loaded(cls, name: str, manifest: Manifest, client_half: bytes, link: Link) -> Self:
        half = TorchHalf(client_half)
        layers = Layer.all_of(manifest, half.layer_arrays(manifest.layers), link)
        shapes = {f"{layer.name}.bias": layer.scale.shape for layer in layers}
        return cls._of(name, layers, {k: half.array(k, np.float32, s) for k, s in shapes.items()})

    @classmethod
    def _of(cls, name: str, layers: Sequence[Layer], biases: Mapping[str, Array]) -> Self:
        return cls(name, {layer.name: layer for layer in layers}, biases)

    def digits(self, images: Array) -> Array:
        def layer(key: str, x: Array) -> Array:
            return self.layers[key](x, self.biases[f"{key}.bias"], np.float32)

        # The demo measures its accuracy against the labels, which says more than the warning.
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
            return _classify(self.name, images, layer)

    def export(self, folder: Path) -> None:
        """The bundle of the torch module, with the description that `export` gave of that."""
        description = json.loads((DATA / f"{self.name}.json").read_bytes())
        write_client = functools.partial(write_torch_half, description, self.biases)
        model = RoundedModel("pytorch", list(self.layers.values()), {}, None, {}, write_client)
        write(model, folder, overwrite=False, commit=True)


BATCH = 50  # enough to repay the set-up of compact ciphertexts at once


def run_trial(private: Private, link: MeteredLink, images: Array, labels: Array) -> dict[str, Any]:
    """Accuracy beside the float network's, and the cost of an image in a batch, after set-up."""
    link.reset()
    count, digits, start = len(images), [], time.perf_counter() - link.seconds["set_up"]
    with ProgressBar("Classifying", count, unit="images") as bar:
        for first in range(0, count, BATCH):
            digits.append(private.digits(images[first : first + BATCH]))
            bar.advance(len(digits[-1]))
    seconds, phases = time.perf_counter() - link.seconds["set_up"] - start, link.seconds
    return {
        "images": count,
        "accuracy": float(np.mean(np.concatenate(digits) == labels)),
        "float_accuracy": float(np.mean(float_digits(private.name, images) == labels)),
        "seconds_per_image": seconds / count,
        "encrypt_seconds_per_image": phases["encrypt"] / count,
        "evaluate_seconds_per_image": (phases["receive"] + phases["multiply"]) / count,
        "decrypt_seconds_per_image": phases["decrypt"] / count,
        "bytes_up_per_image": round(link.bytes["up"] / count),
        "bytes_down_per_image": round(link.bytes["down"] / count),
        "compact_layers": len(link.compact.keys) if link.compact else 0,
        "set_up_seconds": phases["set_up"],
        "set_up_bytes": link.bytes["set_up"],
        "rounds": len(private.layers),
        "batch": min(BATCH, count),
    }
