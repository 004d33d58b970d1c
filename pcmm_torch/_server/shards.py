"""Cuts a request into parts that need nothing from each other, and joins their replies.

Both happen on the bytes. Checking the points and re-randomising cost as much as a small layer does,
so they are left to the workers too.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._bundle.manifest import LayerFacts
from .._bundle.protocol import is_compact
from .._elgamal.compact import stored_shape
from .._io.container import Container, pack, peek
from .._scheme.scheme import SCHEMES
from .._tensor import wire


class Shard(NamedTuple):
    request: bytes
    rows: range | None = None  # the output features wanted, if not all


class _Tensor(NamedTuple):
    """A stored tensor, opened but not decoded."""

    container: Container
    array: str  # the name of its ciphertexts
    shape: tuple[int, ...]

    @classmethod
    def of(cls, stored: bytes) -> "_Tensor":
        (container := peek(stored)).verify()
        if is_compact(container):
            return cls(container, "points", stored_shape(container))
        header = wire.header_of(container)
        return cls(container, SCHEMES[header.scheme].array, header.shape)

    @property
    def data(self) -> NDArray[np.uint8]:
        return self.container.array(self.array, np.uint8)

    def packed(self, data: NDArray[np.uint8]) -> bytes:
        """The same tensor with other ciphertexts."""
        container = self.container
        arrays = {name: container.raw(name) for name in container.names}
        version = container.integer("version", 1, 2**31)
        return pack(
            container.text("format"), version, container.fields, {**arrays, self.array: data}
        )


class Split:
    """A request in at most `parts` shards.

    It is split by samples, which are the columns of the product, if there is one for each part.
    Otherwise every shard has all the samples and a block of the weights' rows. That is the second
    choice, as a block needs a plan of its own, which finds fewer sums to share. A
    convolution's set-up stays whole, as each worker would have to compile a plan for it.
    """

    def __init__(self, layer: LayerFacts, request: bytes, parts: int) -> None:
        x = _Tensor.of(request)
        self._shape = layer.output_shape(x.shape)
        leading = len(x.shape) - layer.geometry.sample_dims
        count = math.prod(x.shape[:leading])
        if layer.is_set_up(x.shape):
            self.shards, self._axis = [Shard(request)], 0
        elif count >= parts:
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
