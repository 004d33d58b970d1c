"""Classifies digits with a private network, and reports the accuracy, the time and the bytes."""

import time
from typing import Any

import numpy as np

from ..._display.progress import ProgressBar
from ..._plan.geometry import Array
from ..bench.meter import MeteredLink
from .networks import Private, float_digits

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
