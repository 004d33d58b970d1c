"""Whole models: plain tensors in and out, and every linear layer encrypted on the way."""

from .conversion import convert
from .reporting import summary

__all__ = ["convert", "summary"]
