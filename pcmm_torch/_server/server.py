"""Puts a server together: the bundle, the engine, the routes and uvicorn."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

import uvicorn

from .._bundle.evaluator import Evaluator
from .._bundle.folder import read_half
from .._bundle.protocol import Limits
from .._io.atomic import StrPath
from .._scheme.scheme import PAILLIER
from .app import create_app
from .cluster import cluster_engine
from .connection import TimedConnection
from .engine import Engine, LocalEngine
from .evaluation import Service
from .listener import Listener
from .metrics import Metrics
from .queue import Queue

_log = logging.getLogger("pcmm_torch.serve")


class Server(uvicorn.Server):
    """A first signal lets the requests in flight finish, and a second abandons them."""

    digest: str

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn would raise the signal again afterwards, before Ray has been shut down.
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._hang_up)
        else:
            _log.info("Stopping, once the requests in flight are answered.")
            self.should_exit = True

    def _hang_up(self) -> None:
        """Each request then ends as it would if its client had left."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@contextlib.contextmanager
def open_server(
    bundle: StrPath,
    listener: Listener,
    *,
    limits: Limits,
    token: str | None = None,
    paillier: bool = False,
    concurrency: int = 2,
    ray: str | None = None,
    ray_workers: int | None = None,
) -> Iterator[Server]:
    """A server that has loaded everything and listens. `run([listener.socket])` then answers."""
    evaluator, metrics = Evaluator(bundle), Metrics()
    manifest = evaluator._manifest
    client_half = read_half(bundle, manifest.client)
    if paillier:
        manifest.check_scheme(PAILLIER)
    with contextlib.ExitStack() as stack:
        engine: Engine = LocalEngine(evaluator)
        if ray is not None:
            engine = stack.enter_context(cluster_engine(evaluator, ray, ray_workers, metrics))
        threads = stack.enter_context(ThreadPoolExecutor(concurrency, "pcmm-evaluate"))
        service = Service(engine, threads, Queue(limits, metrics), limits, metrics, paillier)
        connection: Any = functools.partial(
            TimedConnection, patience=limits.upload_timeout, metrics=metrics
        )
        tls = listener.tls
        config = uvicorn.Config(
            create_app(manifest, client_half, service, token=token),
            http=connection,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,  # a careless client may have put its token in the address
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=int(limits.upload_timeout) + 1,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        server = Server(config)
        server.digest = manifest.digest
        listener.socket.listen(config.backlog)
        yield server
