"""`export`: from a model to a bundle. Each kind of model imports its own framework alone."""

import os
from typing import TYPE_CHECKING, cast

from ._bundle.folder import check_destination
from ._bundle.selection import DEFAULT_ACTIVATION_BITS, DEFAULT_WEIGHT_BITS, Bits, Only
from ._bundle.writing import write_bundle
from ._io.atomic import StrPath
from ._io.extras import loaded_torch
from ._summary.report import Report, bundle_report

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import nn


def export(
    model: "nn.Module | StrPath | ModelProto",
    path: StrPath,
    *,
    weight_bits: Bits = DEFAULT_WEIGHT_BITS,
    activation_bits: Bits = DEFAULT_ACTIVATION_BITS,
    only: Only = None,
    method: str = "auto",
    overwrite: bool = False,
    commit: bool = False,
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
        commit: Put commitments to the weights in the client half, for `load(verify=True)`. They
            give away the weights of a layer that has few outputs.
    """
    options = {
        "weight_bits": (weight_bits, DEFAULT_WEIGHT_BITS),
        "activation_bits": (activation_bits, DEFAULT_ACTIVATION_BITS),
        "only": (only, None),
        "method": (method, "auto"),
    }
    if not isinstance(commit, bool):
        raise TypeError(f"commit must be True or False, not {commit!r}.")
    check_destination(path, overwrite)
    if (torch := loaded_torch()) and isinstance(model, torch.nn.Module):
        for name, (value, default) in options.items():
            if value != default:
                raise ValueError(
                    f"{name}= is for ONNX models. For a PyTorch model, give it to convert and "
                    "export the result."
                )
        from ._convert.client_half import cut_module

        cut = cut_module(model, commit)
    elif isinstance(model, str | os.PathLike) or type(model).__name__ == "ModelProto":
        from ._onnx.export.cutting import cut_model

        cut = cut_model(
            cast("ModelProto", model), weight_bits, activation_bits, only, method, commit
        )
    else:
        raise TypeError(
            f"export takes a converted model or an ONNX file's path, not a {type(model).__name__}."
        )
    return bundle_report(write_bundle(cut, path, overwrite))
