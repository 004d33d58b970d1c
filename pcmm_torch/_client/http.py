"""The transport to `pcmm serve`: HTTP/1.1 to one address, and the server's routes and limits.

A connection is kept alive, with time-outs, retries and a cap on every reply.

The usual clients time each read by itself, so a reply that trickles can hold them for ever. Here
the whole head, and then each chunk of the body, has one deadline.

A reply that came whole from the server and is wrong is a `BadReply`, which stops a model for good.
One that did not, such as a proxy's page or a cut body, is a lost connection. A server can make any
reply look lost, and learns nothing by it: that is decided here, from the bytes alone, and a lost
reply is never decrypted. So nothing that follows from it can depend on a secret.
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
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from .._bundle import protocol
from .._bundle.manifest import AtHand, Half, Manifest, check_digest
from .._bundle.protocol import (
    BINARY,
    CHUNK_BYTES,
    DIGEST_HEADER,
    FRAME_BYTES,
    LEFT_HEADER,
    RETRY_HEADER,
    Allowance,
    Cost,
    Limits,
    checked_token,
    cost,
    is_loopback,
)
from .._errors import FormatError, ModelChangedError, PcmmError, ServerError, UnsupportedError
from .._io.container import peek
from .._io.extras import require
from .._io.files import StrPath
from .._io.limits import LimitError, limit
from .._io.terminal import escape
from .._plan.geometry import Shape
from .._tensor.tensor import read_header
from .product import BadReply, Resize
from .quota import Quota

require("serve", "h11", purpose="loading a model from a server")

import h11  # noqa: E402

_REASON_BYTES = 2**16
_SUCCESSES = (200, 206)


class Reply(NamedTuple):
    status: int
    headers: dict[bytes, bytes]
    body: bytes


def _is_from_server(status: int, headers: dict[bytes, bytes]) -> bool:
    """Whether a head announces what was asked for, and not something of a proxy's in its place."""
    return (
        status in _SUCCESSES
        and DIGEST_HEADER.encode() in headers
        and not headers.get(b"content-type", b"").lower().startswith(b"text/html")
        and headers.get(b"content-encoding", b"identity").lower() == b"identity"
    )


class Connection:
    """Any failure is an `OSError`, after which the connection must be closed."""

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
        """The reply as it came, never decompressed. Reading stops once it is past `most` bytes."""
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
        headers = dict(head.headers)
        if not _is_from_server(head.status_code, headers):
            most = _REASON_BYTES
        body, deadline = bytearray(), time.monotonic() + self._timeout
        while len(body) <= most and isinstance(event := self._next_event(deadline), h11.Data):
            if len(body) % CHUNK_BYTES + len(event.data) >= CHUNK_BYTES:
                deadline = time.monotonic() + self._timeout
            body += event.data
        return Reply(head.status_code, headers, bytes(body))

    def _next_event(self, deadline: float) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._socket.settimeout(left)
            self._http.receive_data(self._socket.recv(CHUNK_BYTES))
        return event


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
    digest: str | None  # after the #


