"""The life of a request to evaluate a layer: queued, read, admitted, computed and sent back."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass

from fastapi import Response
from starlette.types import Receive, Scope, Send

from .._bundle.manifest import LayerFacts
from .._bundle.protocol import BINARY, CHUNK_BYTES, Limits
from .._errors import FormatError, UnsupportedError
from .._io.limits import LimitError
from .admission import admit
from .engine import Engine
from .metrics import Metrics
from .queue import Queue, Reserve
from .refusal import Refusal

_log = logging.getLogger("pcmm_torch.serve")

_GONE = 499  # by custom, the status of a request whose client left. Only the metrics see it.


@dataclass(frozen=True)
class Service:
    """What all evaluations share. The work is done on `threads`, never on the event loop."""

    engine: Engine
    threads: Executor
    queue: Queue
    limits: Limits
    metrics: Metrics
    paillier: bool


class Download(Response):
    """Bytes sent a chunk at a time, so that a slow reader holds no second copy of them."""

    media_type = BINARY

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for start in range(0, len(self.body), CHUNK_BYTES):
            end = start + CHUNK_BYTES
            chunk, more = self.body[start:end], end < len(self.body)
            await send({"type": "http.response.body", "body": chunk, "more_body": more})


class Evaluation:
    """One request, as an ASGI application. It keeps its place in the queue until the last byte."""

    def __init__(self, service: Service, layer: LayerFacts) -> None:
        self._service, self._layer = service, layer
        self._abandoned = False
        self._seconds = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._serve(scope, receive, send)
        except Refusal as refusal:
            response = refusal.response()
        else:
            return
        await response(scope, receive, send)  # here, where no traceback keeps the body alive

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, metrics = self._service, self._service.metrics
        stated = int(dict(scope["headers"]).get(b"content-length", 0))
        self._check_size(stated)
        with service.queue.place() as reserve:
            with _as_refusals():
                body = await self._read(receive, stated, reserve)
                asked = admit(self._layer, body, service.limits, paillier=service.paillier)
                reserve(asked.reply)
                reply = await self._compute(body, asked.work, receive)
            await Download(reply)(scope, receive, send)
        metrics.evaluation_seconds.observe(self._seconds)
        metrics.work.inc(asked.work)
        metrics.received.inc(len(body))
        metrics.sent.inc(len(reply))

    def _check_size(self, size: int) -> None:
        if size > (most := self._service.limits.max_body):
            raise Refusal(
                413,
                f"the body has {size:,} bytes or more, past the server's limit of {most:,} "
                "(--max-body). Send fewer or smaller samples.",
            )

    async def _read(self, receive: Receive, stated: int, reserve: Reserve) -> bytes:
        """A chunked body states no size, so it is counted as it comes."""
        reserve(stated)
        parts, size, more = [], 0, True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise Refusal(_GONE, "the client left")
            parts.append(message["body"])
            size, more = size + len(parts[-1]), message["more_body"]
            if size > stated:
                self._check_size(size)
                reserve(size - stated)
                stated = size
        return b"".join(parts)

    async def _compute(self, body: bytes, work: int, receive: Receive) -> bytes:
        loop = asyncio.get_running_loop()
        # With the body read, all that can still arrive is word that the client has left. Once the
        # reply is complete `receive` says the same, so the task needs no cancelling.
        self._watcher = loop.create_task(self._await_leaving(receive))
        return await loop.run_in_executor(self._service.threads, self._answer, body, work)

    async def _await_leaving(self, receive: Receive) -> None:
        await receive()
        self._abandoned = True

    def _answer(self, body: bytes, work: int) -> bytes:
        self._heed()
        start = time.perf_counter()
        reply = self._service.engine(self._layer.name, body, work, self._heed)
        self._seconds = time.perf_counter() - start
        return reply

    def _heed(self, *progress: int) -> None:
        if self._abandoned:
            raise Refusal(_GONE, "the client left")


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except LimitError as error:
        raise Refusal(413, str(error)) from None
    except FormatError as error:
        raise Refusal(400, str(error)) from None
    except (ValueError, UnsupportedError) as error:
        raise Refusal(422, str(error)) from None
    except MemoryError:
        _log.warning("A request ran out of memory. Lower --max-work, --max-reply or --concurrency.")
        raise Refusal(503, "the server ran out of memory. Send fewer samples.") from None
