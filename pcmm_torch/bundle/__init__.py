"""Bundles: a model cut into a server half, which has the weights, and a client half."""

from .evaluator import Evaluator
from .folder import is_bundle as is_bundle
from .folder import read_half as read_half
from .folder import read_manifest as read_manifest
from .manifest import Layer as Layer
from .manifest import Manifest as Manifest
from .manifest import check_digest as check_digest

__all__ = ["Evaluator"]
