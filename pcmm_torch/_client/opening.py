"""Opens a bundle for the key holder, from a folder or a server, and links it to its weights."""

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from .._bundle.folder import read_half, read_kernels, read_manifest
from .._bundle.manifest import AtHand, Manifest, check_digest
from .._bundle.upgrade import upgraded
from .._errors import UnsupportedError
from .._io.files import StrPath
from .._io.terminal import escape
from .._tensor.keys import BaseSecretKey
from .cache import Cache, Caching, open_cache
from .links import Link
from .product import Compactness, Transport, Verify

if TYPE_CHECKING:
    from .http import Remote

_Model = TypeVar("_Model")
Build = Callable[[Manifest, bytes, Link], _Model]
"""Makes the key holder's model of the manifest, the client half and the link."""


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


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
    verify: Verify,
    curve: str,
    cache: Caching = True,
    insecure: bool = False,
    at_hand: AtHand | None = None,
) -> _Model:
    """The options are `load`'s. `builder` may refuse the bundle before either half is read."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a bundle is given as a path or a URL, not a {type(source).__name__}.")
    if simulate and (evaluator is not None or is_url(source)):
        raise ValueError(
            "simulate=True needs the weights at hand, so it takes neither a URL nor evaluator=. "
            "Load a folder that has both halves."
        )
    if not isinstance(verify, bool) and verify != "auto":
        raise ValueError(f'verify must be "auto", True or False, not {verify!r}.')
    link = Link(key=key, transport=evaluator, simulate=simulate, compact=compact, curve=curve)
    if verify is True and compact is False:
        raise ValueError("verify=True checks compact ciphertexts. Leave out compact=False.")
    if verify is True and link.compact is None:
        raise UnsupportedError(
            "verify=True checks compact ciphertexts, which are EC-ElGamal's. Leave out key=."
        )
    kept = open_cache(cache)
    if is_url(source):
        if evaluator is not None:
            raise ValueError("a URL is an evaluator already. Leave out evaluator=.")
        from .http import Remote

        remote = Remote(
            str(source),
            token=token,
            digest=digest,
            ca_file=ca_file,
            timeout=timeout,
            insecure=insecure,
        )
        if verify is True and not remote.pinned:
            warnings.warn(
                "verify=True with no digest holds the server only to the bundle that it chose to "
                "offer. Get the digest from the model's owner, and give it as digest= (--digest).",
                stacklevel=3,
            )
        build = builder(remote.manifest)
        link.transport, link.fit, link.quota = remote, remote.fit, remote.quota
        hold_to(link, remote.manifest, verify, kept)
        client_half = _client_half(remote, kept, at_hand)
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
    build = builder(manifest)
    checked = link.compact is not None and (verify is True or not simulate)
    if digest is not None and not manifest.has_digest(digest):
        manifest = upgraded(source, manifest)
        check_digest(manifest, digest)
    if evaluator is None:
        link.kernels.update(read_kernels(source, manifest, plans=not simulate))
    if checked:
        manifest = upgraded(source, manifest, link.kernels)
    hold_to(link, manifest, verify if checked else False, None if evaluator is None else kept)
    return build(manifest, read_half(source, manifest.client), link)


def hold_to(link: Link, manifest: Manifest, verify: Verify, cache: Cache | None) -> None:
    """Have the link check every result against the manifest, unless its options rule that out."""
    manifest.check_scheme(link.key.public_key._scheme.name)
    if link.compact is None:
        return
    hashes = manifest.image_hashes(link.curve.name)
    if verify is not False and (unchecked := manifest.layers.keys() - hashes.keys()):
        if manifest.images is None:
            cause = "the bundle is of an earlier release, and has no hashes"
            remedy = "write it anew with `pcmm export OLD.pcmm -o NEW.pcmm`"
        elif other := next(iter(manifest.checked_curves()), None):
            raise UnsupportedError(
                f"the bundle has hashes to check the results against on {other}, but not on "
                f'{link.curve.name}. Pass curve="{other}" (--curve), or a key of that curve.'
            )
        else:
            cause = f"the bundle has no hash for layer '{escape(min(unchecked), limit=200)}'"
            remedy = "export it without commit=False (--no-commit)"
        raise UnsupportedError(
            f"{cause} to check the results against. Ask its owner to {remedy}, or pass "
            "verify=False (--no-verify) to trust whatever weights the server first uses."
        )
    link.compact.published, link.compact.cache = hashes, cache


def _client_half(remote: "Remote", cache: Cache | None, at_hand: AtHand | None) -> bytes:
    half = remote.manifest.client
    if cache is None:
        return remote.client_half(at_hand)
    if (data := cache.get("client", half.sha256, half.size)) is None:
        cache.put("client", half.sha256, data := remote.client_half(at_hand))
    return data
