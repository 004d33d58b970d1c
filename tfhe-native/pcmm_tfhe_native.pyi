"""TFHE primitives on messages modulo 32. An argument of the wrong length is a `ValueError`."""

from collections.abc import Sequence
from typing import final

CIPHERTEXT_BYTES: int
EVALUATION_KEY_BYTES: int
MAX_QUADRATIC_WEIGHT: int
SECRET_KEY_BYTES: int

def generate_secret() -> bytes: ...
def evaluation_key(secret: bytes, threads: int) -> bytes: ...
def encrypt(secret: bytes, messages: Sequence[int]) -> bytes:
    """The seeded form: 16 bytes of seed, then 8 for each message."""

def expand(seeded: bytes) -> list[bytes]:
    """The ciphertexts that a seeded form stands for."""

def decrypt(secret: bytes, ciphertexts: Sequence[bytes]) -> list[float]:
    """Each message with its noise, from -16 to 16."""

@final
class Bootstrapper:
    """An evaluation key, unpacked for use."""

    def __new__(cls, key: bytes, threads: int) -> Bootstrapper: ...
    def run(
        self,
        jobs: Sequence[tuple[Sequence[tuple[bytes, int]], int, Sequence[int]]],
        threads: int,
    ) -> list[bytes]:
        """For each (terms, constant, table): `table[(constant + the weighted sum) % 32]`.

        A term is a ciphertext and its weight. The caller keeps the sum's noise within
        `MAX_QUADRATIC_WEIGHT`. Entries of a table that are 16 apart must all have the same sum.
        Releases the GIL, and stops on Ctrl-C.
        """
