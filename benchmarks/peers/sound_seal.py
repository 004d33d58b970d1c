"""Packed SEAL with replies that show only the outputs, to a client that follows the protocol.

The packing is that of packed_seal.py. A reply (c0, c1) then goes through four steps:

1. A fresh encryption of zero is added, since c1 is otherwise a linear function of the weights.
2. The outputs' noise, which also depends on the weights, is flooded with 2**40 times as much.
3. The modulus is switched down to one prime.
4. Only the coefficients of c0 that hold outputs are sent. The others hold partial sums.

The flood needs a second prime, and at 128 bits of security that needs twice the degree.
"""

import itertools
import math
import os
import struct
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray
from tenseal import sealapi as seal

from pcmm_torch.cli.bench.timing import median_seconds
from pcmm_torch.cli.bench.workloads import LARGEST_INPUT, Matrix, Shape

from .packed_seal import Bfv, PackedSeal, blocks

DEGREE = 4096
# A reply keeps the first prime. SEAL sets the last aside for switching keys, so it costs nothing.
PRIME_BITS = [40, 52, 17]
WORD_BYTES = PRIME_BITS[0] // 8  # of a coefficient in a reply
LARGEST_PLAIN_MODULUS = 2**26  # the flood then takes a quarter of the room for noise
FLOOD = 2**63  # it is a uniform int64
LARGEST_WEIGHT = 127
_ONES = np.array([word.bit_count() for word in range(2**14)])


def _random(count: int, dtype: str) -> NDArray[Any]:
    return np.frombuffer(os.urandom(count * np.dtype(dtype).itemsize), dtype)


def _small_noise() -> Matrix:
    """SEAL's own distribution: the heads in 42 tosses, less 21."""
    return _ONES.take(_random(3 * DEGREE, "u2") >> 2).reshape(3, -1).sum(0) - 21


def noise_bound(rows: int, inner: int) -> float:
    """Of an output before the flood, from a band of weights, bar a chance under 2**-40.

    Every weight meets a term of the input's noise, and the encryption of zero adds 2·DEGREE more.
    The sum is taken at 8 deviations. An input is also off by up to 1/2 from its scaling.
    """
    variance = 21 / 2 * (LARGEST_WEIGHT**2 * rows * inner + 2 * DEGREE)
    return 8 * math.sqrt(variance) + LARGEST_WEIGHT * inner / 2


