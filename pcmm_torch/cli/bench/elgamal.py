"""This package as a scheme to be measured, through its public interface."""

from ..._elgamal.keys import SecretKey
from ..._tensor.plan import Plan
from ..._tensor.tensor import EncryptedTensor
from .workloads import LARGEST_INPUT, Matrix


class ElGamal:
    tolerance = 0.0
    key_bytes = 0  # the public key is part of each request

    def __init__(self, weights: Matrix, columns: int) -> None:
        self._key = SecretKey.generate()
        self._plan = Plan.compile(weights)

    def encrypt(self, values: Matrix) -> list[bytes]:
        encrypted = self._key.public_key.encrypt(values, max_abs=LARGEST_INPUT)
        return [encrypted.to_bytes()]

    def receive(self, request: list[bytes]) -> EncryptedTensor:
        return EncryptedTensor.from_bytes(request[0])

    def multiply(self, received: EncryptedTensor) -> list[bytes]:
        return [(self._plan @ received).to_bytes()]  # which re-randomises

    def decrypt(self, reply: list[bytes]) -> Matrix:
        return self._key.decrypt_to_numpy(EncryptedTensor.from_bytes(reply[0]))
