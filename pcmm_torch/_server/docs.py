"""The OpenAPI description as a web page. FastAPI's own page would load scripts from a CDN."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

from .._bundle.protocol import OPENAPI

POLICY = "default-src 'none'; style-src 'unsafe-inline'"

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 48rem; margin: 2rem auto; padding: 0 1rem }
h2 { font: bold 1.1rem ui-monospace, monospace; border-top: 1px solid #8888; padding-top: 1rem }
th { font-family: ui-monospace, monospace; text-align: left; padding-right: 1rem }
th, td { vertical-align: top }
"""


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
