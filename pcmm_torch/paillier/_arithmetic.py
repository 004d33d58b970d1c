"""Paillier with g = n + 1 as a `Scheme`. A ciphertext is a unit modulo n², held as an `mpz`."""

import secrets
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gmpy2
import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from .._io.limits import thread_count
from .._io.plain import Integers
from .._io.terminal import Progress
from .._native import Program
from .._plan.scheme import PAILLIER, Cipher, Layout, Scheme, run_program

Number = Any  # gmpy2.mpz

SAFE_BITS = 2048

_POWERS_AT_ONCE = 4  # GMP cannot be interrupted, so this sets how soon Ctrl-C is noticed


def as_objects(numbers: Iterable[Number]) -> NDArray[Any]:
    return np.fromiter(numbers, dtype=object)


def powers(bases: Sequence[Number], exponent: Number, modulus: Number) -> list[Number]:
    """Each base to one power, on several threads; `powmod_base_list` frees the GIL."""
    batches = [bases[i : i + _POWERS_AT_ONCE] for i in range(0, len(bases), _POWERS_AT_ONCE)]
    with ThreadPoolExecutor(thread_count()) as pool:
        results = pool.map(lambda batch: gmpy2.powmod_base_list(batch, exponent, modulus), batches)
        return [power for batch in results for power in batch]


class Residues:
    """The units modulo a number, written additively for `run_program`."""

    def __init__(self, modulus: Number) -> None:
        self._modulus = modulus

    def add(self, left: Iterable[Number], right: Iterable[Number]) -> list[Number]:
        modulus = self._modulus
        return [a * b % modulus for a, b in zip(left, right, strict=True)]

    def negate(self, values: Sequence[Number]) -> list[Number]:
        """Montgomery's trick: one inversion in all, and three multiplications for each value."""
        modulus, products = self._modulus, [gmpy2.mpz(1)]
        for value in values:
            products.append(products[-1] * value % modulus)
        inverse, inverses = gmpy2.invert(products.pop(), modulus), []
        for value in reversed(values):
            inverses.append(inverse * products.pop() % modulus)
            inverse = inverse * value % modulus
        return inverses[::-1]


class Paillier(Scheme):
    name = PAILLIER

    def __init__(self, n: int) -> None:
        self.key_bits = n.bit_length()
        self.key_bytes = n.to_bytes((self.key_bits + 7) // 8)
        self.max_bound = n // 2
        self.wire_shape = (2 * len(self.key_bytes),)
        self._n = gmpy2.mpz(n)
        self._square = self._n**2
        self._group = Residues(self._square)

    def zeros(self, count: int) -> Cipher:
        return np.full(count, gmpy2.mpz(1), dtype=object)

    def encrypt(self, values: Integers, bound: int) -> Cipher:
        if self.key_bits < SAFE_BITS:
            raise ValueError(
                f"a {self.key_bits}-bit Paillier key is too weak to encrypt with, though it still "
                f"decrypts. Generate a key of at least {SAFE_BITS} bits."
            )
        return self.rerandomize(self.add_plain(self.zeros(len(values)), values, bound))

    def _random_unit(self) -> Number:
        while gmpy2.gcd(number := secrets.randbelow(int(self._n)), self._n) != 1:
            pass
        return number

    def rerandomize(self, cipher: Cipher) -> Cipher:
        masks = powers([self._random_unit() for _ in cipher], self._n, self._square)
        return as_objects(self._group.add(cipher, masks))

    def add(self, a: Cipher, b: Cipher) -> Cipher:
        return as_objects(self._group.add(a, b))

    def negate(self, cipher: Cipher) -> Cipher:
        return as_objects(self._group.negate(cipher.tolist()))

    def add_plain(self, cipher: Cipher, values: Integers, bound: int) -> Cipher:
        # (n + 1)**m is 1 + mn modulo n².
        return as_objects(self._group.add(cipher, (1 + m * self._n for m in values.tolist())))

    def multiply(self, cipher: Cipher, factors: Integers) -> Cipher:
        bases, negative = cipher.copy(), factors < 0
        bases[negative] = self.negate(cipher[negative])
        pairs = zip(bases, factors.tolist(), strict=True)
        return as_objects(gmpy2.powmod(base, abs(factor), self._square) for base, factor in pairs)

    def run(
        self,
        program: Program,
        source: Cipher,
        source_layout: Layout,
        target: Cipher,
        target_layout: Layout,
        progress: Progress | None,
    ) -> None:
        (source_rows, source_columns), (target_rows, target_columns) = source_layout, target_layout
        done, total = 0, program.additions * len(source_columns)

        def count(additions: int) -> None:
            nonlocal done
            done += additions
            if progress:
                progress(done, total)

        for source_column, target_column in zip(source_columns, target_columns, strict=True):
            column = source[source_rows + source_column].tolist()
            outputs = run_program(program, column, self._group, count)
            for place, value in zip(target_rows + target_column, outputs, strict=True):
                if value is not None:
                    target[place] = value

    def encode(self, cipher: Cipher) -> NDArray[np.uint8]:
        (width,) = self.wire_shape
        data = b"".join(int(number).to_bytes(width) for number in cipher)
        return np.frombuffer(data, np.uint8).reshape(-1, width)

    def decode(self, data: NDArray[np.uint8]) -> Cipher:
        return self.checked(int.from_bytes(row.tobytes()) for row in data)

    def checked(self, numbers: Iterable[int]) -> Cipher:
        """Outside numbers as ciphertexts. One that is no unit would poison a shared inversion."""
        cipher = as_objects(map(gmpy2.mpz, numbers))
        for index, number in enumerate(cipher):
            if not 0 < number < self._square or gmpy2.gcd(number, self._n) != 1:
                raise FormatError(
                    f"ciphertext {index} is not a unit below n², so it is no Paillier ciphertext "
                    "for this key. The data is damaged; get it again from its sender."
                )
        return cipher
