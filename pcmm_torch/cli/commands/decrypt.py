"""Decrypt a ciphertext with the secret key, and print it as CSV with a row for each sample."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._errors import KeyMismatchError
from ..._io.terminal import ProgressBar
from .. import _options
from .._output import check_output, format_shape, print_report
from .._secrets import add_password_file, load_secret_key

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..._tensor.keys import BaseSecretKey
    from ..._tensor.tensor import EncryptedTensor

SUMMARY = "decrypt a ciphertext with the secret key"
EXAMPLES = """
pcmm decrypt scores.enc --key owner.pem
pcmm decrypt scores.enc --key owner.pem -o scores.npy
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ciphertext", type=Path, metavar="Y.enc", help="the file to decrypt")
    parser.add_argument("--key", type=Path, required=True, metavar="KEY.pem", help="the secret key")
    _options.add_results_file(parser, "OUT")
    add_password_file(parser, "of the key (default: ask at the terminal)")
    _options.add_json(parser)


def run(options: argparse.Namespace) -> None:
    if options.output:
        inputs = [options.ciphertext, options.password_file]
        check_output(options.output, filter(None, inputs))
    key = load_secret_key(options.key, options.password_file)

    from .._results import print_csv, to_json, write_results
    from .._samples import Samples

    x = Samples.load(options.ciphertext).tensor
    if x.public_key != key.public_key:
        raise KeyMismatchError(
            f"{str(options.ciphertext)!r} was encrypted for the key {x.public_key.fingerprint}, "
            f"but {str(options.key)!r} is the key {key.public_key.fingerprint}. `pcmm inspect` "
            "shows a key's fingerprint."
        )
    values = _decrypt(key, x)
    facts = {"shape": values.shape, "dtype": x._dtype}
    if options.output:
        write_results(options.output, {"values": values}, vector_is_row=True)
        lines = {"Wrote": options.output, "Shape": format_shape(values.shape)}
        print_report(options.json, {"path": str(options.output), **facts}, lines)
    elif options.json:
        print(json.dumps({**facts, "values": to_json(values)}))
    else:
        print_csv({"values": values}, vector_is_row=True)


def _decrypt(key: BaseSecretKey, x: EncryptedTensor) -> NDArray[Any]:
    """`key.decrypt`, a part at a time so as to show progress."""
    import numpy as np

    from ..._elgamal.points import check_search
    from ..._plan.scheme import is_elgamal
    from ..._tensor.scales import from_fixed_point
    from .._samples import chunk_size

    count, size = x.numel(), chunk_size(x.public_key)
    if is_elgamal(x._scheme.name):
        check_search(count, x.bound)
        size //= max(x.bound >> 32, 1)
    parts = []
    with ProgressBar("Decrypting", count) as bar:
        for start in range(0, max(count, 1), size):
            parts.append(key._decrypt(x._cipher[start : start + size], x.bound))
            bar.advance(len(parts[-1]))
    return np.asarray(from_fixed_point(np.concatenate(parts).reshape(x.shape), x._scale, x._dtype))
