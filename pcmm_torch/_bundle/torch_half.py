"""`client.safetensors`, the client half of a PyTorch model: tensors, shapes and no code."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from .._io.container import Arrays, Container, write_container
from .._io.record import Record
from .folder import CLIENT_VERSION

FORMAT = "pcmm.client"

_LAYER_ARRAY = re.compile(r"\.(\w+)\.([0-9]+)")  # no tensor of a model begins with a dot


def write_torch_half(
    description: Mapping[str, Any], tensors: Arrays, path: Path, layers: Mapping[str, Arrays]
) -> None:
    """`layers` has each one's arrays by kind, in the manifest's order."""
    arrays = {
        f".{kind}.{index}": array
        for index, own in enumerate(layers.values())
        for kind, array in own.items()
    }
    fields = {"model": json.dumps(description, separators=(",", ":"))}
    write_container(path, FORMAT, CLIENT_VERSION, fields, {**tensors, **arrays})


class TorchHalf(Container):
    def __init__(self, data: bytes) -> None:
        super().__init__(data, "the client half")
        self.expect(FORMAT, CLIENT_VERSION)
        self.description = Record.parse(self.text("model"), self.origin)

    def layer_arrays(self, layers: Iterable[str]) -> dict[str, dict[str, NDArray[Any]]]:
        """For each of the manifest's layers, its arrays by kind."""
        found: defaultdict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
        for match in filter(None, map(_LAYER_ARRAY.fullmatch, self.names)):
            found[match[2]][match[1]] = self.array(match[0]).copy()
        return {name: found[str(index)] for index, name in enumerate(layers)}
