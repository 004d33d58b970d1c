"""Encrypt a table of numbers (CSV, .npy or .npz) with a public key. Each row is a sample.

Values are rounded to a step. That is the power of ten that keeps five digits of --max-abs, such as
0.001 for 50, but no more than 1, so that whole numbers stay whole. For counts, --step 1 leaves the
most room for results. The shape, the steps and --max-abs are public, so take --max-abs from what
the data means, and not from the data.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..._io.terminal import ProgressBar, format_bytes
from .. import _options
from .._options import add_csv_options, csv_options
from .._output import check_output, format_shape, print_notes, print_report
from .._secrets import load_public_key

SUMMARY = "encrypt a table of numbers with a public key"
NEEDS = (".._data.sources", ".._elgamal.keys")
EXAMPLES = """
pcmm encrypt counts.npy --key owner.pub.pem --max-abs 1000 --step 1 -o counts.enc
pcmm encrypt readings.csv --key owner.pub.pem --max-abs 60,100,1100 -o readings.enc
echo 21.5,40 | pcmm encrypt - --key owner.pub.pem --max-abs 100 -o now.enc --quiet
pcmm encrypt log.csv --columns price --key owner.pub.pem --max-abs 1e6 --step 0.01 -o prices.enc
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        type=Path,
        metavar="DATA",
        help="a table, a .npy or .npz file, or - for standard input",
    )
    parser.add_argument(
        "--key", type=Path, required=True, metavar="KEY.pub.pem", help="the public key"
    )
    parser.add_argument(
        "--max-abs",
        type=_options.positive_numbers,
        required=True,
        metavar="V[,V...]",
        help="the largest magnitude that a value may have: one for all, or one for each column",
    )
    _options.add_output(parser, "X.enc", "the ciphertext's file")
    parser.add_argument(
        "--step",
        type=_options.positive_numbers,
        metavar="S[,S...]",
        help="round values to multiples of S; give 1 for integers (default: from --max-abs)",
    )
    parser.add_argument(
        "--clip", action="store_true", help="clamp values past --max-abs, instead of refusing them"
    )
    _options.add_json(parser)
    _options.add_quiet(parser)
    add_csv_options(parser)


def run(options: argparse.Namespace) -> None:
    from ..._data.sources import read_input, read_numbers

    ProgressBar.hidden = options.quiet
    check_output(options.output, [options.data], ciphertext=True)
    source = read_numbers(read_input(options.data), options.data, csv_options(options))
    key = load_public_key(options.key)

    from ..._data.sources import titles_of
    from .._samples import encrypt_samples, round_samples

    rounded = round_samples(source, options.max_abs, options.step, key, clip=options.clip)
    with ProgressBar("Encrypting") as bar:
        samples = encrypt_samples(rounded, key, bar)
        samples._replace(titles=titles_of(source)).save(options.output)

    if options.quiet and not options.json:
        return
    notes = source.notes + rounded.notes
    print_notes([] if options.quiet else notes)
    steps = None if rounded.steps is None else rounded.steps.tolist()
    size = options.output.stat().st_size
    print_report(
        options.json,
        {
            "path": str(options.output),
            "bytes": size,
            "shape": source.values.shape,
            "steps": steps,
            "clipped": rounded.clipped,
            "fingerprint": key.fingerprint,
            "notes": notes,
        },
        {
            "Wrote": f"{options.output}, {format_bytes(size)}, for the key {key.fingerprint}",
            "Shape": format_shape(source.values.shape),
            "Values": _describe_steps(steps),
        },
    )


def _describe_steps(steps: Sequence[float] | None) -> str:
    if steps is None:
        return "integers"
    if len(set(steps)) == 1:
        return f"in steps of {steps[0]:g}"
    if len(steps) > 8:
        return f"in steps of {min(steps):g} to {max(steps):g}"
    return f"in steps of {', '.join(f'{step:g}' for step in steps)}"
