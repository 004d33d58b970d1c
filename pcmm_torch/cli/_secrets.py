"""Key files of either scheme, and passwords and tokens, which as arguments would show in `ps`."""

from __future__ import annotations

import argparse
import getpass
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._bundle.protocol import is_token
from .._errors import FormatError
from .._io.files import KeyKind, encoding_of, kind_of_key
from .._io.limits import read_file
from .._io.terminal import is_terminal
from ._options import positive_number

if TYPE_CHECKING:
    from .._tensor.keys import BasePublicKey, BaseSecretKey


_MAX_BYTES = 4096


def read_secret_line(path: Path, what: str) -> str:
    """The one line that is not blank. Spaces are kept, and no message quotes the content."""
    name = repr(str(path))
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{name} has over {_MAX_BYTES} bytes, but must hold only the {what}")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not text; save the {what} in it as UTF-8") from None
    lines = [line for line in re.split("[\r\n]", text) if line.strip()]
    if not lines:
        raise ValueError(f"{name} is empty; put the {what} on its first line")
    if len(lines) > 1:
        raise ValueError(f"{name} has several lines, but must hold only the {what}")
    return lines[0]


VARIABLE = "PCMM_TOKEN"


def add_token_file(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--token-file",
        type=Path,
        metavar="FILE",
        help=f"a file that holds the bearer token (default: the variable {VARIABLE}, if set)",
    )


def add_server_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    server = parser.add_argument_group("with a URL")
    add_token_file(server)
    server.add_argument("--ca-file", type=Path, metavar="FILE", help="the certificates to trust")
    server.add_argument(
        "--insecure",
        action="store_true",
        help="to another machine, allow plain http with a token, or without a digest",
    )
    server.add_argument(
        "--timeout",
        type=positive_number,
        default=60,
        metavar="SECONDS",
        help="how long to wait for a reply (default: 60)",
    )
    return server


def server_keywords(source: str, options: argparse.Namespace) -> dict[str, Any]:
    """What those options mean to a client of `source`. A path takes none of them."""
    from .._client.opening import is_url

    if is_url(source):
        plain = {name: getattr(options, name) for name in ("ca_file", "insecure", "timeout")}
        return {"token": read_token(options.token_file), **plain}
    if options.token_file or options.ca_file:
        raise ValueError(
            f"--token-file and --ca-file are for a server, but {source!r} is a path. Begin a URL "
            "with http:// or https://."
        )
    return {}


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


SCHEMES = ("elgamal", "paillier")


def key_types(scheme: str) -> Any:
    """The module that has the scheme's `SecretKey` and `PublicKey`."""
    if scheme == "paillier":
        from .. import paillier

        return paillier
    from .._elgamal import keys

    return keys


def public_path(secret_path: Path) -> Path:
    return secret_path.with_name(re.sub(r"(?i)\.pem$", "", secret_path.name) + ".pub.pem")


def add_password_file(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--password-file", type=Path, metavar="FILE", help=f"a file with the password {purpose}"
    )


def _read_key(path: Path) -> tuple[bytes, KeyKind]:
    if "KEY-----" in str(path):  # the system's error would quote it
        raise ValueError("--key takes the path of a key's file, but was given its content")
    data = read_file(path, "max_header_bytes")
    if (kind := kind_of_key(data)) is None:
        raise FormatError(f"{str(path)!r} is not a key. Give a file that `pcmm keygen` wrote.")
    if kind.scheme not in SCHEMES:
        raise FormatError(
            f"{str(path)!r} is a key of pcmm_torch.{kind.scheme}, which is used from Python. The "
            "commands take only EC-ElGamal and Paillier keys."
        )
    return data, kind


def load_public_key(path: Path) -> BasePublicKey:
    data, kind = _read_key(path)
    if kind.secret:
        raise FormatError(
            f"{str(path)!r} is a secret key, which should stay with its owner. Give the public "
            f"key, which `pcmm keygen` wrote to {public_path(path).name!r}."
        )
    key: BasePublicKey = key_types(kind.scheme).PublicKey._parse(data, repr(str(path)))
    return key


def load_secret_key(path: Path, password_file: Path | None) -> BaseSecretKey:
    """A protected key's password comes from the file, or else is asked for at a terminal."""
    data, kind = _read_key(path)
    name = repr(str(path))
    if not kind.secret:
        raise FormatError(f"{name} is a public key, which cannot decrypt. Give the secret key.")
    password = None
    if password_file is not None:
        if not kind.protected:
            raise FormatError(f"{name} has no password. Leave out --password-file.")
        password = read_secret_line(password_file, "password").encode()
    elif kind.protected:
        typed = getpass.getpass(f"Password for {name}: ") if is_terminal(sys.stdin) else ""
        if not typed:
            raise FormatError(f"{name} is protected by a password. Give --password-file.")
        password = typed.encode()
    key: BaseSecretKey = key_types(kind.scheme).SecretKey._parse(data, password, name)
    return key
