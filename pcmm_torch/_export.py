"""`export`, `choose_bits` and the report on a bundle. Each imports its model's framework alone."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ._bundle.folder import check_destination, is_bundle, read_half, read_manifest
from ._bundle.manifest import Manifest
from ._bundle.torch_half import TorchHalf
from ._bundle.upgrade import rewrite_bundle
from ._client.forward import hides_path
from ._client.layers import Layer
from ._client.links import Link
from ._io.container import DTYPE_NAMES
from ._io.extras import is_onnx, loaded_torch
from ._io.files import StrPath, write_atomically
from ._model.accuracy import Simulation, Trial
from ._model.analysis import report
from ._model.balancing import Balance
from ._model.client_weights import count_by_module
from ._model.draft import Draft, RoundedModel, not_a_model
from ._model.report import Report
from ._model.rounding import Options, round_layers
from ._model.search import cheapest_bits
from ._model.selection import Bits, Only
from ._model.writing import write
from ._plan.geometry import Array

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import nn

    from ._onnx.run.client import Graph


def export(
    model: "nn.Module | StrPath | ModelProto",
    path: StrPath,
    *,
    weight_bits: Bits = "auto",
    activation_bits: Bits = "auto",
    only: Only = None,
    exclude: Only = None,
    balance: Balance = "auto",
    method: str = "auto",
    overwrite: bool = False,
    commit: bool = True,
    reveal_path: bool = False,
    features: Iterable[str] | None = None,
    classes: Iterable[str | int] | None = None,
    pixels: Mapping[str, Any] | None = None,
) -> Report:
    """Write a bundle: a folder with the weights in a server half, and the rest in a client half.

    The report lists the encrypted layers, and the weights that stay with the client. The folder
    appears whole or not at all.

    Args:
        model: The result of `convert`, or an ONNX model or the path of one. A bundle's folder is
            written anew, with the hashes that one of an earlier release lacks.
        path: The bundle's folder, by custom named `*.pcmm`.
        weight_bits, activation_bits, only, exclude, balance, method: As in `convert`, for a model
            that is not converted yet. Layers have the names of their nodes, and a function for
            `only` or `exclude` is given a name and a node.
        overwrite: Replace a bundle that is at `path`. Nothing else is ever replaced.
        commit: Put a hash for each layer in the manifest, against which clients check results.
        reveal_path: Write an ONNX model whose requests depend on the values of its input. Each
            client must then give `reveal_path=True` too. A PyTorch model is judged when it runs.
        features, classes: For ONNX, the names of the columns that the model takes and of the
            classes that it scores, in its order. Tables and frames are then matched by name.
        pixels: For ONNX, how `pcmm infer` is to prepare an image: its options for pixels, as in
            `{"resize": True, "mean": 0.1307, "std": 0.3081}`.
    """
    options = Options(weight_bits, activation_bits, balance, method)
    if not isinstance(commit, bool):
        raise TypeError(f"commit must be True or False, not {commit!r}.")
    hides = hides_path(reveal_path)
    check_destination(path, overwrite)
    stated = {"features": features, "classes": classes, "pixels": pixels}
    if isinstance(model, str | os.PathLike) and is_bundle(model):
        chosen = vars(options) | {"only": only, "exclude": exclude} | stated
        if given := [name for name, value in chosen.items() if value not in ("auto", None)]:
            raise ValueError(f"{given[0]}= cannot change a bundle. Export its model again.")
        return export_bundle(model, path, overwrite=overwrite, commit=commit, hides=hides)
    if is_onnx(model):
        from ._onnx.export.draft import draft_graph

        draft = draft_graph(cast("ModelProto | StrPath", model), only, exclude, **stated)
        return export_draft(draft, options, path, overwrite=overwrite, commit=commit, hides=hides)
    torch = loaded_torch()
    if torch is None or not isinstance(model, torch.nn.Module):
        raise not_a_model("export takes a converted model or an ONNX file's path", model)
    for_onnx = vars(options) | {"only": only, "exclude": exclude}
    if given := [name for name, value in for_onnx.items() if value not in ("auto", None)]:
        raise ValueError(
            f"{given[0]}= is for ONNX models. For a PyTorch model, give it to convert and export "
            "the result."
        )
    if given := [name for name, value in stated.items() if value is not None]:
        raise ValueError(f"{given[0]}= is for an ONNX file or ModelProto. Leave it out.")
    from ._torch.client_half import exportable, rounded_module
    from ._torch.onnx_module import OnnxModule

    if hides and isinstance(model, OnnxModule):
        model.graph.check_path()
    return _exported(rounded_module(exportable(model)), None, path, overwrite, commit)


def export_bundle(
    source: StrPath, path: StrPath, *, overwrite: bool, commit: bool, hides: bool
) -> Report:
    """The rest of `export` for a bundle. One from PyTorch has no code to judge the path by."""
    manifest = read_manifest(source)
    if hides and manifest.source == "onnx":
        from ._onnx.run.client import Graph

        Graph.of(manifest, read_half(source, manifest.client), Simulation()).check_path()
    return bundle_report(path, rewrite_bundle(source, path, overwrite=overwrite, commit=commit))


def export_draft(
    draft: "Draft[Graph]",
    options: Options,
    path: StrPath,
    *,
    overwrite: bool,
    commit: bool,
    hides: bool,
    run: "Callable[[Graph], object] | None" = None,
) -> Report:
    """The rest of `export` for ONNX. The report has the errors of `run`, a call on samples.

    If it `hides` the path, a graph whose requests depend on the input's values is refused.
    """
    from ._onnx.export.draft import rounded_graph

    graph = draft.bind(round_layers(draft, options, Link(simulate=True)))
    if hides:
        graph.check_path()
    trial = None if run is None else Trial.of(graph.layers, lambda: run(graph))
    return _exported(rounded_graph(graph), trial, path, overwrite, commit)


def _exported(
    model: RoundedModel, trial: Trial | None, path: StrPath, overwrite: bool, commit: bool
) -> Report:
    facts = write(model, path, overwrite=overwrite, commit=commit).layers
    planned = [dataclasses.replace(layer, facts=facts[layer.name]) for layer in model.layers]
    return report(dataclasses.replace(model, layers=planned), trial)


def stored_model(folder: StrPath, manifest: Manifest, link: Link) -> RoundedModel:
    """Where the folder lacks the client half, the layers are as the server knows them."""
    arrays: Mapping[str, Mapping[str, Array]]
    data = b""
    if not Path(folder, manifest.client.name).exists():
        outputs = {name: each.geometry.output_features for name, each in manifest.layers.items()}
        arrays, held = {name: {"scales": np.ones(count)} for name, count in outputs.items()}, None
    elif manifest.source == "onnx":
        from ._onnx.run.client_half import ClientHalf
        from ._onnx.run.client_weights import held_weights

        data = read_half(folder, manifest.client)
        arrays, held = ClientHalf.parse(data).layer_arrays(manifest.layers), held_weights(data)
    else:
        half = TorchHalf(data := read_half(folder, manifest.client))
        tensors = ((name, half.raw(name)) for name in half.names if not name.startswith("."))
        held = count_by_module((name, DTYPE_NAMES[raw.code], raw.shape) for name, raw in tensors)
        arrays = half.layer_arrays(manifest.layers)
    return RoundedModel(
        manifest.source,
        Layer.all_of(manifest, arrays, link),
        manifest.plain,
        held,
        manifest.exposed,
        write_client=lambda path, _: write_atomically(path, [data]),
    )


def bundle_report(folder: StrPath, manifest: Manifest) -> Report:
    return report(stored_model(folder, manifest, Simulation()))


def choose_bits(
    model: Any,
    /,
    *inputs: Any,
    tolerance: float = 0.01,
    balance: Balance = "auto",
    only: Only = None,
    exclude: Only = None,
    **kwargs: Any,
) -> dict[str, Any]:
    """The cheapest bits found that keep `model(*inputs, **kwargs)` within `tolerance`.

    The result is keywords for `convert` or `export`. Nothing is encrypted. The inputs should be
    typical, and hold the hard cases: the bits are checked on them alone.

    Args:
        model: A float `nn.Module`, or an ONNX model or the path of one.
        tolerance: The most that any output may differ from the float model's, as a relative L2
            distance. If no bits reach it, that is a `RangeError`.
        balance, only, exclude: As in `convert`. Those that are given are in the result too.
    """
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real):
        raise TypeError(f"tolerance must be a number, not {tolerance!r}.")
    if not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be above 0, such as 0.01 for 1%, not {tolerance!r}.")
    if not inputs and not kwargs:
        raise TypeError("choose_bits needs samples: give it the arguments of one forward pass.")
    only, exclude = (list(rule) if isinstance(rule, Iterator) else rule for rule in (only, exclude))
    draft: Draft[Any]
    if is_onnx(model):
        from ._onnx.export.draft import draft_graph

        draft = draft_graph(model, only, exclude)

        def run(private: Any) -> object:
            return private(*inputs, **kwargs)
    else:
        from ._torch.draft import draft_module
        from ._torch.summary import call_on_copies

        draft = draft_module(model, only, exclude)

        def run(private: Any) -> object:
            return call_on_copies(private, inputs, kwargs)

    bits = cheapest_bits(draft, run, float(tolerance), balance)
    given = {"only": only, "exclude": exclude, "balance": None if balance == "auto" else balance}
    return {**bits, **{name: value for name, value in given.items() if value is not None}}
