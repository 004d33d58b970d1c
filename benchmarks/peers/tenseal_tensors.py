"""TenSEAL as its own interface offers it: a CKKS vector for one column, BFV slots for a batch."""

import numpy as np
import tenseal

from pcmm_torch.cli.bench.workloads import LARGEST_INPUT, Matrix, Scheme, Stepwise


def prepare(weights: Matrix, columns: int) -> Scheme:
    return CkksVector(weights) if columns == 1 else BfvBatch(weights)


class CkksVector(Stepwise):
    """The input in the slots of one ciphertext, multiplied by diagonals and rotations."""

    DEGREE = 8192
    tolerance = 1.0  # of results in the hundreds of thousands: CKKS is approximate

    def __init__(self, weights: Matrix) -> None:
        self._context = tenseal.context(
            tenseal.SCHEME_TYPE.CKKS, self.DEGREE, coeff_mod_bit_sizes=[60, 40, 60], n_threads=1
        )
        self._context.global_scale = 2**40
        self._context.generate_galois_keys()
        self.key_bytes = len(self._context.serialize(save_relin_keys=False))
        # Both operands are scaled to ±1, so that a result fits in the 20 bits above the scale.
        self._unit = np.abs(weights).max()
        most = self.DEGREE // 2 - weights.shape[1]  # the rotations must not wrap around
        blocks = np.array_split(weights / self._unit, -(-len(weights) // most))
        self._blocks = [tenseal.plain_tensor(block.T) for block in blocks]

    def encrypt(self, values: Matrix) -> list[bytes]:
        return [tenseal.ckks_vector(self._context, values.ravel() / LARGEST_INPUT).serialize()]

    def receive(self, request: list[bytes]) -> tenseal.CKKSVector:
        return tenseal.ckks_vector_from(self._context, request[0])

    def multiply(self, received: tenseal.CKKSVector) -> list[bytes]:
        return [received.matmul(block).serialize() for block in self._blocks]

    def decrypt(self, reply: list[bytes]) -> np.ndarray:
        blocks = [tenseal.ckks_vector_from(self._context, data).decrypt() for data in reply]
        return np.concatenate(blocks)[:, None] * self._unit * LARGEST_INPUT


class BfvBatch(Stepwise):
    """A ciphertext for each row of the input, with the batch in its slots. Needs no rotation."""

    DEGREE = 4096
    PLAIN_MODULUS = 33538049  # a prime that is 1 modulo 2 * DEGREE, and holds every result

    def __init__(self, weights: Matrix) -> None:
        self._context = tenseal.context(
            tenseal.SCHEME_TYPE.BFV, self.DEGREE, plain_modulus=self.PLAIN_MODULUS, n_threads=1
        )
        self.key_bytes = len(self._context.serialize(save_relin_keys=False))
        self._weights = tenseal.plain_tensor(weights.T, dtype="int")

    def encrypt(self, values: Matrix) -> list[bytes]:
        batch = tenseal.plain_tensor(values.T[:, None, :], dtype="int")
        return [tenseal.bfv_tensor(self._context, batch, batch=True).serialize()]

    def receive(self, request: list[bytes]) -> tenseal.BFVTensor:
        return tenseal.bfv_tensor_from(self._context, request[0])

    def multiply(self, received: tenseal.BFVTensor) -> list[bytes]:
        return [received.mm_(self._weights).serialize()]

    def decrypt(self, reply: list[bytes]) -> Matrix:
        batch = tenseal.bfv_tensor_from(self._context, reply[0]).decrypt()
        return np.array(batch.raw).reshape(batch.shape[0], -1).T
