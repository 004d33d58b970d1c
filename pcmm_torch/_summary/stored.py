"""The report on a bundle, from its stored bytes alone."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .._bundle.folder import read_half
from .._bundle.manifest import Manifest
from .._bundle.torch_half import TorchHalf
from .._client.stored import read_fields
from .._io.atomic import StrPath
from .._io.container import DTYPE_NAMES
from .._plan.geometry import Array
from .._plan.limbs import WHOLE
from .report import Holdings, Report, layer_report

_NOT_WEIGHTS = ("bool", "int32", "int64")  # masks, positions and counters


def held_by_module(tensors: Iterable[tuple[str, str, Sequence[int]]]) -> dict[str, int]:
    """The count of weights in each module, from each tensor's name, dtype and shape."""
    counts: Counter[str] = Counter()
    for name, dtype, shape in tensors:
        if dtype not in _NOT_WEIGHTS:
            counts[name.rpartition(".")[0] or name] += math.prod(shape)
    return dict(+counts)


def _read(
    manifest: Manifest, data: bytes
) -> tuple[Mapping[str, Mapping[str, Array]], dict[str, int]]:
    """Each layer's arrays in a client half, and the other weights that it holds."""
    if manifest.source == "onnx":
        from .._onnx.run.client_half import ClientHalf
        from .._onnx.run.held import held_weights

        return ClientHalf.parse(data).layer_arrays(manifest.layers), held_weights(data)
    half = TorchHalf(data)
    stored = ((name, half.raw(name)) for name in half.names if not name.startswith("."))
    held = held_by_module((name, DTYPE_NAMES[raw.code], raw.shape) for name, raw in stored)
    return half.layer_arrays(manifest.layers), held


def bundle_report(folder: StrPath, manifest: Manifest) -> Report:
    """Where the folder lacks the client half, the layers are shown as the server knows them."""
    arrays: Mapping[str, Mapping[str, Array]] = {}
    held = None
    if Path(folder, manifest.client.name).exists():
        arrays, held = _read(manifest, read_half(folder, manifest.client))
    layers = []
    for name, facts in manifest.layers.items():
        unsplit = {"weight_limbs": WHOLE, "input_limbs": WHOLE, "regrouped": False}
        fields = read_fields(facts, arrays[name]) if arrays else vars(facts) | unsplit
        layers.append(layer_report(fields, facts.method, facts.additions))
    served = ((manifest.layers[each.name].plan, each.name, each.weight_shape) for each in layers)
    return Report(layers, manifest.plain, holdings=Holdings.of(held, served, manifest.exposed))
