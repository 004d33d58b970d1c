"""The routes, as an ASGI application, with their OpenAPI description and a web page of it."""

import dataclasses
import html
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import Receive, Scope, Send

from .. import __version__
from .._bundle import protocol
from .._bundle.protocol import BINARY, DIGEST_HEADER, LAYER, MODELS, OPENAPI
from .._plan.scheme import EC_ELGAMAL
from .admission import Refusal
from .evaluation import Download, Evaluation
from .service import Exchange, Gate, Service

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
DESCRIPTION = (
    "Applies a model's linear layers to encrypted tensors. The server has no secret key, keeps no "
    "session, and has no route for its weights. Each model has the /v1 routes under /models/NAME, "
    "and a server of one bundle has them at its root too. A refusal is JSON, with the reason in "
    "its field detail."
)

_BYTES = {BINARY: {"schema": {"type": "string", "format": "binary"}}}
_DIGEST = {
    "name": DIGEST_HEADER,
    "in": "header",
    "description": "Optional: the digest of the bundle that the client has loaded.",
    "schema": {"type": "string"},
}
_INDEX = {
    "name": "index",
    "in": "path",
    "required": True,
    "description": "The layer's place in the manifest, from 0.",
    "schema": {"type": "integer", "minimum": 0},
}
_GATE_REFUSALS = {
    "401": {"description": "The server has tokens, and the request has none of them."},
    "404": {"description": "There is no such model."},
    "409": {"description": "The server has another bundle than the one that the request names."},
}
_LAYER_REFUSALS = {
    "400": "The body is not a tensor, is cut or altered, or has a point off the curve.",
    "403": "The request has more samples than are left of the client's quota.",
    "404": "There is no such model or layer.",
    "408": "The request came too slowly. See Retry-After.",
    "413": "The body, the reply or the work is past its limit.",
    "422": "The tensor's shape, scale, bound, scheme or key size does not fit.",
    "503": "The queue is full. See Retry-After.",
}
_EVALUATE = {
    "summary": "Evaluate",
    "description": "Multiply an encrypted tensor by one layer's integer weights.",
    "operationId": "evaluate_v1_layers__index__post",
    "security": [{"bearer": []}],
    "parameters": [_INDEX, _DIGEST],
    "requestBody": {
        "description": "An EncryptedTensor or a CompactTensor, as its to_bytes writes it.",
        "required": True,
        "content": _BYTES,
    },
    "responses": {
        "200": {"description": "The product, as a tensor of the same kind.", "content": _BYTES},
        **_GATE_REFUSALS,
        **{status: {"description": text} for status, text in _LAYER_REFUSALS.items()},
    },
}
_SERVERS = [
    {"url": "."},
    {"url": f".{MODELS}/{{name}}", "variables": {"name": {"default": "NAME"}}},
]

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 48rem; margin: 2rem auto; padding: 0 1rem }
h2 { font: bold 1.1rem ui-monospace, monospace; border-top: 1px solid #8888; padding-top: 1rem }
th { font-family: ui-monospace, monospace; text-align: left; padding-right: 1rem }
th, td { vertical-align: top }
"""


def guarded(reply: str) -> dict[str, Any]:
    """FastAPI's arguments to describe a route behind the gate."""
    return {
        "response_description": reply,
        "responses": _GATE_REFUSALS,
        "openapi_extra": {"security": [{"bearer": []}], "parameters": [_DIGEST]},
    }


def completed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """FastAPI's description, with what it does not see: the gate and the route of the layers."""
    return {
        **schema,
        "servers": _SERVERS,
        "paths": {LAYER: {"post": _EVALUATE}, **schema["paths"]},
        "components": {"securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}},
    }


def _as_html(schema: Mapping[str, Any]) -> str:
    info = schema["info"]
    title = html.escape(f"{info['title']} {info['version']}")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        f'<p>{html.escape(info["description"])} <a href=".{OPENAPI}">OpenAPI</a></p>',
    ]
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            parts += [
                f"<h2>{html.escape(f'{method.upper()} {path}')}</h2>",
                f"<p>{html.escape(operation['description'])}</p><table>",
                *(f"<tr><th>{html.escape(a)}<td>{html.escape(b)}" for a, b in _rows(operation)),
                "</table>",
            ]
    return "\n".join(parts)


def _rows(operation: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for parameter in operation.get("parameters", ()):
        yield parameter["name"], f"In the {parameter['in']}. {parameter['description']}"
    if "requestBody" in operation:
        yield "body", operation["requestBody"]["description"]
    for status, response in sorted(operation["responses"].items()):
        yield status, response["description"]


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
        description=DESCRIPTION,
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )

    @app.get(protocol.MANIFEST, **guarded("The bundle's manifest.json."))
    async def get_manifest(request: Request) -> Response:
        """The layers' names, shapes and bounds, and the hashes of the bundle's two halves."""
        return Response(request.state.exchange.model.manifest_bytes, media_type="application/json")

    @app.get(
        protocol.CLIENT,
        response_class=Download,
        status_code=200,
        **guarded("The bundle's client.onnx or client.safetensors."),
    )
    async def get_client_half(request: Request) -> Response:
        """All of the model that runs at the key holder."""
        return Download(request.state.exchange.model.client_half)

    @app.get(protocol.LIMITS, **guarded("Each limit by name."))
    async def get_limits(request: Request) -> Response:
        """The limits within which a client must keep its requests, and what it has of its quota."""
        exchange, stated = request.state.exchange, dataclasses.asdict(service.limits)
        stated[protocol.TAKES_COMPACT] = EC_ELGAMAL in exchange.model.manifest.schemes
        if (left := service.usage.left(exchange.grant, exchange.entry.model)) is not None:
            stated |= {"quota": exchange.grant.quota, "samples_left": left}
        return JSONResponse(stated)

    @app.get(protocol.MODELS, **guarded("Each model's digest, by its name."))
    async def get_models(request: Request) -> Response:
        """The models that the token covers. Each has the /v1 routes under /models/NAME."""
        models, covers = service.models.by_name.items(), request.state.exchange.grant.covers
        return JSONResponse({name: model.manifest.digest for name, model in models if covers(name)})

    @app.get(protocol.HEALTH, response_description="The models are loaded.")
    async def health() -> Response:
        """Answers at once, however busy the server is, and needs no token."""
        return JSONResponse({"status": "ok"})

    @app.get(protocol.METRICS, response_class=Response, **guarded("Prometheus' text format."))
    async def metrics() -> Response:
        """Requests, times, bytes, the queue, and the process's memory."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get(protocol.OPENAPI, include_in_schema=False)
    async def openapi() -> Response:
        return JSONResponse(completed(app.openapi()))

    @app.get(protocol.DOCS, include_in_schema=False)
    async def page() -> Response:
        policy = {"Content-Security-Policy": POLICY}
        return HTMLResponse(_as_html(completed(app.openapi())), headers=policy)

    return app
