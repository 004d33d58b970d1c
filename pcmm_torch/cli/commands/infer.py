"""Run a bundle made from ONNX on .npy, .npz, CSV or image files, with its layers encrypted.

BUNDLE is a folder, or the URL of `pcmm serve`. Each run makes a fresh key. A file may hold one
sample or a batch, even if the model's batch is fixed at 1. In CSV each row is a sample. For a model
with several inputs, give a file for each, in order or as NAME=FILE, or an .npz with their names.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._display.progress import ProgressBar
from .. import _arguments
from .._csv_options import add_csv_options, csv_options
from .._destination import check_output
from .._report import format_lines, format_shape, print_notes
from .._token import add_token_file, read_token

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .._feeds import Call

SUMMARY = "run a bundle, or a server's model, on encrypted inputs"
EXAMPLES = """
pcmm infer net.pcmm samples.csv
pcmm infer net.pcmm batch.npy -o scores.npy --simulate
pcmm infer net.pcmm one.png two.png --resize --mean 0.1307 --std 0.3081
pcmm infer net.pcmm ids=ids.npy mask=mask.npy -o outputs.npz
pcmm infer https://edge.example:8000 batch.npy --token-file token.txt --digest "$DIGEST"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a bundle's folder, or a server's URL")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, or NAME=FILE")
    _arguments.add_results_file(parser, "OUT.npy")
    parser.add_argument(
        "--simulate",
        action="store_true",
        help="do the same arithmetic with no encryption: the same result, much sooner",
    )
    parser.add_argument(
        "--digest", metavar="HEX", help="refuse any bundle but this one (see `pcmm inspect`)"
    )
    _arguments.add_json(parser)

    server = parser.add_argument_group("with a URL")
    add_token_file(server)
    server.add_argument("--ca-file", type=Path, metavar="FILE", help="the certificates to trust")
    server.add_argument(
        "--timeout",
        type=_arguments.positive_number,
        default=60,
        metavar="SECONDS",
        help="how long to wait for a reply (default: 60)",
    )
    _add_pixel_options(parser)
    add_csv_options(parser)


def _add_pixel_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "pixels", "An image's values run from 0 to 255, and each becomes (value / D - M) / S."
    )
    group.add_argument(
        "--divide-by",
        type=_arguments.positive_number,
        metavar="D",
        help="default: 255 for an image that goes to a float input, and otherwise 1",
    )
    each = "one for all channels, or one for each"
    group.add_argument(
        "--mean", type=_arguments.numbers, metavar="M[,M...]", help=f"{each} (default: 0)"
    )
    group.add_argument(
        "--std", type=_arguments.positive_numbers, metavar="S[,S...]", help=f"{each} (default: 1)"
    )
    group.add_argument("--resize", action="store_true", help="stretch images to the input's size")
    group.add_argument("--invert", action="store_true", help="swap dark and light in images")
    group.add_argument("--bgr", action="store_true", help="put an image's blue first, as OpenCV")
    group.add_argument(
        "--background",
        type=_arguments.whole_number(0, 255),
        default=255,
        metavar="V",
        help="the grey behind transparent pixels (default: 255, white)",
    )
    group.add_argument(
        "--channels",
        choices=["first", "last"],
        help="where the input has its channels (default: from its shape)",
    )


def run(options: argparse.Namespace) -> None:
    from .._inputs import plan_calls, read_input
    from .._pixels import PixelOptions
    from ..data.sources import Source

    files = [read_input(text, csv_options(options)) for text in options.inputs]
    sources = [file.path for file in files] + [options.token_file, options.ca_file]
    if options.output:
        check_output(options.output, filter(None, sources))

    model = _load(options)
    for port in (*model.inputs, *model.outputs):
        if port.dtype is None:
            raise ValueError(
                f"the model's {port.name[:80]!r} is not a tensor, so no file can hold it. Run the "
                "bundle from Python, with pcmm_torch.load."
            )

    from .._results import files_for, print_csv, to_json, write_results

    names = [port.name for port in model.outputs]
    paths = files_for(options.output, len(names)) if options.output else []
    for path in paths[1:]:
        check_output(path, filter(None, sources))
    pixels = PixelOptions(*(getattr(options, field) for field in PixelOptions._fields))
    calls = plan_calls(files, model.inputs, pixels)
    outputs = _run_calls(model, calls)
    # A vector from a model with no batch axis is one sample, and so one row.
    one_row = len(calls) == 1 and calls[0].samples is None

    facts: dict[str, Any] = {
        "samples": sum(call.samples or 1 for call in calls),
        "simulated": options.simulate,
        "notes": [n for f in files if isinstance(f.content, Source) for n in f.content.notes],
    }
    if options.output:
        write_results(options.output, outputs, vector_is_row=one_row)
        homes = paths * (len(names) // len(paths))
        written = [
            {"name": name, "shape": array.shape, "path": str(path)}
            for (name, array), path in zip(outputs.items(), homes, strict=True)
        ]
        lines = [
            ("Wrote", f"{path}: {name[:80]}, {format_shape(array.shape)}")
            for (name, array), path in zip(outputs.items(), homes, strict=True)
        ]
        print(json.dumps(facts | {"outputs": written}) if options.json else format_lines(lines))
    elif options.json:
        listed = [
            {"name": name, "shape": array.shape, "values": to_json(array)}
            for name, array in outputs.items()
        ]
        print(json.dumps(facts | {"outputs": listed}))
    else:
        print_csv(outputs, vector_is_row=one_row)
    print_notes(facts["notes"])


def _load(options: argparse.Namespace) -> Any:
    from ..._bundle.folder import read_manifest
    from ..._client.source import is_url
    from ..._onnx.run.client import Client

    if is_url(options.bundle):
        if options.simulate:
            raise ValueError("--simulate needs the weights at hand. Give a folder, not a URL.")
        return Client(
            options.bundle,
            digest=options.digest,
            token=read_token(options.token_file),
            ca_file=options.ca_file,
            timeout=options.timeout,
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
    return Client(options.bundle, simulate=options.simulate, digest=options.digest)


def _run_calls(model: Any, calls: Sequence[Call]) -> dict[str, NDArray[Any]]:

    from .._feeds import join_outputs

    results = []
    with ProgressBar("Running", len(calls), unit="calls") as bar:
        for call in calls:
            result = model(*call.inputs)
            results.append(
                [
                    a.astype(str) if a.dtype == object else a
                    for a in (result if isinstance(result, tuple) else [result])
                ]
            )
            if len(calls) > 1:  # a lone call has the bar of its forward pass
                bar.advance()
    return {
        port.name: join_outputs(port.name, parts, calls)
        for port, parts in zip(model.outputs, zip(*results, strict=True), strict=True)
    }
