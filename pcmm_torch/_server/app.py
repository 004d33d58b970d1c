"""The routes, as an ASGI application, with their OpenAPI description and a web page of it."""

import dataclasses
import html
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from fastapi import FastAPI, Path, Request, Response, Security
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import Receive, Scope, Send

from .. import __version__
from .._bundle import protocol
from .._bundle.protocol import BINARY, DIGEST_HEADER, MODELS, OPENAPI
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

_BEARER = Security(HTTPBearer(scheme_name="bearer", auto_error=False))  # the gate checks it
_DIGEST = {
    "name": DIGEST_HEADER,
    "in": "header",
    "description": "Optional: the digest of the bundle that the client has loaded.",
    "schema": {"type": "string"},
}
_TENSOR = {
    "description": "An EncryptedTensor or a CompactTensor, as its to_bytes writes it.",
    "required": True,
    "content": {BINARY: {"schema": {"type": "string", "format": "binary"}}},
}
_GATE_REFUSALS = {
    401: "The server has tokens, and the request has none of them.",
    404: "There is no such model.",
    409: "The server has another bundle than the one that the request names.",
}
_LAYER_REFUSALS = {
    400: "The body is not a tensor, is cut or altered, or has a point off the curve.",
    403: "The request has more rows than are left of the client's quota.",
    404: "There is no such model or layer.",
    408: "The request came too slowly. See Retry-After.",
    413: "The body, the reply or the work is past its limit.",
    422: "The tensor's shape, scale, bound, scheme or key size does not fit.",
    503: "The queue is full. See Retry-After.",
}
_RANGE_REPLIES = {
    206: "The bytes that the header Range: bytes=FIRST-LAST asks for.",
    416: "The range is not within the file.",
}
_SERVERS: list[dict[str, Any]] = [
    {"url": "."},
    {"url": f".{MODELS}/{{name}}", "variables": {"name": {"default": "NAME"}}},
]

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 48rem; margin: 2rem auto; padding: 0 1rem }
h2 { font: bold 1.1rem ui-monospace, monospace; border-top: 1px solid #8888; padding-top: 1rem }
th { font-family: ui-monospace, monospace; text-align: left; padding-right: 1rem }
th, td { vertical-align: top }
"""


def _guarded(reply: str, others: Mapping[int, str] = {}, **extra: object) -> dict[str, Any]:
    """FastAPI's arguments to describe a route behind the gate, and its `others` replies."""
    statuses = {**_GATE_REFUSALS, **others}
    return {
        "response_description": reply,
        "responses": {status: {"description": text} for status, text in statuses.items()},
        "dependencies": [_BEARER],
        "openapi_extra": {"parameters": [_DIGEST], **extra},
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


class App:
    """Serves the bundles of `pcmm_torch.serve.create_app`, on asyncio."""

    def __init__(self, service: Service) -> None:
        self._service, self._routes = service, _routes(service)
        self._gate = Gate(service, self._route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._gate if scope["type"] == "http" else self._routes)(scope, receive, send)

    def reload(self) -> bool:
        """Read the bundles and the clients again, and return whether all of them could be read.

        Requests are answered meanwhile, so call it on another thread than the event loop's.
        """
        return self._service.reload()

    async def _route(self, exchange: Exchange) -> None:
        scope = {**exchange.scope, "path": exchange.path, "root_path": "", "route": None}
        scope["state"] = {"exchange": exchange}
        try:
            await self._routes(scope, exchange.receive, exchange.send)
        finally:
            exchange.entry.route = getattr(scope["route"], "path", None)


def _part_of(data: bytes, asked: str) -> Download:
    """The one range of bytes that is `asked` for. Any other kind gets all, as HTTP allows."""
    if not (found := re.fullmatch(r"bytes=([0-9]{1,19})-([0-9]{0,19})", asked)):
        return Download(data)
    first, last = int(found[1]), min(int(found[2] or len(data)), len(data) - 1)
    if first > last:
        raise Refusal(416, f"the range is not within the client half's {len(data):,} bytes")
    part = Download(memoryview(data)[first : last + 1], 206)
    part.headers["content-range"] = f"bytes {first}-{last}/{len(data)}"
    return part


def _routes(service: Service) -> FastAPI:
    app = FastAPI(
        title="pcmm",
        version=__version__,
        description=DESCRIPTION,
        servers=_SERVERS,
        openapi_url=OPENAPI,
        docs_url=None,  # FastAPI's own pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )

    @app.post(
        protocol.LAYER,
        response_class=Download,
        **_guarded(
            "The product, as a tensor of the same kind.", _LAYER_REFUSALS, requestBody=_TENSOR
        ),
    )
    async def evaluate(
        index: Annotated[str, Path(description="The layer's place in the manifest, from 0.")],
        request: Request,
    ) -> Response:
        """Multiply an encrypted tensor by one layer's integer weights."""
        return Evaluation(service, request.state.exchange, index)

    @app.get(protocol.MANIFEST, **_guarded("The bundle's manifest.json."))
    async def get_manifest(request: Request) -> Response:
        """The layers' names, shapes and bounds, and the hashes of the bundle's two halves."""
        return Response(request.state.exchange.model.manifest_bytes, media_type="application/json")

    @app.get(
        protocol.CLIENT,
        response_class=Download,
        **_guarded("The bundle's client.onnx or client.safetensors.", _RANGE_REPLIES),
    )
    async def get_client_half(request: Request) -> Response:
        """All of the model that runs at the key holder."""
        return _part_of(request.state.exchange.model.client_half, request.headers.get("range", ""))

    @app.get(protocol.LIMITS, **_guarded("Each limit by name."))
    async def get_limits(request: Request) -> Response:
        """The limits within which a client must keep its requests, and what it has of its quota."""
        exchange, stated = request.state.exchange, dataclasses.asdict(service.limits)
        if service.usage is not None and exchange.grant.quota is not None:
            model, layers = exchange.entry.model, len(exchange.model.layers)
            stated |= (await service.usage.allowance(exchange.grant, model, layers)).to_json()
        return JSONResponse(stated)

    @app.get(protocol.MODELS, **_guarded("Each model's digest, by its name."))
    async def get_models(request: Request) -> Response:
        """The models that the token covers. Each has the /v1 routes under /models/NAME."""
        models, covers = service.models.by_name.items(), request.state.exchange.grant.covers
        return JSONResponse({name: model.manifest.digest for name, model in models if covers(name)})

    @app.head(protocol.HEALTH, include_in_schema=False)
    @app.get(protocol.HEALTH, response_description="The models are loaded.")
    async def health() -> Response:
        """Answers at once, however busy the server is, and needs no token."""
        return JSONResponse({"status": "ok"})

    @app.get(protocol.METRICS, response_class=Response, **_guarded("Prometheus' text format."))
    async def metrics() -> Response:
        """Requests, times, bytes, the queue, and the process's memory."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get(protocol.DOCS, include_in_schema=False)
    async def page() -> Response:
        policy = {"Content-Security-Policy": POLICY}
        return HTMLResponse(_as_html(app.openapi()), headers=policy)

    return app
