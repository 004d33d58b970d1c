"""Draws a digit in text, beside the ciphertexts that stand for it."""

import numpy as np
from numpy.typing import NDArray

from ..._io.container import peek

_BLOCKS, _ASCII = " ▄▀█", ' ."#'
_INK = 96
_BYTES_SHOWN = 20


def side_by_side(image: NDArray[np.uint8], request: bytes, *, encoding: str | None) -> str:
    """Two rows of pixels to a line, and on each line the start of one of the request's pixels."""
    marks = _BLOCKS if _can_write(_BLOCKS, encoding) else _ASCII
    inked = image >= _INK
    lines = ["".join(marks[cell] for cell in row) for row in 2 * inked[::2] + inked[1::2]]
    ciphertexts = peek(request).array("points", np.uint8).reshape(image.size, -1)
    return "\n".join(
        [
            f"{'The client has':{image.shape[1]}}  The server sees "
            f"{ciphertexts.shape[1]} bytes for each pixel",
            *(
                f"{line}  {ciphertext[:_BYTES_SHOWN].tobytes().hex(' ', 4)} ..."
                for line, ciphertext in zip(lines, ciphertexts, strict=False)
            ),
        ]
    )


def _can_write(text: str, encoding: str | None) -> bool:
    try:
        text.encode(encoding or "utf-8")
    except UnicodeEncodeError:
        return False
    return True
