"""Make a bundle from an ONNX model: a folder with a server's half and a client's half.

Each matrix product and convolution with constant weights becomes an encrypted layer. The rest of
the graph runs at the client. The report says which weights stay there, and gives the digest: a hash
by which a client knows this bundle from any other. Given a bundle of an earlier release, it writes
that anew with the hashes against which clients check results.
"""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._io.terminal import format_bytes
from .. import _options
from .._options import add_csv_options, add_metadata_options, metadata_keywords
from .._output import format_lines, print_notes

if TYPE_CHECKING:
    from ..._model.report import Report

SUMMARY = "split an ONNX model into a bundle, for a server and its clients"
EXAMPLES = """
pcmm export net.onnx -o net.pcmm
pcmm export net.onnx -o net.pcmm --bits 4 --activation-bits 8 --force
pcmm export net.onnx -o net.pcmm --check samples.csv --tolerance 0.01
pcmm export net.onnx -o head.pcmm --only '/classifier/*' --json
pcmm export old.pcmm -o new.pcmm
"""

_BALANCE: dict[str, Any] = {"auto": "auto", "on": True, "off": False}
_FOR_A_BUNDLE = ("model", "output", "commit", "reveal_path", "force", "json")


def _tolerance(text: str) -> float:
    return _options.positive_number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx", help="the model, or a bundle")
    _options.add_output(parser, "BUNDLE", "the folder to make")
    parser.add_argument(
        "--bits",
        type=_options.whole_number(2, 24),
        metavar="T",
        help="bits to a weight, from 2 to 24 (default: 24, or 12 in a large layer)",
    )
    parser.add_argument(
        "--activation-bits",
        type=_options.whole_number(2, 32),
        metavar="B",
        help="bits to each input of a layer, from 2 to 32 (default: 24, or 16 in a large layer)",
    )
    parser.add_argument(
        "--balance",
        choices=_BALANCE,
        default="auto",
        help="even out features that come in different units (default: auto, where needed)",
    )
    _options.add_method(parser)
    parser.add_argument(
        "--only",
        action="append",
        metavar="GLOB",
        help="encrypt only the nodes whose names match; may be repeated (default: all)",
    )
    parser.add_argument(
        "--exclude",
        action="append",
        metavar="GLOB",
        help="leave the nodes whose names match with the client; may be repeated",
    )
    parser.add_argument(
        "--commit",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="record the hashes against which clients check every result (default: yes)",
    )
    parser.add_argument(
        "--reveal-path",
        action="store_true",
        help="accept a model whose requests depend on the values of its input, which the server "
        "then sees; each client must accept that too",
    )
    parser.add_argument("--force", action="store_true", help="replace a bundle that exists")
    _options.add_json(parser)
    accuracy = parser.add_argument_group("accuracy")
    accuracy.add_argument(
        "--check",
        action="append",
        metavar="SAMPLES",
        help="print the error on these inputs, read as infer reads them; may be repeated",
    )
    accuracy.add_argument(
        "--tolerance",
        type=_tolerance,
        metavar="T",
        help="choose the cheapest bits that keep that error within T, such as 0.01 or 1%%",
    )
    add_csv_options(parser)
    add_metadata_options(parser)


def run(options: argparse.Namespace) -> None:
    options.model.stat()  # a mistyped name need not wait for onnx
    _print(_rewrite(options) if options.model.is_dir() else _export(options), options)


def _rewrite(options: argparse.Namespace) -> "Report":
    from ..._export import export_bundle

    add_arguments(parser := argparse.ArgumentParser())
    for name, usual in vars(parser.parse_args(["MODEL", "-o", "BUNDLE"])).items():
        if name not in _FOR_A_BUNDLE and getattr(options, name) != usual:
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{flag} cannot change a bundle. Export its model again.")
    return export_bundle(
        options.model,
        options.output,
        overwrite=options.force,
        commit=options.commit,
        hides=not options.reveal_path,
    )


def _export(options: argparse.Namespace) -> "Report":
    given = {"weight_bits": options.bits, "activation_bits": options.activation_bits}
    bits: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if options.tolerance and not options.check:
        raise ValueError("--tolerance needs samples to measure the error on. Add --check SAMPLES.")
    if options.tolerance and bits:
        raise ValueError("--tolerance chooses the bits. Leave out --bits and --activation-bits.")

    from ..._bundle.folder import check_destination
    from ..._export import export_draft
    from ..._model.rounding import Options
    from ..._model.search import cheapest_bits
    from ..._onnx.export.draft import draft_graph

    check_destination(options.output, options.force)
    balance, notes, batches = _BALANCE[options.balance], [], []
    if options.check:
        from .._inputs import read_samples

        samples = read_samples(options.check, options)
        batches, notes = list(samples), samples.notes

    def on_samples(model: Any) -> object:
        return [model(*batch.inputs) for batch in batches]

    draft = draft_graph(options.model, options.only, options.exclude, **metadata_keywords(options))
    if options.tolerance:
        bits = cheapest_bits(draft, on_samples, options.tolerance, balance)
    report = export_draft(
        draft,
        Options(**bits, balance=balance, method=options.method),
        options.output,
        overwrite=options.force,
        commit=options.commit,
        hides=not options.reveal_path,
        run=on_samples if options.check else None,
    )
    print_notes(notes)
    return report


def _print(report: "Report", options: argparse.Namespace) -> None:
    from ..._bundle.folder import read_manifest

    manifest = read_manifest(options.output)
    server, client = manifest.server.size, manifest.client.size
    if options.json:
        facts = {"path": str(options.output), "digest": manifest.digest}
        print(
            json.dumps(facts | {"server_bytes": server, "client_bytes": client} | report.to_dict())
        )
    else:
        halves = f"server half {format_bytes(server)}, client half {format_bytes(client)}"
        lines = {"Wrote": f"{options.output}: {halves}", "Digest": manifest.digest}
        print(f"{report}\n\n{format_lines(lines)}")
