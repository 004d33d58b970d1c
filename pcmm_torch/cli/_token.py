"""A server's bearer token, from a file or the environment: an argument would show in `ps`."""

import argparse
import os
from pathlib import Path

from .._bundle.protocol import is_token
from ._secret_file import read_secret_line

VARIABLE = "PCMM_TOKEN"


def add_token_file(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--token-file",
        type=Path,
        metavar="FILE",
        help=f"a file that holds the bearer token (default: the variable {VARIABLE}, if set)",
    )


def read_token(path: Path | None) -> str | None:
    """The token in the file, or else in PCMM_TOKEN, or None. No message quotes it."""
    if path is not None:
        source, token = repr(str(path)), read_secret_line(path, "token").strip()
    elif VARIABLE in os.environ:
        source, token = VARIABLE, os.environ[VARIABLE].strip()
    else:
        return None
    # An empty variable is usually a secret that failed to arrive, not a wish to go without.
    if not token:
        raise ValueError(f"{source} is empty; put the token there, or leave it out altogether")
    if not is_token(token):
        raise ValueError(
            f"the token in {source} cannot go in an HTTP header: it must be printable ASCII with "
            "no spaces, such as `openssl rand -hex 32` prints"
        )
    return token
