"""A tensor of integers whose signed-binary digits are TFHE ciphertexts, and the stored forms.

Each size is checked here, before the native package, which is imported on first use, sees the data.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import FormatError, KeyMismatchError, UnsupportedError
from .._io.container import (
    Arrays,
    Container,
    Content,
    Message,
    read_container,
    read_fingerprint,
    unpack,
)
from .._io.files import Buffer, StrPath
from .._io.limits import check_shape
from .._io.plain import INT64_MAX, check_integer
from .._pickles import pickled
from ._circuit import Digit, Number, Wire

if TYPE_CHECKING:
    import pcmm_tfhe_native as native
else:

    class _Native:
        def __getattr__(self, name: str) -> Any:
            try:
                import pcmm_tfhe_native
            except ModuleNotFoundError:
                raise ModuleNotFoundError(
                    "pcmm_torch.tfhe needs the opt-in package pcmm_tfhe_native. Build it with "
                    "`make tfhe` in the repository, after reading its licence in docs/schemes.md.",
                    name="pcmm_tfhe_native",
                ) from None
            return getattr(pcmm_tfhe_native, name)

    native = _Native()


__all__ = ["native"]


_SCHEME = "parmesan-tfhe-1.3-gaussian-2m128"
_SEED_BYTES = 16
_FIRST = 2  # the code of the first ciphertext, after the known digits 0 and 1

Numbers = NDArray[Any]  # of `Number` objects


def labelled(fingerprint: str, arrays: Arrays) -> Content:
    """Arrays, with the fields that name their parameter set and their key."""
    return {"scheme": _SCHEME, "fingerprint": fingerprint}, arrays


def read_label(container: Container) -> str:
    """The key's fingerprint."""
    if (scheme := container.text("scheme")) != _SCHEME:
        raise UnsupportedError(
            f"the data is of the scheme {scheme[:80]!r}, and this release has only {_SCHEME!r}"
        )
    return read_fingerprint(container)


class Stored(NamedTuple):
    """A tensor as it travels.

    `codes` has a last axis for the digits. A code of -1, 0 or 1 is a known digit, and ±(k + 2) is
    ± ciphertext k. `payload` is the ciphertexts in rows or, if flat, their seeded form.
    """

    codes: NDArray[np.int32]
    payload: NDArray[np.uint8]

    @staticmethod
    def fresh(shape: tuple[int, ...], bits: int, seeded: bytes) -> "Stored":
        codes = np.arange(_seeded_count(len(seeded)), dtype=np.int32) + _FIRST
        return Stored(codes.reshape(*shape, bits), np.frombuffer(seeded, np.uint8))

    @staticmethod
    def of(numbers: Numbers, bits: int) -> "Stored":
        codes = np.zeros((*numbers.shape, bits), np.int32)
        known: dict[bytes, int] = {}
        for index, number in np.ndenumerate(numbers):
            codes[index][: number.width] = [
                sign * (known.setdefault(wire.ciphertext, len(known) + _FIRST) if wire else 1)
                for sign, wire in number.digits
            ]
        payload = np.frombuffer(b"".join(known), np.uint8)
        return Stored(codes, payload.reshape(len(known), native.CIPHERTEXT_BYTES))

    def numbers(self) -> Numbers:
        """Bounds come from the digits alone, so that no claim of the sender's is relied on."""
        if self.payload.ndim == 1:
            ciphertexts = native.expand(self.payload.tobytes())
        else:
            ciphertexts = [row.tobytes() for row in self.payload]
        wires = [None] * _FIRST + [Wire(ciphertext) for ciphertext in ciphertexts]
        rows = self.codes.reshape(-1, self.codes.shape[-1]).tolist()
        numbers = [Number(Digit((c > 0) - (c < 0), wires[abs(c)]) for c in row) for row in rows]
        return np.array(numbers, dtype=object).reshape(self.codes.shape[:-1])


def _seeded_count(size: int) -> int:
    return (size - _SEED_BYTES) // 8


def store_digits(stored: Stored) -> Arrays:
    name = "seeded" if stored.payload.ndim == 1 else "ciphertexts"
    return {"digits": stored.codes, name: stored.payload}


def restore_digits(container: Container, max_digits: int) -> Stored:
    codes = container.array("digits", np.int32)
    if codes.ndim == 0 or codes.shape[-1] == 0:
        raise container.error("digits", f"has shape {codes.shape}, with no digit on its last axis")
    check_shape(codes.shape[:-1], "the encrypted tensor")
    check_shape(codes.shape[-1:], "one encrypted integer")
    if codes.size > max_digits:
        raise FormatError(
            f"the data holds {codes.size:,} digits, over the limit of {max_digits:,}. Each takes "
            "16 kB in use. Send fewer values at a time, or raise max_digits."
        )
    if "seeded" in container.names:
        name, payload = "seeded", container.array("seeded", np.uint8, (None,))
        if len(payload) < _SEED_BYTES or len(payload) % 8:
            raise container.error(name, f"has {len(payload)} bytes, not a seed and whole words")
        count = _seeded_count(len(payload))
    else:
        name = "ciphertexts"
        payload = container.array(name, np.uint8, (None, native.CIPHERTEXT_BYTES))
        count = len(payload)
    if count > codes.size:
        raise container.error(name, f"holds {count} ciphertexts for {codes.size} digits")
    if np.abs(codes.astype(np.int64)).max(initial=0) >= count + _FIRST:
        raise container.error("digits", f"names a ciphertext past the {count} that there are")
    # Copies, because the caller may reuse its buffer.
    return Stored(codes.copy(), payload.copy())


