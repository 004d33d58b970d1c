"""Cuts a request into parts that need nothing from each other, and joins their replies.

Both happen on the bytes. Checking the points and re-randomising cost as much as a small layer does,
so they are left to the workers too.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._bundle.manifest import LayerFacts
from .._io.container import pack, unpack
from .._scheme.scheme import SCHEMES
from .._tensor import wire


class Shard(NamedTuple):
    request: bytes
    rows: range | None = None  # the output features wanted, if not all


class _Tensor(NamedTuple):
    """A stored tensor, opened but not decoded."""

    fields: dict[str, str]
    array: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]
    scale: NDArray[Any]

    @classmethod
    def of(cls, stored: bytes) -> "_Tensor":
        header, container = wire.read_header(stored), unpack(stored, wire.FORMAT, wire.VERSION)
        fields = {name: container.text(name) for name in ("scheme", "public_key", "bound", "dtype")}
        array = SCHEMES[header.scheme].array
        data, scale = container.array(array, np.uint8), container.array("scale", np.float64)
        return cls(fields, array, header.shape, data, scale)

    def packed(self, data: NDArray[np.uint8]) -> bytes:
        return pack(wire.FORMAT, wire.VERSION, self.fields, {self.array: data, "scale": self.scale})


class Split:
    """A request in at most `parts` shards.

    It is split by samples, which are the columns of the product, if there is one for each part.
    Otherwise every shard has all the samples and a block of the weights' rows. That is the second
    choice, as a block needs a plan of its own, which finds fewer sums to share.
    """

    def __init__(self, layer: LayerFacts, request: bytes, parts: int) -> None:
        x = _Tensor.of(request)
        self._shape = layer.output_shape(x.shape)
        leading = len(x.shape) - layer.geometry.sample_dims
        count = math.prod(x.shape[:leading])
        if count >= parts:
            samples = x.data.reshape(count, *x.data.shape[leading:])
            spans = itertools.pairwise(count * index // parts for index in range(parts + 1))
            self.shards = [Shard(x.packed(samples[start:stop])) for start, stop in spans]
            self._axis = 0
        else:
            self.shards = [Shard(request, rows) for rows in layer.row_blocks(parts)]
            self._axis = leading

    def join(self, replies: Sequence[bytes]) -> bytes:
        """The reply that one machine would have given, but for its randomness."""
        parts = [_Tensor.of(reply) for reply in replies]
        data = np.concatenate([part.data for part in parts], self._axis)
        return parts[0].packed(data.reshape(*self._shape, *data.shape[len(parts[0].shape) :]))
