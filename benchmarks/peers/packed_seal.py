"""SEAL's BFV with matrices packed as polynomial coefficients: no rotations, and no keys to send.

Cut the weights into blocks of r × k and the input into blocks of k × c, with r·k·c at most the
degree. Put input (j, l) at the power l·r·k + j, and weight (i, j) at i·k + k − 1 − j. The product
of the two polynomials then has inner product (i, l) at l·r·k + i·k + k − 1.

The other coefficients are not masked and the noise is not flooded, so replies leak the weights.
"""

import functools
import math
import time
import timeit
from collections.abc import Callable

import numpy as np
from tenseal import sealapi as seal

from pcmm_torch.cli.bench.workloads import LARGEST_INPUT, Matrix, Shape, Stepwise

from .bfv import Bfv, Words


def blocks(matrix: Matrix, height: int, width: int) -> Matrix:
    """`matrix`, padded with zeros, indexed by block row, block column, row and column."""
    padded = np.pad(matrix, [(0, -matrix.shape[0] % height), (0, -matrix.shape[1] % width)])
    return padded.reshape(len(padded) // height, height, -1, width).swapaxes(1, 2)


class PackedSeal(Stepwise):
    degree = 2048
    _decrypt_reply = "decrypt_packed_reply"

    def __init__(self, weights: Matrix, columns: int, block: Shape | None = None) -> None:
        self._rows, self._columns = len(weights), columns
        r, k, c = block = block or fastest_block(type(self), (*weights.shape, columns))
        self.bfv = self._new_key(weights, block)
        cut = blocks(weights, r, k)
        self._bands, self._depth = cut.shape[:2]
        self._groups = math.ceil(columns / c)
        self._factors = self.bfv.factors(cut[..., ::-1].reshape(self._bands, self._depth, r * k))
        # Kept between round trips, since fresh pages would cost as much as the arithmetic.
        self._received = self.bfv.ciphertexts(self._groups * self._depth)
        self._products = self.bfv.ciphertexts(self._groups * self._bands)

    def _new_key(self, weights: Matrix, block: Shape) -> Bfv:
        moduli = seal.CoeffModulus.BFVDefault(self.degree, seal.SEC_LEVEL_TYPE.TC128)
        return Bfv(moduli, self.degree, int(np.abs(weights).sum(1).max()) * LARGEST_INPUT, block)

    def encrypt(self, values: Matrix) -> list[bytes]:
        _, k, c = self.bfv.block
        cut = np.ascontiguousarray(blocks(values.T, c, k), np.int64)
        return self.bfv.encrypt(cut.reshape(-1, c * k))

    def receive(self, request: list[bytes]) -> Words:
        self.bfv.receive(request, self._received)
        return self._received

    def products(self, received: Words) -> Words:
        sizes = self._groups, self._bands, self._depth
        self.bfv.call("inner_products", received, self._factors, self._products, *sizes)
        return self._products

    def reply(self, product: Words) -> bytes:
        out = np.empty(2 * self.degree * self.bfv.widths[0], np.uint8)
        self.bfv.call("write_packed_reply", product, out)
        return out.tobytes()

    def multiply(self, received: Words) -> list[bytes]:
        return [self.reply(product) for product in self.products(received)]

    def decrypt(self, reply: list[bytes]) -> Matrix:
        r, _, c = self.bfv.block
        tiles = np.empty((len(reply), c, r), np.int64)
        for message, tile in zip(reply, tiles, strict=True):
            self.bfv.call(self._decrypt_reply, message, tile)
        by_row = tiles.reshape(self._groups, self._bands, c, r).transpose(1, 3, 0, 2)
        return by_row.reshape(self._bands * r, -1)[: self._rows, : self._columns]


def _least_seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, timer=time.thread_time, repeat=5, number=1))


@functools.cache
def unit_seconds(scheme: type[PackedSeal]) -> tuple[float, float, float]:
    """The cost here of a ciphertext up, of a term of an inner product, and of a reply."""
    bands, depth, groups = 16, 16, 2
    probe = scheme(np.ones((bands, depth), np.int64), groups, (1, 1, 1))
    values = np.ones((depth, groups), np.int64)
    received = probe.receive(probe.encrypt(values))
    up = _least_seconds(lambda: probe.receive(probe.encrypt(values)))
    terms = _least_seconds(lambda: probe.products(received))
    products = probe.products(received)
    down = _least_seconds(lambda: probe.decrypt([probe.reply(product) for product in products]))
    return up / (groups * depth), terms / (groups * depth * bands), down / (groups * bands)


def fastest_block(scheme: type[PackedSeal], shape: Shape) -> Shape:
    """The block with the least time end to end."""
    up, term, down = unit_seconds(scheme)

    def seconds(block: Shape) -> float:
        bands, depth, groups = (math.ceil(a / b) for a, b in zip(shape, block, strict=True))
        return groups * (depth * up + bands * (depth * term + down))

    (rows, inner, columns), degree = shape, scheme.degree
    candidates = [
        (r, min(inner, degree // (r * c)), c)
        for r in range(1, min(rows, degree) + 1)
        for c in range(1, min(columns, degree // r) + 1)
    ]
    return min(candidates, key=seconds)
