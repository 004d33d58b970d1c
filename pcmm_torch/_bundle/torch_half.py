"""`client.safetensors`, the client half of a PyTorch model: tensors, shapes and no code."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from .._io.container import Arrays, Container, RawArray, as_raw, write_container
from .._io.record import Record
from .folder import CLIENT_VERSION

FORMAT = "pcmm.client"

_LAYER_ARRAY = re.compile(r"\.(\w+)\.([0-9]+)")  # no tensor of a model begins with a dot


def _sha256(tensor: RawArray) -> str:
    return hashlib.sha256(tensor.data).hexdigest()


def write_torch_half(
    description: Mapping[str, Any],
    tensors: Arrays,
    path: Path,
    layers: Mapping[str, Arrays],
) -> None:
    """`layers` has each one's arrays by kind, in the manifest's order."""
    arrays = {
        f".{kind}.{index}": array
        for index, own in enumerate(layers.values())
        for kind, array in own.items()
    }
    hashes = {name: _sha256(as_raw(name, tensor)) for name, tensor in tensors.items()}
    fields = {"model": json.dumps({**description, "hashes": hashes}, separators=(",", ":"))}
    write_container(path, FORMAT, CLIENT_VERSION, fields, {**tensors, **arrays})


class TorchHalf(Container):
    """Given the `size` of the whole, `data` is its header alone."""

    def __init__(self, data: bytes, size: int | None = None) -> None:
        super().__init__(data, "the client half", size)
        self.expect(FORMAT, CLIENT_VERSION)
        self.description = Record.parse(self.text("model"), self.origin)

    def layer_arrays(self, layers: Iterable[str]) -> dict[str, dict[str, NDArray[Any]]]:
        """For each of the manifest's layers, its arrays by kind."""
        found: defaultdict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
        for match in filter(None, map(_LAYER_ARRAY.fullmatch, self.names)):
            found[match[2]][match[1]] = self.array(match[0]).copy()
        return {name: found[str(index)] for index, name in enumerate(layers)}

    def matching(
        self, own: Callable[[str, str], RawArray | None]
    ) -> Iterator[tuple[int, memoryview]]:
        """The tensors that `own`, given a name and a dtype's code, has with the stored values.

        Each comes after its offset from the end of the header, and in that order.
        """
        has_hashes = "hashes" in self.description.fields  # from version 3
        hashes = self.description.map_of("hashes", str) if has_hashes else {}
        for name, offset in self.offsets.items():
            stored = self.raw(name)
            tensor = own(name, stored.code) if name in hashes else None
            if tensor is None or tensor.shape != stored.shape:
                continue
            if _sha256(tensor) == hashes[name]:
                yield offset, tensor.data
