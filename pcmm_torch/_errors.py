"""The errors of this package. Each is also the builtin that a caller would expect."""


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
