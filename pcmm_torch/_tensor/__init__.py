"""`EncryptedTensor`. Importing the modules of its operations registers them with it."""

from . import arithmetic, products, rearrange  # noqa: F401
