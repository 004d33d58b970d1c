"""Reads .npy and .npz files, with nothing unpickled, and images, with values from 0 to 255."""

import contextlib
import io
import math
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from .._errors import FormatError, PcmmError
from .._io.extras import require
from .._io.limits import LimitError, check_limit


@contextlib.contextmanager
def reading(name: str, kind: str) -> Iterator[None]:
    """Names the file in whatever a library raises, and drops its warnings about metadata."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (PcmmError, ImportError, MemoryError):
        raise
    except Exception as error:  # parsers raise many kinds
        raise FormatError(f"{name} {kind} ({str(error)[:200]}). Save it again.") from None


def read_npy(stream: IO[bytes], size: int, name: str, values_before: int = 0) -> NDArray[Any]:
    """Booleans, integers, floats or text. The header is checked before any more is read."""
    with reading(name, "is not a .npy file"):
        is_old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.kind not in "biufU" or not dtype.itemsize:
            found = "Python objects, which are never unpickled" if dtype.hasobject else dtype
            raise FormatError(f"{name} holds {found!s:.80}. Save it as plain integers or floats.")
        check_limit("max_dimensions", len(shape), f"{name} has {len(shape)} axes")
        if min(shape, default=0) < 0:
            raise ValueError(f"it has the impossible shape {shape}")
        count = values_before + math.prod(filter(None, shape))
        check_limit("max_elements", count, f"{name} makes {count} values", "Split the file")
        if (extra := size - stream.tell() - math.prod(shape) * dtype.itemsize) > 0:
            raise FormatError(f"{name} has {extra} bytes after its array. Save only one.")
        if extra:
            raise FormatError(f"{name} is cut short by {-extra} bytes. Save it again.")
        stream.seek(0)
        array: NDArray[Any] = npy.read_array(stream, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), copy=False)


def read_npz(archive: zipfile.ZipFile, name: str) -> dict[str, NDArray[Any]]:
    """The arrays by name, in the order in which they were saved."""
    if {"format.npy", "shape.npy", "data.npy"} <= {*archive.namelist()}:
        raise FormatError(f"{name} is a sparse matrix. Save it dense, or weights as Matrix Market.")
    arrays, count = dict[str, NDArray[Any]](), 0
    for member in archive.infolist():
        if (key := member.filename.removesuffix(".npy")) in arrays:
            raise FormatError(f"{name} has two arrays named {key[:80]!r}. Save it again.")
        with archive.open(member) as stream:
            arrays[key] = read_npy(stream, member.file_size, f"{key[:80]!r} in {name}", count)
        count += arrays[key].size
    return arrays


Pixels = NDArray[np.floating[Any]]

# Pillow knows many more, and reads some of those by starting other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MAGIC = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP", re.DOTALL)
_SUFFIX = re.compile(r"\.(?:png|jpe?g|bmp|gif|tiff?|webp|p[bgp]m)", re.IGNORECASE)
_LUMA = np.array([[0.299], [0.587], [0.114]])  # ITU-R BT.601, as in Pillow and OpenCV
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_STRIP_PIXELS = 2**18
_LONGEST_SIDE = 2**16  # as in JPEG. Each row costs memory, however narrow it is


def is_image(data: bytes, suffix: str) -> bool:
    return bool(_MAGIC.match(data) or _SUFFIX.fullmatch(suffix))


class Picture:
    """An upright image. Its pixels become floats a strip at a time, as photographs are large."""

    def __init__(self, data: bytes, name: str) -> None:
        require("images", "PIL", purpose="reading an image")
        from PIL import Image, ImageOps, UnidentifiedImageError

        with reading(name, "cannot be read as an image"):
            try:
                self._image = image = Image.open(io.BytesIO(data), formats=_FORMATS)
            except UnidentifiedImageError:
                raise ValueError(f"it is not an image in any of {', '.join(_FORMATS)}") from None
            size = f"{name} has {image.width} × {image.height} pixels"
            check_limit("max_elements", image.width * image.height, size, "Scale it down")
            if max(image.size) > _LONGEST_SIDE:
                raise LimitError(f"{size}, but a side may have {_LONGEST_SIDE}. Scale it down.")
            # A camera's JPEG may carry previews as further frames.
            if (frames := getattr(image, "n_frames", 1)) > 1 and image.format != "MPO":
                raise FormatError(f"{name} has {frames} frames. Save each as an image of its own.")
            ImageOps.exif_transpose(image, in_place=True)
        tags = getattr(image, "tag_v2", {})
        bits = tags.get(_BITS, [16])[0]
        if image.mode == "F" or bits > 16 or 2 in tags.get(_SAMPLE_FORMAT, ()):
            raise FormatError(
                f"{name} has 32-bit or signed pixels, among which no value means white. Save it "
                "with 8 or 16 unsigned bits, or as .npy."
            )
        self._top, self._zero_is_white = 2**bits - 1, tags.get(_PHOTOMETRIC) == 0
        # Pillow brings a PNG's pixels to 8 bits, but not the value that means transparent.
        clear = image.info.get("transparency") if image.format == "PNG" else None
        if image.mode in ("1", "L") and clear and clear < 2 ** data[24]:
            image.info["transparency"] = clear * 255 // (2 ** data[24] - 1)
        elif image.mode == "RGB" and clear and data[24] == 16:
            image.info["transparency"] = tuple(value >> 8 for value in clear)
        grey = image.mode in ("1", "L", "LA") or image.mode.startswith("I")
        self.shape = image.height, image.width, 1 if grey else 3

    def pixels(self, channels: int, background: int, size: tuple[int, int] | None = None) -> Pixels:
        """Grey (1 channel) or RGB (3) over a grey `background`, or RGBA (4), with channels last."""
        (rows, columns, _), (height, width) = self.shape, size or self.shape[:2]
        step = max(_STRIP_PIXELS // columns, 1)
        boxes = ((0, top, columns, min(top + step, rows)) for top in range(0, rows, step))
        strips = (self._strip(self._image.crop(box), channels, background) for box in boxes)
        narrowed = [_resized(strip, len(strip), min(width, columns)) for strip in strips]
        return _resized(np.vstack(narrowed), height, width)

    def _strip(self, image: Any, channels: int, background: int) -> Pixels:
        colour: Pixels
        if image.mode.startswith("I"):  # deep grey, which Pillow's conversion would clip at 255
            levels = np.asarray(image, np.float32)[..., None]
            opacity = (levels != image.info.get("transparency", -1)).astype(np.float32)
            colour = (self._top - levels if self._zero_is_white else levels) / (self._top / 255)
        else:
            levels = np.asarray(image.convert("RGBA"), np.float32)
            colour, opacity = levels[..., : self.shape[2]], levels[..., 3:] / 255
        if channels != 4 and image.has_transparency_data:
            colour = colour * opacity + np.float32(background) * (1 - opacity)
        if channels == 1:
            return colour if self.shape[2] == 1 else (colour @ _LUMA).astype(np.float32)
        colour = np.broadcast_to(colour, (*colour.shape[:2], 3))
        return colour if channels == 3 else np.dstack([colour, opacity * 255])


def _resized(pixels: Pixels, height: int, width: int) -> Pixels:
    """Stretched to the size, by bilinear filtering with antialiasing."""
    from PIL import Image

    planes = (Image.fromarray(np.ascontiguousarray(plane)) for plane in pixels.transpose(2, 0, 1))
    stretched = (plane.resize((width, height), Image.Resampling.BILINEAR) for plane in planes)
    return np.dstack([*map(np.asarray, stretched)])


def is_dark_on_light(grey: NDArray[Any]) -> bool:
    """Whether an image, from 0 to 255, has a light border and darker marks: MNIST's opposite."""
    border = np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]])
    paper = float(np.sort(border)[len(border) // 10])
    return bool(paper > 127 and grey.min() < paper - 64)
