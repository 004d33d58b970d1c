"""Lets pickles of the first release load: they name private modules that have since moved.

Nothing else depends on this file, and it imports nothing until such a name is asked for.
"""

import dataclasses
import functools
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def _today(place: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{place}")


def _becoming(place: str, revive: Callable[..., None]) -> type:
    """A class whose unpickled objects turn into today's, by `revive(object, **old_state)`."""

    class Released:
        def __setstate__(self, state: dict[str, Any]) -> None:
            self.__class__ = _today(place)
            revive(self, **state)

    return Released


def _kernel(kernel: Any, geometry: Any, _matrix: Any, **_: Any) -> None:
    kernel.geometry, kernel.matrix = geometry, _matrix


def _link(
    link: Any, key: Any, kernels: Any, residuals: Any, evaluator: Any, simulate: bool, **_: Any
) -> None:
    transport = None if isinstance(evaluator, _Unused) else evaluator
    link.__init__(
        key=key.generate(), transport=transport, simulate=simulate, compact=not transport and "auto"
    )
    link.kernels.update(kernels)
    link.residuals.update({name: residual.numpy() for name, residual in residuals.items()})


def _layer(layer: Any, scale: Any, **fields: Any) -> None:
    bound = 2 ** (fields["activation_bits"] - 1) - 1
    layer.__init__(scale=scale.numpy(), input_bound=bound, **fields)


def _onnx_module(module: Any, **state: Any) -> None:
    """Its graph is read again from the client half. Only the calls knew the bounds of integers."""
    products = (each for call in state.pop("_products").values() for each in call.args[1])
    bounds = dict(each.args for each in products if isinstance(each, functools.partial))
    layers = [
        dataclasses.replace(layer, input_bound=bounds.get(layer, layer.input_bound))
        for layer in state["_client_layers"]
    ]
    reopened = _today("_onnx.run.graph:_reopened")
    module.__init__(reopened(state["_client_half"], state["_plain"], layers))
    ours = ("_client_half", "_calls", "_stages", "_client_layers", "inputs", "outputs")
    module.__setstate__({name: value for name, value in state.items() if name not in ours})


class _Unused:
    """Stands for what today's objects make anew."""

    def _run(self) -> None: ...


# For each module of the release, what its names are now: a place, or a stand-in. "*" is the rest.
_MOVED: dict[str, dict[str, Any]] = {
    "_convert.client": {"ClientLayer": _becoming("_client.layer:ClientLayer", _layer)},
    "_convert.link": {"Link": _becoming("_client.link:Link", _link), "_InProcess": _Unused},
    "_convert.report": {"*": "_summary.report"},
    "_convert.surgery": {"_check_still_sealed": "_convert.hooks:check_still_sealed"},
    "_convert.watch": {
        "_BeginPass": "_convert.hooks:BeginPass",
        "_end_pass": "_convert.hooks:after_pass",
    },
    "_keys": {"*": "_elgamal.keys"},
    "_matrix": {"*": "_plan.matrix"},
    "_plan": {"_from_bytes": "_tensor.plan:_from_bytes"},
    "bundle.evaluator": {"*": "_bundle.evaluator"},
    "bundle.manifest": {"Layer": "_bundle.manifest:LayerFacts", "*": "_bundle.manifest"},
    "nn._geometry": {"*": "_plan.geometry"},
    "nn._kernel": {"Kernel": _becoming("_plan.kernel:Kernel", _kernel)},
    "onnx": {},
    "onnx.calls": dict.fromkeys(("ConvCall", "MatMulCall", "_exact"), _Unused),
    "onnx.module": {"OnnxModule": _becoming("_convert.onnx_module:OnnxModule", _onnx_module)},
    "onnx.ports": {"*": "_onnx.run.ports"},
}


def _find(module: str, name: str) -> Any:
    names = _MOVED[module]
    if name.startswith("__") or not names.keys() & {name, "*"}:
        raise AttributeError(f"module '{__package__}.{module}' has no attribute {name!r}")
    found = names.get(name) or f"{names['*']}:{name}"
    return _today(found) if isinstance(found, str) else found


class _Finder:
    """Gives each module above its old names, and makes an empty one for those that are gone."""

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        package, _dot, module = name.partition(".")
        if package != __package__ or module not in _MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:  # a folder that an upgrade has emptied
            spec = ModuleSpec(name, None)
        spec.loader = _Loader(name, spec.origin or "")
        if any(other.startswith(f"{module}.") for other in _MOVED):
            spec.submodule_search_locations = spec.submodule_search_locations or []
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = functools.partial(_find, self.name.partition(".")[2])


def install() -> None:
    sys.meta_path.insert(0, _Finder())