class Transport:
    """Follows no redirect and uses no proxy, so it contacts the given address and no other.

    Every request is safe to repeat, since the server keeps no session.
    """

    def __init__(
        self, address: _Address, *, token: str | None, ca_file: StrPath | None, timeout: float
    ) -> None:
        self._address = address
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

    def request(
        self,
        path: str,
        body: bytes | None = None,
        *,
        most: int,
        is_whole: Callable[[bytes], bool],
        headers: Sequence[tuple[str, str]] = (),
    ) -> Reply:
        """GET `path`, or POST `body` to it, for a reply of at most `most` bytes.

        `is_whole` tells a whole body from a cut one, for a reply that states no length.
        """
        # After a 504 the same work would take as long again, so the caller must send less.
        passing = (*_PASSING, 504) if body is None else _PASSING
        deadline, pauses, sent_headers = math.inf, _pauses(), headers
        while True:
            try:
                reply = self._attempt(path, body, most, sent_headers)
            except OSError as error:
                fault, wanted = self._lost(error), 0.0
            else:
                self._reached, wanted = True, _retry_after(reply)
                self._check_model(reply)
                if reply.status in passing:
                    fault = f"answers {_reason(reply)}"
                elif not _is_from_server(reply.status, reply.headers):
                    # Before the manifest has come, a stranger's page means a wrong address.
                    if reply.status not in _SUCCESSES or self.digest is None:
                        raise self._refusal(reply)
                    fault = (
                        "was not heard: something on the way answers in its place. Check any "
                        "proxy, and that the address is still that of `pcmm serve`."
                    )
                elif len(reply.body) > most:
                    raise BadReply(
                        f"{self._subject} sent more than the {most:,} bytes that its reply can "
                        f"have. {_NOT_OURS}"
                    )
                elif _states_length(reply) or is_whole(reply.body):
                    return reply
                else:
                    fault = "was not heard: its reply ended early. Check any proxy on the way."
            sent_headers = [*headers, (RETRY_HEADER, "1")]
            patience = self.timeout if self._reached else min(self.timeout, _FIRST_CONTACT_SECONDS)
            if deadline == math.inf:
                deadline = time.monotonic() + patience
            if (left := deadline - time.monotonic()) <= 0:
                raise ServerError(f"after trying for {patience:g} s, {self._subject} {fault}")
            time.sleep(min(wanted + next(pauses), left))

    @property
    def _subject(self) -> str:
        return f"the server at {self.url}"

    def _attempt(
        self, path: str, body: bytes | None, most: int, more_headers: Sequence[tuple[str, str]]
    ) -> Reply:
        headers = [*self._headers, *more_headers]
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

    def _check_model(self, reply: Reply) -> None:
        digest = reply.headers.get(DIGEST_HEADER.encode(), b"").decode("latin-1")
        if self.digest is not None and digest not in ("", self.digest):
            raise ModelChangedError(
                f"the model on {self._subject} has changed: its digest was {self.digest} and is "
                f"now {escape(digest, limit=80)}. Load the model again."
            )

    def _refusal(self, reply: Reply) -> Refused:
        digest = reply.headers.get(DIGEST_HEADER.encode())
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
        return Refused(message, reply.status, by_proxy)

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


def _states_length(reply: Reply) -> bool:
    """The server always does. Chunks are a proxy's, which may not know that it has only a part."""
    return b"content-length" in reply.headers and b"transfer-encoding" not in reply.headers


def _is_json(body: bytes) -> bool:
    try:
        json.loads(body)
    except (ValueError, RecursionError):
        return False
    return True


def _is_container(body: bytes) -> bool:
    """Whether its header accounts for its length. The checksum and the points are not looked at."""
    try:
        peek(body)
    except PcmmError:
        return False
    return True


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
    if "@" in url or "?" in url:
        raise ValueError(
            "a server's address can have no user, password or query. Give a token as token= "
            "(--token-file, or PCMM_TOKEN)."
        )
    url, has_digest, digest = url.strip().partition("#")
    if has_digest and not re.fullmatch(r"(sha256:)?[0-9a-f]{64}", digest.lower()):
        raise ValueError(
            "what follows the # in a server's address must be a digest, of 64 hexadecimal digits. "
            "Copy the whole address that `pcmm serve` prints."
        )
    with contextlib.suppress(ValueError, KeyError):
        parts = urllib.parse.urlsplit(url)
        host, usual = (parts.hostname or "").encode("idna").decode(), _PORTS[parts.scheme]
        if url.isprintable() and re.fullmatch(r"[\w.:%-]+", host) and parts.port != 0:
            port, name = parts.port or usual, f"[{host}]" if ":" in host else host
            prefix = urllib.parse.quote(parts.path.rstrip("/"), safe="/%:=+,;~")
            authority = name if port == usual else f"{name}:{port}"
            return _Address(parts.scheme, host, port, authority, prefix, digest or None)
    raise ValueError(f"{url[:200]!r} is not a server's address, such as 'http://127.0.0.1:8000'")


