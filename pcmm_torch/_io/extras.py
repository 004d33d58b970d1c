"""Names the extra to install when a package is missing, without importing that package."""

import importlib.util


def require(extra: str, *packages: str, purpose: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ImportError(
                f"{purpose} needs {package}. In a clone, run: pip install '.[{extra}]'"
            )
