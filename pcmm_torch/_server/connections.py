"""A server's socket and TLS settings, and its connections: how many, and a clock on each peer.

uvicorn has no time-out for a request's head, its body, or a reply that nobody reads. A stalled head
never reaches the application, so all three are timed here.

asyncio's own loop accepts without end, holds unfinished TLS handshakes where nobody can count them,
and once the descriptors are gone writes a traceback for every connection that waits.
"""

import asyncio
import contextlib
import errno
import ipaddress
import math
import resource
import socket
import ssl
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn, cast

import h11
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from .._bundle.protocol import CHUNK_BYTES
from .admission import Refusal
from .monitoring import Entry, Metrics, logger
from .service import CUT_SHORT


class Listener:
    """A port that is bound, and refuses connections until `socket.listen` is called."""

    def __init__(
        self,
        host: str,
        port: int,
        *,
        beyond_loopback: bool = False,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
    ) -> None:
        self._tls_files = tls_cert, tls_key
        self.reload()
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise ValueError(f"--host {host!r} is neither an address nor a known name") from None
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        self.is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not (self.is_loopback or beyond_loopback):
            raise ValueError(
                f"--host {host} is open to other machines, and there is no token. Set PCMM_TOKEN "
                "or give --token-file or --clients; or add --allow-no-token, to serve whoever can "
                "connect."
            )
        # With the protocol named, asyncio turns Nagle's delay off, which would cost 40 ms a reply.
        self.socket = socket.socket(family, kind, protocol)
        try:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(address)
        except OSError as error:
            self.socket.close()
            option = "--host" if error.errno == errno.EADDRNOTAVAIL else "--port"
            raise OSError(
                f"cannot listen on {host}, port {port}: {error.strerror}. Choose another {option}."
            ) from None
        self.url = self.url_for_clients = self._url(host)
        if ipaddress.ip_address(address[0]).is_unspecified:  # nobody can connect to 0.0.0.0
            self.url_for_clients = self._url(socket.gethostname())

    def _url(self, host: str) -> str:
        name = f"[{host}]" if ":" in host else host
        return f"{'https' if self.tls else 'http'}://{name}:{self.socket.getsockname()[1]}"

    def reload(self) -> None:
        """Read the certificate, for the connections that are still to come."""
        self.tls = _tls_context(*self._tls_files)

    def close(self) -> None:
        self.socket.close()


def _tls_context(cert: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise ValueError("--tls-cert and --tls-key go together; give both or neither")

    def no_password() -> NoReturn:
        raise ValueError(f"the TLS key {str(key)!r} has a password; give a copy that has none")

    for path in (cert, key):
        path.open("rb").close()  # OpenSSL does not say which file it could not read
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, no_password)
    except ssl.SSLError:
        raise ValueError(
            f"{str(cert)!r} and {str(key)!r} are not a certificate and its key, both in PEM form"
        ) from None
    return context


_PARTING_SECONDS = 2  # for the last bytes to leave, and for a TLS peer to answer our close


class TimedConnection(H11Protocol):
    """Drops a peer that takes over `patience` seconds to send or read a chunk."""

    def __init__(
        self,
        config: Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        patience: float,
        metrics: Metrics,
    ) -> None:
        super().__init__(config, server_state, app_state)
        self._patience, self._metrics = patience, metrics
        self._received = 0  # since the last reply
        self.lost = asyncio.Event()
        self._restart_clock()

    def kept_waiting(self) -> float:
        """The seconds for which the peer has owed a handshake, a request or a chunk."""
        sending = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        if sending or self.flow.write_paused or self.transport.is_closing():
            return self.loop.time() - self._moved_at
        return 0.0  # it is the peer that waits

    def make_way(self) -> None:
        """Hang up at once, as the server needs the file descriptor."""
        if self.transport is not None:
            self._give_up("the request stalled while others waited to connect (--max-connections)")
            self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_clock()
        self._timer = self.loop.call_later(self._patience, self._check_clock)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.lost.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._received or self._received % CHUNK_BYTES + len(data) >= CHUNK_BYTES:
            self._restart_clock()
        self._received += len(data)
        super().data_received(data)

    def eof_received(self) -> None:
        if self.conn.their_state is h11.SEND_BODY:
            self._refuse(Refusal(400, "the body ended before its stated length. Send it again."))

    def pause_writing(self) -> None:
        self._restart_clock()
        super().pause_writing()

    def on_response_complete(self) -> None:
        self._received = 0
        self._restart_clock()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(Refusal(400, "the request is not valid HTTP/1.1"))

    def shutdown(self) -> None:
        if not self.transport.is_closing():
            super().shutdown()
        if self.transport.is_closing() and not self.transport.get_write_buffer_size():
            self._part()  # or an idle TLS client, which reads nothing, would hold up the exit

    def _restart_clock(self) -> None:
        self._moved_at = self.loop.time()

    def _check_clock(self) -> None:
        if (left := self._patience - self.kept_waiting()) > 0:
            self._timer = self.loop.call_later(left, self._check_clock)
        else:
            self._give_up(
                f"the request came too slowly: its head, and each {CHUNK_BYTES:,} bytes, must "
                f"arrive within {self._patience:g} s (--upload-timeout)"
            )

    def _give_up(self, reason: str) -> None:
        if self._received and not self.transport.is_closing():
            self._metrics.slow_peers.inc()
            reading = self.flow.write_paused
            self._refuse(Refusal(408, "the reply was read too slowly" if reading else reason))
        else:
            self._part()

    def _refuse(self, refusal: Refusal) -> None:
        """Answer in the application's stead, unless it has begun to, and hang up."""
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE) and not self.transport.is_closing():
            reply = refusal.response()
            head = h11.Response(
                status_code=reply.status_code,
                reason=HTTPStatus(reply.status_code).phrase,
                headers=[*reply.raw_headers, (b"connection", b"close")],
            )
            self.transport.write(self.conn.send(head) + reply.body)
        if self.cycle is None or self.cycle.response_complete:
            peer = self.client[0] if self.client else None
            Entry(status=refusal.status_code, peer=peer, reason=refusal.detail).write()
        else:
            cast(dict[str, object], self.cycle.scope)[CUT_SHORT] = refusal
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self._part()

    def _part(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(_PARTING_SECONDS, self.transport.abort)
        if not self.transport.is_closing():
            self.transport.close()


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
