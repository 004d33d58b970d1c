"""Puts a server together: the service, the routes, the connections and uvicorn."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import uvicorn

from .._bundle.protocol import MAX_CONNECTIONS, Limits
from .app import App
from .clients import Tokens
from .connections import Acceptor, Listener, TimedConnection, affordable
from .models import BundleFolder
from .monitoring import Metrics, logger
from .service import Service


class Server(uvicorn.Server):
    """A first signal lets the requests in flight finish, and a second abandons them."""

    def __init__(self, service: Service, listener: Listener, max_connections: int) -> None:
        patience = service.limits.upload_timeout
        config = uvicorn.Config(
            App(service),
            http="h11",
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,  # a careless client may have put its token in the address
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=int(patience) + 1,
        )
        super().__init__(config)
        self.service, self._listener, self._should_reload = service, listener, False
        self._reloading: asyncio.Future[bool] | None = None
        self._acceptor = Acceptor(listener, affordable(max_connections), patience)
        service.metrics.connections.set_function(self._acceptor.__len__)

    def ask_to_reload(self) -> None:
        """Have the tokens, the certificate and the bundles read again. A signal may call it."""
        self._should_reload = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = asyncio.create_task(self._acceptor.run(self._connection))

    def _connection(self) -> TimedConnection:
        patience, metrics = self.service.limits.upload_timeout, self.service.metrics
        return TimedConnection(self.config, self.server_state, {}, patience, metrics)

    async def on_tick(self, counter: int) -> bool:
        if self._accepting.done():
            self._accepting.result()  # a server that takes no connections must not look alive
        if self._should_reload and (self._reloading is None or self._reloading.done()):
            self._should_reload, loop = False, asyncio.get_running_loop()
            tls = "TLS certificate and key", self._listener.reload
            self._reloading = loop.run_in_executor(None, self.service.reload, tls)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Stopping, once the requests in flight are answered.")
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown([self._listener.socket])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn would raise the signal again afterwards, before Ray has been shut down.
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._hang_up)
        self.should_exit = True

    def _hang_up(self) -> None:
        """Each request then ends as it would if its client had left."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@contextlib.contextmanager
def open_server(
    sources: Sequence[BundleFolder],
    listener: Listener,
    tokens: Tokens,
    limits: Limits,
    *,
    max_connections: int = MAX_CONNECTIONS,
    ray: str | None = None,
    ray_workers: int | None = None,
    **settings: Any,
) -> Iterator[Server]:
    """A server that has loaded everything and listens. `run()` then answers."""
    metrics = Metrics()
    with contextlib.ExitStack() as stack:
        if ray is not None:
            from .cluster import cluster

            settings["engine"] = stack.enter_context(cluster(ray, ray_workers, metrics))
        service = Service(sources, tokens, limits, metrics, **settings)
        stack.callback(service.close)
        server = Server(service, listener, max_connections)
        listener.socket.listen(server.config.backlog)
        yield server
