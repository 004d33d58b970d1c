"""A bundle's server half behind HTTP, for an ASGI service of your own. See docs/serving.md."""

import functools
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._server.app import App

__all__ = ["create_app"]


def create_app(
    bundle: str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]],
    *,
    token: str | EllipsisType | None = ...,
    clients: str | os.PathLike[str] | None = None,
    usage_file: str | os.PathLike[str] | None = None,
    paillier: bool = False,
    concurrency: int = 2,
    **limits: float,
) -> "App":
    """An ASGI application with the routes of `pcmm serve`, which may be mounted at any path.

    `bundle` is a folder, or a mapping from names to folders, each served under /models/NAME. Say
    who may use it: `token` for one client, `clients` for several, or `token=None` for whoever
    reaches the application. The other options are those of the command, such as `max_body=`. The
    application's `reload()` does what SIGHUP does.
    """
    from ._io.extras import require

    require("serve", "fastapi", "prometheus_client", purpose="a server")
    from ._bundle.protocol import Limits, checked_token
    from ._io.plain import check_integer
    from ._server.app import App
    from ._server.clients import Tokens, read_clients
    from ._server.models import BundleFolder
    from ._server.monitoring import Metrics
    from ._server.service import Service
    from ._server.usage import UsageFile

    if clients is None and token is ...:
        raise TypeError(
            "create_app needs token= or clients=, since whoever may query a layer can work out its "
            "weights. To serve whoever reaches the application, pass token=None."
        )
    if token is ...:
        token = None
    if clients is not None and token is not None:
        raise ValueError("give token= for one client or clients= for several, not both")
    if clients is None and usage_file is not None:
        raise ValueError("usage_file= counts against the quotas in clients=, which is not given")
    if paillier:
        require("paillier", "gmpy2", purpose="paillier=True")
    if clients is None:
        tokens, usage = Tokens.single(None if token is None else checked_token(token)), None
    else:
        listed = Path(clients).expanduser().absolute()
        tokens = Tokens(functools.partial(read_clients, listed))
        usage = UsageFile.of(listed, usage_file)
    named = bundle.items() if isinstance(bundle, Mapping) else [(None, bundle)]
    service = Service(
        [BundleFolder(Path(folder).expanduser().absolute(), name) for name, folder in named],
        tokens,
        Limits(**limits),  # type: ignore[arg-type]
        Metrics(),
        usage_file=usage,
        paillier=paillier,
        concurrency=check_integer("concurrency", concurrency, 1, 1024),
    )
    app = App(service)
    if service.usage is not None:
        weakref.finalize(app, service.usage.close)
    return app
