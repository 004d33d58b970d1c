"""What all of a server's requests share, and the gate that each passes: token, model and log."""

import contextlib
import threading
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPMethod

from starlette.types import Message, Receive, Scope, Send

from .._bundle.evaluator import Evaluator
from .._bundle.protocol import DIGEST_HEADER, DOCS, HEALTH, MODELS, OPENAPI, Limits, is_loopback
from .._io.terminal import escape
from .admission import GONE, Refusal
from .clients import Grant, Tokens
from .models import BundleFolder, Engine, LocalEngine, Models, ServedModel
from .monitoring import Entry, Metrics, logger
from .queue import Queue, Scheduler
from .usage import Usage, UsageFile


class Service:
    """`engine` is given each bundle as it is loaded.

    With `only_host`, a request must be addressed to that name or to loopback.
    """

    def __init__(
        self,
        sources: Sequence[BundleFolder],
        tokens: Tokens,
        limits: Limits,
        metrics: Metrics,
        *,
        usage_file: UsageFile | None = None,
        only_host: str | None = None,
        paillier: bool = False,
        concurrency: int = 2,
        engine: Callable[[Evaluator], Engine] = LocalEngine,
    ) -> None:
        self.tokens, self.limits, self.metrics, self.paillier = tokens, limits, metrics, paillier
        self.only_host = only_host
        self.usage = None if usage_file is None else Usage(usage_file)
        self.models = Models(sources, engine, paillier=paillier)
        self.queue, self.scheduler = Queue(limits, metrics), Scheduler(concurrency)
        self._reloading = threading.Lock()
        self._open_usage(is_asked_for=usage_file is not None and usage_file.is_named)
        self._review_grants()

    def reload(self, *others: tuple[str, Callable[[], object]]) -> bool:
        """Read the tokens, `others` and the bundles again. What fails stays as it was."""
        steps = [
            ("tokens", self.tokens.reload),
            ("counts of usage", self._open_usage),
            *others,
            ("models", self.models.reload),
        ]
        with self._reloading:
            complete = all([_attempt(*step) for step in steps])  # noqa: C419
            self._review_grants()
        self.metrics.reloads.labels("complete" if complete else "failed").inc()
        logger.info("Reloaded." if complete else "Reloaded all but what failed above.")
        return complete

    def close(self) -> None:
        self.scheduler.close()
        if self.usage is not None:
            self.usage.close()

    def _open_usage(self, is_asked_for: bool = False) -> None:
        """A server whose clients have no quotas writes no file of its own accord."""
        has_quotas = any(grant.quota is not None for grant in self.tokens.grants.values())
        if self.usage is not None and (is_asked_for or has_quotas):
            self.usage.open()

    def _review_grants(self) -> None:
        for grant in self.tokens.grants.values():
            for name in sorted((grant.models or set()) - self.models.by_name.keys()):
                logger.warning("[%s] is granted the model %r, which is absent.", grant.client, name)


def _attempt(what: str, reload: Callable[[], object]) -> bool:
    try:
        return reload() is not False
    except Exception as error:  # whatever it is, the other steps must be tried
        logger.error("The %s stay as they were: %s", what, error)
        return False


CUT_SHORT = "pcmm.refusal"
"""The key under which a connection leaves, in a request's scope, why it hung up."""

_OPEN_ROUTES = (HEALTH, DOCS, OPENAPI)  # they are the same whatever the models
_DIGEST = DIGEST_HEADER.encode()
_METHODS = frozenset(HTTPMethod)


