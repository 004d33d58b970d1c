"""The four calls of every job: encrypt the left, encrypt the right, multiply, decrypt."""

import hashlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import FormatError, KeyMismatchError
from .._io.container import Container, Message
from ._keys import EvaluationKey, PublicKey, SecretKey
from ._matrix import EncryptedMatrix, Ranges, parse_max_abs, product_dtype
from ._seal import ALL_PRIMES, PRODUCT_PRIMES
from ._slots import ROLES, Circuit, Cost, Index, Packed, Role, check_ciphertexts, rehearse, require


class Job(Message):
    """What all parties agree on before one kind of product. It serves both schemes."""

    _circuit: Circuit
    _ranges: Ranges

    @abstractmethod
    def _identity(self) -> str:
        """Text that is the same for two jobs just if their ciphertexts can be mixed."""

    @abstractmethod
    def _layout(self, role: Role) -> Iterable[Index]:
        """For each ciphertext, the flat index of the number in each slot, or -1 for none."""

    @abstractmethod
    def _shape(self, role: Role) -> tuple[int, ...]: ...

    @property
    def max_abs(self) -> tuple[float, float]:
        return self._ranges.max_abs

    @property
    def fraction_bits(self) -> tuple[int, int]:
        """On BFV, a real operand is rounded to multiples of 2 ** -fraction_bits."""
        return self._ranges.fraction_bits

    @property
    def cost(self) -> Cost:
        """The operations of `multiply`, counted by running it without data."""
        return self._rehearsal[0]

    def multiply(
        self,
        left: EncryptedMatrix,
        right: EncryptedMatrix,
        evaluation_key: EvaluationKey,
        *,
        progress: Callable[[int, int], object] | None = None,
    ) -> EncryptedMatrix:
        """The server's step. `progress(done, total)` is called after each multiplication."""
        key = evaluation_key
        require(key, EvaluationKey, "evaluation_key", "make one with key.evaluation_key(job)")
        self._check_operand(left, "left", key)
        self._check_operand(right, "right", key)
        if self._digest not in key._jobs or not self._rotation_steps <= key._steps:
            raise KeyMismatchError(
                f"the evaluation key was made for another job than {self!r}; "
                "make one with key.evaluation_key(job)"
            )
        exact = key._scheme.exact
        if exact:
            self._ranges.check_product(left._bound, right._bound)
        product = replace(
            left,
            _job=self._digest,
            _role="product",
            _dtype=product_dtype(left._dtype, right._dtype, exact=exact),
            _scale=left._scale * right._scale,
            _bound=self._ranges.terms * left._bound * right._bound,
            **self._product_fields(left, right),
        )
        done, total = itertools.count(1), self.cost.multiplications

        def report() -> None:
            if progress is not None:
                progress(next(done), total)

        machine = key._machine(self._circuit.mask_depth, report)
        parts = self._circuit.run(machine, left._parts, right._parts)
        return replace(product, _parts=tuple(self._seal_up(product, parts)))

    def decrypt(self, product: EncryptedMatrix, key: SecretKey) -> torch.Tensor:
        """The result: int64 for whole numbers on BFV, else float32 or float64 like the input."""
        require(product, EncryptedMatrix, "product", "pass what multiply returned")
        require(key, SecretKey, "key", "only the secret key decrypts")
        product._require_key(key.public_key.fingerprint, "the secret key")
        return self._decrypt(product, key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(f"{self._FORMAT} {self._identity()}".encode()).hexdigest()

    @cached_property
    def _rehearsal(self) -> tuple[Cost, frozenset[int]]:
        return rehearse(self._circuit)

    @property
    def _rotation_steps(self) -> frozenset[int]:
        return self._rehearsal[1]

    def _check_size(self, remedy: str) -> None:
        """A job's bytes are few whatever its size, so this comes before anything is laid out."""
        most = max(map(self._circuit.ciphertexts, ROLES))
        check_ciphertexts(most, "one matrix of this job", remedy)

    def _primes(self, role: Role) -> int:
        return ALL_PRIMES if self._circuit.spare_prime(role) else PRODUCT_PRIMES

    def _encrypt(
        self,
        values: NDArray[Any],
        role: Role,
        public_key: PublicKey,
        layout: Iterable[Index] | None = None,
        places: Sequence[Index] = (),
    ) -> EncryptedMatrix:
        require(public_key, PublicKey, "public_key", "pass key.public_key")
        scheme = public_key._scheme
        encoded = self._ranges.encode(
            values, int(role == "right"), exact=scheme.exact, places=places
        )
        rows = np.stack([np.append(row, 0) for row in encoded.rows])  # index -1 finds this zero
        parts = tuple(
            scheme.encrypt(public_key._encryptor, rows[:, index], self._primes(role))
            for index in (self._layout(role) if layout is None else layout)
        )
        return EncryptedMatrix(
            shape=self._shape(role),
            encoding="job",
            fingerprint=public_key.fingerprint,
            _scheme=scheme,
            _job=self._digest,
            _role=role,
            _dtype=encoded.dtype,
            _scale=encoded.scale,
            _bound=encoded.bound,
            _parts=parts,
            _limb_bits=encoded.limb_bits,
        )

    def _check_operand(self, x: EncryptedMatrix, role: Role, key: EvaluationKey) -> None:
        require(x, EncryptedMatrix, role, f"encrypt it with job.encrypt_{role}")
        x._require_key(key.fingerprint, "the evaluation key")
        self._check_belongs(x, role)
        primes = {part.coeff_modulus_size() for part in x._parts}
        if x._scheme is not key._scheme or primes - {self._primes(role)}:
            raise FormatError(f"the {role} operand's modulus is not this job's; encrypt it again")

    def _check_belongs(self, x: EncryptedMatrix, role: Role) -> None:
        if x._job != self._digest or x.encoding != "job":
            raise KeyMismatchError(
                f"{x!r} belongs to another job than {self!r}. Every party must use the same job; "
                "send it with to_bytes"
            )
        if x._role != role:
            source = "multiply" if role == "product" else f"encrypt_{role}"
            raise ValueError(f"{x!r} was given as the {role}; pass the result of {source}")
        if x.ciphertexts != (needed := self._circuit.ciphertexts(role)):
            raise FormatError(f"{x!r} should have {needed} ciphertexts; get it again")

    def _product_fields(self, left: EncryptedMatrix, right: EncryptedMatrix) -> dict[str, Any]:
        return {"shape": self._shape("product")}

    def _seal_up(self, product: EncryptedMatrix, parts: list[Packed]) -> Iterable[Packed]:
        """Readies a product for the wire. On BFV, one prime is enough to decrypt."""
        scheme = product._scheme
        return (scheme.drop_primes(x, 1) for x in parts) if scheme.exact else parts

    def _decrypt(self, product: EncryptedMatrix, key: SecretKey) -> torch.Tensor:
        self._check_belongs(product, "product")
        return product._decrypt(key, self._layout("product"), self._shape("product"))


def read_max_abs(container: Container) -> tuple[float, float]:
    limits = container.json("max_abs")
    try:
        return parse_max_abs(limits)
    except (TypeError, ValueError):
        raise container.error("max_abs", "is not a pair of limits") from None
