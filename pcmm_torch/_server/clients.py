"""Who may use a server: the bearer tokens, and what each grants."""

import hashlib
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from .._bundle.protocol import is_token
from .._io.files import StrPath, encoding_of
from .._io.limits import read_file
from .admission import Refusal

_NAME = re.compile(r"[\w.@ -]{1,64}")
_SETTINGS = {"token", "quota", "models"}


class Grant(NamedTuple):
    """What a token allows. `quota` is a number of rows, for each layer of each model."""

    client: str | None = None
    quota: int | None = None
    models: frozenset[str] | None = None

    def covers(self, model: str) -> bool:
        return self.models is None or model in self.models


Grants = Mapping[str, Grant]
"""By token."""


def _hashed(token: bytes) -> bytes:
    """Hashes are looked up, so that the time taken shows nothing of a token."""
    return hashlib.sha256(token).digest()


class Tokens:
    """The grants that `read` gave last. With no `read`, whoever connects is served."""

    def __init__(self, read: Callable[[], Grants] | None = None) -> None:
        self._read = read
        self.grants: Mapping[bytes, Grant] = {}
        self.reload()

    @classmethod
    def single(cls, token: str | None) -> "Tokens":
        return cls() if token is None else cls(lambda: {token: Grant()})

    @property
    def needed(self) -> bool:
        return self._read is not None

    def reload(self) -> None:
        if self._read is not None:
            self.grants = {_hashed(token.encode()): grant for token, grant in self._read().items()}

    def check(self, authorization: bytes) -> Grant:
        """The grant of a request with this header."""
        if not self.needed:
            return Grant()
        kind, _, token = authorization.partition(b" ")
        if kind.lower() != b"bearer":
            raise Refusal(401, "this server needs a bearer token, and the request has none")
        if (grant := self.grants.get(_hashed(token.strip()))) is None:
            raise Refusal(401, "the bearer token is not this server's, or has been revoked")
        return grant


def read_clients(path: StrPath) -> Grants:
    """A TOML file with a table for each client. No message quotes what might be a token."""
    origin, data = repr(str(path)), read_file(Path(path).expanduser(), "max_header_bytes")
    try:
        tables = tomllib.loads(data.decode(encoding_of(data)))
    except UnicodeDecodeError:
        raise ValueError(f"{origin} is not text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f'{origin} is not valid TOML: {error}. A client is a line [NAME], then token = "...".'
        ) from None
    grants: dict[str, Grant] = {}
    for name, table in tables.items():
        if not isinstance(table, dict) or not _NAME.fullmatch(name):
            raise ValueError(
                f"in {origin}, each client must begin with a line [NAME]. A name has up to 64 "
                "letters, digits, spaces and the signs . @ _ -"
            )
        try:
            token, grant = _parse_client(name, table)
            if token in grants:
                raise ValueError(f"has the token of [{grants[token].client}]; give each its own")
        except ValueError as error:
            raise ValueError(f"in {origin}, [{name}] {error}") from None
        grants[token] = grant
    return grants


def _parse_client(name: str, table: Mapping[str, object]) -> tuple[str, Grant]:
    token, quota, models = table.get("token"), table.get("quota"), table.get("models")
    if any(isinstance(value, dict) for value in table.values()):
        raise ValueError('has a table within it. Put a name with a dot in quotes: ["a.b"]')
    if table.keys() - _SETTINGS:
        raise ValueError("has a setting other than token, quota and models")
    if not isinstance(token, str) or not is_token(token := token.strip()):
        raise ValueError('needs token = "...", in printable ASCII with no spaces')
    if quota is not None and not (type(quota) is int and 0 <= quota < 2**62):
        raise ValueError("has a quota that is not a whole number of rows, such as 1000")
    if models is None:
        return token, Grant(name, quota)
    if not isinstance(models, list) or not all(isinstance(model, str) for model in models):
        raise ValueError('has models that are not a list of names, such as ["mlp", "cnn"]')
    return token, Grant(name, quota, frozenset(models))
