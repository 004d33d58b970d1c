"""The life of a request to evaluate a layer: read, admitted, charged, computed and sent back."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from fastapi import Response
from starlette.types import Receive, Scope, Send

from .._bundle.protocol import BINARY, CHUNK_BYTES
from .._errors import FormatError, UnsupportedError
from .._io.limits import LimitError
from .._io.terminal import escape
from .admission import GONE, Refusal, admit
from .monitoring import logger
from .queue import Place, size_class
from .service import Exchange, Service


class Download(Response):
    """Bytes sent a chunk at a time, so that a slow reader holds no second copy of them."""

    media_type = BINARY

    def __init__(self, content: bytes, moved: Callable[[int], None] = lambda count: None) -> None:
        super().__init__(content)
        self._moved = moved

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for start in range(0, len(self.body), CHUNK_BYTES):
            end = start + CHUNK_BYTES
            chunk, more = self.body[start:end], end < len(self.body)
            await send({"type": "http.response.body", "body": chunk, "more_body": more})
            self._moved(len(chunk))
            if more:
                await asyncio.sleep(0)  # a fast reader would keep the loop from everyone else


class Evaluation:
    """One request for the layer at `index`. It keeps its place in the queue until the last byte."""

    def __init__(self, service: Service, exchange: Exchange, index: str) -> None:
        assert exchange.model is not None
        self._service, self._exchange, self._model = service, exchange, exchange.model
        if index not in self._model.layers:
            raise Refusal(
                404,
                f"there is no layer '{escape(index, limit=80)}'. Layers are numbered in the "
                f"manifest's order, from 0 to {len(self._model.layers) - 1}.",
                logged="no such layer",
            )
        self._layer = self._model.layers[index]
        self._index = exchange.entry.layer = int(index)
        self._abandoned = False
        self._seconds = 0.0

    async def run(self) -> None:
        service, exchange, entry = self._service, self._exchange, self._exchange.entry
        with service.queue.place() as place:
            with _as_refusals():
                body = await self._read(place)
                entry.received = len(body)
                asked, entry.samples = admit(
                    self._layer, body, service.limits, paillier=service.paillier
                )
                place.size = size_class(asked.work, asked.body)
                place.hold(asked.reply)
                account = exchange.grant, str(entry.model), self._index
                with place.turn(), service.usage.charging(*account, entry.samples) as left:
                    reply = await self._compute(body, asked.work, place.size)
            entry.samples_left, entry.sent = left, len(reply)
            async with place.transfer():
                await Download(reply, place.moved)(exchange.scope, exchange.receive, exchange.send)
        service.metrics.evaluation_seconds.observe(self._seconds)
        service.metrics.work.inc(asked.work)
        service.metrics.received.inc(len(body))
        service.metrics.sent.inc(len(reply))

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