class SoundBfv(Bfv):
    def __init__(self, plain_modulus: int) -> None:
        if plain_modulus > LARGEST_PLAIN_MODULUS:
            raise ValueError(f"a plain modulus of {plain_modulus} leaves no room for the flood")
        super().__init__(plain_modulus)  # for its files; the keys are replaced
        primes = seal.CoeffModulus.Create(DEGREE, PRIME_BITS)
        self.primes = [prime.value() for prime in primes[:-1]]
        parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.BFV)
        parameters.set_poly_modulus_degree(DEGREE)
        parameters.set_coeff_modulus(primes)
        parameters.set_plain_modulus(plain_modulus)
        self._context = context = seal.SEALContext(parameters, True, seal.SEC_LEVEL_TYPE.TC128)
        secret = seal.KeyGenerator(context).secret_key()
        self._encryptor = seal.Encryptor(context, secret)
        self._decryptor = seal.Decryptor(context, secret)
        self._evaluator = seal.Evaluator(context)
        self._unpacker = zstandard.ZstdDecompressor()
        self.public_key = self.encrypt(np.zeros(DEGREE, np.int64))
        self._public = self.receive(self.public_key)

    def ciphertext(self, words: NDArray[Any]) -> seal.Ciphertext:
        """From residues indexed by polynomial, prime and power, through SEAL's file format."""
        primes = words.shape[1]
        level = self._context.last_parms_id() if primes == 1 else self._context.first_parms_id()
        members = struct.pack("<4Q?3QdQ", *level, False, 2, DEGREE, primes, 1.0, 1)
        array = self._framed(struct.pack("<Q", words.size) + words.tobytes())
        return self._load(seal.Ciphertext(), self._framed(members + array))

    def words(self, cipher: seal.Ciphertext) -> NDArray[Any]:
        """The reverse. The bindings always compress a file, and reading word by word is slower."""
        body = self._unpacker.decompressobj().decompress(self._save(cipher)[16:])
        size = 2 * cipher.coeff_modulus_size() * DEGREE
        return np.frombuffer(body, "<i8", offset=len(body) - 8 * size).reshape(2, -1, DEGREE)

    def conceal(self, cipher: seal.Ciphertext, outputs: slice) -> seal.Ciphertext:
        """Steps 1 and 2: add u·(public key) + (flood, small noise), for a fresh ternary u.

        This shares the product's inverse transform, and so takes half the time of `encrypt_zero`.
        """
        ternary = self.factor((_random(DEGREE, "u4") % 3).astype(np.int64) - 1)
        self._evaluator.add_inplace(cipher, self.dot([self._public], [ternary]))
        self._evaluator.transform_from_ntt_inplace(cipher)
        flood, small = _random(len(range(DEGREE)[outputs]), "i8"), _small_noise()
        noise, negative = np.zeros((2, len(self.primes), DEGREE), "<i8"), small >> 63
        for index, prime in enumerate(self.primes):
            noise[0, index, outputs] = flood % prime
            noise[1, index] = small + (negative & prime)
        self._evaluator.add_inplace(cipher, self.ciphertext(noise))
        return cipher

    def shorten(self, cipher: seal.Ciphertext, outputs: slice) -> bytes:
        """Steps 3 and 4: all of c1, then the outputs of c0."""
        self._evaluator.mod_switch_to_next_inplace(cipher)
        (c0,), (c1,) = self.words(cipher)
        sent = np.concatenate([c1, c0[outputs]])
        return np.ndarray(len(sent), f"V{WORD_BYTES}", sent, strides=8).tobytes()

    def unpack(self, data: bytes, outputs: slice) -> NDArray[Any]:
        """The words of a reply, with zeros for those that were dropped."""
        wide = np.ndarray(len(data) // WORD_BYTES, "<i8", data + bytes(8), strides=WORD_BYTES)
        sent, words = wide & (256**WORD_BYTES - 1), np.zeros((2, 1, DEGREE), "<i8")
        words[1, 0], words[0, 0, outputs] = sent[:DEGREE], sent[DEGREE:]
        return words

    def read(self, data: bytes, outputs: slice) -> Matrix:
        plain, half = seal.Plaintext(), self._modulus // 2
        self._decryptor.decrypt(self.ciphertext(self.unpack(data, outputs)), plain)
        plain.resize(DEGREE)
        powers = range(DEGREE)[outputs]
        residues = np.fromiter(map(plain.data, powers), np.int64, len(powers))
        return (residues + half) % self._modulus - half


def fastest_block(bfv: SoundBfv, shape: Shape) -> Shape:
    """As in packed_seal.py. A reply costs more here, so blocks come out taller."""
    ones, first = np.ones(DEGREE, np.int64), slice(1)
    cipher, factor = bfv.receive(bfv.encrypt(ones)), bfv.factor(ones)

    def answer() -> Matrix:
        return bfv.read(bfv.shorten(bfv.conceal(bfv.dot([cipher], [factor]), first), first), first)

    up = median_seconds(lambda: bfv.receive(bfv.encrypt(ones)), budget=0.05)
    term = median_seconds(lambda: bfv.dot([cipher] * 32, [factor] * 32), budget=0.05) / 32
    down = median_seconds(answer, budget=0.05)

    def seconds(block: Shape) -> float:
        bands, depth, groups = (math.ceil(a / b) for a, b in zip(shape, block, strict=True))
        return groups * (depth * up + bands * ((depth - 1) * term + down))

    heights = range(1, min(shape[0], DEGREE) + 1)
    sides = ((r, c) for r in heights for c in range(1, min(shape[2], DEGREE // r) + 1))
    return min(((r, min(shape[1], DEGREE // (r * c)), c) for r, c in sides), key=seconds)


class SoundSeal(PackedSeal):
    def __init__(self, weights: Matrix, columns: int) -> None:
        (self._rows, inner), self._columns = weights.shape, columns
        # Unlike a bound from the weights themselves, this one tells the client nothing.
        bound = LARGEST_WEIGHT * inner * LARGEST_INPUT
        self._bfv = self.bfv = SoundBfv(2 ** (bound.bit_length() + 1))
        self._block = r, k, c = fastest_block(self.bfv, (*weights.shape, columns))
        if np.abs(weights).max() > LARGEST_WEIGHT or 2**40 * noise_bound(r, inner) > FLOOD:
            raise ValueError("the flood would not hide the noise of weights so large, or so many")
        self.key_bytes = len(self.bfv.public_key)
        self.outputs = slice(k - 1, r * k * c, k)
        self._factors = [
            [self.bfv.factor(block.ravel()) for block in band[:, :, ::-1]]
            for band in blocks(weights, r, k)
        ]

    def multiply(self, received: list[list[seal.Ciphertext]]) -> list[bytes]:
        bfv, outputs = self.bfv, self.outputs
        products = itertools.starmap(bfv.dot, itertools.product(received, self._factors))
        return [bfv.shorten(bfv.conceal(product, outputs), outputs) for product in products]

    def decrypt(self, reply: list[bytes]) -> Matrix:
        (r, _, c), bands = self._block, len(self._factors)
        tiles = np.array([self.bfv.read(data, self.outputs) for data in reply])
        whole = tiles.reshape(-1, bands, c, r).transpose(1, 3, 0, 2).reshape(bands * r, -1)
        return whole[: self._rows, : self._columns]
