"""A client's HTTP: one address, kept alive, with time-outs, retries and a cap on every reply."""

import contextlib
import functools
import json
import math
import os
import random
import socket
import ssl
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from .._bundle.protocol import BINARY, CHUNK_BYTES, DIGEST_HEADER
from .._display.terminal import inert
from .._errors import ServerError
from .._io.atomic import StrPath
from .._io.extras import require

require("serve", "httpx", purpose="loading a model from a server")

import httpx  # noqa: E402

_PASSING = (408, 429, 502, 503, 504)  # 408 and 503 are ours, and the rest a proxy's
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_FIRST_CONTACT_SECONDS = 3.0  # an address that has never answered is more likely wrong than down
_REASON_BYTES = 2**16

_parsed = functools.lru_cache(maxsize=1024)(httpx.URL)


class Refused(ServerError):
    """The server answered, and said no."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class _Reply(NamedTuple):
    status: int
    headers: httpx.Headers
    body: bytes


class Transport:
    """Follows no redirect and uses no proxy, so it contacts the given address and no other.

    Every request is safe to repeat, since the server keeps no state.
    """

    def __init__(
        self, url: str, *, token: str | None, ca_file: StrPath | None, timeout: float
    ) -> None:
        self.url = _checked_url(url)
        self.timeout = _checked_timeout(timeout)
        self.digest: str | None = None  # once set, every request and reply is held to it
        self._headers = [
            ("host", _parsed(self.url).netloc.decode()),
            ("accept-encoding", "identity"),
        ]
        if token is not None:
            self._headers.append(("authorization", f"Bearer {_checked_token(token)}"))
        self._tls = _tls_context(self.url, ca_file)
        self._extensions = {"timeout": httpx.Timeout(timeout).as_dict()}
        self._reached = False
        self._open()

    def _open(self) -> None:
        # httpx's Client would add only what is unwanted here: cookies, redirects and proxies.
        self._pool = httpx.HTTPTransport(verify=self._tls, trust_env=False)
        self._process = os.getpid()
        weakref.finalize(self, self._pool.close)

    def request(self, path: str, body: bytes | None = None, *, most: int) -> bytes:
        """GET `path`, or POST `body` to it, for a reply of at most `most` bytes."""
        deadline, pauses = math.inf, _pauses()
        while True:
            try:
                reply = self._attempt(path, body, most)
            except httpx.TransportError as error:
                fault, wanted = self._lost(error), 0.0
            else:
                self._reached = True
                if reply.status not in _PASSING:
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

    def _attempt(self, path: str, body: bytes | None, most: int) -> _Reply:
        if self._process != os.getpid():
            self._open()  # on its parent's socket, a forked child could read the parent's reply
        url, headers = _parsed(self.url + path), self._headers.copy()
        if self.digest is not None:
            headers.append((DIGEST_HEADER, self.digest))
        if body is not None:
            headers += [("content-type", BINARY), ("content-length", str(len(body)))]
        method, stream = "GET" if body is None else "POST", httpx.ByteStream(body or b"")
        request = httpx.Request(
            method, url, headers=headers, stream=stream, extensions=self._extensions
        )
        with contextlib.closing(self._pool.handle_request(request)) as reply:
            data = self._read(reply, most if reply.status_code == 200 else _REASON_BYTES)
        return _Reply(reply.status_code, reply.headers, data)

    def _read(self, reply: httpx.Response, most: int) -> bytes:
        """The body as it came, never decompressed. httpx's time-out would let it trickle."""
        parts, size, deadline = [], 0, time.monotonic() + self.timeout
        for part in reply.iter_raw():
            if size % CHUNK_BYTES + len(part) >= CHUNK_BYTES:
                deadline = time.monotonic() + self.timeout
            elif time.monotonic() > deadline:
                raise httpx.ReadTimeout("the reply is too slow")
            parts.append(part)
            if (size := size + len(part)) > most:
                raise ServerError(
                    f"{self._subject} sent more than the {most:,} bytes that its reply can have. "
                    "Check that the address is that of `pcmm serve`."
                )
        return b"".join(parts)

    def _lost(self, error: httpx.TransportError) -> str:
        """What went wrong, if trying again may help. Otherwise a `ServerError`."""
        cause: BaseException = error
        while (deeper := cause.__cause__ or cause.__context__) and not isinstance(cause, OSError):
            cause = deeper
        detail = inert(getattr(cause, "strerror", None) or error, limit=200).rstrip(".")
        if isinstance(error, httpx.TimeoutException):
            # A server that is still computing would only be given the same work again.
            fault = (
                f"did not answer within {self.timeout:g} s. Check the address, or for a slow "
                "server raise the timeout."
            )
        elif isinstance(cause, ssl.SSLCertVerificationError):
            fault = (
                f"has a certificate that cannot be trusted ({inert(cause.verify_message)}). If it "
                "is self-signed, give it as ca_file= (--ca-file)."
            )
        elif isinstance(cause, ssl.SSLError | socket.gaierror) and not self._reached:
            fault = f"cannot be reached ({detail}). Check the address, and http:// or https://."
        else:
            return (
                f"cannot be reached ({detail}). Check that it is running, the address, and "
                "http:// or https://."
            )
        raise ServerError(f"{self._subject} {fault}") from None

    def _accepted(self, reply: _Reply) -> bytes:
        digest = reply.headers.get(DIGEST_HEADER)
        if self.digest is not None and digest not in (None, self.digest):
            raise ServerError(
                f"the model on {self._subject} has changed: its digest was {self.digest} and is "
                f"now {inert(digest, limit=80)}. Load the model again."
            )
        if reply.status == 200 and digest is not None:
            return reply.body
        if reply.status == 401:
            remedy = "Give its token as token= (--token-file, or PCMM_TOKEN)."
        elif 300 <= reply.status < 400:
            remedy = "Redirects are not followed, so give the final address."
        else:
            remedy = "" if digest else "Check that the address is that of `pcmm serve`."
        raise Refused(f"{self._subject} answers {_reason(reply)} {remedy}".rstrip(), reply.status)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model that uses a server cannot be pickled, as its token would be written out. "
            "Call pcmm_torch.load(url) in each process."
        )


