"""The OpenAPI description, and a web page of it. FastAPI's own would load scripts from a CDN."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

from .._bundle.protocol import BINARY, DIGEST_HEADER, LAYER, MODELS, OPENAPI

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


def page(schema: Mapping[str, Any]) -> str:
    info = schema["info"]
    title = escape(f"{info['title']} {info['version']}")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        f'<p>{escape(info["description"])} <a href=".{OPENAPI}">OpenAPI</a></p>',
    ]
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            parts += [
                f"<h2>{escape(f'{method.upper()} {path}')}</h2>",
                f"<p>{escape(operation['description'])}</p><table>",
                *(f"<tr><th>{escape(a)}<td>{escape(b)}" for a, b in _rows(operation)),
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
