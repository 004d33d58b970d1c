"""Opens a bundle for the key holder, from a folder or a server, and links it to its weights."""

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from .._bundle.folder import read_half, read_kernels, read_manifest
from .._bundle.manifest import Manifest, check_digest
from .._errors import UnsupportedError
from .._io.files import StrPath
from .._tensor.keys import BaseSecretKey
from .links import Link, is_required
from .product import Compactness, Transport

if TYPE_CHECKING:
    from .http import Remote

_Model = TypeVar("_Model")
Build = Callable[[Manifest, bytes, Link], _Model]
"""Makes the key holder's model of the manifest, the client half and the link."""


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def offered(remote: "Remote", compact: Compactness, verify: bool) -> Compactness:
    """`compact`, as far as a server takes compact ciphertexts."""
    required = is_required(compact, verify)
    if remote.takes_compact:
        return compact
    if required:
        raise UnsupportedError(
            f"the server at {remote.url} does not take compact ciphertexts, which compact=True "
            "and verify=True need. Upgrade it, or leave those options out."
        )
    return False


def open_bundle(
    source: StrPath,
    builder: Callable[[Manifest], Build[_Model]],
    *,
    key: BaseSecretKey | None,
    simulate: bool,
    evaluator: Transport | None,
    token: str | None,
    digest: str | None,
    ca_file: StrPath | None,
    timeout: float,
    compact: Compactness,
    verify: bool,
) -> _Model:
    """The options are `load`'s. `builder` may refuse the bundle before either half is read."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a bundle is given as a path or a URL, not a {type(source).__name__}.")
    if simulate and (evaluator is not None or is_url(source)):
        raise ValueError(
            "simulate=True needs the weights at hand, so it takes neither a URL nor evaluator=. "
            "Load a folder that has both halves."
        )
    if is_url(source):
        if evaluator is not None:
            raise ValueError("a URL is an evaluator already. Leave out evaluator=.")
        if verify and digest is None:
            warnings.warn(
                "verify=True with no digest holds the server only to the bundle that it chose to "
                "offer. Get the digest from the model's owner, and give it as digest= (--digest).",
                stacklevel=3,
            )
        from .http import Remote

        remote = Remote(str(source), token=token, digest=digest, ca_file=ca_file, timeout=timeout)
        build, compact = builder(remote.manifest), offered(remote, compact, verify)
        link = Link(key=key, transport=remote, fit=remote.fit, compact=compact, verify=verify)
        remote.manifest.check_scheme(link.key.public_key._scheme.name)
        client_half = remote.client_half()
        with remote.checking("client half"):
            return build(remote.manifest, client_half, link)
    if token is not None or ca_file is not None:
        raise ValueError(
            f"token= and ca_file= are for a server, but {os.fspath(source)!r} is a path. Begin a "
            "URL with http:// or https://."
        )
    if evaluator is not None and not callable(evaluator):
        raise TypeError(
            f"evaluator= takes a function (name, enc) -> enc, not a {type(evaluator).__name__}."
        )
    manifest = read_manifest(source)
    check_digest(manifest, digest)
    build = builder(manifest)
    if evaluator is not None and not is_required(compact, verify):
        compact = False  # a function of the user's may know only EncryptedTensor
    link = Link(key=key, transport=evaluator, simulate=simulate, compact=compact, verify=verify)
    manifest.check_scheme(link.key.public_key._scheme.name)
    if evaluator is None:
        link.kernels.update(read_kernels(source, manifest, plans=not simulate))
    return build(manifest, read_half(source, manifest.client), link)
