"""The `EncryptedTensor` class: its public facts, and the dispatch of torch's operations by name."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar, cast

import numpy as np

from .._display.progress import Progress
from .._errors import KeyMismatchError, UnsupportedError
from .._io.atomic import Buffer, StrPath
from .._io.container import pack, read_container, unpack, write_container
from .._io.extras import loaded_torch, torch_for
from .._io.limits import check_bound, check_shape, power_of_two
from .._io.plain import Dtype, Floats, describe_integer, torch_memory, widest
from .._pickles import pickled
from .._plan.kernel import Kernel
from .._scheme.public import Public
from .._scheme.scheme import Cipher, Indices, Scheme
from . import wire
from .scales import compact, describe_scale

if TYPE_CHECKING:
    import torch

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

    def _outgoing(self) -> wire.Stored:
        """A form that shows the values, and nothing of how they were computed."""
        cipher, bound = self._cipher, self._bound
        if not self._fresh:
            cipher = self._scheme.rerandomize(cipher)
            bound = min(power_of_two(bound), self._scheme.max_bound)
        facts = self._shape, self._scale, bound, self._dtype, self._exact
        return wire.Stored(self._public_key, cipher, *facts)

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
        return pack(wire.FORMAT, wire.VERSION, *wire.store(self._outgoing()))

    @classmethod
    def from_bytes(cls, data: Buffer) -> Self:
        """The inverse of `to_bytes`. Every field and every ciphertext is checked."""
        container = unpack(data, wire.FORMAT, wire.VERSION, screen=wire.screen)
        return cls(*wire.restore(container), fresh=True)

    def save(self, path: StrPath) -> None:
        """`to_bytes` into a file."""
        write_container(path, wire.FORMAT, wire.VERSION, *wire.store(self._outgoing()))

    @classmethod
    def load(cls, path: StrPath) -> Self:
        container = read_container(path, wire.FORMAT, wire.VERSION, screen=wire.screen)
        return cls(*wire.restore(container), fresh=True)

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
