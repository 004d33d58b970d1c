"""Who may use a server: the bearer tokens, what each grants, and the samples that each has had."""

import contextlib
import hashlib
import re
import sqlite3
import threading
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from .._bundle.protocol import is_token
from .._io.files import StrPath, encoding_of
from .._io.limits import read_file
from .admission import Refusal
from .monitoring import logger

_NAME = re.compile(r"[\w.@ -]{1,64}")
_SETTINGS = {"token", "quota", "models"}


class Grant(NamedTuple):
    """What a token allows. `quota` is a number of samples, for each layer of each model."""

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
        raise ValueError("has a quota that is not a whole number of samples, such as 1000")
    if models is None:
        return token, Grant(name, quota)
    if not isinstance(models, list) or not all(isinstance(model, str) for model in models):
        raise ValueError('has models that are not a list of names, such as ["mlp", "cnn"]')
    return token, Grant(name, quota, frozenset(models))


_LOCKED_SECONDS = 0.5  # to wait for another server that shares the file
_SET_UP = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS usage (
        client TEXT, model TEXT, layer INTEGER, samples INTEGER, PRIMARY KEY (client, model, layer)
    );
"""
_ADD = """
    INSERT INTO usage VALUES (?, ?, ?, ?)
    ON CONFLICT (client, model, layer) DO UPDATE SET samples = max(samples + excluded.samples, 0)
"""
_OF_LAYER = "SELECT total(samples) FROM usage WHERE client = ? AND model = ? AND layer = ?"
_OF_MODEL = "SELECT coalesce(max(samples), 0) FROM usage WHERE client = ? AND model = ?"


class Usage:
    """In an SQLite file, which outlasts the process and which replicas may share, or in memory."""

    def __init__(self, path: StrPath | None = None) -> None:
        self._lock = threading.Lock()
        name = ":memory:" if path is None else Path(path).expanduser().absolute()
        with contextlib.ExitStack() as stack:
            try:
                self._store = sqlite3.connect(name, _LOCKED_SECONDS, check_same_thread=False)
                stack.callback(self.close)
                self._store.executescript(_SET_UP)
                self._store.execute(_OF_LAYER, ("", "", 0))
            except sqlite3.Error as error:
                raise ValueError(
                    f"{str(path)!r} cannot hold the clients' usage ({error}). Name a new file, or "
                    "one that a server has written, in a folder that this user may write to."
                ) from None
            stack.pop_all()

    def close(self) -> None:
        self._store.close()

    def left(self, grant: Grant, model: str) -> int | None:
        """The samples that the client may still send through every layer of the model."""
        if grant.quota is None:
            return None
        with self._transaction() as store:
            used: int = store.execute(_OF_MODEL, (grant.client, model)).fetchone()[0]
        return max(grant.quota - used, 0)

    @contextlib.contextmanager
    def charging(self, grant: Grant, model: str, layer: int, samples: int) -> Iterator[int | None]:
        """Take `samples` from the quota, and give them back if the block fails. Yields the rest."""
        if grant.quota is None:
            yield None
            return
        account = (grant.client, model, layer)
        with self._transaction() as store:
            store.execute(_ADD, (*account, samples))  # first, as it locks out the other servers
            left = grant.quota - int(store.execute(_OF_LAYER, account).fetchone()[0])
            if left < 0:
                raise Refusal(
                    403,
                    f"the client '{grant.client}' has {max(left + samples, 0):,} left of its quota "
                    f"of {grant.quota:,} samples, and the request has {samples:,}. Ask the "
                    "server's owner for a larger quota.",
                )
        try:
            yield left
        except BaseException:
            with self._transaction() as store:
                store.execute(_ADD, (*account, -samples))
            raise

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A request that cannot be counted is not answered."""
        try:
            with self._lock, self._store:
                yield self._store
        except sqlite3.Error as error:
            logger.error("The usage file cannot be used: %s", error)
            raise Refusal(503, "the server cannot count samples. Try again shortly.") from None
