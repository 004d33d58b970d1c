"""Reads MNIST's idx files, under the names that downloads give them, and draws a digit in text."""

import gzip
import io
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..._errors import FormatError
from ..._io.container import peek

_UNSIGNED_BYTE = 0x08
_CHUNK = 1 << 24
_IMAGES = re.compile(r"(?P<set>[^.].*)[-_.]images[-_.]idx3[-_.]ubyte(\.gz)?", re.IGNORECASE)
_LABELS = re.compile(r"(?P<set>[^.].*)[-_.]labels[-_.]idx1[-_.]ubyte(\.gz)?", re.IGNORECASE)
_AGAIN = "Download it again."


def load_digits(folder: Path) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The (count, 28, 28) images and the labels in `folder`: its test set, if it has one."""
    image_file, label_file = _find(folder)
    images, labels = _read(image_file, (28, 28)), _read(label_file, ())
    if len(images) != len(labels):
        raise FormatError(
            f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels. "
            "Use the two files of one set."
        )
    if len(images) == 0:
        raise FormatError(f"{image_file} holds no images. Use a set with at least one.")
    if labels.max() > 9:
        raise FormatError(
            f"{label_file} has the label {labels.max()}, which is no digit. Use MNIST's own files."
        )
    return images, labels


def _find(folder: Path) -> tuple[Path, Path]:
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Give the folder that holds it: {folder.parent}")
    # torchvision keeps the files in MNIST/raw, and Kaggle's archive has a folder for each.
    paths = sorted(folder.iterdir())
    for pattern in ("raw/*", "MNIST/raw/*", "*ubyte/*"):
        paths += sorted(folder.glob(pattern))
    images, labels = _by_set(paths, _IMAGES), _by_set(paths, _LABELS)
    sets = ["t10k"] if "t10k" in images | labels else sorted(images | labels)
    if not sets:
        raise FileNotFoundError(
            f"{folder} has no MNIST files. It needs t10k-images-idx3-ubyte and "
            "t10k-labels-idx1-ubyte, with or without .gz."
        )
    if len(sets) > 1:
        raise ValueError(
            f"{folder} has several sets of digits ({', '.join(sets)}). Give a folder with just one."
        )
    name = sets[0]
    for found, kind in ((images, "images-idx3"), (labels, "labels-idx1")):
        if name not in found:
            raise FileNotFoundError(
                f"{folder} lacks {name}-{kind}-ubyte. Put it there, with or without .gz."
            )
    return images[name], labels[name]


def _by_set(paths: list[Path], pattern: re.Pattern[str]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in paths:
        if (match := pattern.fullmatch(path.name)) and path.is_file():
            files.setdefault(match["set"].lower(), path)
    return files


def _read(path: Path, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    with path.open("rb") as file:
        # Browsers unpack a download and keep its name, so the content decides.
        zipped = file.peek(2).startswith(b"\x1f\x8b")
        try:
            return _parse(gzip.GzipFile(fileobj=file) if zipped else file, path, item_shape)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FormatError(f"{path} is a damaged gzip file ({error}). {_AGAIN}") from None


def _parse(stream: io.BufferedIOBase, path: Path, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    rank = 1 + len(item_shape)
    magic = bytes([0, 0, _UNSIGNED_BYTE, rank])
    header = stream.read(4 + 4 * rank)
    if len(header) < 4 + 4 * rank or not header.startswith(magic):
        raise FormatError(
            f"{path} is not an idx file of {'images' if item_shape else 'labels'}: it starts with "
            f"{header!r}, not with {magic!r} and the sizes. {_AGAIN}"
        )
    shape = struct.unpack(f">{rank}I", header[4:])
    if shape[1:] != item_shape:
        raise FormatError(
            f"{path} has images of {shape[1]} × {shape[2]} pixels. The networks take 28 × 28."
        )
    # In chunks, so that a false size reserves no memory; one byte more shows a file too long.
    size, data = math.prod(shape), bytearray()
    while chunk := stream.read(min(_CHUNK, size + 1 - len(data))):
        data += chunk
    if len(data) != size:
        found = "more" if len(data) > size else f"only {len(data):,}"
        raise FormatError(f"{path} should hold {size:,} bytes of data, but has {found}. {_AGAIN}")
    return np.frombuffer(data, np.uint8).reshape(shape)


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
