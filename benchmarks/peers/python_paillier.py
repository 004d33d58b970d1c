"""python-paillier (`phe`) with gmpy2 and a 3072-bit key, which matches P-256's strength."""

import numpy as np
import phe

from pcmm_torch.cli.bench.workloads import Matrix, Stepwise

KEY_BITS = 3072
# A negative weight costs `phe` a modular inversion, so it is given none.
SHIFT = 128


class PythonPaillier(Stepwise):
    key_bytes = KEY_BITS // 8

    def __init__(self, weights: Matrix, columns: int) -> None:
        self._public, self._secret = phe.generate_paillier_keypair(n_length=KEY_BITS)
        self._weights = (weights + SHIFT).astype(object)
        self._columns = columns

    def encrypt(self, values: Matrix) -> list[bytes]:
        self._excess = SHIFT * values.sum(0)
        return [self._write(self._public.encrypt(int(value))) for value in values.flat]

    def receive(self, request: list[bytes]) -> np.ndarray:
        return np.array([self._read(data) for data in request]).reshape(-1, self._columns)

    def multiply(self, received: np.ndarray) -> list[bytes]:
        return [self._write(number) for number in (self._weights @ received).flat]

    def decrypt(self, reply: list[bytes]) -> Matrix:
        shifted = np.array([self._secret.decrypt(self._read(data)) for data in reply])
        return shifted.reshape(-1, self._columns) - self._excess

    def _write(self, number: phe.EncryptedNumber) -> bytes:
        # Replies are not re-randomised, which spares it a full exponentiation for each.
        return number.ciphertext(be_secure=False).to_bytes(KEY_BITS // 4)

    def _read(self, data: bytes) -> phe.EncryptedNumber:
        return phe.EncryptedNumber(self._public, int.from_bytes(data))
