"""SEAL's BFV with matrices packed as polynomial coefficients: no rotations, and no keys to send.

Cut the weights into blocks of r × k and the input into blocks of k × c, with r·k·c at most the
degree. Put input (j, l) at the power l·r·k + j, and weight (i, j) at i·k + k − 1 − j. The product
of the two polynomials then has inner product (i, l) at l·r·k + i·k + k − 1.

The other coefficients are not masked and the noise is not flooded, so replies leak the weights.
"""

import itertools
import math
import struct
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from tenseal import sealapi as seal

from pcmm_torch.cli.bench.timing import median_seconds
from pcmm_torch.cli.bench.workloads import LARGEST_INPUT, Matrix, Shape

DEGREE = 2048
_MEMORY = Path("/dev/shm")


class Bfv:
    """A secret key, and the operations on single polynomials that the product is made of."""

    def __init__(self, plain_modulus: int) -> None:
        parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.BFV)
        parameters.set_poly_modulus_degree(DEGREE)
        parameters.set_coeff_modulus(
            seal.CoeffModulus.BFVDefault(DEGREE, seal.SEC_LEVEL_TYPE.TC128)
        )
        parameters.set_plain_modulus(plain_modulus)
        self._modulus = plain_modulus
        self._context = seal.SEALContext(parameters, True, seal.SEC_LEVEL_TYPE.TC128)
        secret = seal.KeyGenerator(self._context).secret_key()
        self._encryptor = seal.Encryptor(self._context, secret)
        self._decryptor = seal.Decryptor(self._context, secret)
        self._evaluator = seal.Evaluator(self._context)
        self._term = seal.Ciphertext()
        # The bindings save and load only by path, so bytes pass through a file held in memory.
        self._file = tempfile.NamedTemporaryFile(  # noqa: SIM115
            buffering=0, dir=_MEMORY if _MEMORY.is_dir() else None
        )
        self._magic = self._save(seal.Plaintext())[:5]  # with the header's size and SEAL's version

    def _save(self, value: Any) -> bytes:
        value.save(self._file.name)
        self._file.seek(0)
        return self._file.read()

    def _load(self, value: Any, data: bytes) -> Any:
        self._file.seek(0)
        self._file.write(data)
        value.load(self._context, self._file.name)
        return value

    def _framed(self, body: bytes) -> bytes:
        return self._magic + struct.pack("<3xQ", 16 + len(body)) + body

    def _plaintext(self, coefficients: Matrix) -> seal.Plaintext:
        """Through SEAL's uncompressed file format: the only other way in is to parse hex."""
        words = (coefficients % self._modulus).astype("<u8").tobytes()
        array = self._framed(struct.pack("<Q", len(coefficients)) + words)
        members = struct.pack("<32xQd", len(coefficients), 1.0)
        return self._load(seal.Plaintext(), self._framed(members + array))

    def factor(self, coefficients: Matrix) -> seal.Plaintext:
        plain = self._plaintext(coefficients)
        self._evaluator.transform_to_ntt_inplace(plain, self._context.first_parms_id())
        return plain

    def encrypt(self, coefficients: Matrix) -> bytes:
        """Under the secret key, which sends half of the ciphertext as a seed."""
        return self._save(self._encryptor.encrypt_symmetric(self._plaintext(coefficients)))

    def receive(self, data: bytes) -> seal.Ciphertext:
        cipher = self._load(seal.Ciphertext(), data)
        self._evaluator.transform_to_ntt_inplace(cipher)
        return cipher

    def dot(self, ciphers: list[seal.Ciphertext], factors: list[seal.Plaintext]) -> seal.Ciphertext:
        multiply, add = self._evaluator.multiply_plain, self._evaluator.add_inplace
        total, term = seal.Ciphertext(), self._term
        multiply(ciphers[0], factors[0], total)
        for cipher, factor in zip(ciphers[1:], factors[1:], strict=True):
            multiply(cipher, factor, term)
            add(total, term)
        return total

    def reply(self, cipher: seal.Ciphertext) -> bytes:
        self._evaluator.transform_from_ntt_inplace(cipher)
        return self._save(cipher)

    def decrypt(self, data: bytes, powers: list[int]) -> Matrix:
        plain = seal.Plaintext()
        self._decryptor.decrypt(self._load(seal.Ciphertext(), data), plain)
        plain.resize(DEGREE)
        residues = np.fromiter(map(plain.data, powers), np.int64, len(powers))
        return (residues + self._modulus // 2) % self._modulus - self._modulus // 2


def fastest_block(bfv: Bfv, shape: Shape) -> Shape:
    """The block with the least time end to end, going by each operation's cost on this machine."""
    ones = np.ones(DEGREE, np.int64)
    cipher, factor = bfv.receive(bfv.encrypt(ones)), bfv.factor(ones)
    up = median_seconds(lambda: bfv.receive(bfv.encrypt(ones)), budget=0.05)
    term = median_seconds(lambda: bfv.dot([cipher] * 32, [factor] * 32), budget=0.05) / 32
    down = median_seconds(
        lambda: bfv.decrypt(bfv.reply(bfv.dot([cipher], [factor])), [0]), budget=0.05
    )

    def seconds(block: Shape) -> float:
        rows, inner, columns = (math.ceil(a / b) for a, b in zip(shape, block, strict=True))
        return columns * (inner * up + rows * (inner - 1) * term + rows * down)

    sides = itertools.product(range(1, min(shape[0], DEGREE) + 1), range(1, shape[2] + 1))
    return min(
        ((r, min(shape[1], DEGREE // (r * c)), c) for r, c in sides if r * c <= DEGREE), key=seconds
    )


def blocks(matrix: Matrix, height: int, width: int) -> Matrix:
    """`matrix`, padded with zeros, indexed by block row, block column, row and column."""
    padded = np.pad(matrix, [(0, -matrix.shape[0] % height), (0, -matrix.shape[1] % width)])
    return padded.reshape(len(padded) // height, height, -1, width).swapaxes(1, 2)


class PackedSeal:
    tolerance = 0.0
    key_bytes = 0

    def __init__(self, weights: Matrix, columns: int) -> None:
        bound = int(np.abs(weights).sum(1).max()) * LARGEST_INPUT
        self._bfv = Bfv(2 ** (bound.bit_length() + 1))
        self._rows, self._columns = len(weights), columns
        self._block = r, k, c = fastest_block(self._bfv, (*weights.shape, columns))
        self._factors = [
            [self._bfv.factor(block[:, ::-1].ravel()) for block in band]
            for band in blocks(weights, r, k)
        ]
        self._powers = list(range(k - 1, r * k * c, k))

    def encrypt(self, values: Matrix) -> list[bytes]:
        r, k, c = self._block
        spaced = np.pad(blocks(values.T, c, k), [(0, 0), (0, 0), (0, 0), (0, r * k - k)])
        return [self._bfv.encrypt(polynomial) for polynomial in spaced.reshape(-1, r * k * c)]

    def receive(self, request: list[bytes]) -> list[list[seal.Ciphertext]]:
        ciphers, depth = [self._bfv.receive(data) for data in request], len(self._factors[0])
        return [ciphers[start : start + depth] for start in range(0, len(ciphers), depth)]

    def multiply(self, received: list[list[seal.Ciphertext]]) -> list[bytes]:
        pairs = itertools.product(received, self._factors)
        return [self._bfv.reply(self._bfv.dot(ciphers, factors)) for ciphers, factors in pairs]

    def decrypt(self, reply: list[bytes]) -> Matrix:
        r, _, c = self._block
        bands = len(self._factors)
        results = np.array([self._bfv.decrypt(data, self._powers) for data in reply])
        transposed = results.reshape(-1, bands, c, r).swapaxes(1, 2).reshape(-1, bands * r)
        return transposed.T[: self._rows, : self._columns]
