"""Text files as editors, spreadsheets and PowerShell save them."""

import json


def encoding_of(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, by the first bytes. A key or a password is never guessed at."""
    return json.detect_encoding(data)
