"""The `.weight` of a converted layer, a tensor with a shape and no values, and the call behind it.

A layer keeps its class and its code. Whichever code multiplies by this tensor, the product is
encrypted, and since there are no values to read, nothing can compute it in the clear.
"""

import copy
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, ParamSpec, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from .._client.forward import begin_hooked_pass, end_hooked_pass
from .._client.layers import Layer
from .._client.product import rehearsal
from .._errors import UnsupportedError
from .._io.terminal import escape
from .._pickles import pickled
from .._plan.geometry import Array, ConvGeometry, Shape
from .sites import SealedTensor

SEALED = "_pcmm_sealed"
"""The attribute in which a module keeps the layer name of each weight that was sealed."""

_P = ParamSpec("_P")
_R = TypeVar("_R")

Handler = Callable[..., Any]

HANDLERS: dict[str, Handler] = {}
"""What torch's operations do with a sealed weight, by name. NotImplemented refuses the call.

A handler gets the operation's required arguments by position, and the others as they were given.
"""

GIVEN_THE_FUNCTION: dict[str, Handler] = {}
"""The same, for handlers that take torch's own function before its arguments."""

PRODUCTS: dict[str, Handler] = {}
"""The same, for handlers that run layers, and so give plain tensors."""

# Questions about a tensor that its shape, dtype and device answer. So do most of its properties.
_INSPECTIONS = {
    *("__dir__", "__hash__", "__len__", "_is_view", "dim", "element_size", "get_device"),
    *("is_complex", "is_conj", "is_contiguous", "is_floating_point", "is_inference", "is_neg"),
    *("is_shared", "is_signed", "ndimension", "nelement", "numel", "requires_grad_", "result_type"),
    *("size", "storage_offset", "stride"),
}
_VIEWING_PROPERTIES = ("T", "mT", "data")

# The keywords that Python's torch takes for these arguments of ATen's schemas. Some are numpy's.
_KEYWORDS = {"self": ("self", "input", "x", "a", "x1"), "other": ("other", "x2")}

_REMEDY = "or name the layer in exclude=, or leave it out of only=."


def eager(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, without the seconds that it takes to import the compiler."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        chosen = disabled if "torch._dynamo" in sys.modules else function
        return chosen(*args, **kwargs)

    disabled: Callable[_P, _R] = _disable_dynamo(function)
    return call


@pickled
def check_still_sealed(module: nn.Module, inputs: object) -> None:
    """Stop a layer whose weight was swapped for a plain one, as `tie_weights` would do."""
    for part in (module, *module.children()):  # attention never calls its `out_proj`
        for attribute, name in getattr(part, SEALED, {}).items():
            if not hasattr(getattr(part, attribute), "sources"):
                raise UnsupportedError(
                    f"the weight of the encrypted layer '{escape(name)}' was replaced, so the "
                    "layer would run in the clear. Change the float model and convert it again, "
                    "or name the layer in exclude=."
                )


@pickled
class BeginPass:
    def __init__(self, layers: int) -> None:
        self._layers = layers

    @eager
    def __call__(self, module: nn.Module, *inputs: object) -> None:
        begin_hooked_pass(self._layers)


@pickled
@eager
def after_pass(module: nn.Module, inputs: object, result: object) -> None:
    end_hooked_pass()


def show_progress(model: nn.Module, layers: int) -> None:
    """Give each call of `model`, which has that many encrypted layers, a `Pass`."""
    model.register_forward_pre_hook(BeginPass(layers), with_kwargs=True)
    model.register_forward_hook(after_pass, always_call=True)


class _InferenceOnly(torch.autograd.Function):
    """Stands in the autograd graph, so that `backward` fails and does not skip the layer."""

    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Tensor], *_: Tensor | None) -> Tensor:
        ctx.layer = name
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise UnsupportedError(
            f"backward reached the encrypted layer '{escape(ctx.layer)}', but a converted model is "
            "for inference only. Train the float model, then convert it again."
        )


