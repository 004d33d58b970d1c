"""Arrays and images, which are told apart by their content."""

import gzip
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pcmm_torch as pcmm
from pcmm_torch.cli.data.sources import read_data, read_numbers
from pcmm_torch.cli.data.table import CsvOptions

GRID = np.arange(6).reshape(2, 3)
GREY = (GRID * 51).astype(np.uint8)


def saved(save, *args, **kwargs):
    save(stream := io.BytesIO(), *args, **kwargs)
    return stream.getvalue()


def numbers(data, name="f"):
    return read_numbers(data, Path(name), CsvOptions()).values


def picture(image, format="PNG", **options):
    return read_data(saved(image.save, format, **options), Path(f"f.{format}"), CsvOptions())


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "array", [GRID, GRID.T, GRID.astype(">i2"), GRID.astype("f2"), GRID > 2], ids=range(5)
)
def test_what_numpy_saves_reads_back(save, array):
    values = numbers(saved(save, array))
    assert values.tolist() == array.tolist()
    assert values.dtype == array.dtype.newbyteorder("=")


def zipped(name):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, "text")
    return stream.getvalue()


def header_only(shape):
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header)


REFUSED = {
    "never unpickled": saved(np.save, np.array([{}])),
    "complex128": saved(np.save, GRID * 1j),
    "holds text": saved(np.save, np.array(["a"])),
    r"index \[0, 1\] of 'f' is nan": saved(np.save, np.array([[1, np.nan]])),
    "no values": saved(np.save, np.zeros((0, 3))),
    "cut short by 5": saved(np.save, GRID)[:-5],
    "not a .npy": saved(np.save, GRID)[:20],
    "after its array": saved(np.save, GRID) * 2,
    "max_elements": header_only((2**20, 2**20)),
    "max_dimensions": header_only((1,) * 20),
    "impossible shape": header_only((-1, -1)),
    r"2 arrays \(a, b\)": saved(np.savez, a=GRID, b=GRID),
    "not a whole .npz": saved(np.savez, GRID)[:-30],
    "workbook": zipped("xl/workbook.xml"),
    "gzip": gzip.compress(b"1,2", mtime=0),
    "is a key": b"-----BEGIN PUBLIC KEY-----",
    "safetensors": b"\x02" + bytes(7) + b"{}",
    "is an image": saved(Image.fromarray(GREY).save, "PNG"),
    "is empty": b"",
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_file_that_holds_no_plain_numbers_says_why(words):
    with pytest.raises(pcmm.FormatError, match=words):
        numbers(REFUSED[words])


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *((mode, "PNG") for mode in ("L", "LA", "RGB", "RGBA", "P")),
        *(("L", format) for format in ("BMP", "GIF", "TIFF", "PPM")),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_mode_gives_the_same_pixels(mode, format, channels):
    pixels = picture(Image.fromarray(GREY).convert(mode), format).pixels(channels, 255)
    assert pixels.tolist() == np.dstack([GREY] * channels).tolist()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_and_not_clipped(format):
    levels = np.array([[0, 128, 257, 65535]], np.uint16)
    pixels = picture(Image.fromarray(levels), format).pixels(1, 255)
    np.testing.assert_allclose(pixels[..., 0], levels / 65535 * 255, rtol=1e-6)


def test_colour_turns_grey_as_in_pillow():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 4, 3), np.uint8))
    np.testing.assert_allclose(picture(image).pixels(1, 255)[..., 0], image.convert("L"), atol=0.51)


def test_transparent_pixels_show_the_background_or_keep_their_alpha():
    levels = np.array([[[10, 20, 30, 0], [10, 20, 30, 255]]], np.uint8)
    found = picture(Image.fromarray(levels))
    assert found.pixels(3, 200).tolist() == [[[200] * 3, [10, 20, 30]]]
    assert found.pixels(4, 200).tolist() == levels.tolist()


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned a quarter
    pixels = picture(Image.fromarray(GREY), exif=exif).pixels(1, 255)
    assert pixels[..., 0].tolist() == np.rot90(GREY, -1).tolist()


def test_images_that_cannot_be_read_as_one_picture_are_refused(monkeypatch):
    image = Image.fromarray(GREY)
    with pytest.raises(pcmm.FormatError, match="2 frames"):
        picture(image, "GIF", save_all=True, append_images=[Image.fromarray(255 - GREY)])
    with pytest.raises(pcmm.FormatError, match="no value means white"):
        picture(image.convert("F"), "TIFF")
    with pytest.raises(pcmm.FormatError, match="cannot be read"):
        read_data(saved(image.save, "PNG")[:45], Path("f"), CsvOptions())
    with pytest.raises(pcmm.FormatError, match="not an image"):
        read_data(b"1,2", Path("f.png"), CsvOptions())
    monkeypatch.setenv("PCMM_MAX_ELEMENTS", "20")
    with pytest.raises(pcmm.FormatError, match=r"^'f.PNG' has 3 × 2 pixels"):
        picture(image)
