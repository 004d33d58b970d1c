"""Multiply encrypted samples by a matrix of weights, with no key: each row x becomes W x.

WEIGHTS is a saved plan, or a matrix of outputs × inputs in .npy, CSV or Matrix Market. Integer
weights stay exact unless you give --bits. Others are kept exactly where the results then fit, as
short decimals do, and are otherwise rounded to 12 bits, or to as few as 8 to fit.
"""

import argparse
from pathlib import Path

from ..._io.terminal import ProgressBar, format_bytes
from .. import _options
from .._options import add_csv_options, csv_options
from .._output import check_output, format_shape, print_notes, print_report

SUMMARY = "multiply encrypted samples by a matrix, with no key"
EXAMPLES = """
pcmm apply weights.csv readings.enc -o scores.enc
pcmm apply weights.npy readings.enc --bits 8 -o scores.enc
pcmm apply weights.csv north.enc south.enc --sum files -o scores.enc
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", type=Path, metavar="WEIGHTS", help="a plan or a matrix")
    parser.add_argument(
        "samples",
        type=Path,
        nargs="+",
        metavar="X.enc",
        help="what `pcmm encrypt` wrote; the rows of several files follow one another",
    )
    _options.add_output(parser, "Y.enc", "the result's file")
    parser.add_argument(
        "--sum",
        choices=["files", "rows"],
        help="first add the files together row by row, or add all rows into one",
    )
    parser.add_argument(
        "--bits",
        type=_options.bits,
        metavar="T",
        help="round the weights to T bits, from 2 to 16; fewer are faster to apply and decrypt",
    )
    _options.add_method(parser)
    _options.add_json(parser)
    _options.add_quiet(parser)
    add_csv_options(parser)


def run(options: argparse.Namespace) -> None:
    ProgressBar.hidden = options.quiet
    check_output(options.output, [options.weights, *options.samples], ciphertext=True)

    from .._samples import Samples, in_one_order, merge, named_otherwise, require_summable, sum_rows
    from .._scoring import read_weights, score

    weights = read_weights(options.weights, csv_options(options))
    names = [repr(str(path)) for path in options.samples]
    parts, notes = [*map(Samples.load, options.samples)], list(weights.notes)
    for part, name in zip(parts, names, strict=True):
        weights.require_fit(tuple(part.tensor.shape), name)
    if options.sum:
        require_summable(parts, names)
    elif pair := named_otherwise(parts, names):
        notes.append(f"the columns of {pair[0]} have other names than those of {pair[1]}")
    parts = in_one_order(parts, names, weights.titles, weights.name, notes)
    samples = merge(parts, names, add=options.sum == "files")
    if options.sum == "rows":
        samples = sum_rows(samples)
    with ProgressBar("Applying") as bar:
        scores = score(weights, samples, options.bits, options.method, bar)
        scores.tensor.save(options.output)

    if options.quiet and not options.json:
        return
    print_notes([] if options.quiet else notes)
    size = options.output.stat().st_size
    rounding = f"rounded to {scores.bits} bits, at most {100 * scores.error:.2g}% of a range off"
    print_report(
        options.json,
        {
            "path": str(options.output),
            "bytes": size,
            "shape": scores.tensor.shape,
            "exact": scores.bits is None,
            "bits": scores.bits,
            "error": scores.error,
            "method": scores.method,
            "additions": scores.additions,
            "notes": notes,
        },
        {
            "Wrote": f"{options.output}, {format_bytes(size)}",
            "Shape": format_shape(scores.tensor.shape),
            "Weights": f"{format_shape(weights.shape)}, {rounding if scores.bits else 'exact'}",
            "Additions": f"{scores.additions:,} for each sample, by {scores.method}",
        },
    )
