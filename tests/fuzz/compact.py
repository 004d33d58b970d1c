"""A fuzz target for compact ciphertexts, with OpenSSL's multiples of G as the oracle."""

import functools

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

import pcmm_torch as pcmm
from pcmm_torch._io.container import peek

from .bundles import export
from .mutation import mutate_container, seal_container
from .target import Target


@functools.cache
def multiple(factor):
    """Compressed, where the first byte, 2 or 3, tells a point from its negative."""
    if not factor:
        return bytes(33)
    public = ec.derive_private_key(abs(factor), ec.SECP256R1()).public_key()
    first, *rest = public.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
    return bytes([first ^ (factor < 0), *rest])


def compact_message(factors):
    data = b"".join(multiple(int(factor)) for factor in factors.flat)
    points = np.frombuffer(data, np.uint8).reshape(*factors.shape, 33)
    return seal_container({"format": "pcmm.compact", "version": "1"}, {"points": points})


def points_of(data):
    return [row.tobytes() for row in peek(data).array("points").reshape(-1, 33)]


class CompactMessages(Target):
    """A message that loads is written back the same, and a layer that takes it multiplies it."""

    mutate = staticmethod(mutate_container)

    def __init__(self, folder):
        super().__init__(folder)
        self.evaluator, random = pcmm.Evaluator(export(folder)), np.random.default_rng(0)
        self.factors = {multiple(factor): factor for factor in range(-7, 8)}
        shapes = [(4,), (3, 4), (2, 2, 2), (1, 2, 3, 4), (2, 1, 2, 1, 1)]
        self.seeds = [compact_message(random.integers(-7, 8, shape)) for shape in shapes]

    def check(self, data):
        x, points = pcmm.CompactTensor.from_bytes(data), points_of(data)
        assert points_of(x.to_bytes()) == points
        assert repr(x)
        for name, kernel in self.evaluator._kernels.items():
            try:
                self.evaluator._manifest.layers[name].output_shape(x.shape)
            except ValueError:
                continue
            reply = self.evaluator(name, x).to_bytes()
            if points and self.factors.keys() >= set(points):
                factors = np.reshape([self.factors[point] for point in points], x.shape)
                expected = kernel.for_request(x.shape).simulate(factors, 7)
                assert points_of(reply) == points_of(compact_message(expected))
