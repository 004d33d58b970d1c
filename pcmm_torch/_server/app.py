"""The routes, and their description for OpenAPI."""

import dataclasses
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import __version__
from .._bundle import protocol
from .._bundle.manifest import Manifest
from .._bundle.protocol import BINARY
from .._display.terminal import inert
from .docs import POLICY, page
from .evaluation import Download, Evaluation, Service
from .gate import Gate
from .refusal import Refusal

_DESCRIPTION = (
    "Applies a model's linear layers to encrypted tensors. The server has no secret key, keeps "
    "nothing between requests, and has no route for its weights. A refusal is JSON, with the "
    "reason in its field detail."
)
_BYTES = {BINARY: {"schema": {"type": "string", "format": "binary"}}}
_BEARER = {"bearer": {"type": "http", "scheme": "bearer"}}
_DIGEST = {
    "name": protocol.DIGEST_HEADER,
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
    401: "The server has a token, and the request lacks it.",
    409: "The server has another bundle than the one that the request names.",
}
_LAYER_REFUSALS = {
    400: "The body is not a tensor, is cut or altered, or has a point off the curve.",
    404: "There is no such layer.",
    408: "The request came too slowly. See Retry-After.",
    413: "The body, the reply or the work is past its limit.",
    422: "The tensor's shape, scale, bound, scheme or key size does not fit.",
    503: "The queue is full. See Retry-After.",
}


def _guarded(
    *parameters: object, refusals: dict[int, str] | None = None, **extra: object
) -> dict[str, Any]:
    """The description of a route behind the gate."""
    reasons = _GATE_REFUSALS | (refusals or {})
    return {
        "responses": {status: {"description": text} for status, text in reasons.items()},
        "openapi_extra": {
            "security": [{"bearer": []}],
            "parameters": [*parameters, _DIGEST],
            **extra,
        },
    }


def create_app(
    manifest: Manifest, client_half: bytes, service: Service, *, token: str | None
) -> ASGIApp:
    """Everything is served from memory, so a bundle replaced on disk cannot mix with this one."""
    app = FastAPI(
        title="pcmm",
        version=__version__,
        description=_DESCRIPTION,
        openapi_url=protocol.OPENAPI,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    numbered = enumerate(manifest.layers.values())
    layers = {protocol.LAYER.format(index=index): layer for index, layer in numbered}
    manifest_bytes = manifest.to_bytes()

    @app.post(
        protocol.LAYER,
        response_class=Download,
        response_description="The product: a tensor under the same key, re-randomised.",
        **_guarded(
            _INDEX,
            refusals=_LAYER_REFUSALS,
            requestBody={
                "description": "An encrypted tensor, as EncryptedTensor.to_bytes writes it.",
                "required": True,
                "content": _BYTES,
            },
        ),
    )
    async def evaluate(request: Request) -> Response:
        """Multiply an encrypted tensor by one layer's integer weights."""
        raise Refusal(  # `dispatch` has taken the requests for the layers that there are
            404,
            f"there is no layer '{inert(request.path_params['index'], limit=80)}'. Layers are "
            f"numbered in the manifest's order, from 0 to {len(layers) - 1}.",
        )

    evaluation_route = app.routes[-1]

    @app.get(protocol.MANIFEST, response_description="The bundle's manifest.json.", **_guarded())
    async def get_manifest() -> Response:
        """The layers' names, shapes and bounds, and the hashes of the bundle's two halves."""
        return Response(manifest_bytes, media_type="application/json")

    @app.get(
        protocol.CLIENT,
        response_class=Download,
        response_description="The bundle's client.onnx or client.safetensors.",
        **_guarded(),
    )
    async def get_client_half() -> Response:
        """All of the model that runs at the key holder."""
        return Download(client_half)

    @app.get(protocol.LIMITS, response_description="Each limit by name.", **_guarded())
    async def get_limits() -> Response:
        """The limits within which a client must keep its requests."""
        return JSONResponse(dataclasses.asdict(service.limits))

    @app.get(protocol.HEALTH, response_description="The model is loaded.")
    async def health() -> Response:
        """Answers at once, however busy the server is, and needs no token."""
        return JSONResponse({"status": "ok"})

    @app.get(
        protocol.METRICS,
        response_class=Response,
        response_description="Prometheus' text format.",
        **_guarded(),
    )
    async def metrics() -> Response:
        """Requests, times, bytes, the queue, and the process's memory."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get(protocol.DOCS, include_in_schema=False)
    async def docs() -> Response:
        policy = {"Content-Security-Policy": POLICY}
        return HTMLResponse(page(app.openapi()), headers=policy)

    app.openapi().setdefault("components", {})["securitySchemes"] = _BEARER

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """An evaluation skips FastAPI's middleware and router, which a small one would feel."""
        if scope["method"] == "POST" and (layer := layers.get(scope["path"])):
            scope["route"] = evaluation_route
            await Evaluation(service, layer)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return Gate(dispatch, token=token, digest=manifest.digest, metrics=service.metrics)
