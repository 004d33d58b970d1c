"""Serve bundles over HTTP: apply their weights to ciphertexts, for clients who keep their keys.

The server has no secret key, keeps no session, and never gives out its half of a bundle. Each
bundle answers under /models/NAME, and a single one at the root too. SIGHUP reads the bundles and
tokens again. SIGTERM or Ctrl-C stops the server once the requests in flight are answered.
"""

import argparse
import contextlib
import dataclasses
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ..._bundle.protocol import MAX_CONNECTIONS, MODELS, PAILLIER_BITS, Limits
from ..._io.extras import require
from ..._io.terminal import format_count
from .. import _options
from .._secrets import add_token_file, read_token

if TYPE_CHECKING:
    from ..._server.clients import Tokens
    from ..._server.connections import Listener
    from ..._server.service import Service


HOST, PORT = "127.0.0.1", 8000


def _path(text: str) -> Path:
    """A shell leaves the ~ of --option=~/file as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111, as Path's fails on an unknown user


def add_listening(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--host", help=f"the address to listen on; 0.0.0.0 is every one (default: {HOST})"
    )
    parser.add_argument(
        "--port",
        type=_options.whole_number(0, 65535),
        metavar="N",
        help=f"the port to listen on; 0 picks a free one (default: {PORT})",
    )
    parser.add_argument(
        "--allow-no-token",
        action="store_true",
        help="with no token, serve anyone who connects, from any machine and by any host name",
    )
    parser.add_argument("--tls-cert", type=_path, metavar="FILE", help="a PEM certificate chain")
    parser.add_argument("--tls-key", type=_path, metavar="FILE", help="its PEM private key")


def serve(
    options: argparse.Namespace,
    bundles: Callable[[], Path | Sequence[tuple[Path, str | None]]],
    limits: Limits,
    *,
    clients: Path | None = None,
    usage_file: Path | None = None,
    log_format: str = "text",
    **settings: Any,
) -> None:
    """Serve until a signal comes. `bundles` is called once the quick checks have passed.

    It gives a folder, or several, each with the name that it is served under, if it has one.
    """
    require("serve", "fastapi", "uvicorn", "prometheus_client", purpose="a server")
    with contextlib.ExitStack() as stack:
        hangups: list[bool] = []
        # While loading, too, SIGTERM must unwind: there may be a folder or a cluster to remove.
        stack.enter_context(_handling(signal.SIGTERM, lambda: sys.exit(0)))
        stack.enter_context(_handling(signal.SIGHUP, lambda: hangups.append(True)))

        from ..._server.connections import Listener
        from ..._server.models import BundleFolder
        from ..._server.monitoring import logger, logging_to_stderr
        from ..._server.server import open_server
        from ..._server.usage import UsageFile

        tokens = _tokens(options.token_file, clients)
        host = HOST if options.host is None else options.host
        is_for_others = tokens.needed or options.allow_no_token
        listener = Listener(
            host,
            PORT if options.port is None else options.port,
            beyond_loopback=is_for_others,
            tls_cert=options.tls_cert,
            tls_key=options.tls_key,
        )
        stack.callback(listener.close)
        stack.enter_context(logging_to_stderr(as_json=log_format == "json"))
        given = bundles()
        sources = (
            [BundleFolder(given)]
            if isinstance(given, Path)
            else [BundleFolder(*each) for each in given]
        )
        if clients is not None:
            settings["usage_file"] = UsageFile.of(clients, usage_file)
        if not is_for_others:
            settings["only_host"] = host
        server = stack.enter_context(open_server(sources, listener, tokens, limits, **settings))
        stack.enter_context(_handling(signal.SIGHUP, server.ask_to_reload))
        if hangups:
            server.ask_to_reload()
        print(_announcement(listener, server.service), flush=True)
        if tokens.needed and not (listener.tls or listener.is_loopback):
            logger.warning(
                "Without --tls-cert or a proxy that adds TLS, anyone on the way can read the "
                "token, so clients send it only with insecure=True (--insecure)."
            )
        server.run()


@contextlib.contextmanager
def _handling(number: int, action: Callable[[], object]) -> Iterator[None]:
    before = signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(number, before)


def _tokens(token_file: Path | None, clients: Path | None) -> "Tokens":
    from ..._server.clients import Grant, Tokens, read_clients

    if clients is not None:  # PCMM_TOKEN may well hold one client's, and must not lift its quota
        return Tokens(lambda: read_clients(clients))
    if token_file is not None and token_file.is_file():  # a pipe can be read only once
        return Tokens(lambda: {str(read_token(token_file)): Grant()})
    return Tokens.single(read_token(token_file))


def _announcement(listener: "Listener", service: "Service") -> str:
    lines = [f"Serving at {listener.url}"]
    for name, model in service.models.by_name.items():
        digest = model.manifest.digest
        lines.append(f"Digest {digest}")
        lines.append(f"Address {listener.url_for_clients}{MODELS}/{quote(name)}#{digest}")
    lines.append("A token is needed." if service.tokens.needed else "No token is needed.")
    return "\n".join(lines)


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
    count = _options.whole_number(1, 1024)
    parser.add_argument(
        "bundles",
        nargs="+",
        type=_source,
        metavar="[NAME=]BUNDLE",
        help="a folder from `pcmm export`, or a folder of those; NAME defaults to the folder's",
    )
    add_listening(parser)
    access = parser.add_mutually_exclusive_group()
    add_token_file(access)
    access.add_argument(
        "--clients",
        type=_path,
        metavar="FILE",
        help='a TOML file that has, for each client, [NAME], token = "..." and any quota = ROWS',
    )
    parser.add_argument(
        "--usage-file",
        type=_path,
        metavar="FILE",
        help="where to keep what clients have used of their quotas (default: a file in "
        "~/.local/state/pcmm)",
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
    serve(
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
