"""A bundle's server half at work. `pcmm_torch.Evaluator` is the same class."""

from .._bundle.evaluator import Evaluator

__all__ = ["Evaluator"]
