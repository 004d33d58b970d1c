"""The three keys: secret, public, and the evaluation key that a server needs for a job."""

import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi

from .._io.container import Container, Content, Message, pack, read_fingerprint, unpack
from .._io.files import Buffer
from .._pickles import pickled
from .._tensor.key_files import Hidden, LatticeSecret, restore_secret, store_secret
from ._seal import SCHEMES, Scheme, SealMachine, galois_element, scheme_named, serialize
from ._slots import SLOTS, Packed

_FLOOD = 4  # the deviation of CKKS's added noise, over the largest error in any slot


class Keyed(Protocol):
    """A job, as far as its evaluation key goes."""

    @property
    def _rotation_steps(self) -> frozenset[int]: ...

    @property
    def _digest(self) -> str: ...


def read_scheme(container: Container) -> Scheme:
    return scheme_named(container.choice("scheme", SCHEMES))


@pickled
class PublicKey(Message):
    """Encrypts operands. It cannot decrypt."""

    _FORMAT = "pcmm.packed.public"

    def __init__(self, scheme: Scheme, key: Any, data: NDArray[np.uint8]) -> None:
        self._scheme = scheme
        self._data = data
        self._encryptor = sealapi.Encryptor(scheme.context, key)
        self.fingerprint = hashlib.sha256(data.data).hexdigest()[:16]

    @property
    def scheme(self) -> str:
        return self._scheme.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PublicKey) and np.array_equal(self._data, other._data)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"PublicKey({self.scheme}, {self.fingerprint})"

    def _store(self) -> Content:
        return {"scheme": self.scheme}, {"public_key": self._data}

    @classmethod
    def _restore(cls, container: Container) -> Self:
        scheme = read_scheme(container)
        key = scheme.read("PublicKey", container, "public_key")
        return cls(scheme, key, container.array("public_key").copy())


def _flooded(slots: NDArray[np.complex128], key: bytes) -> NDArray[np.float64]:
    """CKKS's results, with their own error drowned in Gaussian noise.

    That error and the ciphertext would give the secret key (Li and Micciancio, Eurocrypt 2021). The
    values are real, so the imaginary parts are pure error, and show its size. The noise is a keyed
    function of the slots, so that decrypting a reply many times does not average it out.
    """
    stream = hashlib.shake_256(key + slots.tobytes()).digest(16 * slots.size)
    radii, angles = (np.frombuffer(stream, np.uint64).reshape(2, *slots.shape) + 0.5) / 2**64
    normal = np.sqrt(-2 * np.log(radii)) * np.cos(2 * np.pi * angles)  # Box and Muller
    noisy: NDArray[np.float64] = slots.real + _FLOOD * np.abs(slots.imag).max() * normal
    return noisy


class SecretKey(LatticeSecret):
    """Decrypts products, and makes evaluation keys. Get one from `generate` or `load`."""

    _FORMAT = "pcmm.packed.secret"
    _VERSION = 1

    def __init__(self, key: Any, public_key: PublicKey) -> None:
        self._key = key
        self._scheme = public_key._scheme
        self._decryptor = sealapi.Decryptor(self._scheme.context, key)
        self.public_key = public_key

    def _slots(self, x: Packed) -> NDArray[Any]:
        """The rows of slots in a ciphertext, as they may be shown."""
        slots = self._scheme.decrypt(self._decryptor, x)
        return slots if self._scheme.exact else _flooded(slots, self._noise_key)

    @functools.cached_property
    def _noise_key(self) -> bytes:
        return Hidden(
            hashlib.sha256(b"pcmm.packed.noise" + serialize(self._key).tobytes()).digest()
        )

    @classmethod
    def generate(cls, scheme: str = "bfv") -> Self:
        """A new key: "bfv" for exact integers and fixed point, or "ckks" for reals."""
        if scheme not in SCHEMES:
            raise ValueError(f"scheme must be 'bfv' or 'ckks'; got {scheme!r}")
        generator = sealapi.KeyGenerator(scheme_named(scheme).context)
        public = sealapi.PublicKey()
        generator.create_public_key(public)
        public_key = PublicKey(scheme_named(scheme), public, serialize(public))
        return cls(generator.secret_key(), public_key)

    @property
    def scheme(self) -> str:
        return self._scheme.name

    def evaluation_key(self, job: Keyed, *more_jobs: Keyed) -> "EvaluationKey":
        """What a server needs to run these jobs, any number of times. It cannot decrypt."""
        jobs = (job, *more_jobs)
        if not all(hasattr(each, "_rotation_steps") for each in jobs):
            raise TypeError("evaluation_key takes jobs: a Matmul, a SparseMatvec or a layer's .job")
        steps = frozenset[int]().union(*(each._rotation_steps for each in jobs))
        generator = sealapi.KeyGenerator(self._scheme.context, self._key)
        # Made in this form, half of each key is saved as a seed.
        data = {"relin_keys": serialize(generator.create_relin_keys())}
        if steps:
            elements = sorted(map(galois_element, steps))
            data["galois_keys"] = serialize(generator.create_galois_keys(elements))
        digests = frozenset(each._digest for each in jobs)
        return EvaluationKey(self._scheme, self.public_key.fingerprint, digests, steps, data)

    def __repr__(self) -> str:
        return f"SecretKey({self.scheme}, {self.public_key.fingerprint})"

    def _serialize(self, password: bytes | None) -> bytes:
        fields, arrays = self.public_key._store()
        salt, secret = store_secret(
            serialize(self._key).tobytes(), password, self.public_key._data.tobytes()
        )
        return pack(self._FORMAT, self._VERSION, fields | salt, {**arrays, **secret})

    @classmethod
    def _parse(cls, data: Buffer, password: bytes | None, origin: str) -> Self:
        container = unpack(data, cls._FORMAT, cls._VERSION, origin=origin)
        public_key = PublicKey._restore(container)
        secret = restore_secret(container, password, public_key._data.tobytes(), origin)
        return cls(public_key._scheme.read("SecretKey", container, "secret", secret), public_key)


