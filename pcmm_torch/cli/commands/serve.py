"""Serve bundles over HTTP: apply their weights to ciphertexts, for clients who keep their keys.

The server has no secret key, keeps no session, and never gives out its half of a bundle. Each
bundle answers under /models/NAME, and a single one at the root too. SIGHUP reads the bundles and
tokens again. SIGTERM or Ctrl-C stops the server once the requests in flight are answered.
"""

import argparse
import dataclasses
import re
from decimal import Decimal
from pathlib import Path

from ..._bundle.protocol import MAX_CONNECTIONS, PAILLIER_BITS, Limits
from ..._display.terminal import format_count
from ..._io.extras import require
from .. import _arguments, _serving
from .._token import add_token_file

SUMMARY = "serve a bundle's encrypted layers over HTTP"
EXAMPLES = """
pcmm serve net.pcmm
pcmm serve net.pcmm --host 0.0.0.0 --token-file token \\
    --tls-cert cert.pem --tls-key key.pem
pcmm serve mlp.pcmm digits=cnn.pcmm --clients clients.toml
pcmm serve net.pcmm --max-body 16M --max-work 200M
pcmm serve net.pcmm --ray local
"""

_MEANINGS = {
    "max_body": "bytes in one request",
    "max_reply": "bytes in one reply",
    "max_work": "work for one request, in ciphertext additions",
    "max_queue": "requests held at once",
    "max_queue_bytes": "bytes of those requests and their replies",
}
_POWERS = {"": 0, "k": 3, "m": 6, "g": 9, "t": 12}


def _amount(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,12})?) ?([kmgt]?)b?", text.lower())
    if match and (value := int(Decimal(match[1]).scaleb(_POWERS[match[2]]))) >= 1:
        return value
    raise argparse.ArgumentTypeError(f"{text!r} is not an amount such as 5000, 64k, 1.5M or 2G")


def _seconds(text: str) -> float:
    if re.fullmatch(r"[0-9]{0,6}\.?[0-9]{1,6}", text) and 0 < float(text) <= 10**6:
        return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, such as 30 or 0.5")


def _source(text: str) -> tuple[Path, str | None]:
    """A folder that exists is itself, even with = in its name."""
    name, equals, folder = text.partition("=")
    if equals and folder and "/" not in name and not Path(text).expanduser().exists():
        return Path(folder).expanduser(), name
    return Path(text).expanduser(), None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = _arguments.whole_number(1, 1024)
    parser.add_argument(
        "bundles",
        nargs="+",
        type=_source,
        metavar="[NAME=]BUNDLE",
        help="a folder from `pcmm export`, or a folder of those; NAME defaults to the folder's",
    )
    _serving.add_listening(parser)
    access = parser.add_mutually_exclusive_group()
    add_token_file(access)
    access.add_argument(
        "--clients",
        type=Path,
        metavar="FILE",
        help='a TOML file that has, for each client, [NAME], token = "..." and any quota = SAMPLES',
    )
    parser.add_argument(
        "--usage-file",
        type=Path,
        metavar="FILE",
        help="keep what clients have used of their quotas here, so that it outlasts a restart",
    )
    parser.add_argument(
        "--log-format",
        choices=["text", "json"],
        default="text",
        help="of the log on standard error, which has a line for each request (default: text)",
    )
    parser.add_argument(
        "--paillier",
        action="store_true",
        help=f"also take Paillier keys, of {PAILLIER_BITS[0]} to {PAILLIER_BITS[-1]} bits",
    )

    limits = parser.add_argument_group("limits", "N may end in k, M or G, for powers of 1000.")
    for name, meaning in _MEANINGS.items():
        default = getattr(Limits, name)
        limits.add_argument(
            f"--{name.replace('_', '-')}",
            type=_amount,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {format_count(default).replace(' ', '')})",
        )
    limits.add_argument(
        "--max-connections",
        type=_amount,
        default=MAX_CONNECTIONS,
        metavar="N",
        help="connections open at once (default: %(default)s)",
    )
    limits.add_argument(
        "--upload-timeout",
        type=_seconds,
        default=Limits.upload_timeout,
        metavar="SECONDS",
        help="time for a client to send or read each 256 KiB (default: %(default)s)",
    )

    computing = parser.add_argument_group("computing")
    computing.add_argument(
        "--concurrency",
        type=count,
        default=2,
        metavar="N",
        help="requests of like size computed at once (default: %(default)s)",
    )
    computing.add_argument(
        "--threads",
        type=count,
        metavar="N",
        help="threads for each (default: one for each core that the process may use)",
    )
    computing.add_argument(
        "--ray",
        metavar="ADDRESS",
        help="spread large requests over the Ray cluster at HOST:PORT; `local` starts one here",
    )
    computing.add_argument(
        "--ray-workers",
        type=count,
        metavar="N",
        help="workers on each node, which share its cores (default: 1, or 2 with `local`)",
    )


def run(options: argparse.Namespace) -> None:
    if options.ray is not None:
        require("ray", "ray", purpose="--ray")
    elif options.ray_workers is not None:
        raise ValueError("--ray-workers needs --ray")
    if options.usage_file is not None and options.clients is None:
        raise ValueError("--usage-file needs --clients, whose quotas it counts against")
    if options.paillier:
        require("paillier", "gmpy2", purpose="--paillier")

    def bundles() -> list[tuple[Path, str | None]]:
        from ..._io.limits import set_threads

        if options.threads is not None:
            set_threads(options.threads)
        return list(options.bundles)

    limits = {field.name: getattr(options, field.name) for field in dataclasses.fields(Limits)}
    _serving.serve(
        options,
        bundles,
        Limits(**limits),
        clients=options.clients,
        usage_file=options.usage_file,
        log_format=options.log_format,
        max_connections=options.max_connections,
        paillier=options.paillier,
        concurrency=options.concurrency,
        ray=options.ray,
        ray_workers=options.ray_workers,
    )
