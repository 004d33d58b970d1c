"""HEU's EC-ElGamal: the same scheme as ours, one ciphertext for each value."""

from typing import Any

import numpy as np
from heu import numpy as hnp
from heu import phe

from pcmm_torch.cli.bench.workloads import Matrix, Stepwise

# HEU is several times slower on negative weights, so it is given none.
SHIFT = 128


class HeuElGamal(Stepwise):
    def __init__(self, weights: Matrix, columns: int) -> None:
        self._kit = hnp.setup(phe.SchemaType.ElGamal)
        self._encoder = self._kit.integer_encoder(scale=1)
        self._weights = self._kit.array(weights + SHIFT, self._encoder)
        self.key_bytes = len(self._kit.public_key().serialize())

    def encrypt(self, values: Matrix) -> list[bytes]:
        self._excess = SHIFT * values.sum(0)
        return [self._kit.encryptor().encrypt(self._kit.array(values, self._encoder)).serialize()]

    def receive(self, request: list[bytes]) -> Any:
        return hnp.CiphertextArray.load_from(request[0])

    def multiply(self, received: Any) -> list[bytes]:
        return [self._kit.evaluator().matmul(self._weights, received).serialize()]

    def decrypt(self, reply: list[bytes]) -> Matrix:
        shifted = self._kit.decryptor().decrypt(hnp.CiphertextArray.load_from(reply[0]))
        return np.asarray(shifted.to_numpy(self._encoder), np.int64) - self._excess
