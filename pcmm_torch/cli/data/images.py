"""Reads an image of any mode as a viewer shows it, with values from 0 to 255."""

import io
import re
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._errors import FormatError
from ..._io.limits import LimitError, check_limit

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.floating[Any]]

# Pillow knows many more, and reads some of those by starting other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*", b"RIFF")
_SUFFIX = re.compile(r"\.(?:png|jpe?g|bmp|gif|tiff?|webp|p[bgp]m)", re.IGNORECASE)
_LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601, as in Pillow and OpenCV


class Picture(NamedTuple):
    """Both arrays are (height, width, channels). `opacity` runs to 1, or is None if all is 1."""

    colour: Pixels
    opacity: Pixels | None

    def pixels(self, channels: int, background: float) -> Pixels:
        """Grey (1 channel) or RGB (3) laid over a grey `background`, or RGBA (4)."""
        colour, opacity = self
        if channels != 4 and opacity is not None:
            colour = colour * opacity + np.float32(background) * (1 - opacity)
        if channels == 1:
            return colour if colour.shape[2] == 1 else (colour @ _LUMA[:, None]).astype(np.float32)
        colour = np.broadcast_to(colour, (*colour.shape[:2], 3))
        if channels == 3:
            return colour
        alpha = np.ones_like(colour[..., :1]) if opacity is None else opacity
        return np.concatenate([colour, alpha * 255], axis=2)


def is_image(data: bytes, suffix: str) -> bool:
    return data.startswith(_MAGIC) or bool(_SUFFIX.fullmatch(suffix))


def read_image(data: bytes, name: str) -> Picture:
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError as error:
        raise ImportError("reading images needs Pillow: pip install pillow") from error

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about metadata, which is not used
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            size = f"{name} has {image.width} × {image.height} pixels of 4 values"
            check_limit("max_elements", 4 * image.width * image.height, size, "Scale it down")
            # A camera's JPEG may carry previews as further frames.
            frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            upright = ImageOps.exif_transpose(image)
    except LimitError:
        raise
    except UnidentifiedImageError:
        raise FormatError(
            f"{name} is not an image in any of the formats {', '.join(_FORMATS)}. Save it as one."
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise FormatError(f"{name} cannot be read as an image ({error}). Save it again.") from None
    if frames > 1:
        raise FormatError(f"{name} has {frames} frames. Save each as an image of its own.")
    if upright.mode == "F" or (upright.mode == "I" and image.format == "TIFF"):
        raise FormatError(
            f"{name} has 32-bit or signed pixels, among which no value means white. Save it with "
            "8 or 16 unsigned bits, or as .npy."
        )
    colour, opacity = _deep_grey(upright) if upright.mode.startswith("I") else _eight_bit(upright)
    return Picture(colour, None if (opacity == 1).all() else opacity)


def _deep_grey(image: "Image") -> tuple[Pixels, Pixels]:
    """16-bit grey, which Pillow's own conversion would clip at 255."""
    levels = np.asarray(image, np.float32)[..., None]
    return levels / 257, (levels != image.info.get("transparency", -1)).astype(np.float32)


def _eight_bit(image: "Image") -> tuple[Pixels, Pixels]:
    levels = np.asarray(image.convert("RGBA"), np.float32)
    return levels[..., : 1 if image.mode in ("1", "L", "LA") else 3], levels[..., 3:] / 255


def resized(pixels: Pixels, height: int, width: int) -> Pixels:
    """Stretched to the size, by bilinear filtering with antialiasing."""
    from PIL import Image

    planes = (Image.fromarray(np.ascontiguousarray(plane)) for plane in pixels.transpose(2, 0, 1))
    stretched = (plane.resize((width, height), Image.Resampling.BILINEAR) for plane in planes)
    return np.dstack([*map(np.asarray, stretched)])
