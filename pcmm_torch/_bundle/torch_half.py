"""`client.safetensors`, the client half of a PyTorch model: tensors and an outline, and no code."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from .._io.container import Arrays, Container, write_container
from .._io.record import Record
from .writing import WholeLayer

FORMAT = "pcmm.client"
VERSION = 1

_SCALES = ".scales.{}"  # no tensor of a model has a name that begins with a dot


def write_torch_half(
    path: Path, description: Mapping[str, Any], tensors: Arrays, layers: Sequence[WholeLayer]
) -> None:
    scales = {_SCALES.format(index): layer.scale for index, layer in enumerate(layers)}
    fields = {"model": json.dumps(description, separators=(",", ":"))}
    write_container(path, FORMAT, VERSION, fields, {**tensors, **scales})


class TorchHalf(Container):
    def __init__(self, data: bytes) -> None:
        super().__init__(data, "the client half")
        self.expect(FORMAT, VERSION)
        self.description = Record.parse(self.text("model"), self.origin)

    def scales(self, index: int) -> NDArray[Any]:
        """The weight scales of the layer at `index` in the manifest."""
        return self.array(_SCALES.format(index)).copy()
