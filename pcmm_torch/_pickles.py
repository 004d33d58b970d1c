"""The one name that this package's pickles hold, `restore`, so that all other code is free to move.

A pickle gives it a version and a lasting name from the table below. When a class moves, its row
changes. When its attributes change so that defaults will not do, raise `VERSION`, and have
_released.py bring the older state up to date.
"""

import copyreg
import functools
import pkgutil
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ._errors import FormatError

VERSION = 1

_Thing = TypeVar("_Thing", bound=Callable[..., Any])

_HOMES = {
    # Keys, ciphertexts and plans
    "CompactTensor": "_elgamal.compact:CompactTensor",
    "EncryptedTensor": "_tensor.tensor:EncryptedTensor",
    "Plan": "_tensor.products:Plan",
    "PublicKey": "_elgamal.keys:PublicKey",
    "SecretKey": "_elgamal.keys:SecretKey",
    "packed.Cost": "packed._slots:Cost",
    "packed.EncryptedLinear": "packed._matmul:EncryptedLinear",
    "packed.EncryptedMatrix": "packed._matrix:EncryptedMatrix",
    "packed.EvaluationKey": "packed._keys:EvaluationKey",
    "packed.LinearJob": "packed._matmul:LinearJob",
    "packed.Matmul": "packed._matmul:Matmul",
    "packed.PublicKey": "packed._keys:PublicKey",
    "packed.SparseMatvec": "packed._sparse:SparseMatvec",
    "paillier.PublicKey": "paillier._keys:PublicKey",
    "paillier.SecretKey": "paillier._keys:SecretKey",
    "tfhe.EncryptedIntegers": "tfhe._integers:EncryptedIntegers",
    "tfhe.EvaluationKey": "tfhe._keys:EvaluationKey",
    # Layers
    "ConvGeometry": "_plan.geometry:ConvGeometry",
    "DenseMatrix": "_plan.matrix:DenseMatrix",
    "EncryptedConv": "nn._layers:EncryptedConv",
    "EncryptedLinear": "nn._layers:EncryptedLinear",
    "Kernel": "_plan.kernel:Kernel",
    "Layer": "_client.layers:Layer",
    "Limbs": "_plan.quantize:Limbs",
    "LinearGeometry": "_plan.geometry:LinearGeometry",
    "SparseMatrix": "_plan.matrix:SparseMatrix",
    # Bundles, and the key holder's way to them
    "Compact": "_client.masking:Compact",
    "Evaluator": "_bundle.evaluator:Evaluator",
    "Half": "_bundle.manifest:Half",
    "InProcess": "_client.links:InProcess",
    "LayerFacts": "_bundle.manifest:LayerFacts",
    "Link": "_client.links:Link",
    "Manifest": "_bundle.manifest:Manifest",
    # Models from ONNX
    "Client": "_onnx.run.client:Client",
    "Graph": "_onnx.run.client:Graph",
    "OnnxModule": "_torch.onnx_module:OnnxModule",
    "Port": "_onnx.run.ports:Port",
    # Models from PyTorch
    "BeginPass": "_torch.sealed:BeginPass",
    "Form": "_torch.sites:Form",
    "LoadedForward": "_torch.routing:LoadedForward",
    "Mark": "_torch.qat:Mark",
    "Rounding": "_model.draft:Rounding",
    "SealedTensor": "_torch.sites:SealedTensor",
    "SealedWeight": "_torch.sealed:SealedWeight",
    "TrainedWeight": "_torch.qat:TrainedWeight",
    "after_pass": "_torch.sealed:after_pass",
    "check_still_sealed": "_torch.sealed:check_still_sealed",
    "dequantized_input": "_torch.quantized:_dequantized_input",
    "quantized_output": "_torch.quantized:_quantized_output",
    "rectified_output": "_torch.quantized:_rectified_output",
    "refuse_other_weights": "_torch.surgery:_refuse_other_weights",
    "save_rounded_weights": "_torch.surgery:_save_rounded_weights",
    # Reports
    "CompactCost": "_model.report:CompactCost",
    "LayerReport": "_model.report:LayerReport",
    "Report": "_model.report:Report",
    "Totals": "_model.report:Totals",
}
_NAMES = {f"{__package__}.{home}": name for name, home in _HOMES.items()}


def find(name: str) -> Any:
    """The class or the function that has this lasting name."""
    return pkgutil.resolve_name(f"{__package__}.{_HOMES[name]}")


def name_of(thing: Any) -> str:
    """The inverse of `find`."""
    return _NAMES[f"{thing.__module__}:{thing.__qualname__}"]


def restore(version: int, name: str, maker: str | None = None, *arguments: Any) -> Any:
    """What is called `name`, or else the object that its method `maker` makes of `arguments`."""
    if version > VERSION or name not in _HOMES:
        raise FormatError("this pickle was made by a later release. Upgrade pcmm-torch.")
    found = find(name)
    if maker is None:
        return found
    if maker == "__new__":
        return found.__new__(found, *arguments)
    if maker == "__init__":
        return found(*arguments)
    return getattr(found, maker)(*arguments)


def pickled(thing: _Thing) -> _Thing:
    """Has a class's objects, or a function that is a module's hook, pickled through `restore`.

    A class may have its own `__reduce__`, which gives the class or one of its class methods.
    """
    name = name_of(thing)
    if isinstance(thing, type):
        copyreg.pickle(thing, functools.partial(_reduce, name))
        return thing
    return cast(_Thing, _Hook(name, thing))


def _reduce(name: str, value: Any) -> tuple[Any, ...]:
    function, arguments, *state = value.__reduce_ex__(2)
    if isinstance(function, types.MethodType):
        maker = function.__name__
    elif function is type(value):
        maker = "__init__"
    else:  # Python's own way, whose first argument is the class
        maker, arguments = "__new__", arguments[1:]
    return restore, (VERSION, name, maker, *arguments), *state


class _Hook:
    """A function in all but its pickle, which for a true function always names its module."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._name, self._function = name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (VERSION, self._name)
