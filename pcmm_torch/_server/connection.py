"""uvicorn's HTTP/1.1 connection, with a clock on the peer.

uvicorn has no time-out for a request's head, its body, or a reply that nobody reads. A stalled head
never reaches the application, so all three are timed here.
"""

import asyncio
from http import HTTPStatus
from typing import Any, cast

import h11
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from .._bundle.protocol import CHUNK_BYTES
from .gate import CUT_SHORT
from .log import Entry
from .metrics import Metrics
from .refusal import Refusal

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
