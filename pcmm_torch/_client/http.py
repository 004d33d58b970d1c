"""The transport to `pcmm serve`: HTTP/1.1 to one address, and the server's routes and limits.

A connection is kept alive, with time-outs, retries and a cap on every reply.

The usual clients time each read by itself, so a reply that trickles can hold them for ever. Here
the whole head, and then each chunk of the body, has one deadline.
"""

import bisect
import contextlib
import http
import json
import math
import os
import random
import re
import select
import socket
import ssl
import time
import urllib.parse
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from .._bundle import protocol
from .._bundle.manifest import Manifest, check_digest
from .._bundle.protocol import (
    BINARY,
    CHUNK_BYTES,
    DIGEST_HEADER,
    FRAME_BYTES,
    Cost,
    Limits,
    checked_token,
    cost,
    is_compact,
)
from .._errors import FormatError, PcmmError, ServerError
from .._io.container import peek
from .._io.extras import require
from .._io.files import StrPath
from .._io.limits import LimitError, limit
from .._io.terminal import escape
from .._plan.geometry import Shape
from .product import BadReply, Resize

require("serve", "h11", purpose="loading a model from a server")

import h11  # noqa: E402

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


import h11  # noqa: E402

_PASSING = (408, 429, 502, 503)  # 408 and 503 are ours, and the rest a proxy's
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_FIRST_CONTACT_SECONDS = 3.0  # an address that has never answered is more likely wrong than down
_PORTS = {"http": 80, "https": 443}
_PHRASES = {status.value: status.phrase for status in http.HTTPStatus}
_NOT_OURS = "Check that the address is that of `pcmm serve`."
_PROXY_REMEDIES = {
    413: "A proxy on the way takes no request of this size. Raise its limit (in nginx, "
    "client_max_body_size).",
    504: "A proxy on the way gave up waiting. Raise its time-out (in nginx, proxy_read_timeout).",
}


class Refused(ServerError):
    """The server answered and said no, or a proxy did so in its stead."""

    def __init__(self, message: str, status: int = 0, by_proxy: bool = False) -> None:
        super().__init__(message)
        self.status, self.by_proxy = status, by_proxy


class _Address(NamedTuple):
    scheme: str
    host: str
    port: int
    authority: str
    prefix: str  # the path before the routes


