"""The rows that each client has had of its quota, in an SQLite file that replicas may share.

A request's limbs count as fractions of a row. A reply may be lost on its way, so the same bytes
from the same client are answered a few more times for nothing, which shows no more of the weights.
"""

import asyncio
import contextlib
import hashlib
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from .._bundle.protocol import ROW_TOLERANCE, Allowance, whole_rows
from .._io.files import StrPath
from .admission import Refusal
from .clients import Grant
from .monitoring import logger

FREE_REPEATS = 3
_REMEMBERED_SECONDS = 3600  # after a request was last sent
_LOCKED_SECONDS = 0.5  # to wait for another server that shares the file
_OPENING_SECONDS = 5

_SET_UP = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS usage (
        client TEXT, model TEXT, layer INTEGER, samples INTEGER, PRIMARY KEY (client, model, layer)
    );
    CREATE TABLE IF NOT EXISTS recent (request BLOB PRIMARY KEY, answers INTEGER, time REAL);
    CREATE INDEX IF NOT EXISTS recent_by_time ON recent (time);
"""
_ADD_ROWS = """
    INSERT INTO usage VALUES (?, ?, ?, ?)
    ON CONFLICT (client, model, layer) DO UPDATE SET samples = max(samples + excluded.samples, 0)
"""
_ADD_ANSWER = """
    INSERT INTO recent VALUES (?, 1, ?)
    ON CONFLICT (request) DO UPDATE SET answers = answers + 1, time = excluded.time
"""
_TAKE_ANSWER = "UPDATE recent SET answers = answers - 1 WHERE request = ?"
_FORGET = "DELETE FROM recent WHERE time < ?"
_ANSWERS = "SELECT total(answers) FROM recent WHERE request = ?"
_OF_LAYER = "SELECT total(samples) FROM usage WHERE client = ? AND model = ? AND layer = ?"
_OF_MODEL = "SELECT layer, samples FROM usage WHERE client = ? AND model = ?"

_Result = TypeVar("_Result")


class UsageFile(NamedTuple):
    """Where the counts are kept. The folder of one that the user did not name is made for it."""

    path: Path
    is_named: bool = True

    @classmethod
    def of(cls, clients: Path, named: StrPath | None) -> "UsageFile":
        """The file that is `named`, or else the usual one for that list of clients.

        Each list has its own, since two servers may well give one name to different clients.
        """
        if named is not None:
            return cls(Path(named).expanduser().absolute())
        state = Path(os.environ.get("XDG_STATE_HOME", ""))
        if not state.is_absolute():
            state = Path(os.path.expanduser("~/.local/state"))  # noqa: PTH111, as there may be none
        name = hashlib.sha256(os.fsencode(os.path.normpath(clients.absolute()))).hexdigest()
        return cls(state / "pcmm" / f"usage-{name[:16]}.db", is_named=False)


class Charge(NamedTuple):
    """One request of a client that has a quota. `is_retry` forbids paying for it a second time."""

    grant: Grant
    model: str
    layer: int
    rows: float
    request: bytes  # a hash of all that the reply depends on
    is_retry: bool

    @property
    def account(self) -> tuple[str | None, str, int]:
        return self.grant.client, self.model, self.layer


def _is_paid_for(answer: int) -> bool:
    """Whether a request's first, second or later answer costs its rows."""
    return answer == 1 or answer > 1 + FREE_REPEATS