def _pauses() -> Iterator[float]:
    """Doubling, with jitter so that clients refused together do not return together."""
    pause, jitter = _FIRST_PAUSE, random.Random()
    while True:
        yield pause * jitter.uniform(0.5, 1)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _retry_after(reply: _Reply) -> float:
    text = reply.headers.get("retry-after", "")
    return float(text) if text.isascii() and text.isdigit() else 0.0


def _reason(reply: _Reply) -> str:
    try:
        detail = json.loads(reply.body)["detail"]
    except (ValueError, TypeError, KeyError, RecursionError):
        detail = httpx.codes.get_reason_phrase(reply.status)
    return f"{reply.status}: {inert(detail, limit=600).rstrip('.')}."


def _checked_url(url: str) -> str:
    """`url` with no final slash. No message quotes one that may hold a secret."""
    if any(mark in url for mark in "@?#"):
        raise ValueError(
            "a server's address can have no user, password, query or fragment. Give a token as "
            "token= (--token-file, or PCMM_TOKEN)."
        )
    try:
        parsed = httpx.URL(url)
        parsed.raw_host.decode().encode("idna")
        valid = parsed.scheme in ("http", "https") and parsed.host
        if valid and (parsed.port is None or 0 < parsed.port < 2**16):
            return str(parsed).rstrip("/")
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise ValueError(f"{url[:200]!r} is not a server's address, such as 'http://127.0.0.1:8000'")


def _checked_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not 0 < timeout <= 10**6:
        raise ValueError(f"timeout must be over 0 and at most a million seconds, not {timeout}")
    return timeout


def _checked_token(token: str) -> str:
    if not isinstance(token, str):
        raise TypeError(f"token must be a str, not {type(token).__name__}")
    token = token.strip()
    if not token or not all("!" <= character <= "~" for character in token):
        raise ValueError("token must be printable ASCII with no spaces, and not empty")
    return token


def _tls_context(url: str, ca_file: StrPath | None) -> ssl.SSLContext:
    if not url.startswith("https:"):
        if ca_file is not None:
            raise ValueError(f"a CA file was given, but {url} does not use TLS; use https://")
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused, and spares loading certificates
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise ValueError(f"the CA file {str(ca_file)!r} has no certificate in PEM form") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(ca_file)) from None
