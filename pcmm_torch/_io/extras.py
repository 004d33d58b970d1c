"""Packages that may be absent: torch, and those of the extras. One line says how to get each."""

import importlib
import importlib.util
import os
import sys
from typing import Any


def _is_installed(package: str) -> bool:
    return sys.modules.get(package) is not None or importlib.util.find_spec(package) is not None


def _remedy(extra: str | None, package: str) -> str:
    if extra and _is_installed("torch"):
        return f"In a clone, run: pip install '.[{extra}]'"
    # That would bring torch, so name what the extra holds. Importing this is slow.
    from importlib.metadata import distributions

    listed = [
        f"'{line.partition(';')[0].strip()}'"
        for ours in distributions(name="pcmm-torch")
        for line in ours.requires or ()
        if line.endswith(f'extra == "{extra}"') and not line.startswith("pcmm")
    ]
    return f"Run: pip install {' '.join(dict.fromkeys(listed)) or package}"


def require(extra: str | None, *packages: str, purpose: str) -> None:
    """Refuse to go on without `packages`, which are not imported. Some belong to no `extra`."""
    for package in packages:
        if not _is_installed(package):
            name = "pillow" if package == "PIL" else package  # as pip knows it
            message = f"{purpose} needs {name}. {_remedy(extra, name)}"
            raise ModuleNotFoundError(message, name=package)


def torch_for(purpose: str) -> Any:
    """torch, at an edge that takes or gives its tensors. The core never imports it otherwise."""
    require(None, "torch", purpose=purpose)
    return importlib.import_module("torch")


def loaded_torch() -> Any:
    """torch if the program has finished importing it, and otherwise None."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "get_num_threads") and hasattr(torch, "Tensor") else None


def is_tensor(value: object) -> bool:
    return (torch := loaded_torch()) is not None and isinstance(value, torch.Tensor)


def is_onnx(model: object) -> bool:
    """Whether this is an ONNX model or a path, found out without importing onnx."""
    return isinstance(model, str | os.PathLike) or type(model).__name__ == "ModelProto"
