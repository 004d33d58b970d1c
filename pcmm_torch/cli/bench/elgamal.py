"""This package as a scheme to be measured: its tensors, and the product that models use."""

from ..._client.product import Layer
from ..._elgamal.keys import SecretKey
from ..._plan.geometry import LinearGeometry
from ..._plan.kernel import Kernel
from ..._tensor.plan import Plan
from ..._tensor.tensor import EncryptedTensor
from .meter import MeteredLink
from .workloads import LARGEST_INPUT, Matrix, Trip


class ElGamal:
    """Ordinary ciphertexts, through the public interface."""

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


class Compact:
    """Compact ciphertexts, through the seam. The first trip does the set-up."""

    tolerance = 0.0
    key_bytes = 0

    def __init__(self, weights: Matrix, columns: int) -> None:
        kernel = Kernel(LinearGeometry(*weights.shape[::-1]), weights)
        kernel.matrix.compiled()
        self._layer = Layer("workload", kernel.geometry, kernel.gain)
        self._link = MeteredLink(compact=True)
        self._link.kernels[self._layer.name] = kernel

    def trip(self, values: Matrix) -> Trip:
        link, samples = self._link, values.T
        link.reset()
        link.seconds.clear()  # only the trip that does the set-up reports it
        result = link.product_for(self._layer, samples.shape)(self._layer, samples, LARGEST_INPUT)
        return Trip(result.T, link.seconds, link.bytes["up"], link.bytes["down"])