_MAX_DIGITS = 1 << 16  # a gigabyte once expanded


class Disguise(NamedTuple):
    """How a result leaves once a plain operand has had a part in it.

    Its widths, known zeros and repeated digits would show that operand. So it leaves with a new
    ciphertext for each digit, and as many digits as any operand of the stated bits could need.
    """

    bound: int  # on the magnitudes, from the stated bits alone
    carrier: bytes  # a ciphertext of some digit
    apply: Callable[[Numbers, int, bytes], Numbers]  # given the width and the carrier

    @property
    def width(self) -> int:
        return (self.bound - 1).bit_length() + 1


@pickled
class EncryptedIntegers(Message):
    """What `SecretKey.encrypt` and the methods of `EvaluationKey` return. Immutable.

    Indexing, `reshape` and `T` are free. All arithmetic goes through an `EvaluationKey`.
    """

    _FORMAT = "pcmm.tfhe.tensor"
    __array_ufunc__ = None  # or numpy would apply its operators element by element

    def __init__(
        self, fingerprint: str, content: Numbers | Stored, disguise: Disguise | None = None
    ) -> None:
        self.fingerprint = fingerprint
        self._disguise = disguise
        self._stored: Stored | None = None
        self._expanded: Numbers | None = None
        if isinstance(content, Stored):
            self._stored = content
            self._shape, self._bits = content.codes.shape[:-1], content.codes.shape[-1]
        else:
            self._expanded = content
            self._shape = content.shape
            self._bits = max([1, *(number.width for number in content.flat)])

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    @property
    def bits(self) -> int:
        """The digits of each element as it is sent. Every value is below `2**bits` in size."""
        return self._disguise.width if self._disguise else int(self._bits)

    @property
    def _bound(self) -> int:
        """A limit on the magnitudes that tells nothing of any plain operand."""
        return self._disguise.bound if self._disguise else (1 << self.bits) - 1

    @property
    def _carrier(self) -> bytes | None:
        if self._disguise:
            return self._disguise.carrier
        wires = (wire for number in self._numbers.flat for _, wire in number.digits if wire)
        return next((wire.ciphertext for wire in wires), None)

    @property
    def _numbers(self) -> Numbers:
        # Expanded late: a seeded digit grows 2,000 times, and a sender never needs that.
        if self._expanded is None:
            assert self._stored is not None
            self._expanded = self._stored.numbers()
        return self._expanded

    def _arranged(self, numbers: object) -> "EncryptedIntegers":
        return EncryptedIntegers(self.fingerprint, np.asarray(numbers, object), self._disguise)

    def __getitem__(self, index: Any) -> "EncryptedIntegers":
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(p.cpu().numpy() if isinstance(p, torch.Tensor) else p for p in parts)
        return self._arranged(self._numbers[parts])

    def reshape(self, *shape: Any) -> "EncryptedIntegers":
        return self._arranged(self._numbers.reshape(*shape))

    @property
    def T(self) -> "EncryptedIntegers":
        """The tensor with its axes reversed."""
        return self._arranged(self._numbers.T)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a tensor with no axes has no length")
        return int(self._shape[0])

    def __iter__(self) -> Iterator["EncryptedIntegers"]:
        return (self[index] for index in range(len(self)))

    @classmethod
    def from_bytes(cls, data: Buffer, *, max_digits: int = _MAX_DIGITS) -> Self:
        """Read what `to_bytes` wrote, unless it has over `max_digits` digits, of 16 kB each."""
        return cls._restore(unpack(data, cls._FORMAT, cls._VERSION), max_digits)

    @classmethod
    def load(cls, path: StrPath, *, max_digits: int = _MAX_DIGITS) -> Self:
        """`from_bytes` for a file."""
        return cls._restore(read_container(path, cls._FORMAT, cls._VERSION), max_digits)

    def _store(self) -> Content:
        if self._disguise and self._stored is None:
            disguised = self._disguise.apply(self._numbers, self.bits, self._disguise.carrier)
            self._stored = Stored.of(disguised, self.bits)
        stored = self._stored or Stored.of(self._numbers, self._bits)
        return labelled(self.fingerprint, store_digits(stored))

    @classmethod
    def _restore(cls, container: Container, max_digits: int = _MAX_DIGITS) -> Self:
        most = check_integer("max_digits", max_digits, 0, INT64_MAX)
        return cls(read_label(container), restore_digits(container, most))

    def __reduce__(self) -> tuple[Callable[[bytes], "EncryptedIntegers"], tuple[bytes]]:
        return self._unpickled, (self.to_bytes(),)

    @classmethod
    def _unpickled(cls, data: bytes) -> Self:
        return cls.from_bytes(data, max_digits=len(data))

    def __repr__(self) -> str:
        return f"EncryptedIntegers(shape={self._shape}, bits={self.bits}, key={self.fingerprint})"

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            "EncryptedIntegers has no operators and no plain value. Compute with the evaluation "
            "key, as in `ev.add(x, y)`, or decrypt first."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse
    __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _refuse


def numbers_under(fingerprint: str, x: object) -> Numbers:
    """The elements of `x`, which must be encrypted under that key."""
    if not isinstance(x, EncryptedIntegers):
        raise TypeError(
            f"expected tfhe.EncryptedIntegers, not {type(x).__name__}. Make them with "
            "`tfhe.SecretKey.encrypt`."
        )
    if x.fingerprint != fingerprint:
        raise KeyMismatchError(
            f"the tensor is encrypted under key {x.fingerprint}, and this is key {fingerprint}. "
            "Use the secret key that encrypted it, or an evaluation key made from that."
        )
    return x._numbers
