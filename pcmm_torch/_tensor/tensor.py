"""`EncryptedTensor`: its stored form, its public facts, and the dispatch of torch's operations."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from .._errors import KeyMismatchError, UnsupportedError
from .._io.container import Container, pack, peek, read_container, write_container
from .._io.extras import loaded_torch, torch_for
from .._io.files import Buffer, StrPath
from .._io.limits import check_bound, check_shape, describe_integer, power_of_two
from .._io.plain import Dtype, Floats, torch_memory, widest
from .._io.terminal import Progress
from .._pickles import find, pickled
from .._plan.kernel import Kernel
from .._plan.scheme import EC_ELGAMAL, SCHEMES, Cipher, Indices, Scheme, is_elgamal
from .key_files import Public
from .scales import broadcasts_to, compact, describe_scale, is_valid

if TYPE_CHECKING:
    import torch


FORMAT = "pcmm.tensor"
COMPACT_FORMAT = "pcmm.compact"
VERSION = 1

_DTYPES: dict[str, Dtype] = {"int64": "int64", "float32": "float32", "float64": "float64"}


class Stored(NamedTuple):
    """The arguments of `EncryptedTensor`, with the ciphertexts as they may leave the process."""

    key: Public
    cipher: Cipher
    shape: tuple[int, ...]
    scale: Floats
    bound: int
    dtype: Dtype
    exact: bool = False


class Header(NamedTuple):
    """What a stored tensor says of itself. A compact one shows no bound, and has 0 for it."""

    scheme: str
    shape: tuple[int, ...]
    bound: int
    key_bits: int
    compact: bool = False

    @property
    def array(self) -> str:
        """The name of its ciphertexts."""
        return SCHEMES[self.scheme].array


def store(x: Stored) -> tuple[dict[str, str], dict[str, NDArray[Any]]]:
    scheme = x.key._scheme
    fields = {
        "scheme": scheme.name,
        "public_key": scheme.key_bytes.hex(),
        "bound": str(x.bound),
        "dtype": x.dtype,
    }
    if x.exact and x.dtype != "int64":
        fields["exact"] = "true"
    data = scheme.encode(x.cipher).reshape(*x.shape, *scheme.wire_shape)
    return fields, {SCHEMES[scheme.name].array: data, "scale": x.scale}


def screen(container: Container) -> None:
    """Refuse a tensor past the limits. It trusts no field, as the checksum is still unchecked."""
    for entry in SCHEMES.values():
        if entry.array in container.names:
            check_shape(container.shape(entry.array)[: -entry.wire_dims], container.origin)


def _is_compact(container: Container) -> bool:
    return container.fields.get("format") == COMPACT_FORMAT


def compact_curve(container: Container) -> str:
    """Points of P-256 go without the field, as they always have."""
    return container.choice("curve", EC_ELGAMAL) if "curve" in container.fields else "p256"


def _header(container: Container) -> Header:
    scheme = container.text("scheme")
    if scheme not in SCHEMES:
        raise UnsupportedError(
            f"the tensor uses the scheme {scheme[:80]!r}, and this release knows only "
            f"{', '.join(SCHEMES)}. Upgrade pcmm-torch."
        )
    entry = SCHEMES[scheme]
    key = int.from_bytes(container.hex("public_key"))
    key_bits = 256 if is_elgamal(scheme) else key.bit_length()
    bound = container.integer("bound", 0, 1 << min(key_bits, 8192))
    return Header(scheme, container.shape(entry.array)[: -entry.wire_dims], bound, key_bits)


def read_header(data: Buffer) -> Header:
    """Size up a stored tensor before paying to check and decode it."""
    return header_of(peek(data))


def header_of(container: Container) -> Header:
    """`read_header` for bytes that are already open."""
    if _is_compact(container):
        container.expect(COMPACT_FORMAT, VERSION)
        check_shape(shape := container.shape("points")[:-1], container.origin)
        return Header(EC_ELGAMAL[compact_curve(container)], shape, 0, 256, compact=True)
    container.expect(FORMAT, VERSION)
    screen(container)
    return _header(container)


def restore(container: Container) -> Stored:
    name, shape, *_ = _header(container)
    entry, key_bytes = SCHEMES[name], container.hex("public_key")
    try:
        key = entry.public_key(key_bytes)
    except ValueError as error:
        raise container.error("public_key", f"is not a key of {name} ({error})") from None
    scheme = key._scheme
    if scheme.name != name:
        raise container.error("public_key", f"is a key of {scheme.name}, not of {name}")
    bound = container.integer("bound", 0, scheme.max_bound)
    dtype = _DTYPES[container.choice("dtype", _DTYPES)]
    scale = container.array("scale", np.float64)
    if not broadcasts_to(scale.shape, shape):
        raise container.error("scale", f"has shape {scale.shape}, which does not fit {shape}")
    if not is_valid(scale):
        raise container.error("scale", "is not positive and finite")
    if dtype == "int64" and (scale != 1).any():
        raise container.error("scale", "is not 1, though the tensor holds integers")
    data = container.array(entry.array, np.uint8, (*shape, *scheme.wire_shape))
    cipher = scheme.decode(data.reshape(-1, *scheme.wire_shape))
    return Stored(
        key, cipher, shape, compact(scale.copy()), bound, dtype, "exact" in container.fields
    )


Function = TypeVar("Function", bound=Callable[..., Any])

_OPERATIONS: dict[str, Callable[..., Any]] = {}


def implements(*names: str) -> Callable[[Function], Function]:
    """Register a function as the torch operations `names`."""

    def register(function: Function) -> Function:
        _OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def unsupported(operation: str) -> UnsupportedError:
    return UnsupportedError(
        f"{operation} cannot run on an EncryptedTensor, which is immutable and has only linear "
        "operations. Decrypt first, or use pcmm_torch.convert, which runs such steps at the key "
        "holder."
    )


def _dispatch(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.pop("out", None) is not None:
        raise unsupported(f"{name}(out=...)")
    if name not in _OPERATIONS:
        raise unsupported(name)
    with torch_memory():
        return _OPERATIONS[name](*args, **kwargs)


def _method(name: str, *, reflected: bool = False) -> Callable[..., "EncryptedTensor"]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return _dispatch(name, *(args[::-1] if reflected else args), **kwargs)

    method.__name__ = name
    method.__doc__ = f"As `torch.Tensor.{name}`."
    return method


class _Size(tuple[int, ...]):
    def numel(self) -> int:
        return math.prod(self)


@pickled
class EncryptedTensor:
    """Encrypted integers, with a public shape, scale, bound and key. It is immutable.

    It comes from `PublicKey.encrypt`, `from_bytes` or `load`, and takes part in torch's linear
    operations. Each value is an integer within ±`bound`, times `scale`.
    """

    __array_ufunc__ = None  # so that `array @ enc` and `array + enc` come here

    def __init__(
        self,
        public_key: Public,
        cipher: Cipher,
        shape: tuple[int, ...],
        scale: Floats,
        bound: int,
        dtype: Dtype,
        exact: bool = False,
        *,
        fresh: bool = False,
    ) -> None:
        check_shape(shape, "the tensor")
        self._public_key = public_key
        self._cipher = cipher  # flat, in row-major order, and shared between tensors
        self._shape = tuple(shape)
        self._scale = scale  # compact
        self._bound = bound
        self._dtype = dtype
        self._exact = exact or dtype == "int64"  # nothing was ever rounded
        self._normalised = False  # a batch norm set the scales, so a layer may fold them in
        self._fresh = fresh  # nothing was computed here, so the ciphertexts may leave as they are

    def _with(
        self,
        cipher: Cipher,
        *,
        shape: tuple[int, ...] | None = None,
        scale: Floats | None = None,
        bound: int | None = None,
        dtype: Dtype | None = None,
    ) -> "EncryptedTensor":
        """A result under the same key, whose dtype is the wider of this one's and `dtype`."""
        result = EncryptedTensor(
            self._public_key,
            cipher,
            self._shape if shape is None else shape,
            self._scale if scale is None else scale,
            self._bound if bound is None else bound,
            self._dtype if dtype is None else widest(self._dtype, dtype),
        )
        return result._marked(exact=self._exact, normalised=self._normalised)

    def _marked(self, *, exact: bool, normalised: bool | None = None) -> Self:
        """Only for a result that has just been made."""
        self._exact = exact
        self._normalised = self._normalised if normalised is None else normalised
        return self

    @property
    def _scheme(self) -> Scheme:
        return self._public_key._scheme

    @functools.cached_property
    def _positions(self) -> Indices:
        """Where each value lies in `_cipher`. This is rearranged in the ciphertexts' stead."""
        return np.arange(self.numel()).reshape(self._shape)

    @property
    def _flat_scale(self) -> Floats:
        return np.broadcast_to(self._scale, self._shape).ravel()

    def _picked(self, positions: Indices) -> "EncryptedTensor":
        """The values at `positions`, and zero wherever that is -1."""
        check_shape(positions.shape, "the result")
        if positions.ctypes.data == self._positions.ctypes.data and positions.flags.c_contiguous:
            cipher = self._cipher[: positions.size]
        else:
            cipher = self._scheme.gather(self._cipher, positions)
        scale = self._scale
        if scale.ndim:
            scale = compact(np.asarray(np.append(self._flat_scale, np.nan)[positions]))
        return self._with(cipher, shape=positions.shape, scale=scale)

    def _through(self, kernel: Kernel, progress: Progress | None = None) -> "EncryptedTensor":
        """A layer's product. The scale is left as it is, so it must be one for all."""
        shape = kernel.geometry.output_shape(self._shape)
        check_shape(shape, "the product")
        bound = self._checked(kernel.gain * self._bound, "this layer")
        cipher = kernel.apply(self._scheme, self._cipher, self._shape, progress)
        return self._with(cipher, shape=shape, bound=bound)

    def _checked(self, bound: int, operation: str) -> int:
        return check_bound(bound, self._scheme.max_bound, operation)

    def _require_same_key(self, other: "EncryptedTensor") -> None:
        if other.public_key != self.public_key:
            raise KeyMismatchError(
                f"a tensor encrypted for {self.public_key} cannot be combined with one for "
                f"{other.public_key}. Encrypt both with the same public key."
            )

    def _outgoing(self) -> Stored:
        """A form that shows the values, and nothing of how they were computed."""
        cipher, bound = self._cipher, self._bound
        if not self._fresh:
            cipher = self._scheme.rerandomize(cipher)
            bound = min(power_of_two(bound), self._scheme.max_bound)
        facts = self._shape, self._scale, bound, self._dtype, self._exact
        return Stored(self._public_key, cipher, *facts)

    @property
    def shape(self) -> "torch.Size":
        """A tuple, which is a `torch.Size` once torch is imported."""
        return cast("torch.Size", getattr(loaded_torch(), "Size", _Size)(self._shape))

    @property
    def scale(self) -> "float | torch.Tensor":
        """What one integer step is worth: a float, or a float64 tensor that broadcasts."""
        if not self._scale.ndim:
            return float(self._scale)
        return cast("torch.Tensor", torch_for("scale").from_numpy(self._scale.copy()))

    @property
    def bound(self) -> int:
        """A limit on the integers inside, known from public facts alone."""
        return self._bound

    @property
    def public_key(self) -> Public:
        return self._public_key

    @property
    def dtype(self) -> "torch.dtype":
        """The dtype that `decrypt` gives."""
        return cast("torch.dtype", getattr(torch_for("dtype"), self._dtype))

    @property
    def device(self) -> "torch.device":
        return cast("torch.device", torch_for("device").device("cpu"))

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def T(self) -> "EncryptedTensor":
        return self.permute(tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> "EncryptedTensor":
        return self.transpose(-2, -1)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self._shape[dim]

    def numel(self) -> int:
        return math.prod(self._shape)

    def to_bytes(self) -> bytes:
        """The tensor as safetensors, re-randomised if anything was computed to make it."""
        return pack(FORMAT, VERSION, *store(self._outgoing()))

    @classmethod
    def from_bytes(cls, data: Buffer) -> Self:
        """The inverse of `to_bytes`. Every field and every ciphertext is checked.

        The bytes of a `CompactTensor` give one, so that a transport need not tell the two apart.
        """
        container = peek(data)
        if _is_compact(container):
            return cast(Self, find("CompactTensor").from_bytes(data))
        container.expect(FORMAT, VERSION)
        screen(container)
        container.verify()
        return cls(*restore(container), fresh=True)

    def save(self, path: StrPath) -> None:
        """`to_bytes` into a file."""
        write_container(path, FORMAT, VERSION, *store(self._outgoing()))

    @classmethod
    def load(cls, path: StrPath) -> Self:
        container = read_container(path, FORMAT, VERSION, screen=screen)
        return cls(*restore(container), fresh=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return (
            f"EncryptedTensor(shape={tuple(self._shape)}, dtype=torch.{self._dtype}, "
            f"scale={describe_scale(self._scale)}, bound={describe_integer(self._bound)}, "
            f"key={self._public_key.fingerprint})"
        )

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a tensor with no axes has no length")
        return self._shape[0]

    def __iter__(self) -> Iterator["EncryptedTensor"]:
        return (self[index] for index in range(len(self)))

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return _dispatch(getattr(func, "__name__", repr(func)), *args, **(kwargs or {}))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """torch's other methods, which run if they are registered and otherwise say why not."""
            torch = loaded_torch()
            known = callable(getattr(torch.Tensor, name, None)) if torch else name in _OPERATIONS
            if known and not name.startswith("_"):
                return functools.partial(_dispatch, name, self)
            raise AttributeError(f"an EncryptedTensor has no attribute {name!r}")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise unsupported("conversion to numpy")

    __getitem__ = _method("__getitem__")
    reshape = _method("reshape")
    flatten = _method("flatten")
    permute = _method("permute")
    transpose = _method("transpose")
    squeeze = _method("squeeze")
    unsqueeze = _method("unsqueeze")
    expand = _method("expand")
    sum = _method("sum")
    mean = _method("mean")

    __neg__ = _method("neg")
    __pos__ = _method("positive")
    __add__ = __radd__ = _method("add")
    __sub__ = _method("sub")
    __rsub__ = _method("sub", reflected=True)
    __mul__ = __rmul__ = _method("mul")
    __truediv__ = _method("div")
    __rtruediv__ = _method("div", reflected=True)
    __matmul__ = _method("matmul")
    __rmatmul__ = _method("matmul", reflected=True)

    # Left to Python, these would compare identities, be always true, or fail with no remedy.
    __eq__: Any = _method("==")
    __ne__: Any = _method("!=")
    __lt__ = __le__ = __gt__ = __ge__ = _method("comparison")
    __bool__: Any = _method("bool")
    __int__ = _method("int")
    __float__ = _method("float")
    __abs__ = _method("abs")
    __round__ = _method("round")
    __pow__ = __rpow__ = _method("pow")
    __floordiv__ = __rfloordiv__ = _method("floor_divide")
    __mod__ = __rmod__ = _method("remainder")
    __setitem__ = _method("item assignment")
    __hash__ = object.__hash__


def require_encrypted(x: object, taker: str) -> EncryptedTensor:
    """Return `x` if it is encrypted. Nothing ever falls back to plaintext."""
    if not isinstance(x, EncryptedTensor):
        raise TypeError(
            f"{taker} takes an EncryptedTensor, not a {type(x).__name__}. Make one with "
            "key.public_key.encrypt(x, max_abs=...)."
        )
    return x
