"""The errors and warnings of this package. Each error is also the builtin that one would expect."""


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


class AccuracyWarning(UserWarning):
    """Rounding has drowned a layer's result, so that the model's outputs may be far off."""


class PrivacyWarning(UserWarning):
    """Never given: what would show a server the input is refused. Programs may still filter it."""
