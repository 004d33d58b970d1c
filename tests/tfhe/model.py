"""A plain-digit model with the interface of the native package, and circuits run on it.

A ciphertext is a tag that stands for its noise, then a message for each lane, so that one run of a
circuit tries many cases. The model refuses a sum or a table that a real bootstrap would get wrong.
"""

import hashlib
import itertools
import os
from collections import Counter

import numpy as np

from pcmm_torch.tfhe._circuit import Circuit, Digit, Number, Wire

TAG = 16
CIPHERTEXT_BYTES = TAG + 1
EVALUATION_KEY_BYTES = SECRET_KEY_BYTES = 64
MAX_QUADRATIC_WEIGHT = 225


def _tag(*parts):
    return hashlib.blake2b(repr(parts).encode(), digest_size=TAG).digest()


def messages(ciphertext):
    return np.frombuffer(ciphertext, np.int8, offset=TAG).astype(np.int64)


def generate_secret():
    return bytes(byte & 1 for byte in os.urandom(SECRET_KEY_BYTES))


def evaluation_key(secret, threads):
    return bytes(EVALUATION_KEY_BYTES)


def encrypt(secret, digits):
    return os.urandom(16) + np.array(digits, np.int64).tobytes()


def expand(seeded):
    digits = np.frombuffer(seeded, np.int64, offset=16).astype(np.int8)
    return [_tag(seeded[:16], index) + digit.tobytes() for index, digit in enumerate(digits)]


def decrypt(secret, ciphertexts):
    return [float(messages(ciphertext)[0]) for ciphertext in ciphertexts]


class Bootstrapper:
    def __init__(self, key=None, threads=1):
        self.batches = []
        self.heaviest = 0

    def run(self, jobs, threads=1):
        self.batches.append(len(jobs))
        return [self._run(*job) for job in jobs]

    def _run(self, terms, constant, table):
        merged = Counter()
        for ciphertext, weight in terms:
            merged[ciphertext] += weight
        self.heaviest = max(self.heaviest, sum(weight**2 for weight in merged.values()))
        assert self.heaviest <= MAX_QUADRATIC_WEIGHT
        assert len({a + b for a, b in zip(table[:16], table[16:], strict=True)}) == 1
        selector = constant + sum(weight * messages(c) for c, weight in terms)
        # As in TFHE, the same bootstrap of the same ciphertexts gives the same noise.
        tag = _tag(sorted((c[:TAG], weight) for c, weight in merged.items()), constant, table)
        return tag + np.array(table, np.int8)[selector % 32].tobytes()


def all_forms(width):
    """Every string of signed digits, one a row."""
    return np.array(list(itertools.product((-1, 0, 1), repeat=width)))


def all_pairs(x_width, y_width):
    both = all_forms(x_width + y_width)
    return both[:, :x_width], both[:, x_width:]


def value_of(forms):
    return forms.astype(object) @ np.array([1 << p for p in range(forms.shape[1])], dtype=object)


def number_of(forms):
    """A number with one lane for each row of digits."""
    columns = forms.astype(np.int8).T
    return Number(Digit(1, Wire(os.urandom(TAG) + column.tobytes())) for column in columns)


def read(number, lanes):
    digits = np.zeros((lanes, number.width + 1), np.int64)
    for place, (sign, wire) in enumerate(number.digits):
        digits[:, place] = sign * (messages(wire.ciphertext) if wire else 1)
    assert np.abs(digits).max() <= 1
    values = value_of(digits)
    assert np.abs(values).max() <= number.bound
    return values.tolist()


def evaluate(operation, *arguments):
    """The result of an operation, and the bootstrapper that has counted its work."""
    circuit, bootstrapper = Circuit(), Bootstrapper()
    result = operation(circuit, *arguments)
    circuit.evaluate(result.digits, bootstrapper.run)
    return result, bootstrapper


def compute(operation, *arguments):
    """The value in each lane, where each array among the arguments is rows of digits."""
    numbers = [number_of(a) if isinstance(a, np.ndarray) else a for a in arguments]
    return read(evaluate(operation, *numbers)[0], len(arguments[0]))


def unknown(width):
    return number_of(np.zeros((1, width)))


def cost(operation, *arguments):
    return sum(evaluate(operation, *arguments)[1].batches)
