"""One HTTP/1.1 connection to a server, with a clock on the server.

The usual clients time each read by itself, so a reply that trickles can hold them for ever. Here
the whole head, and then each chunk of the body, has one deadline.
"""

import contextlib
import select
import socket
import ssl
import time
from typing import NamedTuple

import h11

from .._bundle.protocol import CHUNK_BYTES

_REASON_BYTES = 2**16


class Reply(NamedTuple):
    status: int
    headers: dict[bytes, bytes]
    body: bytes


class Overlong(Exception):
    """The body of a 200 has passed the size that it can have."""


class Connection:
    """Any failure is an `OSError` or `Overlong`, after which the connection must be closed."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, timeout: float) -> None:
        self._timeout, self._http = timeout, h11.Connection(h11.CLIENT)
        with contextlib.ExitStack() as stack:
            plain = stack.enter_context(socket.create_connection((host, port), timeout))
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket = tls.wrap_socket(plain, server_hostname=host) if tls else plain
            stack.pop_all()

    def close(self) -> None:
        self._socket.close()

    def is_reusable(self) -> bool:
        """Whether the last exchange ended cleanly, and nothing has come since, such as a close."""
        if self._http.our_state is not h11.IDLE or self._http.trailing_data[0]:
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(0)

    def exchange(self, request: h11.Request, body: bytes, most: int) -> Reply:
        """The reply as it came, never decompressed. If it is a 200, it may have `most` bytes."""
        # A proxy may refuse a body and hang up before it has all been sent. Its reply says why.
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            self._send(request, body)
        try:
            reply = self._receive(most)
        except h11.RemoteProtocolError:
            fault = "ended early" if self._http.trailing_data[1] else "is not HTTP"
            raise ConnectionError(f"its reply {fault}") from None
        if self._http.our_state is self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
        return reply

    def _send(self, request: h11.Request, body: bytes) -> None:
        self._socket.settimeout(self._timeout)
        head = self._http.send(request)
        for start in range(0, len(body) or 1, CHUNK_BYTES):
            self._socket.sendall(
                head + self._http.send(h11.Data(body[start : start + CHUNK_BYTES]))
            )
            head = b""
        self._http.send(h11.EndOfMessage())  # which adds no bytes, as the length was stated

    def _receive(self, most: int) -> Reply:
        deadline = time.monotonic() + self._timeout
        while not isinstance(head := self._next_event(deadline), h11.Response):
            pass  # past any 1xx
        body, deadline = bytearray(), time.monotonic() + self._timeout
        while isinstance(event := self._next_event(deadline), h11.Data):
            if len(body) % CHUNK_BYTES + len(event.data) >= CHUNK_BYTES:
                deadline = time.monotonic() + self._timeout
            body += event.data
            if head.status_code == 200 and len(body) > most:
                raise Overlong
            if head.status_code != 200 and len(body) > _REASON_BYTES:
                break  # a proxy's page, of which only the status matters
        return Reply(head.status_code, dict(head.headers), bytes(body))

    def _next_event(self, deadline: float) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._socket.settimeout(left)
            self._http.receive_data(self._socket.recv(CHUNK_BYTES))
        return event