class Transport:
    """Follows no redirect and uses no proxy, so it contacts the given address and no other.

    Every request is safe to repeat, since the server keeps no session.
    """

    def __init__(
        self, url: str, *, token: str | None, ca_file: StrPath | None, timeout: float
    ) -> None:
        self._address = address = _parse_url(url)
        self.url = f"{address.scheme}://{address.authority}{address.prefix}"
        self.timeout = _checked_timeout(timeout)
        self.digest: str | None = None  # once set, every request and reply is held to it
        self._headers = [("host", address.authority), ("accept-encoding", "identity")]
        if token is not None:
            self._headers.append(("authorization", f"Bearer {checked_token(token)}"))
        self._tls = _tls_context(self.url, ca_file)
        self._reached = False
        # By process: on its parent's socket, a forked child could read the parent's reply.
        self._idle: dict[int, list[Connection]] = {}
        weakref.finalize(self, _close_all, self._idle)

    def request(self, path: str, body: bytes | None = None, *, most: int) -> bytes:
        """GET `path`, or POST `body` to it, for a reply of at most `most` bytes."""
        # After a 504 the same work would take as long again, so the caller must send less.
        passing = (*_PASSING, 504) if body is None else _PASSING
        deadline, pauses = math.inf, _pauses()
        while True:
            try:
                reply = self._attempt(path, body, most)
            except Overlong:
                raise BadReply(
                    f"{self._subject} sent more than the {most:,} bytes that its reply can have. "
                    f"{_NOT_OURS}"
                ) from None
            except OSError as error:
                fault, wanted = self._lost(error), 0.0
            else:
                self._reached = True
                if reply.status not in passing:
                    return self._accepted(reply)
                fault, wanted = f"answers {_reason(reply)}", _retry_after(reply)
            patience = self.timeout if self._reached else min(self.timeout, _FIRST_CONTACT_SECONDS)
            if deadline == math.inf:
                deadline = time.monotonic() + patience
            if (left := deadline - time.monotonic()) <= 0:
                raise ServerError(f"after trying for {patience:g} s, {self._subject} {fault}")
            time.sleep(min(wanted + next(pauses), left))

    @property
    def _subject(self) -> str:
        return f"the server at {self.url}"

    def _attempt(self, path: str, body: bytes | None, most: int) -> Reply:
        headers = self._headers.copy()
        if self.digest is not None:
            headers.append((DIGEST_HEADER, self.digest))
        if body is not None:
            headers += [("content-type", BINARY), ("content-length", str(len(body)))]
        method = "GET" if body is None else "POST"
        request = h11.Request(method=method, target=self._address.prefix + path, headers=headers)
        idle = self._idle.setdefault(os.getpid(), [])
        connection = self._take(idle)
        try:
            reply = connection.exchange(request, body or b"", most)
        except BaseException:
            connection.close()
            raise
        idle.append(connection)
        return reply

    def _take(self, idle: list[Connection]) -> Connection:
        with contextlib.suppress(IndexError):  # another thread may have taken the last one
            while not (connection := idle.pop()).is_reusable():
                connection.close()
            return connection
        return Connection(self._address.host, self._address.port, self._tls, self.timeout)

    def _lost(self, error: OSError) -> str:
        """What went wrong, if trying again may help. Otherwise a `ServerError`."""
        detail = escape(error.strerror or error, limit=200).rstrip(".")
        if isinstance(error, TimeoutError):
            # A server that is still computing would only be given the same work again.
            fault = (
                f"did not answer within {self.timeout:g} s. Check the address, or for a slow "
                "server raise the timeout."
            )
        elif isinstance(error, ssl.SSLCertVerificationError):
            fault = (
                f"has a certificate that cannot be trusted ({escape(error.verify_message)}). If it "
                "is self-signed, give it as ca_file= (--ca-file)."
            )
        elif isinstance(error, ssl.SSLError | socket.gaierror) and not self._reached:
            fault = f"cannot be reached ({detail}). Check the address, and http:// or https://."
        else:
            return (
                f"cannot be reached ({detail}). Check that it is running, the address, and "
                "http:// or https://."
            )
        raise ServerError(f"{self._subject} {fault}") from None

    def _accepted(self, reply: Reply) -> bytes:
        digest = reply.headers.get(DIGEST_HEADER.encode(), b"").decode("latin-1")
        if self.digest is not None and digest not in ("", self.digest):
            raise ServerError(
                f"the model on {self._subject} has changed: its digest was {self.digest} and is "
                f"now {escape(digest, limit=80)}. Load the model again."
            )
        if reply.status == 200 and digest:
            return reply.body
        by_proxy = not digest and reply.status in _PROXY_REMEDIES
        if reply.status == 401:
            remedy = "Give its token as token= (--token-file, or PCMM_TOKEN)."
        elif 300 <= reply.status < 400:
            remedy = "Redirects are not followed, so give the final address."
        elif by_proxy:
            remedy = _PROXY_REMEDIES[reply.status]
        else:
            remedy = "" if digest or _detail(reply) != _PHRASES.get(reply.status) else _NOT_OURS
        message = f"{self._subject} answers {_reason(reply)} {remedy}".rstrip()
        raise Refused(message, reply.status, by_proxy)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model that uses a server cannot be pickled, as its token would be written out. "
            "Call pcmm_torch.load(url) in each process."
        )


def _close_all(idle: dict[int, list[Connection]]) -> None:
    for connections in idle.values():
        for connection in connections:
            connection.close()


def _pauses() -> Iterator[float]:
    """Doubling, with jitter so that clients refused together do not return together."""
    pause, jitter = _FIRST_PAUSE, random.Random()
    while True:
        yield pause * jitter.uniform(0.5, 1)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _retry_after(reply: Reply) -> float:
    text = reply.headers.get(b"retry-after", b"")
    return float(text) if text.isdigit() else 0.0


def _detail(reply: Reply) -> object:
    """The server's own words, or else the status's name."""
    try:
        return json.loads(reply.body)["detail"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return _PHRASES.get(reply.status)


def _reason(reply: Reply) -> str:
    return f"{reply.status}: {escape(_detail(reply) or 'no reason', limit=600).rstrip('.')}."


def _parse_url(url: str) -> _Address:
    """No message quotes an address that may hold a secret."""
    if any(mark in url for mark in "@?#"):
        raise ValueError(
            "a server's address can have no user, password, query or fragment. Give a token as "
            "token= (--token-file, or PCMM_TOKEN)."
        )
    with contextlib.suppress(ValueError, KeyError):
        parts = urllib.parse.urlsplit(url)
        host, usual = (parts.hostname or "").encode("idna").decode(), _PORTS[parts.scheme]
        if url.isprintable() and re.fullmatch(r"[\w.:%-]+", host) and parts.port != 0:
            port, name = parts.port or usual, f"[{host}]" if ":" in host else host
            prefix = urllib.parse.quote(parts.path.rstrip("/"), safe="/%:=+,;~")
            authority = name if port == usual else f"{name}:{port}"
            return _Address(parts.scheme, host, port, authority, prefix)
    raise ValueError(f"{url[:200]!r} is not a server's address, such as 'http://127.0.0.1:8000'")


def _checked_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not 0 < timeout <= 10**6:
        raise ValueError(f"timeout must be over 0 and at most a million seconds, not {timeout}")
    return timeout


def _tls_context(url: str, ca_file: StrPath | None) -> ssl.SSLContext | None:
    if not url.startswith("https:"):
        if ca_file is not None:
            raise ValueError(f"a CA file was given, but {url} does not use TLS; use https://")
        return None
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise ValueError(f"the CA file {str(ca_file)!r} has no certificate in PEM form") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(ca_file)) from None


