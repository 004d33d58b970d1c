"""Lets pickles of the first release load: they name private modules that have since moved.

Nothing else depends on this file, and it imports nothing until such a name is asked for.
"""

import functools
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# For each module of the release, where its names are now.
_MOVED: dict[str, dict[str, str]] = {
    "_convert.client": {"ClientLayer": "_client.layer:ClientLayer"},
    "_convert.link": {"Link": "_client.link:Link", "_InProcess": "_client.link:_InProcess"},
    "_convert.report": {"*": "_summary.report"},
    "_convert.watch": {"*": "_client.watch"},
    "_keys": {"*": "_elgamal.keys"},
    "_matrix": {"*": "_plan.matrix"},
    "_plan": {"_from_bytes": "_tensor.plan:_from_bytes"},
    "bundle.evaluator": {"*": "_bundle.evaluator"},
    "bundle.manifest": {"Layer": "_bundle.manifest:LayerFacts", "*": "_bundle.manifest"},
    "nn._geometry": {"*": "_plan.geometry"},
    "nn._kernel": {"*": "_plan.kernel"},
    "onnx": {},
    "onnx.calls": {"*": "_onnx.run.calls"},
    "onnx.module": {"*": "_onnx.run.module"},
    "onnx.ports": {"*": "_onnx.run.ports"},
}


def _find(module: str, name: str) -> Any:
    places = _MOVED[module]
    if name.startswith("__") or not places.keys() & {name, "*"}:
        raise AttributeError(f"module '{__package__}.{module}' has no attribute {name!r}")
    place = places.get(name) or f"{places['*']}:{name}"
    return pkgutil.resolve_name(f"{__package__}.{place}")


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
