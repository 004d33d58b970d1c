"""The `.weight` of a converted layer: a tensor with a shape and no values.

A layer keeps its class and its code. Whichever code multiplies by this tensor, the product is
encrypted, and since there are no values to read, nothing can compute it in the clear.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._client.layer import ClientLayer
from .._display.terminal import inert
from .._errors import UnsupportedError
from .hooks import eager

Handler = Callable[..., Any]

HANDLERS: dict[object, Handler] = {}
"""What each torch function does with a sealed weight. NotImplemented refuses the call."""


def handles(*functions: object) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


# Questions about a tensor that its shape, dtype and device answer. So do most of its properties.
_INSPECTIONS = {
    *("__dir__", "__get__", "__hash__", "__len__", "_is_view", "dim", "element_size", "get_device"),
    *("is_complex", "is_conj", "is_contiguous", "is_floating_point", "is_inference", "is_neg"),
    *("is_shared", "is_signed", "ndimension", "nelement", "numel", "requires_grad_", "result_type"),
    *("size", "storage_offset", "stride"),
}


class SealedWeight(Tensor):
    """The weights of `layers`, one below another, or the transpose of that if `flipped`."""

    layers: tuple[ClientLayer, ...]
    flipped: bool

    @staticmethod
    def __new__(
        cls: type["SealedWeight"],
        layers: Sequence[ClientLayer],
        flipped: bool,
        dtype: torch.dtype,
        device: torch.device,
        requires_grad: bool,
    ) -> "SealedWeight":
        shapes = [layer.geometry.weight_shape for layer in layers]
        shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        weight: SealedWeight = Tensor._make_wrapper_subclass(
            cls,
            shape[::-1] if flipped else shape,
            dtype=dtype,
            device=device,
            requires_grad=requires_grad,
        )
        weight.layers, weight.flipped = tuple(layers), flipped
        return weight

    def _arguments(self) -> dict[str, Any]:
        names = ("layers", "flipped", "dtype", "device", "requires_grad")
        return {name: getattr(self, name) for name in names}

    def _altered(self, **changes: Any) -> "SealedWeight":
        return SealedWeight(**(self._arguments() | changes))

    def _refuse(self, action: str) -> NoReturn:
        raise UnsupportedError(
            f"layer '{inert(self.layers[0].name)}' is encrypted, so its weight can multiply an "
            f"input but cannot {action}. Leave the layer out of only= to keep it plain, or do "
            "this to the float model before converting it."
        )

    @classmethod
    @eager
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", str(func))
        if (handler := HANDLERS.get(func)) is not None:
            if (result := handler(*args, **kwargs)) is not NotImplemented:
                return result
            _first_sealed(args, kwargs)._refuse(f"be used in this form of `{name}`")
        if name not in _INSPECTIONS:
            _first_sealed(args, kwargs)._refuse(f"be used in `{name}`")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> NoReturn:
        """Reached by what skips `__torch_function__`, such as TorchScript."""
        _first_sealed(args, kwargs)._refuse(f"be used in `{func}`")

    def __repr__(self) -> str:  # type: ignore[override]
        names = ", ".join(f"'{inert(layer.name)}'" for layer in self.layers)
        return f"<weight of the encrypted layer {names}: {tuple(self.shape)}, {self.dtype}>"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _rebuild, (self._arguments(), vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "SealedWeight":
        return _rebuild(self._arguments(), copy.deepcopy(vars(self), memo))


def _rebuild(arguments: dict[str, Any], attributes: dict[str, Any]) -> SealedWeight:
    weight = SealedWeight(**arguments)
    vars(weight).update(attributes)
    return weight


def _first_sealed(*arguments: object) -> SealedWeight:
    return next(leaf for leaf in tree_leaves(arguments) if isinstance(leaf, SealedWeight))
