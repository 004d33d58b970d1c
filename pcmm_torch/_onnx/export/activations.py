"""The activations that recurrent and fused nodes name in their attributes, as standard nodes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..graphs import named
from .builder import Builder

# The parameters that each takes, with onnxruntime's defaults for these nodes.
_PARAMETERS: Mapping[str, Mapping[str, float]] = {
    **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
    "Affine": {"alpha": 0.0, "beta": 0.0},
    "Clip": {"low": -np.inf, "high": np.inf},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "HardSwish": {},
    "LeakyRelu": {"alpha": 0.01},
    "ParametricSoftplus": {"alpha": 1.0, "beta": 1.0},
    "ScaledTanh": {"alpha": 0.0, "beta": 0.0},
    "Selu": {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875},
    "ThresholdedRelu": {"alpha": 0.0},
}
_NAMES = {name.lower(): name for name in _PARAMETERS}


class NamedActivation:
    """An activation on float32. It takes its parameters from the first lists that it needs."""

    def __init__(self, name: str, lists: Sequence[Iterator[float]]) -> None:
        if name.lower() not in _NAMES:
            raise ValueError(f"it has the unknown activation {named(name)}")
        self._name = _NAMES[name.lower()]
        pairs = zip(_PARAMETERS[self._name].items(), lists, strict=False)
        self._options: dict[str, Any] = {
            key: next(given, default) for (key, default), given in pairs
        }

    def emit(self, build: Builder, x: str) -> str:
        def number(key: str) -> str:
            return build.constant(self._options[key], np.float32)

        match self._name:
            case "Affine":
                return build.emit("Add", build.emit("Mul", x, number("alpha")), number("beta"))
            case "Clip":
                return clipped(build, x, self._options["low"], self._options["high"])
            case "HardSwish":
                return build.emit("Mul", x, build.emit("HardSigmoid", x, alpha=1 / 6))
            case "ParametricSoftplus" | "ScaledTanh":
                inner = "Tanh" if self._name == "ScaledTanh" else "Softplus"
                y = build.emit(inner, build.emit("Mul", x, number("beta")))
                return build.emit("Mul", y, number("alpha"))
            case "ThresholdedRelu":
                above = build.emit("Greater", x, number("alpha"))
                return build.emit("Where", above, x, build.constant(0, np.float32))
        return build.emit(self._name, x, **self._options)


def clipped(build: Builder, x: str, low: float, high: float) -> str:
    if build.source.opsets[""] < 11:
        return build.emit("Clip", x, min=low, max=high)
    return build.emit("Clip", x, *(build.constant(end, np.float32) for end in (low, high)))
