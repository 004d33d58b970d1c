"""The routes, as an ASGI application."""

import dataclasses

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import Receive, Scope, Send

from .. import __version__
from .._bundle import protocol
from .._scheme.scheme import EC_ELGAMAL
from . import docs
from .evaluation import Download, Evaluation
from .gate import Exchange, Gate
from .refusal import Refusal
from .service import Service

_LAYERS = protocol.LAYER.format(index="")


class App:
    """Serves the bundles of `pcmm_torch.serve.create_app`, on asyncio."""

    def __init__(self, service: Service) -> None:
        self._service, self._pages = service, _pages(service)
        self._gate = Gate(service, self._route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._gate if scope["type"] == "http" else self._pages)(scope, receive, send)

    def reload(self) -> bool:
        """Read the bundles and the clients again, and return whether all of them could be read.

        Requests are answered meanwhile, so call it on another thread than the event loop's.
        """
        return self._service.reload()

    async def _route(self, exchange: Exchange) -> None:
        """An evaluation skips FastAPI's middleware and router, which a small one would feel."""
        if exchange.path.startswith(_LAYERS):
            exchange.entry.route = protocol.LAYER
            if exchange.scope["method"] != "POST":
                raise Refusal(405, "a layer takes only POST")
            await Evaluation(self._service, exchange, exchange.path.removeprefix(_LAYERS)).run()
            return
        scope = {**exchange.scope, "path": exchange.path, "root_path": "", "route": None}
        scope["state"] = {"exchange": exchange}
        try:
            await self._pages(scope, exchange.receive, exchange.send)
        finally:
            exchange.entry.route = getattr(scope["route"], "path", None)


def _pages(service: Service) -> FastAPI:
    """The routes that only read."""
    app = FastAPI(
        title="pcmm",
        version=__version__,
        description=docs.DESCRIPTION,
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )

    @app.get(protocol.MANIFEST, **docs.guarded("The bundle's manifest.json."))
    async def get_manifest(request: Request) -> Response:
        """The layers' names, shapes and bounds, and the hashes of the bundle's two halves."""
        return Response(request.state.exchange.model.manifest_bytes, media_type="application/json")

    @app.get(
        protocol.CLIENT,
        response_class=Download,
        status_code=200,
        **docs.guarded("The bundle's client.onnx or client.safetensors."),
    )
    async def get_client_half(request: Request) -> Response:
        """All of the model that runs at the key holder."""
        return Download(request.state.exchange.model.client_half)

    @app.get(protocol.LIMITS, **docs.guarded("Each limit by name."))
    async def get_limits(request: Request) -> Response:
        """The limits within which a client must keep its requests, and what it has of its quota."""
        exchange, stated = request.state.exchange, dataclasses.asdict(service.limits)
        stated[protocol.TAKES_COMPACT] = EC_ELGAMAL in exchange.model.manifest.schemes
        if (left := service.usage.left(exchange.grant, exchange.entry.model)) is not None:
            stated |= {"quota": exchange.grant.quota, "samples_left": left}
        return JSONResponse(stated)

    @app.get(protocol.MODELS, **docs.guarded("Each model's digest, by its name."))
    async def get_models(request: Request) -> Response:
        """The models that the token covers. Each has the /v1 routes under /models/NAME."""
        models, covers = service.models.by_name.items(), request.state.exchange.grant.covers
        return JSONResponse({name: model.manifest.digest for name, model in models if covers(name)})

    @app.get(protocol.HEALTH, response_description="The models are loaded.")
    async def health() -> Response:
        """Answers at once, however busy the server is, and needs no token."""
        return JSONResponse({"status": "ok"})

    @app.get(protocol.METRICS, response_class=Response, **docs.guarded("Prometheus' text format."))
    async def metrics() -> Response:
        """Requests, times, bytes, the queue, and the process's memory."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get(protocol.OPENAPI, include_in_schema=False)
    async def openapi() -> Response:
        return JSONResponse(docs.completed(app.openapi()))

    @app.get(protocol.DOCS, include_in_schema=False)
    async def page() -> Response:
        policy = {"Content-Security-Policy": docs.POLICY}
        return HTMLResponse(docs.page(docs.completed(app.openapi())), headers=policy)

    return app
