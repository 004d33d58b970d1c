"""Classify handwritten digits with every linear layer encrypted, and show what it costs.

Client and server both run in this process and exchange real bytes, with no
network. To part them, run --serve on one machine and --server URL on another.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._io.terminal import escape, format_bytes, format_seconds
from .. import _options
from .._output import print_notes
from .._secrets import add_token_file, read_token
from . import serve

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ..bench.elgamal import MeteredLink
    from ..mnist.networks import Private

SUMMARY = "classify encrypted MNIST digits"
EXAMPLES = """
pcmm demo
pcmm demo --model mlp --bits 4 --count 200
pcmm demo --curve gls254
pcmm demo --data ~/mnist --count 10000 --json
pcmm demo --serve --host 0.0.0.0 --token-file token
pcmm demo --server http://raspberrypi.local:8000 --token-file token --insecure
"""

_DEFAULT_COUNT = 100
_DEFAULT_MODEL: dict[str, Any] = {"model": "cnn", "bits": 8, "method": "auto"}

_LISTENING = ("host", "port", "allow_no_token", "tls_cert", "tls_key")
_CONNECTING = ("digest", "ca_file", "timeout", "insecure")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", choices=["mlp", "cnn"], help="the network (default: cnn)")
    parser.add_argument(
        "--bits",
        type=_options.bits,
        metavar="T",
        help="bits to a weight, from 2 to 16 (default: 8)",
    )
    parser.add_argument(
        "--count",
        type=_options.whole_number(1),
        metavar="N",
        help=f"how many digits to classify (default: {_DEFAULT_COUNT})",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="a folder of MNIST's idx files, gzipped or not (default: 200 digits built in)",
    )
    _options.add_method(parser)
    _options.add_compact(parser)
    _options.add_curve(parser)
    _options.add_json(parser)
    parser.set_defaults(method=None)

    apart = parser.add_argument_group("on two machines")
    role = apart.add_mutually_exclusive_group()
    role.add_argument("--serve", action="store_true", help="be the server, which has the weights")
    role.add_argument("--server", metavar="URL", help="be the client, which has the digits")
    add_token_file(apart)
    serve.add_listening(parser.add_argument_group("with --serve"))
    client = parser.add_argument_group("with --server")
    client.add_argument("--digest", metavar="HEX", help="the digest that the server must have")
    client.add_argument("--ca-file", type=Path, metavar="FILE", help="the certificates to trust")
    client.add_argument(
        "--insecure",
        action="store_true",
        help="beyond this machine, allow plain http with a token, or without a digest",
    )
    client.add_argument(
        "--timeout",
        type=_options.positive_number,
        metavar="SECONDS",
        help="how long to wait for a reply (default: 60)",
    )


def run(options: argparse.Namespace) -> None:
    _check_role(options)
    if options.serve:
        _serve(options)
    else:
        _classify(options)


def _check_role(options: argparse.Namespace) -> None:
    """Refuse an option that would have no effect."""
    if options.serve and options.compact != "auto":
        raise ValueError("--compact is the client's to give")
    if options.serve:
        idle = dict.fromkeys(
            ("count", "data", "curve", "json", *_CONNECTING), "is the client's to give"
        )
    elif options.server is not None:
        idle = dict.fromkeys((*_DEFAULT_MODEL, *_LISTENING), "is the server's to give")
    else:
        idle = {
            **dict.fromkeys(_LISTENING, "needs --serve"),
            **dict.fromkeys(_CONNECTING, "needs --server"),
            "token_file": "needs --serve or --server",
        }
    for name, reason in idle.items():
        if (value := getattr(options, name)) is not None and value is not False:
            raise ValueError(f"--{name.replace('_', '-')} {reason}")


def _rounded(options: argparse.Namespace) -> tuple[Private, MeteredLink, dict[str, Any]]:
    """The private network with its weights at hand, its link, and the choices that made it."""
    from ..bench.elgamal import MeteredLink
    from ..mnist.networks import Private

    chosen = {name: getattr(options, name) or default for name, default in _DEFAULT_MODEL.items()}
    link = MeteredLink(compact=options.compact, **_options.curve_option(options))
    return Private.rounded(chosen["model"], link, chosen["bits"], chosen["method"]), link, chosen


def _serve(options: argparse.Namespace) -> None:
    from ..._bundle.protocol import Limits

    with tempfile.TemporaryDirectory(prefix="pcmm-demo-") as folder:

        def bundle() -> Path:
            _rounded(options)[0].export(path := Path(folder, "demo.pcmm"))
            return path

        serve.serve(options, bundle, Limits())


def _connected(options: argparse.Namespace) -> tuple[Private, MeteredLink, dict[str, Any]]:
    """The same for a server's network."""
    from ..._client.http import Remote
    from ..._client.opening import hold_to
    from ..bench.elgamal import MeteredLink
    from ..mnist.networks import Private, architecture_of

    given = {name: getattr(options, name) for name in _CONNECTING}
    remote = Remote(
        options.server,
        token=read_token(options.token_file),
        **{name: value for name, value in given.items() if value is not None},
    )
    layers = remote.manifest.layers.values()
    if (name := architecture_of(remote.manifest)) is None:
        raise ValueError(
            f"the server at {remote.url} has another model than the demo's. Start it with "
            "`pcmm demo --serve`, or use `pcmm infer`."
        )
    link = MeteredLink(
        remote.post, remote.fit, compact=options.compact, **_options.curve_option(options)
    )
    link.quota = remote.quota
    hold_to(link, remote.manifest, "auto", cache=None)
    facts = {
        "model": name,
        "bits": max(layer.weight_bits for layer in layers),
        "method": escape(" and ".join(sorted({layer.method for layer in layers})), limit=40),
        "server": remote.url,
    }
    return Private.loaded(name, remote.manifest, remote.client_half(), link), link, facts


def _classify(options: argparse.Namespace) -> None:
    images, labels = _digits(options.data, options.count)  # first, so that a mistake shows at once

    from ..._data.arrays import is_dark_on_light
    from ..._io.limits import thread_count
    from ..mnist.digits import side_by_side
    from ..mnist.networks import run_trial

    if is_dark_on_light(images[0]):
        print_notes(
            ["the digits are dark on light, but the model learnt light on dark; invert them"]
        )
    private, link, facts = _rounded(options) if options.server is None else _connected(options)
    (digit,) = private.digits(images[:1])  # which also builds the key's tables
    if not options.json:
        print(side_by_side(images[0], link.first_request, encoding=sys.stdout.encoding))
        print(f"\nThe client decrypts the answer: {digit}. The label is {labels[0]}.\n", flush=True)
    results = {
        **facts,
        **run_trial(private, link, images, labels),
        "curve": link.curve.name,
        "backend": link.curve.backend(),
        "threads": thread_count(),
    }
    print(json.dumps(results) if options.json else _describe(results))


def _digits(folder: Path | None, count: int | None) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    from ..mnist import DATA
    from ..mnist.digits import load_digits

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
    if results["set_up_bytes"]:
        lines["Checked"] = "every result"
        lines["One-time cost"] = (
            f"{format_seconds(results['set_up_seconds'])} and "
            f"{format_bytes(results['set_up_bytes'])}, to prepare the layers"
        )
    if "server" in results:
        lines["Server"] = f"{results['server']}; its time includes the network's"
    return "\n".join(f"{name:17}{value}" for name, value in lines.items())
