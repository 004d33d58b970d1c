"""The options and the running of a server, which `pcmm serve` and `pcmm demo --serve` share."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from .._bundle.protocol import MODELS, Limits
from .._io.extras import require
from . import _arguments
from ._token import read_token

if TYPE_CHECKING:
    from .._server.service import Service
    from .._server.tokens import Tokens

HOST, PORT = "127.0.0.1", 8000


def add_listening(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--host", help=f"the address to listen on; 0.0.0.0 is every one (default: {HOST})"
    )
    parser.add_argument(
        "--port",
        type=_arguments.whole_number(0, 65535),
        metavar="N",
        help=f"the port to listen on; 0 picks a free one (default: {PORT})",
    )
    parser.add_argument(
        "--allow-no-token",
        action="store_true",
        help="listen beyond loopback with no token, and so serve whoever can connect",
    )
    parser.add_argument("--tls-cert", type=Path, metavar="FILE", help="a PEM certificate chain")
    parser.add_argument("--tls-key", type=Path, metavar="FILE", help="its PEM private key")


def serve(
    options: argparse.Namespace,
    bundles: Callable[[], Path | Sequence[tuple[Path, str | None]]],
    limits: Limits,
    *,
    clients: Path | None = None,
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

        from .._server.listener import Listener
        from .._server.log import logger, logging_to_stderr
        from .._server.models import Source
        from .._server.server import open_server

        tokens = _tokens(options.token_file, clients)
        listener = Listener(
            HOST if options.host is None else options.host,
            PORT if options.port is None else options.port,
            beyond_loopback=tokens.needed or options.allow_no_token,
            tls_cert=options.tls_cert,
            tls_key=options.tls_key,
        )
        stack.callback(listener.close)
        stack.enter_context(logging_to_stderr(as_json=log_format == "json"))
        given = bundles()
        sources = [Source(given)] if isinstance(given, Path) else [Source(*each) for each in given]
        server = stack.enter_context(open_server(sources, listener, tokens, limits, **settings))
        stack.enter_context(_handling(signal.SIGHUP, server.ask_to_reload))
        if hangups:
            server.ask_to_reload()
        print(_announcement(listener.url, server.service), flush=True)
        if tokens.needed and not (listener.tls or listener.is_loopback):
            logger.warning("Without --tls-cert, anyone on the way can read the token.")
        server.run()


@contextlib.contextmanager
def _handling(number: int, action: Callable[[], object]) -> Iterator[None]:
    before = signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(number, before)


def _tokens(token_file: Path | None, clients: Path | None) -> "Tokens":
    from .._server.tokens import Grant, Tokens, read_clients

    if clients is not None:  # PCMM_TOKEN may well hold one client's, and must not lift its quota
        return Tokens(lambda: read_clients(clients))
    if token_file is not None and token_file.is_file():  # a pipe can be read only once
        return Tokens(lambda: {str(read_token(token_file)): Grant()})
    return Tokens.single(read_token(token_file))


def _announcement(url: str, service: "Service") -> str:
    lines = [f"Serving at {url}"]
    for name, model in service.models.by_name.items():
        place = "" if service.models.sole is not None else f" at {url}{MODELS}/{quote(name)}"
        lines.append(f"Digest {model.manifest.digest}{place}")
    lines.append("A token is needed." if service.tokens.needed else "No token is needed.")
    return "\n".join(lines)
