"""Packed SEAL with replies that show only the outputs, to a client that follows the protocol.

The packing is that of packed_seal.py. A reply (c0, c1) then goes through four steps:

1. A fresh encryption of zero is added, since c1 is otherwise a linear function of the weights.
   It is u·(public key) plus small noise, for a ternary u.
2. The outputs' noise, which also depends on the weights, is flooded with 2**40 times as much.
3. The modulus is switched down to one prime.
4. Only the coefficients of c0 that hold outputs are sent. The others hold partial sums.

The flood needs a second prime, and at 128 bits of security that needs twice the degree.
"""

import math

import numpy as np
from tenseal import sealapi as seal

from pcmm_torch.cli.bench.workloads import LARGEST_INPUT, Matrix, Shape

from .bfv import Bfv, Words
from .packed_seal import PackedSeal

DEGREE = 4096
PRIME_BITS = [40, 52]  # a reply keeps the first
LARGEST_PLAIN_MODULUS = 2**26  # the flood then takes a quarter of the room for noise
FLOOD = 2**63  # it is a uniform int64
LARGEST_WEIGHT = 127


def noise_bound(rows: int, inner: int) -> float:
    """Of an output before the flood, from a band of weights, bar a chance under 2**-40.

    Every weight meets a term of the input's noise, and the encryption of zero adds 2·DEGREE more.
    The sum is taken at 8 deviations. An input is also off by up to 1/2 from its scaling.
    """
    variance = 21 / 2 * (LARGEST_WEIGHT**2 * rows * inner + 2 * DEGREE)
    return 8 * math.sqrt(variance) + LARGEST_WEIGHT * inner / 2


class SoundSeal(PackedSeal):
    degree = DEGREE
    _decrypt_reply = "decrypt_sound_reply"

    def __init__(self, weights: Matrix, columns: int, block: Shape | None = None) -> None:
        super().__init__(weights, columns, block)
        _, k, c = self.bfv.block
        self.public_key = self.bfv.encrypt(np.zeros((1, c * k), np.int64))
        self.key_bytes = sum(map(len, self.public_key))
        self._public_factors = self.bfv.ciphertexts(1)
        self.bfv.receive(self.public_key, self._public_factors)
        self.bfv.call("to_factors", self._public_factors, 2)

    def _new_key(self, weights: Matrix, block: Shape) -> Bfv:
        inner = weights.shape[1]
        # Unlike a bound from the weights themselves, this one tells the client nothing.
        bound = LARGEST_WEIGHT * inner * LARGEST_INPUT
        bfv = Bfv(seal.CoeffModulus.Create(DEGREE, PRIME_BITS), DEGREE, bound, block)
        if bfv.plain_modulus > LARGEST_PLAIN_MODULUS:
            raise ValueError(f"a plain modulus of {bfv.plain_modulus} leaves no room for the flood")
        if np.abs(weights).max() > LARGEST_WEIGHT or 2**40 * noise_bound(block[0], inner) > FLOOD:
            raise ValueError("the flood would not hide the noise of weights so large, or so many")
        return bfv

    def reply(self, product: Words) -> bytes:
        """All of c1, in NTT form, and then the outputs of c0."""
        r, _, c = self.bfv.block
        random = self.bfv.random.words(2 * DEGREE + r * c)
        out = np.empty((DEGREE + r * c) * self.bfv.widths[0], np.uint8)
        self.bfv.call("write_sound_reply", product, self._public_factors, random, out)
        return out.tobytes()
