"""Run a bundle made from ONNX on tables, arrays or images, with its layers encrypted.

BUNDLE is a folder, or the URL of `pcmm serve`. Each run makes a fresh key. In a table (CSV, Excel
or Parquet) each row is a sample, and the columns are found by name if the model has names for them.
A .npy file may hold one sample or a batch. For a model with several inputs that are no columns,
give a file for each, in order or as NAME=FILE, or an .npz with their names.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._io.terminal import ProgressBar
from .. import _options
from .._options import add_csv_options, add_pixel_options, column_list
from .._output import check_output, format_lines, format_shape, print_notes
from .._secrets import add_token_file, read_token

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .._inputs import Inputs

SUMMARY = "run a bundle, or a server's model, on encrypted inputs"
EXAMPLES = """
pcmm infer churn.pcmm customers.csv --keep id -o predictions.csv
pcmm infer net.pcmm photographs/ --top 3
pcmm infer net.pcmm batch.npy -o scores.npy --simulate
pcmm infer net.pcmm one.png two.png --resize --mean 0.1307 --std 0.3081
pcmm infer net.pcmm ids=ids.npy mask=mask.npy -o outputs.npz
pcmm infer https://edge.example:8000 batch.npy --token-file token.txt --digest "$DIGEST"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a bundle's folder, or a server's URL")
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="a file, NAME=FILE, or a folder of images"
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
        "--digest", metavar="HEX", help="refuse any bundle but this one (see `pcmm inspect`)"
    )
    _options.add_compact(parser)
    parser.add_argument(
        "--verify",
        action="store_true",
        help="accept only the exact results of the weights that the bundle commits to; it needs "
        "`pcmm export --commit`, and with a URL, --digest",
    )
    _options.add_json(parser)

    server = parser.add_argument_group("with a URL")
    add_token_file(server)
    server.add_argument("--ca-file", type=Path, metavar="FILE", help="the certificates to trust")
    server.add_argument(
        "--timeout",
        type=_options.positive_number,
        default=60,
        metavar="SECONDS",
        help="how long to wait for a reply (default: 60)",
    )
    add_pixel_options(parser, "These override what the bundle records.")
    add_csv_options(parser)


def run(options: argparse.Namespace) -> None:
    from .._inputs import Inputs, input_files
    from .._results import files_for, is_csv, present, print_csv, to_json, write_results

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
    inputs = Inputs(files, model._graph, options)
    # A vector from a model with no batch axis is one sample, and so one row.
    outputs, one_row = _run_calls(model, inputs), inputs.samples == [None]
    kept = dict(zip(options.keep, inputs.kept(), strict=True))
    if options.top and inputs.several_files:
        kept = {"file": inputs.paths(), **kept}
    count = sum(samples or 1 for samples in inputs.samples)
    as_csv = is_csv(output) and bool(output or not options.json)
    arrays, classes = present(outputs, count, model._graph.metadata, kept, options.top, as_csv)
    one_row &= arrays is outputs

    facts: dict[str, Any] = {"samples": count, "simulated": options.simulate, "notes": inputs.notes}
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
            ("Wrote", f"{path}: {name[:80]}, {format_shape(array.shape)}")
            for (name, array), path in zip(arrays.items(), homes, strict=True)
        ]
        print(json.dumps(facts | {"outputs": written}) if options.json else format_lines(lines))
    elif options.json:
        pairs = zip(described, arrays.values(), strict=True)
        listed = [{**entry, "values": to_json(array)} for entry, array in pairs]
        print(json.dumps(facts | {"outputs": listed}))
    else:
        print_csv(arrays, vector_is_row=one_row, classes=classes)
    print_notes(inputs.notes)


def _load(options: argparse.Namespace) -> Any:
    from ..._bundle.folder import read_manifest
    from ..._client.opening import is_url
    from ..._onnx.run.client import Client

    shared = {"digest": options.digest, "compact": options.compact, "verify": options.verify}
    if is_url(options.bundle):
        if options.simulate:
            raise ValueError("--simulate needs the weights at hand. Give a folder, not a URL.")
        return Client(
            options.bundle,
            token=read_token(options.token_file),
            ca_file=options.ca_file,
            timeout=options.timeout,
            **shared,
        )
    if options.token_file or options.ca_file:
        raise ValueError(
            f"--token-file and --ca-file are for a server, but {options.bundle!r} is a path. Begin "
            "a URL with http:// or https://."
        )
    if read_manifest(options.bundle).source != "onnx":
        raise ValueError(
            f"{options.bundle!r} was made from PyTorch and holds no code, so it runs only from "
            "Python, with pcmm_torch.load(path, model=...). Export from ONNX to run it here."
        )
    return Client(options.bundle, simulate=options.simulate, **shared)


def _run_calls(model: Any, inputs: Inputs) -> dict[str, NDArray[Any]]:
    from .._feeds import join_outputs, refuse_unfilled

    results, count, done = [], len(inputs.samples), 0
    with ProgressBar("Running", count, unit="calls") as bar:
        for call in inputs:
            result = model(*call.inputs)
            arrays = result if isinstance(result, tuple) else [result]
            refuse_unfilled(call, arrays, done)
            done += call.samples or 1
            results.append([a.astype(str) if a.dtype == object else a for a in arrays])
            if count > 1:  # a lone call has the bar of its forward pass
                bar.advance()
    return {
        port.name: join_outputs(port.name, parts, inputs.samples)
        for port, parts in zip(model.outputs, zip(*results, strict=True), strict=True)
    }
