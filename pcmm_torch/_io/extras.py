"""Packages that may be absent: torch, and those of the extras. One line says how to get each."""

import importlib
import importlib.util
import sys
from typing import Any


def require(extra: str | None, *packages: str, purpose: str) -> None:
    """Refuse to go on without `packages`, which are not imported. Some belong to no `extra`."""
    for package in packages:
        if sys.modules.get(package) is None and importlib.util.find_spec(package) is None:
            remedy = f"In a clone, run: pip install '.[{extra}]'" if extra else None
            raise ModuleNotFoundError(
                f"{purpose} needs {package}. {remedy or f'Run: pip install {package}'}",
                name=package,
            )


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
