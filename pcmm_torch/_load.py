"""`load`: from a bundle to the key holder's torch module."""

import functools
from typing import Any

from torch import nn

from ._bundle.manifest import Manifest
from ._client.cache import Caching
from ._client.forward import hides_path
from ._client.links import Link
from ._client.opening import Build, open_bundle
from ._client.product import Compactness, Transport, Verify
from ._io.files import StrPath
from ._plan.scheme import DEFAULT_CURVE
from ._tensor.keys import BaseSecretKey
from ._torch.client_half import restore_module, tensors_at_hand
from ._torch.onnx_module import OnnxModule
from ._torch.routing import wrap_forwards


def load(
    source: StrPath,
    *,
    model: nn.Module | None = None,
    key: BaseSecretKey | None = None,
    simulate: bool = False,
    evaluator: Transport | None = None,
    token: str | None = None,
    digest: str | None = None,
    ca_file: StrPath | None = None,
    timeout: float = 60,
    compact: Compactness = "auto",
    curve: str = DEFAULT_CURVE,
    verify: Verify = "auto",
    cache: Caching = True,
    insecure: bool = False,
    reveal_path: bool = False,
) -> Any:
    """The key holder's module for a bundle, in eval mode: plain tensors in and out.

    Args:
        source: A bundle's folder, or the http(s) URL of a server.
        model: For a bundle made from PyTorch, the same architecture, with any weights or on the
            meta device. It is copied, and the copy gets the bundle's tensors. Those that it holds
            already, as of a public backbone, are not fetched from a server.
        key: The secret key. By default a fresh one, which lives as long as the module.
        simulate: Do the same integer arithmetic with no encryption. The results are identical.
        evaluator: A function `(name, enc) -> enc` that reaches an `Evaluator` elsewhere. The
            folder then needs no server half.
        digest: The digest that the bundle must have, as `pcmm inspect` prints it.
        token, ca_file, timeout: For a URL: the bearer token, the certificates to trust, and the
            seconds to wait for a reply.
        insecure: Beyond this machine, allow plain http with a token, or without a digest.
        compact, curve: As in `convert`.
        verify: Every result is checked against the bundle's manifest, unless `compact=False` or a
            Paillier key rules that out. True makes either of those an error. False takes a bundle
            with no hashes too, and holds its server to the weights that it first uses.
        cache: Keep client halves and layers' images for later processes: in PCMM_CACHE or the
            user's cache folder, or in the folder given.
        reveal_path: Run a model whose requests depend on the values of its input, as with experts
            or early exits, although the server sees them. By default it is refused.
    """
    hides = hides_path(reveal_path, simulate=simulate)
    module = open_bundle(
        source,
        functools.partial(_builder, model),
        key=key,
        simulate=simulate,
        evaluator=evaluator,
        token=token,
        digest=digest,
        ca_file=ca_file,
        timeout=timeout,
        compact=compact,
        curve=curve,
        verify=verify,
        cache=cache,
        insecure=insecure,
        at_hand=None if model is None else functools.partial(tensors_at_hand, model),
    )
    if not isinstance(module, OnnxModule):
        wrap_forwards(module, holds=hides)
    elif hides:
        module.graph.check_path()
    return module


def _builder(model: nn.Module | None, manifest: Manifest) -> Build[nn.Module]:
    if manifest.source == "onnx":
        if model is not None:
            raise ValueError("this bundle was made from ONNX and has its graph. Leave out model=.")
        return _onnx_module
    if model is None:
        raise ValueError(
            "this bundle was made from PyTorch and holds no code. Pass model=, the same "
            "architecture with any weights or on the meta device."
        )
    return functools.partial(restore_module, model)


def _onnx_module(manifest: Manifest, client_half: bytes, link: Link) -> nn.Module:
    from ._onnx.run.client import Graph

    return OnnxModule(Graph.of(manifest, client_half, link))
