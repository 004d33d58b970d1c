"""Run a bundle made from ONNX on tables, arrays or images, with its layers encrypted.

BUNDLE is a folder, or the URL of `pcmm serve`. Each run makes a fresh key. In a table (CSV, Excel
or Parquet) each row is a sample, and the columns are found by name if the model has names for them.
A .npy file may hold one sample or a batch. For a model with several inputs that are no columns,
give a file for each, in order or as NAME=FILE, or an .npz with their names. The input `-` is
standard input, and each line of a pipe is answered as it comes.

If rounding would make a row's result wrong, that row gets NaN and is named on standard error. The
other rows are still written, and the exit status is 1.
"""

from __future__ import annotations

import argparse
import collections
import json
import stat
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._errors import AccuracyError
from ..._io.terminal import ProgressBar, escape
from .. import _options
from .._options import add_csv_options, add_pixel_options, column_list
from .._output import check_output, format_lines, format_runs, format_shape, print_notes
from .._secrets import add_server_options, server_keywords

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .._inputs import InputFile, Inputs, Signature

SUMMARY = "run a bundle, or a server's model, on encrypted inputs"
NEEDS = ("._inputs", "._results", ".._onnx.run.client")
EXAMPLES = """
pcmm infer churn.pcmm customers.csv --keep id -o predictions.csv
tail -f readings.csv | pcmm infer net.pcmm - --quiet
pcmm infer net.pcmm photographs/ --top 3
pcmm infer net.pcmm batch.npy -o scores.npy --simulate
pcmm infer net.pcmm one.png two.png --resize --mean 0.1307 --std 0.3081
pcmm infer net.pcmm ids=ids.npy mask=mask.npy -o outputs.npz
pcmm infer "https://edge.example:8000/models/net#$DIGEST" batch.npy --token-file token.txt
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a bundle's folder, or a server's URL")
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="a file, NAME=FILE, a folder of images, or -"
    )
    _options.add_results_file(parser, "OUT.npy")
    parser.add_argument(
        "--keep",
        action="extend",
        type=column_list,
        default=[],
        metavar="COLUMN",
        help="copy a table's column, such as an ID, to the result; may be repeated",
    )
    parser.add_argument(
        "--top",
        type=_options.whole_number(1),
        metavar="K",
        help="give only the K best classes of each sample, with their scores",
    )
    parser.add_argument(
        "--simulate",
        action="store_true",
        help="do the same arithmetic with no encryption: the same result, much sooner",
    )
    parser.add_argument(
        "--digest",
        metavar="HEX",
        help="refuse any bundle but the one with this hash, which `pcmm export` printed",
    )
    _options.add_compact(parser)
    _options.add_curve(parser)
    parser.add_argument(
        "--verify",
        action=argparse.BooleanOptionalAction,
        default="auto",
        help="check every result, which is the default; --no-verify also takes a bundle that has "
        "no hashes to check against",
    )
    parser.add_argument(
        "--reveal-path",
        action="store_true",
        help="run a model whose requests depend on the values of its input, which the server "
        "then sees",
    )
    _options.add_json(parser)
    _options.add_quiet(parser)

    server = add_server_options(parser)
    cache = server.add_mutually_exclusive_group()
    cache.add_argument(
        "--cache",
        type=Path,
        default=True,
        metavar="DIR",
        help="keep what is fetched here (default: PCMM_CACHE, or the user's cache folder)",
    )
    cache.add_argument(
        "--no-cache", action="store_false", dest="cache", help="fetch all anew, and keep nothing"
    )
    add_pixel_options(parser, "These override what the bundle records.")
    add_csv_options(parser)


class _Results(NamedTuple):
    """`drowned` lists the samples, from 0, whose results are wrong for the reason in `error`."""

    outputs: dict[str, NDArray[Any]]
    drowned: list[int]
    error: AccuracyError | None


def run(options: argparse.Namespace) -> int:
    from .._inputs import Inputs, Signature, input_files
    from .._results import files_for

    ProgressBar.hidden = options.quiet
    files, output = input_files(options.inputs), options.output
    sources = [*(file.path for file in files), *filter(None, [options.token_file, options.ca_file])]
    if output:
        check_output(output, sources)
        if (options.keep or options.top) and output.suffix.lower() == ".npy":
            raise ValueError("--keep and --top make a table, but .npy holds one array. Write CSV.")
    model = _load(options)
    for port in (*model.inputs, *model.outputs):
        if port.dtype is None:
            raise ValueError(
                f"the model's {port.name[:80]!r} is not a tensor, so no file can hold it. Run the "
                "bundle from Python, with pcmm_torch.Client."
            )
    paths = files_for(output, len(model.outputs)) if output else []
    for path in paths[1:]:
        check_output(path, sources)
    signature = Signature(model.inputs, model._graph.columns, model._graph.metadata)
    if len(files) == 1 and _is_pipe(files[0].path) and not (output or options.json):
        if signature.takes_rows():
            return _answer_lines(model, files[0], signature, options)
        _note(
            options, ["waiting for the end of the input, as a line may not be a sample by itself"]
        )
    inputs = Inputs(files, signature, options)
    results = _run_calls(model, inputs, signature)
    _report(results, inputs, signature, paths, options)
    _note(options, inputs.notes)
    _name_drowned(results)
    return 1 if results.drowned else 0


def _name_drowned(results: _Results, done: int = 0) -> None:
    if results.drowned:
        rows = format_runs([done + 1 + sample for sample in results.drowned])
        noun = "row" if len(results.drowned) == 1 else "rows"
        print(f"pcmm: no result for {noun} {rows}, as {escape(results.error)}", file=sys.stderr)


def _note(options: argparse.Namespace, notes: list[str]) -> None:
    if not options.quiet:
        print_notes(notes)


def _is_pipe(path: Path) -> bool:
    """Whether more may be written to it later. A file behind `-` is all there."""
    from ..._data.sources import STDIN

    if path == STDIN:
        return not sys.stdin.buffer.seekable()
    return not stat.S_ISREG(path.stat().st_mode)


def _answer_lines(
    model: Any, file: InputFile, signature: Signature, options: argparse.Namespace
) -> int:
    from .._inputs import arriving
    from .._results import by_sample, present, print_csv, without

    done = status = 0
    said = collections.deque[str](maxlen=100)  # each part repeats the notes on the layout
    for inputs in arriving(file, signature, options):
        results, count = _run_calls(model, inputs, signature, done), inputs.count
        outputs = {name: by_sample(name, array, count) for name, array in results.outputs.items()}
        kept = dict(zip(options.keep, inputs.kept(), strict=True))
        arrays, classes = present(outputs, count, signature.metadata, kept, options.top, True)
        if results.drowned:
            arrays, status = without(arrays, results.drowned, count, len(kept)), 1
        print_csv(arrays, vector_is_row=False, classes=classes, header=not done)
        sys.stdout.flush()
        _note(options, [note for note in inputs.notes if note not in said])
        _name_drowned(results, done)
        said += inputs.notes
        done += count
    return status


def _report(
    results: _Results,
    inputs: Inputs,
    signature: Signature,
    paths: list[Path],
    options: argparse.Namespace,
) -> None:
    from .._results import is_csv, present, print_csv, to_json, without, write_results

    outputs, output, count = results.outputs, options.output, inputs.count
    kept = dict(zip(options.keep, inputs.kept(), strict=True))
    if options.top and inputs.several_files:
        kept = {"file": inputs.paths(), **kept}
    as_csv = is_csv(output) and bool(output or not options.json)
    arrays, classes = present(outputs, count, signature.metadata, kept, options.top, as_csv)
    # A vector from a model with no batch axis is one sample, and so one row.
    one_row = inputs.samples == [None] and arrays is outputs

    facts: dict[str, Any] = {"samples": count, "simulated": options.simulate, "notes": inputs.notes}
    if results.drowned:
        arrays = without(arrays, results.drowned, count, len(kept))
        facts["failed_rows"] = [sample + 1 for sample in results.drowned]
    described = [
        {"name": name, "shape": array.shape}
        | ({"classes": classes[name]} if name in classes else {})
        for name, array in arrays.items()
    ]
    if output:
        write_results(output, arrays, vector_is_row=one_row, classes=classes)
        homes = paths * (len(arrays) // len(paths))
        written = [
            {**entry, "path": str(path)} for entry, path in zip(described, homes, strict=True)
        ]
        lines = [
            ("Wrote", f"{path}: {name[:80]}, of shape {format_shape(array.shape)}")
            for (name, array), path in zip(arrays.items(), homes, strict=True)
        ]
        if options.json:
            print(json.dumps(facts | {"outputs": written}))
        elif not options.quiet:
            print(format_lines(lines))
    elif options.json:
        pairs = zip(described, arrays.values(), strict=True)
        listed = [{**entry, "values": to_json(array)} for entry, array in pairs]
        print(json.dumps(facts | {"outputs": listed}))
    else:
        print_csv(arrays, vector_is_row=one_row, classes=classes)


def _load(options: argparse.Namespace) -> Any:
    from ..._bundle.folder import read_manifest
    from ..._client.opening import is_url
    from ..._onnx.run.client import Client

    names = ("simulate", "digest", "compact", "verify", "cache", "reveal_path")
    keywords = {name: getattr(options, name) for name in names}
    keywords |= server_keywords(options.bundle, options) | _options.curve_option(options)
    if is_url(options.bundle):
        if options.simulate:
            raise ValueError("--simulate needs the weights at hand. Give a folder, not a URL.")
    elif read_manifest(options.bundle).source != "onnx":
        raise ValueError(
            f"{options.bundle!r} was made from PyTorch and holds no code, so it runs only from "
            "Python, with pcmm_torch.load(path, model=...). Export from ONNX to run it here."
        )
    return Client(options.bundle, **keywords)


def _run_calls(model: Any, inputs: Inputs, signature: Signature, done: int = 0) -> _Results:
    """`done` counts the samples before these."""
    from ..._client.quota import rows_ahead
    from .._feeds import join_outputs, refuse_unfilled

    results, count = [], len(inputs.samples)
    start, drowned, first_error = 0, list[int](), None
    with ProgressBar("Running", count, unit="calls") as bar:
        for call in inputs:
            rows = call.samples or 1
            try:
                with rows_ahead(this_call=rows, later=inputs.count - start - rows):
                    result = model(*call.inputs)
            except AccuracyError as error:  # raised once the pass is over, so nothing is sent anew
                result, first_error = error.outputs, first_error or error
                drowned += [start + row for row in _drowned_rows(error, rows, signature)]
            arrays = result if isinstance(result, tuple) else [result]
            refuse_unfilled(call, arrays, done + start)
            start += rows
            results.append([a.astype(str) if a.dtype == object else a for a in arrays])
            if count > 1:  # a lone call has the bar of its forward pass
                bar.advance()
    outputs = {
        port.name: join_outputs(port.name, parts, inputs.samples)
        for port, parts in zip(model.outputs, zip(*results, strict=True), strict=True)
    }
    return _Results(outputs, drowned, first_error)


def _drowned_rows(error: AccuracyError, rows: int, signature: Signature) -> list[int]:
    """All of a call's, unless a layer's rows are the samples and none affects another."""
    if signature.metadata.by_row and error.rows is not None and len(error.rows) == rows:
        return [row for row in range(rows) if error.rows[row]]
    return list(range(rows))