def _check_secure(address: _Address, *, token: bool, digest: bool, insecure: bool) -> None:
    """Beyond this machine, plain HTTP shows a token to others, and lets them swap the model."""
    if not isinstance(insecure, bool):
        raise TypeError(f"insecure must be True or False, not {insecure!r}")
    if insecure or address.scheme == "https" or is_loopback(address.host):
        return
    if token:
        danger = "read the token. Use https://"
    elif not digest:
        danger = (
            "swap the model. Use https://, or the address with #DIGEST that `pcmm serve` prints"
        )
    else:
        return
    raise ValueError(
        f"http://{address.authority} is plain HTTP to another machine, so anyone on the way could "
        f"{danger}. On a network that you trust, pass insecure=True (--insecure)."
    )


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


class _Ceiling:
    """The most work in a request, as far as a proxy's time-outs have shown it.

    A 504 may have been chance, so after some answers the ceiling rises again. Each time that a rise
    ends in another 504, the next one waits longer.
    """

    _FIRST_WAIT, _LONGEST_WAIT = 2, 256

    def __init__(self) -> None:
        self.work, self._answers, self._wait = math.inf, 0, self._FIRST_WAIT

    def timed_out(self, work: int) -> None:
        if self.work < math.inf and self._answers > self._wait:
            self._wait = min(4 * self._wait, self._LONGEST_WAIT)
        self.work, self._answers = work / 2, 0

    def answered(self) -> None:
        self._answers += 1
        if self._answers > self._wait:
            self.work *= 2


class _WholeInstead(Exception):
    """A proxy has dropped a request's range, so all of the client half has come."""

    def __init__(self, data: bytes) -> None:
        self.data = data


