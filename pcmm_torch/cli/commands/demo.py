"""Classify handwritten digits with every linear layer encrypted, and show what it costs.

Client and server both run in this process and exchange real bytes. No network is used.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._terminal import format_bytes, format_seconds
from .. import _arguments

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

SUMMARY = "classify encrypted MNIST digits"
EXAMPLES = """
pcmm demo
pcmm demo --model mlp --bits 4 --count 200
pcmm demo --data ~/mnist --count 10000 --json
"""

_DEFAULT_COUNT = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", choices=["mlp", "cnn"], default="cnn", help="the network (default: cnn)"
    )
    parser.add_argument(
        "--bits",
        type=_arguments.bits,
        default=8,
        metavar="T",
        help="bits to a weight, from 2 to 16 (default: 8)",
    )
    parser.add_argument(
        "--count",
        type=_arguments.whole_number(1),
        metavar="N",
        help=f"how many digits to classify (default: {_DEFAULT_COUNT})",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="a folder of MNIST's idx files, gzipped or not (default: 200 digits built in)",
    )
    _arguments.add_method(parser)
    _arguments.add_json(parser)


def run(options: argparse.Namespace) -> None:
    images, labels = _digits(options.data, options.count)  # first, so that a mistake shows at once

    import torch

    from ..._backend import current_backend
    from ..._convert import convert
    from ..._mnist.networks import trained
    from ..._mnist.picture import side_by_side
    from ..._mnist.trial import Trial

    model = trained(options.model)
    trial = Trial(convert(model, weight_bits=options.bits, method=options.method))

    request, digit = trial.first_look(images[0])  # which also builds the key's tables
    if not options.json:
        print(side_by_side(images[0], request, encoding=sys.stdout.encoding))
        print(f"\nThe client decrypts the answer: {digit}. The label is {labels[0]}.\n", flush=True)
    results = {
        "model": options.model,
        "bits": options.bits,
        "method": options.method,
        **trial.run(images, labels, model),
        "backend": current_backend(),
        "threads": torch.get_num_threads(),
    }
    print(json.dumps(results) if options.json else _describe(results))


def _digits(folder: Path | None, count: int | None) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    from ..._mnist import DATA
    from ..._mnist.idx import load_digits

    images, labels = load_digits(DATA if folder is None else folder.expanduser())
    if count is not None and count > len(images):
        source = "the built-in sample" if folder is None else folder
        remedy = ", or give --data a folder with MNIST's files" if folder is None else ""
        raise ValueError(
            f"--count is {count}, but {source} has only {len(images)} digits. Lower it{remedy}."
        )
    return images[: count or _DEFAULT_COUNT], labels[: count or _DEFAULT_COUNT]


def _describe(results: dict[str, Any]) -> str:
    def counted(key: str) -> str:
        return f"{results[key]:,} {key.removesuffix('s') if results[key] == 1 else key}"

    phases = ", ".join(
        f"{phase} {format_seconds(results[f'{phase}_seconds_per_image'])}"
        for phase in ("encrypt", "evaluate", "decrypt")
    )
    up, down = (format_bytes(results[f"bytes_{way}_per_image"]) for way in ("up", "down"))
    lines = {
        "Model": f"{results['model']}, {results['bits']}-bit weights, method {results['method']}",
        "Digits": f"{counted('images')}, sent {results['batch']} at a time",
        "Accuracy": f"{results['accuracy']:.2%} encrypted, {results['float_accuracy']:.2%} float",
        "Time per image": f"{format_seconds(results['seconds_per_image'])}: {phases}",
        "Bytes per image": f"{up} up, {down} down, in {counted('rounds')}",
        "Backend": f"{results['backend']}, {counted('threads')}",
    }
    return "\n".join(f"{name:17}{value}" for name, value in lines.items())
