"""The life of a request to evaluate a layer: read, admitted, charged, computed and sent back."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator, Callable, Iterator

from fastapi import Response
from starlette.types import Receive, Scope, Send

from .._bundle.manifest import LayerFacts
from .._bundle.protocol import BINARY, CHUNK_BYTES, LEFT_HEADER, RETRY_HEADER, whole_rows
from .._errors import FormatError, UnsupportedError
from .._io.limits import LimitError
from .._io.terminal import escape
from .admission import GONE, Refusal, admit, rows_to_pay
from .monitoring import logger
from .queue import Place, size_class
from .service import Exchange, Service
from .usage import Charge


class Download(Response):
    """Bytes sent a chunk at a time, so that a slow reader holds no second copy of them."""

    media_type = BINARY

    def __init__(
        self,
        content: bytes | memoryview,
        status_code: int = 200,
        moved: Callable[[int], None] = lambda count: None,
    ) -> None:
        super().__init__(content, status_code)
        self._moved = moved

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        head = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **head})
        for start in range(0, len(self.body), CHUNK_BYTES):
            end = start + CHUNK_BYTES
            chunk, more = bytes(self.body[start:end]), end < len(self.body)
            await send({"type": "http.response.body", "body": chunk, "more_body": more})
            self._moved(len(chunk))
            if more:
                await asyncio.sleep(0)  # a fast reader would keep the loop from everyone else


class Evaluation(Response):
    """One request for the layer at `index`, as the response that works its own body out.

    That is so that it keeps its place in the queue from the first byte in to the last byte out.
    """

    media_type = BINARY

    def __init__(self, service: Service, exchange: Exchange, index: str) -> None:
        super().__init__()
        assert exchange.model is not None
        self._service, self._exchange, self._model = service, exchange, exchange.model
        self._index = index
        self._abandoned = False
        self._seconds = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._exchange.answer(self._run())

    async def _run(self) -> None:
        service, exchange, entry = self._service, self._exchange, self._exchange.entry
        self._layer = self._find_layer()
        entry.layer = int(self._index)
        with service.queue.place() as place:
            with _as_refusals():
                body = await self._read(place)
                entry.received = len(body)
                self._check_token()
                asked, samples = admit(self._layer, body, service.limits, paillier=service.paillier)
                entry.samples = samples
                place.size = size_class(asked.work, asked.body)
                place.hold(asked.reply)
                with place.turn():
                    async with self._charging(body, samples) as left:
                        reply = await self._compute(body, asked.work, place.size)
            entry.sent, download = len(reply), Download(reply, moved=place.moved)
            if left is not None:
                entry.samples_left = whole_rows(left)
                download.headers[LEFT_HEADER] = f"{left:.8f}".rstrip("0").rstrip(".")
            async with place.transfer():
                await download(exchange.scope, exchange.receive, exchange.send)
        service.metrics.evaluation_seconds.observe(self._seconds)
        service.metrics.work.inc(asked.work)
        service.metrics.received.inc(len(body))
        service.metrics.sent.inc(len(reply))

    def _find_layer(self) -> LayerFacts:
        if self._index not in self._model.layers:
            raise Refusal(
                404,
                f"there is no layer '{escape(self._index, limit=80)}'. Layers are numbered in the "
                f"manifest's order, from 0 to {len(self._model.layers) - 1}.",
                logged="no such layer",
            )
        return self._model.layers[self._index]

    def _check_token(self) -> None:
        """Once more, since an upload may last as long as its sender likes."""
        exchange = self._exchange
        exchange.grant = self._service.tokens.check(exchange.headers.get(b"authorization", b""))
        if not exchange.grant.covers(str(exchange.entry.model)):
            raise Refusal(404, "the token no longer covers this model")

    @contextlib.asynccontextmanager
    async def _charging(self, body: bytes, samples: int) -> AsyncIterator[float | None]:
        """Yields the rows that are left, if the request counts against a quota."""
        usage, grant = self._service.usage, self._exchange.grant
        charge = None
        if grant.quota is not None:
            charge = await asyncio.to_thread(self._charge, body, samples)
        if charge is None:
            yield None
            return
        assert usage is not None
        async with usage.charging(charge) as left:
            yield left

    def _charge(self, body: bytes, samples: int) -> Charge | None:
        if not (rows := rows_to_pay(self._layer, body, samples)):
            return None
        exchange, model = self._exchange, str(self._exchange.entry.model)
        subject = exchange.grant.client, model, self._model.manifest.digest, self._index
        request = hashlib.sha256(repr(subject).encode())
        request.update(body)
        is_retry = RETRY_HEADER.encode() in exchange.headers
        return Charge(exchange.grant, model, int(self._index), rows, request.digest(), is_retry)

    def _check_size(self, size: int) -> None:
        if size > (most := self._service.limits.max_body):
            raise Refusal(
                413,
                f"the body has {size:,} bytes or more, past the server's limit of {most:,} "
                "(--max-body). Send fewer or smaller samples.",
            )

    async def _read(self, place: Place) -> bytes:
        """A chunked body states no size, and any other may never come, so both are counted."""
        stated = int(self._exchange.headers.get(b"content-length", 0))
        self._check_size(stated)
        place.expect(stated)
        parts, size, more = [], 0, True
        async with place.transfer():
            while more:
                message = await self._exchange.receive()
                if message["type"] == "http.disconnect":
                    raise Refusal(GONE, "the client left")
                parts.append(part := message.get("body", b""))
                size, more = size + len(part), message.get("more_body", False)
                self._check_size(size)
                place.hold(len(part))
                place.moved(len(part))
        if place.size:  # the copy takes long enough to delay other requests
            return await asyncio.to_thread(b"".join, parts)
        return b"".join(parts)

    async def _compute(self, body: bytes, work: int, size: int) -> bytes:
        loop = asyncio.get_running_loop()
        watcher = loop.create_task(self._await_leaving())
        try:
            threads = self._service.scheduler.threads(size)
            reply = await loop.run_in_executor(threads, self._answer, body, work)
            self._heed()
            return reply
        finally:
            self._abandoned = True  # in case this task was cancelled
            watcher.cancel()

    async def _await_leaving(self) -> None:
        """With the body read, all that can still arrive is word that the client has left."""
        self._abandoned |= (await self._exchange.receive())["type"] == "http.disconnect"

    def _answer(self, body: bytes, work: int) -> bytes:
        self._heed()
        start = time.perf_counter()
        reply = self._model.engine(self._layer.name, body, work, self._heed)
        self._seconds = time.perf_counter() - start
        return reply

    def _heed(self, *progress: int) -> None:
        if self._abandoned:
            raise Refusal(GONE, "the client left")


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except LimitError as error:
        raise Refusal(413, str(error)) from None
    except FormatError as error:
        raise Refusal(400, str(error), logged="the body is not a valid tensor") from None
    except UnsupportedError as error:
        raise Refusal(422, str(error), logged="the tensor's scheme is not served") from None
    except ValueError as error:
        raise Refusal(422, str(error)) from None
    except MemoryError:
        logger.warning("Memory ran out. Lower --max-work, --max-reply or --concurrency.")
        raise Refusal(503, "the server ran out of memory. Send fewer samples.") from None
