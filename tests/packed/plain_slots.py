"""A model of packed ciphertexts on plain integers, which is strict about what SEAL forbids."""

from typing import NamedTuple

import numpy as np


class Plain(NamedTuple):
    values: np.ndarray
    multiplied: bool = False
    linear: bool = True
    lowered: bool = False
    masks: int = 0  # since the last `lower`; CKKS adds only values of one scale


class PlainSlots:
    def __init__(self, slots):
        self.slots = slots
        self.rotations = self.multiplications = self.masks = 0

    def fill(self, matrix, layout, *, lowered=False):
        flat = np.append(matrix, 0)
        return [
            Plain(np.pad(flat[index], (0, self.slots - len(index))), lowered=lowered)
            for index in layout
        ]

    def run(self, circuit, a, b, layout):
        left = self.fill(a, layout("left"), lowered=not circuit.spare_prime("left"))
        right = self.fill(b, layout("right"), lowered=not circuit.spare_prime("right"))
        found = {}
        for x, index in zip(circuit.run(self, left, right), layout("product"), strict=True):
            assert x.linear
            found |= dict(zip(index.tolist(), x.values.tolist(), strict=False))
        found.pop(-1, None)
        return found

    def add(self, x, y):
        assert x[1:] == y[1:]
        return x._replace(values=x.values + y.values)

    def subtract(self, x, y):
        assert x is not y
        return self.add(x, y._replace(values=-y.values))

    def multiply(self, x, y):
        assert x.lowered == y.lowered
        assert not any([x.multiplied, y.multiplied, x.masks, y.masks])
        self.multiplications += 1
        return x._replace(values=x.values * y.values, multiplied=True, linear=False)

    def relinearize(self, x):
        return x._replace(linear=True)

    def rotate(self, x, step):
        assert x.linear
        self.rotations += step % self.slots != 0
        return x._replace(values=np.roll(x.values, -step))

    def mask(self, x, keep):
        assert len(keep) > 0
        assert not x.lowered
        self.masks += 1
        mask = np.zeros(self.slots, np.int64)
        mask[list(keep)] = 1
        return x._replace(values=x.values * mask, masks=x.masks + 1)

    def lower(self, x, *, masked):
        assert masked == (x.masks > 0)
        return x._replace(lowered=True, masks=0)
