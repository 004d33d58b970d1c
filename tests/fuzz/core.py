"""Fuzz targets for tensors, plans and keys."""

import importlib.util

import numpy as np
import torch

import pcmm_torch as pcmm
from pcmm_torch._io.container import peek

from .mutation import mutate_bytes, mutate_container
from .target import Target


def ciphertexts(data):
    container = peek(data)
    if container.text("scheme") == "paillier":
        array = container.array("ciphertexts")
        return [row.tobytes() for row in array.reshape(-1, array.shape[-1])]
    return [row.tobytes() for row in container.array("points").reshape(-1, 66)]


class Tensors(Target):
    """A tensor that loads can be used and written, and decrypts to nothing but what was put in."""

    mutate = staticmethod(mutate_container)

    def __init__(self, folder):
        super().__init__(folder)
        keys = [pcmm.SecretKey.generate()]
        if importlib.util.find_spec("gmpy2"):
            from pcmm_torch import paillier

            keys.append(paillier.SecretKey(2**1279 - 1, 2**2203 - 1))
        self.keys = {key.public_key: key for key in keys}
        self.seeds, self.values = [], {bytes(66): 0}
        for public_key in self.keys:
            for integers, scale in [(-7, 1), ([[3, 0, -9], [1, 2, 9]], 1), ([5, -6], [0.5, 0.25])]:
                enc = public_key.encrypt(integers, max_abs=9) * torch.tensor(scale)
                self.seeds.append(enc.to_bytes())
                self.values |= zip(ciphertexts(self.seeds[-1]), np.ravel(integers), strict=True)

    def check(self, data):
        enc = pcmm.EncryptedTensor.from_bytes(data)
        assert ciphertexts(enc.to_bytes()) == ciphertexts(data)
        assert repr(enc)
        if key := self.keys.get(enc.public_key):
            found = np.asarray(key.decrypt(enc), np.float64)
            integers = np.reshape([self.values[item] for item in ciphertexts(data)], enc.shape)
            assert np.abs(integers).max(initial=0) <= enc.bound
            expected = (torch.from_numpy(integers).double() * enc.scale).to(enc.dtype)
            assert np.array_equal(found, expected)
        assert torch.stack([enc, -enc]).sum().shape == ()


class Plans(Target):
    """A plan that loads multiplies by the weights that it shows."""

    mutate = staticmethod(mutate_container)

    def __init__(self, folder):
        super().__init__(folder)
        self.key, self.path, self.seeds = pcmm.SecretKey.generate(), folder / "plan", []
        weights = torch.tensor([[3, 0, -7], [0, 0, 0], [5, 5, -128], [1, -1, 0]])
        for method in ("bitplane", "cussen", "schoolbook"):
            for matrix in (weights, weights.to_sparse(), weights[:1, :1]):
                pcmm.Plan.compile(matrix, method=method).save(self.path)
                self.seeds.append(self.path.read_bytes())

    def check(self, data):
        self.path.write_bytes(data)
        plan = pcmm.Plan.load(self.path)
        x = torch.arange(plan.shape[1]) % 7 * 2 - 5
        product = self.key.decrypt(plan @ self.key.public_key.encrypt(x, max_abs=7))
        assert torch.equal(product, plan.weights.to_dense().long() @ x)


class Keys(Target):
    """A key that loads can encrypt, and a secret one decrypts what its public key encrypted."""

    def __init__(self, folder):
        super().__init__(folder)
        key = pcmm.SecretKey.generate()
        self.seeds = [key.to_bytes(), key.public_key.to_bytes()]

    def mutate(self, data, rng):
        if data and rng.random() < 0.7:  # one digit, which keeps the Base64 whole
            index = rng.randrange(len(data))
            return data[:index] + bytes([rng.choice(b"ABQgw019+/")]) + data[index + 1 :]
        return mutate_bytes(data, rng, [b"\r\n", b" ", b"ENCRYPTED ", b"EC ", b"\xff\xfe"])

    def check(self, data):
        if b"PRIVATE" in data:
            key = pcmm.SecretKey.from_bytes(data)
            assert key.decrypt(key.public_key.encrypt(-3, max_abs=3)) == -3
        else:
            assert pcmm.PublicKey.from_bytes(data).encrypt([1], max_abs=1).shape == (1,)