def call(layer: Layer, weight: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` only says whether the result takes part in autograd."""
    if x.is_nested or x.layout != torch.strided:
        raise UnsupportedError(
            f"layer '{escape(layer.name)}' takes dense tensors, not nested or sparse ones. Make "
            f"the input dense, {_REMEDY}"
        )
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise UnsupportedError(
            f"a trace would record this one result of layer '{escape(layer.name)}' as a constant. "
            "Call the converted model as it is, or deploy it with pcmm_torch.export."
        )
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            f"the encrypted layer '{escape(layer.name)}' cannot run under vmap or another "
            f"torch.func transform. Give it the whole batch, {_REMEDY}"
        )
    if not x.is_floating_point():
        raise TypeError(
            f"layer '{escape(layer.name)}' takes floating-point input, not {x.dtype}. "
            "Call .float() on it first."
        )

    def compute() -> Tensor:
        narrow = x.dtype == torch.float32
        y = layer(_array(x), None if bias is None else _array(bias), "f4" if narrow else "f8")
        return torch.from_numpy(y).to(x.device, x.dtype)

    if not torch.is_grad_enabled():
        return compute()
    for_weight = torch.empty(0, requires_grad=weight.requires_grad)
    result: Tensor = _InferenceOnly.apply(layer.name, compute, x, bias, for_weight)
    return result


def count_surplus(macs: int) -> None:
    """Work that a layer did beyond what the model asked for is no part of the encrypted share."""
    if (observer := rehearsal.get()) is not None:
        observer.count_encrypted(-macs)


def _array(tensor: Tensor) -> Array:
    return (tensor if tensor.itemsize >= 4 else tensor.float()).numpy(force=True)


def convolve(
    layer: Layer,
    weight: Tensor,
    x: Tensor,
    bias: Tensor | None,
    padding: Sequence[tuple[int, int]],
) -> Tensor:
    """A convolution's call under `padding`, which a subclass or `output_size=` may have changed.

    The evaluator knows the layer's own padding only. Zeros are added here until the outputs that
    are wanted lie among those that it gives, and the others are cut away.
    """
    own = layer.geometry
    assert isinstance(own, ConvGeometry)
    if tuple(padding) == own.padding:
        return call(layer, weight, x, bias)
    asked = dataclasses.replace(own, padding=tuple(padding))
    lengths = asked.output_shape(tuple(x.shape))
    zeros: list[int] = []  # for the last axis first, as `pad` takes them
    window: list[Any] = [...]
    for stride, (own_before, own_after), (before, after), length in zip(
        own.stride, own.padding, padding, lengths[-len(padding) :], strict=True
    ):
        strides = max(-((before - own_before) // stride), 0)
        shift = strides * stride + before - own_before
        if own.transposed:
            zeros = [strides, max(-((after - own_after) // stride), 0), *zeros]
            window.append(slice(shift, shift + length))
        else:
            zeros = [shift, max(after - own_after, 0), *zeros]
            window.append(slice(strides, strides + length))
    padded = F.pad(x, zeros)
    count_surplus(own.work(padded.shape) - asked.work(x.shape))
    return call(layer, weight, padded, bias)[tuple(window)].contiguous()


def call_as_matrix(layer: Layer, weight: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """The layer on rows that hold a value for each input and, in a convolution, each tap."""
    own = layer.geometry
    if not isinstance(own, ConvGeometry):
        return call(layer, weight, x, bias)
    taps = x.reshape(-1, own.in_channels, *own.kernel_size)
    spans = [
        step * (size - 1) + 1 for step, size in zip(own.dilation, own.kernel_size, strict=True)
    ]
    patches = x.new_zeros(*taps.shape[:2], *spans)
    spaced: Any = (..., *(slice(None, None, step) for step in own.dilation))
    patches[spaced] = taps
    y = convolve(layer, weight, patches, bias, [(0, 0)] * own.dims)
    return y.reshape(*x.shape[:-1], own.out_channels)


def handles(*names: str, table: dict[str, Handler] = HANDLERS) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(names, handler))
        return handler

    return register


@pickled
class SealedWeight(Tensor):
    """The whole of one source, or values picked from several.

    Attributes:
        sources: Seen as flat, one after another. A concatenation may have plain tensors in it.
        places: Tensors whose sum is each value's position in those, or None for the whole.
            Each repeats along some axes, so that a view of a large weight takes no memory.
        factor: A plain tensor by which the values have been multiplied, if any.
    """

    sources: tuple[SealedTensor | Tensor, ...]
    places: tuple[Tensor, ...] | None
    factor: Tensor | None

    @staticmethod
    def __new__(
        cls: type[Self],
        sources: tuple[SealedTensor | Tensor, ...],
        dtype: torch.dtype,
        device: torch.device,
        requires_grad: bool = False,
        places: tuple[Tensor, ...] | None = None,
        factor: Tensor | None = None,
    ) -> Self:
        shape = sources[0].shape if places is None else places[0].shape
        weight: Self = Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=device, requires_grad=requires_grad
        )
        weight.sources, weight.places, weight.factor = sources, places, factor
        return weight

    @property
    def source(self) -> SealedTensor:
        return next(source for source in self.sources if isinstance(source, SealedTensor))

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(layer for layers in self.source.layers.values() for layer in layers)

    @functools.cached_property
    def linear(self) -> Layer | None:
        """The linear layer whose weight this is just as it stands, if there is one."""
        if self.places is None and len(shape := self.source.shape) == 2:
            for form, layers in self.source.layers.items():
                if form.is_in_order and form.geometry.weight_shape == shape:
                    return layers[0]
        return None

    @property
    def terms(self) -> tuple[Tensor, ...]:
        return self.places or terms_of(self.source.shape)

    def _arguments(self) -> dict[str, Any]:
        names = ("sources", "dtype", "device", "requires_grad", "places", "factor")
        return {name: getattr(self, name) for name in names}

    def _altered(self, **changes: Any) -> Self:
        return type(self)(**(self._arguments() | changes))

    def _refuse(self, action: str) -> NoReturn:
        raise UnsupportedError(
            f"layer '{escape(self.source.name)}' is encrypted, so its weight can multiply an "
            f"input but cannot {action}. Name the layer in exclude=, or leave it out of only=, to "
            "keep it plain; or do this to the float model before converting it."
        )

    @classmethod
    @eager
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and len(args) == 3 and not torch._C._is_any_autocast_enabled():
            x, weight, bias = args  # the call that nn.Linear makes, by a short way
            layer = weight.linear if cls not in (type(x), type(bias)) else None
            if layer is not None and (bias is None or bias.shape == layer.scale.shape):
                return call(layer, weight, x, bias)
        if _is_inspection(func):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return cls._perform(func, args, kwargs or {})

    @classmethod
    def _perform(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch._C._is_any_autocast_enabled() and name_of(func) in PRODUCTS:
            return _autocast_product(func, args, kwargs)
        return dispatch(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> NoReturn:
        """Reached by what skips `__torch_function__`, such as TorchScript."""
        next(sealed_in((args, kwargs)))._refuse(f"be used in `{func}`")

    def __repr__(self) -> str:  # type: ignore[override]
        name = escape(self.source.name)
        return f"<weight of the encrypted layer '{name}': {tuple(self.shape)}, {self.dtype}>"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self._rebuilt, (self._arguments(), vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "SealedWeight":
        return self._rebuilt(self._arguments(), copy.deepcopy(vars(self), memo))

    @classmethod
    def _rebuilt(cls, arguments: dict[str, Any], attributes: dict[str, Any]) -> "SealedWeight":
        weight = cls(**arguments)
        vars(weight).update(attributes)
        return weight


def terms_of(shape: Shape) -> tuple[Tensor, ...]:
    """For each axis, what a value's place along it adds to its position in the flat tensor."""
    steps = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    ranges = [torch.arange(n, device="cpu") * step for n, step in zip(shape, steps, strict=True)]
    return torch.meshgrid(ranges, indexing="ij") if shape else (torch.tensor(0, device="cpu"),)


def name_of(func: Any) -> str:
    """One name for a function, its method and its ATen operator. Setting `x` is "x="."""
    name: str = getattr(func, "__name__", None) or str(func)
    if name in ("__get__", "__set__"):
        attribute: str = getattr(func.__self__, "__name__", "")
        return attribute if name == "__get__" else f"{attribute}="
    return name.partition(".")[0]


def _is_inspection(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name_of(func) not in _VIEWING_PROPERTIES if name == "__get__" else name in _INSPECTIONS


@functools.cache
def _required_arguments(name: str) -> list[list[str]]:
    """For each overload of the ATen operator of this name, its arguments that have no default."""
    return [
        [
            each.name
            for each in schema.arguments
            if not (each.kwarg_only or each.has_default_value())
        ]
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    ]


def by_position(
    name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """A call with its required arguments out of the keywords, where each operation has its own."""
    if not kwargs:
        return args, kwargs
    longest: list[str] = []
    for required in _required_arguments(name):
        given: list[str] = []
        for argument in required[len(args) :]:
            spellings = [each for each in _KEYWORDS.get(argument, [argument]) if each in kwargs]
            if not spellings:
                break
            given.append(spellings[0])
        longest = max(longest, given, key=len)
    rest = {keyword: value for keyword, value in kwargs.items() if keyword not in longest}
    if rest.get("out") is None:
        rest.pop("out", None)
    return (*args, *(kwargs[keyword] for keyword in longest)), rest


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, result = name_of(func), NotImplemented
    args, kwargs = by_position(name, args, kwargs)
    if "out" not in kwargs:
        if handler := PRODUCTS.get(name) or HANDLERS.get(name):
            result = handler(*args, **kwargs)
        elif name in GIVEN_THE_FUNCTION:
            result = GIVEN_THE_FUNCTION[name](func, *args, **kwargs)
    if result is NotImplemented:
        weight = next(sealed_in((args, kwargs)))
        form = "this form of " if is_handled(name) else ""
        after = "" if weight.factor is None else ", once multiplied value by value"
        weight._refuse(f"be used in {form}`{name}`{after}")
    return result


def is_handled(name: str) -> bool:
    return name in PRODUCTS or name in HANDLERS or name in GIVEN_THE_FUNCTION


def _autocast_product(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The product in full precision, in the dtypes that torch gives with zeros for the weights."""

    def widened(value: Any) -> Any:
        is_plain = isinstance(value, Tensor) and not isinstance(value, SealedWeight)
        is_narrow = is_plain and value.dtype in (torch.float16, torch.bfloat16)
        return value.float() if is_narrow else value

    def zeros(value: Any) -> Any:
        return value.new_zeros(value.shape) if isinstance(value, SealedWeight) else value

    with torch._C._DisableAutocast():
        result = dispatch(func, *mapped((tuple(args), kwargs), widened))
    args, kwargs = mapped((tuple(args), kwargs), zeros)
    with torch.no_grad(), torch._C._DisableTorchDispatch():  # `summary` must not count this work
        patterns = leaves(func(*args, **kwargs))
    dtypes = (pattern.dtype for pattern in patterns if pattern is not None)
    return mapped(result, lambda value: None if value is None else value.to(next(dtypes)))


def leaves(value: object) -> Iterator[Any]:
    if isinstance(value, slice):
        yield from (value.start, value.stop, value.step)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value`, with `change` applied to all that its lists, tuples and dicts hold."""
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change) for item in value)
    return change(value)


def has_sealed(*values: object) -> bool:
    return any(isinstance(leaf, SealedWeight) for leaf in leaves(values))


def sealed_in(value: object) -> Iterator[SealedWeight]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, SealedWeight))