class Remote:
    """A server, held to the model that it had at first. It is thread-safe.

    `pinned` says whether the user named that model by its digest, and `quota` is None for a client
    that has none.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        digest: str | None = None,
        ca_file: StrPath | None = None,
        timeout: float = 60,
        insecure: bool = False,
    ) -> None:
        address = _parse_url(url)
        self.pinned = digest is not None or address.digest is not None
        _check_secure(address, token=token is not None, digest=self.pinned, insecure=insecure)
        self._transport = Transport(address, token=token, ca_file=ca_file, timeout=timeout)
        self.url = self._transport.url
        with self.checking("manifest"):
            self.manifest = Manifest.parse(self._get_json(protocol.MANIFEST))
            if self.manifest.images is None:
                raise UnsupportedError(
                    f"the server at {self.url} runs an earlier release of pcmm-torch. Ask its "
                    "owner to upgrade it, which needs no change to its bundles."
                )
            check_digest(self.manifest, address.digest)
            check_digest(self.manifest, digest)
        self._transport.digest = self.manifest.digest
        numbered = enumerate(self.manifest.layers)
        self._paths = {name: protocol.LAYER.format(index=index) for index, name in numbered}
        self.quota: Quota | None = None
        if (allowance := self._read_limits()) is not None:
            self.quota = Quota(self.url, self.manifest.layers, allowance, self._read_limits)
        self._work_per_second = 0.0
        # What a proxy on the way allows. It states nothing, so these follow from its refusals.
        self._proxy_body, self._ceiling = math.inf, _Ceiling()

    def __repr__(self) -> str:
        return f"Remote({self.url!r}, digest={self.manifest.digest!r})"

    def client_half(self, at_hand: AtHand | None = None) -> bytes:
        """The whole file, of which only the parts that are not `at_hand` are fetched."""
        half = self.manifest.client
        try:
            if at_hand is None or half.header is None:
                data = self._client_span(0, half.size)
            else:
                data = self._completed(half.header, at_hand)
        except _WholeInstead as whole:
            data = whole.data
        with self.checking("client half"):
            half.verify(data, "the client half")
        return data

    def _completed(self, header: Half, at_hand: AtHand) -> bytes:
        start = self._client_span(0, header.size)
        parts: list[bytes | memoryview] = [start]
        end = header.size
        with self.checking("client half"):
            # What is fetched next tells which tensors are here, so only the true header may ask.
            header.verify(start, "its header")
            for offset, tensor in at_hand(self.manifest, start):
                parts += [self._client_span(end, header.size + offset), tensor]
                end = header.size + offset + len(tensor)
        return b"".join([*parts, self._client_span(end, self.manifest.client.size)])

    def _client_span(self, start: int, stop: int) -> bytes:
        if start == stop:
            return b""
        size = self.manifest.client.size
        is_all = stop - start == size
        reply = self._transport.request(
            protocol.CLIENT,
            most=size,
            is_whole=lambda body: len(body) in (stop - start, size),
            headers=[] if is_all else [("range", f"bytes={start}-{stop - 1}")],
        )
        if len(reply.body) == size and not is_all:
            raise _WholeInstead(reply.body)
        return reply.body

    def __call__(self, name: str, request: Any) -> Any:
        reply = self.post(name, request.to_bytes())
        try:
            return type(request).from_bytes(reply)
        except PcmmError as error:  # even one about a limit, as the reply's size was agreed
            raise self._bad(f"reply for layer '{escape(name)}'", error) from None

    def post(self, name: str, request: bytes) -> bytes:
        """One request and its reply, as bytes."""
        header = read_header(request)
        asked = cost(self.manifest.layer(name), header.shape, header.key_bits, header.compact)
        path, start = self._paths[name], time.monotonic()
        try:
            reply = self._transport.request(path, request, most=asked.reply, is_whole=_is_container)
        except Refused as refusal:
            if self._will_send_less(refusal, asked, header.shape[0]):
                raise Resize(str(refusal)) from None
            raise
        self._work_per_second = asked.work / max(time.monotonic() - start, 1e-3)
        self._ceiling.answered()
        left = reply.headers.get(LEFT_HEADER.encode(), b"")
        if self.quota is not None and re.fullmatch(rb"[0-9]{1,19}(\.[0-9]+)?", left):
            self.quota.note(name, float(left))
        return reply.body

    def _will_send_less(self, refusal: Refused, asked: Cost, samples: int) -> bool:
        """Learn from a refusal. If so, `fit` allows no request as large as the one refused."""
        if not refusal.by_proxy:
            if refusal.status == 413:
                self._read_limits()  # it may have been restarted with others
            return refusal.status == 413 and bool(self._limits.excess(asked))
        if refusal.status == 413:
            self._proxy_body = min(self._proxy_body, (FRAME_BYTES + asked.body) // 2)
        else:
            self._ceiling.timed_out(asked.work)
        return samples > 1

    def fit(self, name: str, shape: Shape, key_bits: int, compact: bool = False) -> int:
        """How many of the samples fit the limits and, at the server's last pace, the time-out."""
        layer, limits, (count, *sample) = self.manifest.layer(name), self._limits, shape
        in_time = max(_FIRST_WORK, self._work_per_second * self._transport.timeout / 4)
        affordable = min(in_time, self._ceiling.work)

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

    def _get_json(self, path: str) -> bytes:
        return self._transport.request(path, most=limit("max_header_bytes"), is_whole=_is_json).body

    def _read_limits(self) -> Allowance | None:
        """Take up the server's limits, and return the client's allowance if it has a quota."""
        try:
            stated = json.loads(self._get_json(protocol.LIMITS))
            self._limits = Limits.from_json(stated)
            return Allowance.from_json(stated, len(self.manifest.layers))
        except (ValueError, RecursionError) as error:  # it is no product, so it stops no model
            raise ServerError(f"the limits from {self.url} cannot be read: {error}") from None

    @contextlib.contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """Say where bad data came from."""
        try:
            yield
        except (LimitError, BadReply):
            raise
        except FormatError as error:
            raise self._bad(what, error) from None

    def _bad(self, what: str, error: Exception) -> BadReply:
        return BadReply(f"the {what} from {self.url} is refused: {error}")
