"""Classifies digits with a private model, and meters the time and the bytes that it takes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ..._client.link import Evaluate
from ..._convert.surgery import client_layers
from ..._display.progress import ProgressBar
from ..._tensor.tensor import EncryptedTensor
from ..bench.timing import Stopwatch
from .networks import as_input

BATCH = 10

Server = Callable[[str, bytes], bytes]
"""From a layer's name and the bytes of a request to the bytes of the reply."""

Split = Callable[[Evaluate, str, EncryptedTensor], EncryptedTensor]
"""Calls an evaluator on as many pieces of a tensor as a server's limits ask for."""


def in_process(evaluator: Evaluate) -> Server:
    """All that a server does: check the points, multiply, re-randomise, and write the reply."""
    return lambda name, request: evaluator(name, EncryptedTensor.from_bytes(request)).to_bytes()


class Trial:
    """Takes over the link of `private`, so that all it sends and receives goes through bytes.

    They go to `server`, or else to the model's own evaluator.
    """

    def __init__(
        self, private: nn.Module, *, server: Server | None = None, split: Split | None = None
    ) -> None:
        layers = client_layers(private)
        self._private, self._link, self._rounds = private, layers[0].link, len(layers)
        self._server = server or in_process(self._link.evaluator)
        self._link.evaluator = partial(split, self._exchange) if split else self._exchange
        self._reset()

    def _reset(self) -> None:
        self._link.timer = self._watch = Stopwatch()
        self._first_request = b""
        self._bytes_up = self._bytes_down = 0

    def _exchange(self, name: str, values: EncryptedTensor) -> EncryptedTensor:
        with self._watch("encrypt"):
            request = values.to_bytes()
        reply = self._server(name, request)
        self._first_request = self._first_request or request
        self._bytes_up += len(request)
        self._bytes_down += len(reply)
        with self._watch("decrypt"):
            return EncryptedTensor.from_bytes(reply)

    def first_look(self, image: NDArray[np.uint8]) -> tuple[bytes, int]:
        """The first request that the server gets for `image`, and the digit that comes out."""
        self._reset()
        digit = int(_classify(self._private, image[None]))
        return self._first_request, digit

    def run(
        self, images: NDArray[np.uint8], labels: NDArray[np.uint8], float_model: nn.Module
    ) -> dict[str, Any]:
        """Accuracy beside `float_model`'s, and the cost of one image when sent in batches."""
        self._reset()
        count = len(images)
        batches = [images[start : start + BATCH] for start in range(0, count, BATCH)]
        digits = []
        start = time.perf_counter()
        with ProgressBar("Classifying", count, unit="images") as bar:
            for batch in batches:
                digits.append(_classify(self._private, batch))
                bar.advance(len(batch))
        seconds = time.perf_counter() - start
        float_digits = [_classify(float_model, batch) for batch in batches]
        return {
            "images": count,
            "accuracy": float(np.mean(torch.cat(digits).numpy() == labels)),
            "float_accuracy": float(np.mean(torch.cat(float_digits).numpy() == labels)),
            "seconds_per_image": seconds / count,
            **{f"{phase}_seconds_per_image": s / count for phase, s in self._watch.seconds.items()},
            "bytes_up_per_image": round(self._bytes_up / count),
            "bytes_down_per_image": round(self._bytes_down / count),
            "rounds": self._rounds,
            "batch": min(BATCH, count),
        }


def _classify(model: nn.Module, images: NDArray[np.uint8]) -> torch.Tensor:
    with torch.no_grad():
        scores: torch.Tensor = model(as_input(images))
    return scores.argmax(1)
