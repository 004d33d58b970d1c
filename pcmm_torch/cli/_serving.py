"""The options and the running of a server, which `pcmm serve` and `pcmm demo --serve` share."""

import argparse
import contextlib
import logging
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._bundle.protocol import Limits
from .._io.extras import require
from . import _arguments
from ._token import read_token

HOST, PORT = "127.0.0.1", 8000

_log = logging.getLogger("pcmm_torch.serve")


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
    options: argparse.Namespace, bundle: Callable[[], Path], limits: Limits, **settings: Any
) -> None:
    """Serve until a signal comes. `bundle` is called once the quick checks have passed."""
    require("serve", "fastapi", "uvicorn", "prometheus_client", purpose="a server")
    from .._server.listener import Listener

    token = read_token(options.token_file)
    listener = Listener(
        HOST if options.host is None else options.host,
        PORT if options.port is None else options.port,
        beyond_loopback=token is not None or options.allow_no_token,
        tls_cert=options.tls_cert,
        tls_key=options.tls_key,
    )
    with contextlib.ExitStack() as stack:
        stack.callback(listener.close)
        # While loading, too, SIGTERM must unwind: there may be a folder or a cluster to remove.
        before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        stack.callback(signal.signal, signal.SIGTERM, before)
        _log.addHandler(handler := logging.StreamHandler())
        stack.callback(_log.removeHandler, handler)
        _log.setLevel(logging.INFO)

        from .._server.server import open_server

        server = stack.enter_context(
            open_server(bundle(), listener, limits=limits, token=token, **settings)
        )
        access = "A token is needed." if token else "No token is needed."
        print(f"Serving at {listener.url}\nDigest {server.digest}\n{access}", flush=True)
        if token and not (listener.tls or listener.is_loopback):
            _log.warning("Without --tls-cert, anyone on the way can read the token.")
        server.run([listener.socket])
