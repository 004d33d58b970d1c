"""What every request passes on its way to a route: the token, the model's digest, and the count."""

import hashlib
import hmac
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._bundle.protocol import DIGEST_HEADER, DOCS, HEALTH, OPENAPI
from .metrics import Metrics
from .refusal import Refusal

_OPEN_ROUTES = (HEALTH, DOCS, OPENAPI)  # they are the same whatever the model
_DIGEST = DIGEST_HEADER.encode()


def _hashed(token: bytes) -> bytes:
    """Hashes are compared, so that not even the token's length shows in the time taken."""
    return hashlib.sha256(token).digest()


class Gate:
    """ASGI middleware. It reads no body for a request that it refuses."""

    def __init__(self, app: ASGIApp, *, token: str | None, digest: str, metrics: Metrics) -> None:
        self._app, self._digest, self._metrics = app, digest.encode(), metrics
        self._token_hash = None if token is None else _hashed(token.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, exchange = time.perf_counter(), _Exchange(receive, send)
        app = self._app
        if scope["path"] not in _OPEN_ROUTES:
            headers = dict(scope["headers"])
            refusal = self._check_token(headers.get(b"authorization", b""))
            if refusal is None:
                exchange.headers.append((_DIGEST, self._digest))
                refusal = self._check_digest(headers.get(_DIGEST, self._digest))
            if refusal is not None:
                app = refusal.response()
        try:
            await app(scope, exchange.receive, exchange.send)
        finally:
            route = getattr(scope.get("route"), "path", "none")
            self._metrics.requests.labels(route, exchange.status).inc()
            self._metrics.request_seconds.labels(route).observe(time.perf_counter() - start)

    def _check_token(self, authorization: bytes) -> Refusal | None:
        if self._token_hash is None:
            return None
        kind, _, token = authorization.partition(b" ")
        if kind.lower() != b"bearer":
            return Refusal(401, "this server needs a bearer token, and the request has none")
        if not hmac.compare_digest(_hashed(token.strip()), self._token_hash):
            return Refusal(401, "the bearer token is not this server's")
        return None

    def _check_digest(self, expected: bytes) -> Refusal | None:
        if expected == self._digest:
            return None
        return Refusal(
            409,
            f"the server's model has changed: its digest is now {self._digest.decode()}. Load the "
            "model again.",
        )


class _Exchange:
    """One request's messages. Notes the status, adds headers, and hears a refused sender out.

    Closing a socket that has unread data resets it, and the sender would never learn the reason.
    So a refusal is sent at once, but is not over until the rest of the body has been thrown away.
    """

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._more_body = True
        self.status = 500
        self.headers: list[tuple[bytes, bytes]] = []

    async def receive(self) -> Message:
        message = await self._receive()
        self._more_body = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message = {**message, "headers": [*message["headers"], *self.headers]}
        elif self.status >= 400 and not message.get("more_body"):
            await self._send({**message, "more_body": True})
            while self._more_body:
                await self.receive()
            message = {"type": "http.response.body"}
        await self._send(message)
