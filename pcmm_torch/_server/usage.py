"""The samples that each client has had from each layer, held to its quota."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

from .._io.atomic import StrPath
from .log import logger
from .refusal import Refusal
from .tokens import Grant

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