_KEY_KINDS = {"relin_keys": "RelinKeys", "galois_keys": "GaloisKeys"}


@pickled
class EvaluationKey(Message):
    """Lets a server multiply and rotate for certain jobs. From `SecretKey.evaluation_key`."""

    _FORMAT = "pcmm.packed.evaluation"

    def __init__(
        self,
        scheme: Scheme,
        fingerprint: str,
        jobs: frozenset[str],
        steps: frozenset[int],
        data: dict[str, NDArray[np.uint8]],
    ) -> None:
        self._scheme = scheme
        self._jobs = jobs
        self._steps = steps
        self._data = data
        self.fingerprint = fingerprint

    @property
    def scheme(self) -> str:
        return self._scheme.name

    @functools.cached_property
    def _keys(self) -> dict[str, Any]:
        """Expanded on first use, as the key's owner only sends them on."""
        return {
            name: self._scheme.parse(_KEY_KINDS[name], data.data)
            for name, data in self._data.items()
        }

    def _machine(
        self, mask_depth: int, on_multiply: Callable[[], None] | None = None
    ) -> SealMachine:
        relin, galois = self._keys["relin_keys"], self._keys.get("galois_keys")
        return SealMachine(self._scheme, relin, galois, self._steps, mask_depth, on_multiply)

    def __repr__(self) -> str:
        return f"EvaluationKey({self.scheme}, {self.fingerprint}, rotations={len(self._steps)})"

    def _store(self) -> Content:
        fields = {
            "scheme": self.scheme,
            "fingerprint": self.fingerprint,
            "jobs": json.dumps(sorted(self._jobs)),
        }
        return fields, {**self._data, "steps": np.array(sorted(self._steps), np.int64)}

    @classmethod
    def _restore(cls, container: Container) -> Self:
        scheme, jobs = read_scheme(container), container.json("jobs")
        if not isinstance(jobs, list) or not all(isinstance(job, str) for job in jobs):
            raise container.error("jobs", "is not a list of digests")
        if len(listed := container.array("steps", np.int64, (None,))) >= SLOTS:
            raise container.error("steps", f"lists {len(listed)} rotations of {SLOTS} slots")
        steps = frozenset(listed.tolist())
        names = list(_KEY_KINDS) if steps else ["relin_keys"]
        keys = {name: scheme.read(_KEY_KINDS[name], container, name) for name in names}
        if not keys["relin_keys"].has_key(2):
            raise container.error("relin_keys", "is empty")
        for step in steps:
            if not 0 < step < SLOTS or not keys["galois_keys"].has_key(galois_element(step)):
                raise container.error("galois_keys", f"has no key for a rotation by {step}")
        data = {name: container.array(name).copy() for name in names}
        key = cls(scheme, read_fingerprint(container), frozenset(jobs), steps, data)
        key._keys = keys
        return key