class Usage:
    """The file is used on a thread of its own, so that a lock on it holds up no other request."""

    def __init__(self, file: UsageFile) -> None:
        self._file = file
        self._store: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "pcmm-usage")

    def open(self) -> None:
        """Open the file, if that is still to do. Until then no client with a quota is served."""
        if self._store is not None:
            return
        path, is_named = self._file
        with contextlib.ExitStack() as stack:
            try:
                if not path.is_absolute():
                    raise OSError("this user has no home")
                if not is_named:
                    path.parent.mkdir(0o700, parents=True, exist_ok=True)
                store = sqlite3.connect(path, _OPENING_SECONDS, check_same_thread=False)
                stack.callback(store.close)
                store.executescript(_SET_UP)
                with store:  # a file that can only be read must be found out now
                    store.execute(_FORGET, (time.time() - _REMEMBERED_SECONDS,))
                    store.execute(_OF_LAYER, ("", "", 0))
            except (OSError, sqlite3.Error) as error:
                raise ValueError(
                    f"{str(path)!r} cannot hold the clients' usage ({error}). With --usage-file "
                    "(usage_file=), name a new file, or one that a server has written, in a folder "
                    "that this user may write to."
                ) from None
            stack.pop_all()
        self._store = store
        logger.info("What clients have used of their quotas is kept in %s.", path)

    def close(self) -> None:
        self._thread.shutdown()
        if self._store is not None:
            self._store.close()

    async def allowance(self, grant: Grant, model: str, layers: int) -> Allowance:
        """For a client that has a quota."""
        assert grant.quota is not None
        key = grant.client, model
        used = dict(await self._run(lambda store: store.execute(_OF_MODEL, key).fetchall()))
        left = [max(grant.quota - used.get(layer, 0), 0) for layer in range(layers)]
        return Allowance(str(grant.client), grant.quota, left)

    @contextlib.asynccontextmanager
    async def charging(self, charge: Charge) -> AsyncIterator[float]:
        """Take the rows from the quota, and give them back if the block fails. Yields the rest."""
        left = await self._run(lambda store: _take(store, charge))
        try:
            yield left
        except BaseException:
            await self._run(lambda store: _give_back(store, charge))
            raise

    async def _run(self, step: Callable[[sqlite3.Connection], _Result]) -> _Result:
        """One transaction. A request that cannot be counted is not answered."""
        deadline = time.monotonic() + _LOCKED_SECONDS  # from now, or the waits would add up

        def transaction() -> _Result:
            if (store := self._store) is None:
                raise sqlite3.OperationalError("it could not be opened")
            store.execute(f"PRAGMA busy_timeout = {1000 * max(deadline - time.monotonic(), 0):.0f}")
            with store:
                return step(store)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, transaction)
        except sqlite3.Error as error:
            logger.error("The usage file cannot be used: %s", error)
            raise Refusal(503, "the server cannot count rows. Try again shortly.") from None


def _take(store: sqlite3.Connection, charge: Charge) -> float:
    """What is left afterwards. A refusal rolls the transaction back."""
    client, quota, now = charge.grant.client, charge.grant.quota, time.time()
    assert quota is not None
    store.execute(_FORGET, (now - _REMEMBERED_SECONDS,))  # a write, which locks out other servers
    store.execute(_ADD_ANSWER, (charge.request, now))
    answer = int(store.execute(_ANSWERS, (charge.request,)).fetchone()[0])
    left: float = max(quota - store.execute(_OF_LAYER, charge.account).fetchone()[0], 0)
    if not _is_paid_for(answer):
        return left
    if answer > 1 and charge.is_retry:
        raise Refusal(
            403,
            f"this request has been answered {answer - 1} times, and another answer would be paid "
            "for again. Something on the way loses the replies; check any proxy.",
        )
    if charge.rows > left + ROW_TOLERANCE:
        raise Refusal(
            403,
            f"the client '{client}' has {whole_rows(left):,} left of its quota of {quota:,} rows, "
            f"and the request has {charge.rows:,.10g}. Ask the server's owner for a larger quota.",
        )
    store.execute(_ADD_ROWS, (*charge.account, charge.rows))
    return max(left - charge.rows, 0)


def _give_back(store: sqlite3.Connection, charge: Charge) -> None:
    """Undo the latest answer, whichever copy failed, so that one which is answered stays paid."""
    store.execute(_TAKE_ANSWER, (charge.request,))
    remaining = int(store.execute(_ANSWERS, (charge.request,)).fetchone()[0])
    if _is_paid_for(remaining + 1):
        store.execute(_ADD_ROWS, (*charge.account, -charge.rows))
