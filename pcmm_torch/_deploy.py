"""`export` and `load`: from a model to a bundle, and from a bundle to the key holder's module."""

import os
from typing import TYPE_CHECKING, Any

from torch import nn

from ._bundle.folder import check_destination, read_half, read_manifest
from ._bundle.manifest import Manifest, check_digest
from ._bundle.selection import DEFAULT_ACTIVATION_BITS, DEFAULT_WEIGHT_BITS, Bits, Only
from ._bundle.server_half import read_kernels
from ._bundle.writing import write_bundle
from ._client.link import Evaluate, Link
from ._convert.client_half import cut_module, restore_module
from ._elgamal.keys import BaseSecretKey
from ._io.container import StrPath
from ._summary.report import Report

if TYPE_CHECKING:
    from onnx import ModelProto


def export(
    model: "nn.Module | StrPath | ModelProto",
    path: StrPath,
    *,
    weight_bits: Bits = DEFAULT_WEIGHT_BITS,
    activation_bits: Bits = DEFAULT_ACTIVATION_BITS,
    only: Only = None,
    method: str = "auto",
    overwrite: bool = False,
) -> Report:
    """Write a bundle: a folder with the weights in a server half, and the rest in a client half.

    The report lists the encrypted layers, and the weights that stay with the client. The folder
    appears whole or not at all.

    Args:
        model: The result of `convert`, or an ONNX model or the path of one.
        path: The bundle's folder, by custom named `*.pcmm`.
        weight_bits, activation_bits, only, method: As in `convert`, for ONNX only. Layers have
            the names of their nodes, and a function for `only` is given a name and a node.
        overwrite: Replace a bundle that is at `path`. Nothing else is ever replaced.
    """
    options = {
        "weight_bits": (weight_bits, DEFAULT_WEIGHT_BITS),
        "activation_bits": (activation_bits, DEFAULT_ACTIVATION_BITS),
        "only": (only, None),
        "method": (method, "auto"),
    }
    check_destination(path, overwrite)
    if isinstance(model, nn.Module):
        for name, (value, default) in options.items():
            if value != default:
                raise ValueError(
                    f"{name}= is for ONNX models. For a PyTorch model, give it to convert and "
                    "export the result."
                )
        cut = cut_module(model)
    elif isinstance(model, str | os.PathLike) or type(model).__name__ == "ModelProto":
        from ._onnx.export.cutting import cut_model

        cut = cut_model(model, weight_bits, activation_bits, only, method)
    else:
        raise TypeError(
            f"export takes a converted model or an ONNX file's path, not a {type(model).__name__}."
        )
    return write_bundle(cut, path, overwrite).report()


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def load(
    source: StrPath,
    *,
    model: nn.Module | None = None,
    key: BaseSecretKey | None = None,
    simulate: bool = False,
    evaluator: Evaluate | None = None,
    token: str | None = None,
    digest: str | None = None,
    ca_file: StrPath | None = None,
    timeout: float = 60,
) -> Any:
    """The key holder's module for a bundle, in eval mode: plain tensors in and out.

    Args:
        source: A bundle's folder, or the http(s) URL of a server.
        model: For a bundle made from PyTorch, the same architecture, with any weights or on the
            meta device. It is copied, and the copy gets the bundle's tensors.
        key: The secret key. By default a fresh one, which lives as long as the module.
        simulate: Do the same integer arithmetic with no encryption. The results are identical.
        evaluator: A function `(name, enc) -> enc` that reaches an `Evaluator` elsewhere. The
            folder then needs no server half.
        digest: The digest that the bundle must have, as `pcmm inspect` prints it.
        token, ca_file, timeout: For a URL: the bearer token, the certificates to trust, and the
            seconds to wait for a reply.
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"load takes a bundle's path or a URL, not a {type(source).__name__}.")
    if simulate and (evaluator is not None or is_url(source)):
        raise ValueError(
            "simulate=True needs the weights at hand, so it takes neither a URL nor evaluator=. "
            "Load a folder that has both halves."
        )
    if is_url(source):
        if evaluator is not None:
            raise ValueError("a URL is an evaluator already. Leave out evaluator=.")
        from ._client.remote import load_remote

        return load_remote(
            os.fspath(source),
            model=model,
            key=key,
            token=token,
            digest=digest,
            ca_file=ca_file,
            timeout=timeout,
        )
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
    link = _link(manifest, model, key, evaluator, simulate)
    if evaluator is None:
        link.kernels.update(read_kernels(source, manifest, plans=not simulate))
    return _restore(manifest, read_half(source, manifest.client), model, link)


def build_client(
    manifest: Manifest,
    client_half: bytes,
    *,
    evaluator: Evaluate,
    model: nn.Module | None = None,
    key: BaseSecretKey | None = None,
) -> nn.Module:
    """The key holder's module, from a client half that came by any way."""
    link = _link(manifest, model, key, evaluator, False)
    manifest.client.verify(client_half, "the client half")
    return _restore(manifest, client_half, model, link)


def _link(
    manifest: Manifest,
    model: nn.Module | None,
    key: BaseSecretKey | None,
    evaluator: Evaluate | None,
    simulate: bool,
) -> Link:
    """The layers' link, once the arguments are known to suit the bundle."""
    if manifest.source == "onnx" and model is not None:
        raise ValueError("this bundle was made from ONNX and has its graph. Leave out model=.")
    if manifest.source == "pytorch" and model is None:
        raise ValueError(
            "this bundle was made from PyTorch and holds no code. Pass model=, the same "
            "architecture with any weights or on the meta device."
        )
    link = Link(key=key, evaluator=evaluator, simulate=simulate)
    manifest.check_scheme(link.key.public_key._scheme.name)
    return link


def _restore(manifest: Manifest, data: bytes, model: nn.Module | None, link: Link) -> nn.Module:
    if model is not None:
        return restore_module(manifest, data, model, link)
    from ._onnx.run.module import OnnxModule

    return OnnxModule(manifest, data, link)
