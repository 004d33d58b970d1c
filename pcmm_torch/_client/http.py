"""A client's HTTP: one address, kept alive, with time-outs, retries and a cap on every reply."""

import contextlib
import http
import json
import math
import os
import random
import re
import socket
import ssl
import time
import urllib.parse
import weakref
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from .._bundle.protocol import BINARY, DIGEST_HEADER, checked_token
from .._display.terminal import inert
from .._errors import ServerError
from .._io.atomic import StrPath
from .._io.extras import require
from .product import BadReply

require("serve", "h11", purpose="loading a model from a server")

import h11  # noqa: E402

from .connection import Connection, Overlong, Reply  # noqa: E402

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
        detail = inert(error.strerror or error, limit=200).rstrip(".")
        if isinstance(error, TimeoutError):
            # A server that is still computing would only be given the same work again.
            fault = (
                f"did not answer within {self.timeout:g} s. Check the address, or for a slow "
                "server raise the timeout."
            )
        elif isinstance(error, ssl.SSLCertVerificationError):
            fault = (
                f"has a certificate that cannot be trusted ({inert(error.verify_message)}). If it "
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
                f"now {inert(digest, limit=80)}. Load the model again."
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
    return f"{reply.status}: {inert(_detail(reply) or 'no reason', limit=600).rstrip('.')}."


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