class Exchange:
    """One request and its reply, with what the gate has found out about it.

    Closing a socket that has unread data resets it, and a refused sender would never learn why.
    So a refusal is sent at once, but is not over until the rest of the body has been thrown away.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        self.grant = Grant()
        self.model: ServedModel | None = None
        self.entry = Entry(
            method=scope["method"] if scope["method"] in _METHODS else None,
            peer=peer[0] if (peer := scope.get("client")) else None,
        )
        self.answering = False
        self._more_body = True

    async def receive(self) -> Message:
        message = await self._receive()
        self._more_body = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.answering, self.entry.status = True, message["status"]
            if self.model is not None:
                digest = _DIGEST, self.model.manifest.digest.encode()
                message = {**message, "headers": [*message["headers"], digest]}
        elif self.entry.status >= 400 and not message.get("more_body"):
            await self._send({**message, "more_body": True})
            while self._more_body:
                await self.receive()
            message = {"type": "http.response.body"}
        await self._send(message)

    def note(self, refusal: Refusal) -> None:
        self.entry.status = refusal.status_code
        self.entry.reason = escape(refusal.logged, limit=300)

    async def answer(self, attempt: Awaitable[None]) -> None:
        """Let `attempt` send the reply, or else send the `Refusal` that it raises."""
        try:
            await attempt
            return
        except Refusal as refusal:
            self.note(refusal)
            response = refusal.response()
        if not self.answering:  # here, where no traceback keeps the body alive
            await response(self.scope, self.receive, self.send)


class Gate:
    """It reads no body for a request that it refuses. `route` answers, or raises a `Refusal`."""

    def __init__(self, service: Service, route: Callable[[Exchange], Awaitable[None]]) -> None:
        self._service, self._route = service, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, exchange = time.perf_counter(), Exchange(scope, receive, send)
        try:
            await exchange.answer(self._pass(exchange))
        finally:
            if CUT_SHORT in scope and exchange.entry.status in (200, GONE):
                exchange.note(scope[CUT_SHORT])
            entry, metrics = exchange.entry, self._service.metrics
            seconds, route = time.perf_counter() - start, entry.route or "none"
            metrics.requests.labels(route, entry.status).inc()
            metrics.request_seconds.labels(route).observe(seconds)
            entry.ms = round(1000 * seconds, 1)
            entry.write()

    async def _pass(self, exchange: Exchange) -> None:
        self._check_host(exchange)
        if exchange.path not in _OPEN_ROUTES:
            self._check(exchange)
        await self._route(exchange)

    def _check_host(self, exchange: Exchange) -> None:
        """Any web page can have its own name resolved to loopback, and then read our replies."""
        own, stated = self._service.only_host, exchange.headers.get(b"host")
        if own is None or stated is None:  # a browser always states one
            return
        with contextlib.suppress(ValueError):
            parts = urllib.parse.urlsplit(f"//{stated.decode('ascii')}")
            host = parts.hostname or ""
            if parts.username is None and (is_loopback(host) or host == own.lower()):
                return
        raise Refusal(
            421,
            "this server has no token, so it answers only requests whose Host is localhost or a "
            "loopback address. To serve other names, give it a token or --allow-no-token.",
        )

    def _check(self, exchange: Exchange) -> None:
        exchange.grant = self._service.tokens.check(exchange.headers.get(b"authorization", b""))
        exchange.entry.client = exchange.grant.client
        self._choose_model(exchange)
        if exchange.model is not None:
            digest = exchange.model.manifest.digest
            if exchange.headers.get(_DIGEST, digest.encode()) != digest.encode():
                raise Refusal(
                    409,
                    f"the server's model has changed: its digest is now {digest}. Load the model "
                    "again.",
                )

    def _choose_model(self, exchange: Exchange) -> None:
        """A model that the token does not cover is as good as absent."""
        models, grant = self._service.models, exchange.grant
        served, name = models.by_name, models.sole
        if named := exchange.path.startswith(f"{MODELS}/"):
            name, slash, rest = exchange.path.removeprefix(f"{MODELS}/").partition("/")
            exchange.path = slash + rest
        if name is not None and name in served and grant.covers(name):
            exchange.model, exchange.entry.model = served[name], name
        elif named or exchange.path.startswith("/v1/"):
            fault = (
                f"there is no model '{escape(name, limit=80)}'" if named else "no model is named"
            )
            choices = escape(", ".join(filter(grant.covers, served)), limit=300) or "none"
            reason = f"{fault}. End the address with {MODELS}/NAME. The names are: {choices}."
            raise Refusal(404, reason, logged="no such model")
