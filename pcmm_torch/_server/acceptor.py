"""Takes connections, up to a number that leaves the process some file descriptors.

asyncio's own loop accepts without end, holds unfinished TLS handshakes where nobody can count them,
and once the descriptors are gone writes a traceback for every connection that waits.
"""

import asyncio
import contextlib
import math
import resource
import socket
from collections.abc import Callable

from .connection import TimedConnection
from .listener import Listener
from .log import logger

_SPARE_FILES = 64  # for bundles, the usage file, Ray and Python's imports
_GRACE_SECONDS = 0.5  # that a peer may keep the server waiting before it must make way
_PAUSE_SECONDS = 0.05
_COMPLAINT_SECONDS = 60.0


def affordable(connections: int) -> int:
    """As many of `connections` as the limit on open files allows. It is raised if it can be."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + _SPARE_FILES
    if soft == resource.RLIM_INFINITY or wanted <= soft:
        return connections
    files = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    except (OSError, OverflowError, ValueError):  # the kernel has a limit of its own
        files = soft
    if files < wanted:
        connections = min(max(files - _SPARE_FILES, files // 2), connections)
        logger.warning("`ulimit -n` is %d, so the server takes %d connections.", files, connections)
    return connections


class Acceptor:
    """When all `most` are taken, the peer that has kept the server waiting longest makes way."""

    def __init__(self, listener: Listener, most: int, patience: float) -> None:
        self._listener, self._most, self._patience = listener, most, patience
        self._open: dict[TimedConnection, asyncio.Task[None]] = {}
        self._complained_at = -math.inf

    def __len__(self) -> int:
        return len(self._open)

    async def run(self, connect: Callable[[], TimedConnection]) -> None:
        loop = asyncio.get_running_loop()
        self._listener.socket.setblocking(False)
        while True:
            try:
                peer, _ = await loop.sock_accept(self._listener.socket)
            except ConnectionError:
                continue
            except OSError as error:
                self._complain(f"Connections cannot be accepted: {error.strerror}.")
                await self._make_way()
                continue
            with contextlib.ExitStack() as stack:
                stack.enter_context(peer)
                while len(self._open) >= self._most:
                    self._complain(f"All {self._most:,} connections are taken (--max-connections).")
                    await self._make_way()
                stack.pop_all()
            connection = connect()
            self._open[connection] = loop.create_task(self._hold(peer, connection))

    async def _hold(self, peer: socket.socket, connection: TimedConnection) -> None:
        tls = self._listener.tls
        try:
            with contextlib.suppress(OSError):  # from a handshake
                await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: connection,
                    peer,
                    ssl=tls,
                    ssl_handshake_timeout=self._patience if tls else None,
                )
                await connection.lost.wait()
        finally:
            del self._open[connection]

    async def _make_way(self) -> None:
        """Close one connection, or else pause. Newcomers wait in the system's backlog meanwhile."""
        slowest = max(self._open, key=TimedConnection.kept_waiting, default=None)
        if slowest is None or slowest.kept_waiting() < _GRACE_SECONDS:
            await asyncio.sleep(_PAUSE_SECONDS)
            return
        task = self._open[slowest]
        slowest.make_way()
        task.cancel()  # which ends a handshake
        await asyncio.wait([task])

    def _complain(self, text: str) -> None:
        if (now := asyncio.get_running_loop().time()) > self._complained_at + _COMPLAINT_SECONDS:
            self._complained_at = now
            logger.warning(text)