_FIRST_WORK = 50_000_000  # about a second for a server, and well under a minute for a Raspberry Pi


class Remote:
    """A server, held to the model that it had at first. It is thread-safe."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        digest: str | None = None,
        ca_file: StrPath | None = None,
        timeout: float = 60,
    ) -> None:
        self._transport = Transport(url, token=token, ca_file=ca_file, timeout=timeout)
        self.url = self._transport.url
        data = self._transport.request(protocol.MANIFEST, most=limit("max_header_bytes"))
        with self.checking("manifest"):
            self.manifest = Manifest.parse(data)
            check_digest(self.manifest, digest)
        self._transport.digest = self.manifest.digest
        numbered = enumerate(self.manifest.layers)
        self._paths = {name: protocol.LAYER.format(index=index) for index, name in numbered}
        self._limits, self.takes_compact = self._get_limits()
        self._work_per_second = 0.0
        # What a proxy on the way allows. It states nothing, so these shrink with its refusals.
        self._proxy_body, self._safe_work, self._patience = math.inf, _FIRST_WORK, timeout

    def __repr__(self) -> str:
        return f"Remote({self.url!r}, digest={self.manifest.digest!r})"

    def client_half(self) -> bytes:
        data = self._transport.request(protocol.CLIENT, most=self.manifest.client.size)
        with self.checking("client half"):
            self.manifest.client.verify(data, "the client half")
        return data

    def __call__(self, name: str, request: Any) -> Any:
        reply = self.post(name, request.to_bytes(), request._shape, request._scheme.key_bits)
        try:
            return type(request).from_bytes(reply)
        except PcmmError as error:  # even one about a limit, as the reply's size was agreed
            raise self._bad(f"reply for layer '{escape(name)}'", error) from None

    def post(self, name: str, request: bytes, shape: Shape, key_bits: int) -> bytes:
        """One request and its reply, as bytes."""
        asked = cost(self.manifest.layer(name), shape, key_bits, is_compact(peek(request)))
        start = time.monotonic()
        try:
            reply = self._transport.request(self._paths[name], request, most=asked.reply)
        except Refused as refusal:
            if self._will_send_less(refusal, asked, shape[0], time.monotonic() - start):
                raise Resize(str(refusal)) from None
            raise
        self._work_per_second = asked.work / max(time.monotonic() - start, 1e-3)
        return reply

    def _will_send_less(self, refusal: Refused, asked: Cost, samples: int, seconds: float) -> bool:
        """Learn from a refusal. If so, `fit` allows no request as large as the one refused."""
        if not refusal.by_proxy:
            if refusal.status == 413:
                self._limits, _ = self._get_limits()  # it may have been restarted with others
            return refusal.status == 413 and bool(self._limits.excess(asked))
        if refusal.status == 413:
            self._proxy_body = min(self._proxy_body, (FRAME_BYTES + asked.body) // 2)
        else:
            self._safe_work = min(self._safe_work, asked.work // 2)
            self._patience, self._work_per_second = min(self._patience, seconds), 0.0
        return samples > 1

    def fit(self, name: str, shape: Shape, key_bits: int, compact: bool = False) -> int:
        """How many of the samples fit the limits and, at the server's last pace, the time-out."""
        layer, limits, (count, *sample) = self.manifest.layer(name), self._limits, shape
        affordable = max(self._safe_work, self._work_per_second * self._patience / 4)

        def asked(count: int) -> Cost:
            return cost(layer, (count, *sample), key_bits, compact)

        def too_many(count: int) -> bool:
            wanted = asked(count)
            unwise = wanted.work > affordable or wanted.body > self._proxy_body
            return unwise or bool(limits.excess(wanted))

        if not too_many(count):
            return count
        if excess := limits.excess(asked(1)):
            raise Refused(
                f"one sample of shape {shape[1:]} for layer '{escape(name)}' asks {self.url} for "
                f"{excess}. Use smaller inputs, or raise that limit on the server.",
                status=413,
            )
        return max(bisect.bisect_left(range(1, count), True, key=too_many), 1)

    def _get_limits(self) -> tuple[Limits, bool]:
        """The limits, and whether the server takes compact ciphertexts."""
        data = self._transport.request(protocol.LIMITS, most=FRAME_BYTES)
        try:
            stated = json.loads(data)
            return Limits.from_json(stated), stated.get(protocol.TAKES_COMPACT) is True
        except (ValueError, RecursionError) as error:
            raise BadReply(f"the limits from {self.url} cannot be read: {error}") from None

    @contextlib.contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """Say where bad data came from."""
        try:
            yield
        except LimitError:
            raise
        except FormatError as error:
            raise self._bad(what, error) from None

    def _bad(self, what: str, error: Exception) -> BadReply:
        return BadReply(f"the {what} from {self.url} is refused: {error}")
