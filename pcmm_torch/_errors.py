"""The errors and warnings of this package. Each error is also the builtin that one would expect."""

from typing import Any


class PcmmError(Exception):
    """The base of every error below."""


class RangeError(PcmmError, ValueError):
    """A value is over its stated `max_abs`, or a result would be too large to decrypt."""


class KeyMismatchError(PcmmError, ValueError):
    """A ciphertext met a key, or another ciphertext, that it does not belong with."""


class DecryptionError(PcmmError, ValueError):
    """A ciphertext holds no value within its bound."""


class FormatError(PcmmError, ValueError):
    """A file or a message is cut, altered or of the wrong kind."""


class UnsupportedError(PcmmError, NotImplementedError):
    """The scheme, or this version of the package, cannot do what was asked."""


class ServerError(PcmmError, ConnectionError):
    """A server could not be reached, refused a request, or gave a reply that does not fit."""


class ModelChangedError(ServerError):
    """A server now has another bundle than the one that was loaded from it. Load it again."""


class AccuracyError(PcmmError, ArithmeticError):
    """Rounding has drowned a result, in a layer whose bits were "auto".

    Attributes:
        layers: The names of those layers.
        rows: A mask of the drowned rows of their inputs, if all of those have as many.
        outputs: For a model from ONNX, what the call would have returned.
    """

    layers: tuple[str, ...] = ()
    rows: Any = None
    outputs: Any = None


class AccuracyWarning(UserWarning):
    """Rounding to bits that were set has drowned a result, so the outputs may be far off."""


class PrivacyWarning(UserWarning):
    """Never given: what would show a server the input is refused. Programs may still filter it."""
