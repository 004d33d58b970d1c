"""`export`: from a model to a bundle. Each kind of model imports its own framework alone."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ._bundle.folder import Cut, check_destination, write_bundle
from ._client.links import Link
from ._io.extras import is_onnx, loaded_torch
from ._io.files import StrPath
from ._model.balancing import Balance
from ._model.report import Report, bundle_report
from ._model.selection import DEFAULT_ACTIVATION_BITS, DEFAULT_WEIGHT_BITS, Bits, Only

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
    exclude: Only = None,
    balance: Balance = "auto",
    method: str = "auto",
    overwrite: bool = False,
    commit: bool = False,
    features: Iterable[str] | None = None,
    classes: Iterable[str | int] | None = None,
    pixels: Mapping[str, Any] | None = None,
) -> Report:
    """Write a bundle: a folder with the weights in a server half, and the rest in a client half.

    The report lists the encrypted layers, and the weights that stay with the client. The folder
    appears whole or not at all.

    Args:
        model: The result of `convert`, or an ONNX model or the path of one.
        path: The bundle's folder, by custom named `*.pcmm`.
        weight_bits, activation_bits, only, exclude, balance, method: As in `convert`, for a model
            that is not converted yet. Layers have the names of their nodes, and a function for
            `only` or `exclude` is given a name and a node.
        overwrite: Replace a bundle that is at `path`. Nothing else is ever replaced.
        commit: Put commitments to the weights in the client half, for `load(verify=True)`. They
            give away the weights of a layer that has few outputs.
        features, classes: For ONNX, the names of the columns that the model takes and of the
            classes that it scores, in its order. Tables and frames are then matched by name.
        pixels: For ONNX, how `pcmm infer` is to prepare an image: its options for pixels, as in
            `{"resize": True, "mean": 0.1307, "std": 0.3081}`.
    """
    rounding = {
        "weight_bits": (weight_bits, DEFAULT_WEIGHT_BITS),
        "activation_bits": (activation_bits, DEFAULT_ACTIVATION_BITS),
        "balance": (balance, "auto"),
        "method": (method, "auto"),
    }
    if not isinstance(commit, bool):
        raise TypeError(f"commit must be True or False, not {commit!r}.")
    check_destination(path, overwrite)
    stated = {"features": features, "classes": classes, "pixels": pixels}
    if is_onnx(model):
        options = {name: value for name, (value, _) in rounding.items()}
        cut = _cut_onnx(model, only, exclude, stated, options, commit)
    elif (torch := loaded_torch()) and isinstance(model, torch.nn.Module):
        choice = {"only": (only, None), "exclude": (exclude, None)}
        for name, (value, default) in (rounding | choice).items():
            if value != default:
                raise ValueError(
                    f"{name}= is for ONNX models. For a PyTorch model, give it to convert and "
                    "export the result."
                )
        for name in (name for name, value in stated.items() if value is not None):
            raise ValueError(f"{name}= is for an ONNX file or ModelProto. Leave it out.")
        from ._torch.client_half import cut_module

        cut = getattr(type(model), "_pcmm_cut", cut_module)(model, commit)
    else:
        raise TypeError(
            f"export takes a converted model or an ONNX file's path, not a {type(model).__name__}."
        )
    return bundle_report(path, write_bundle(cut, path, overwrite))


def _cut_onnx(
    model: Any,
    only: Only,
    exclude: Only,
    stated: dict[str, Any],
    rounding: dict[str, Any],
    commit: bool,
) -> Cut:
    from ._onnx.export.draft import Draft, cut_graph

    draft, link = Draft.of(model, only, exclude, **stated), Link()
    graph, tied = draft.private(link, **rounding), draft.tied
    del draft  # with the float weights
    link.residuals.clear()
    return cut_graph(graph, tied, commit)
