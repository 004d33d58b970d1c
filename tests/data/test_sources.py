"""Arrays and images, which are told apart by their content."""

import gzip
import io
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.sparse
from PIL import Image, PngImagePlugin

import pcmm_torch as pcmm
from pcmm_torch._data.sources import read_data, read_numbers
from pcmm_torch._data.text import CsvOptions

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
    "no .npz or .xlsx": zipped("content.xml"),
    "sparse matrix": saved(scipy.sparse.save_npz, scipy.sparse.csr_array(GRID)),
    "HEIC": b"\0\0\0\x18ftypheic" + bytes(20),
    "not a whole Parquet": b"PAR1" + bytes(20),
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
    monkeypatch.setenv("PCMM_MAX_ELEMENTS", "5")
    with pytest.raises(pcmm.FormatError, match=r"^'f.PNG' has 3 × 2 pixels"):
        picture(image)


def png(bits, kind, clear, row):
    stream = io.BytesIO()
    stream.write(b"\x89PNG\r\n\x1a\n")
    PngImagePlugin.putchunk(stream, b"IHDR", struct.pack(">IIBBBBB", 2, 1, bits, kind, 0, 0, 0))
    PngImagePlugin.putchunk(stream, b"tRNS", bytes.fromhex(clear))
    PngImagePlugin.putchunk(stream, b"IDAT", zlib.compress(bytes.fromhex("00" + row)))
    PngImagePlugin.putchunk(stream, b"IEND")
    return stream.getvalue()


def tiff(bits, row, *, photometric=1, sample_format=1):
    tags = {256: 2, 257: 1, 258: bits, 262: photometric, 273: 8, 279: 4, 339: sample_format}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0\x0c\0\0\0" + bytes.fromhex(row).ljust(4) + b"\7\0" + entries + bytes(4)


@pytest.mark.parametrize(
    ("data", "levels"),
    [
        (png(1, 0, "0001", "80"), [99, 0]),
        (png(2, 0, "0001", "60"), [99, 170]),
        (png(4, 0, "0003", "35"), [99, 85]),
        (png(8, 0, "0003", "0305"), [99, 5]),
        (png(16, 0, "0003", "0003ffff"), [99, 255]),
        (png(16, 2, "1234" * 3, "1234" * 3 + "3434" * 3), [99, 52]),
        (tiff(12, "fff555"), [255, 85]),
        (tiff(8, "00aa", photometric=0), [255, 85]),
        (tiff(16, "0000aaaa", photometric=0), [255, 85]),
    ],
    ids=range(9),
)
def test_rare_depths_give_the_levels_that_a_viewer_shows(data, levels):
    pixels = read_data(data, Path("f"), CsvOptions()).pixels(1, 99)
    np.testing.assert_allclose(pixels.ravel(), levels, atol=1e-4)


@pytest.mark.parametrize("bits", [8, 16])
def test_signed_pixels_are_refused(bits):
    with pytest.raises(pcmm.FormatError, match="signed pixels"):
        read_data(tiff(bits, "ff01", sample_format=2), Path("f"), CsvOptions())


def test_resizing_by_strips_gives_the_bits_of_resizing_at_once():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (700, 900), np.uint8))
    whole = image.convert("F").resize((31, 17), Image.Resampling.BILINEAR)
    assert (picture(image, "BMP").pixels(1, 255, (17, 31))[..., 0] == np.asarray(whole)).all()


def test_a_photograph_of_48_megapixels_is_accepted():
    assert picture(Image.new("1", (8000, 6000))).shape == (6000, 8000, 1)


FRAME = pd.DataFrame({"a": [1.125, -2e-9], "b c": [2**40, 3]})


@pytest.mark.parametrize(
    "data",
    [
        saved(FRAME.to_excel, index=False, startrow=2, startcol=1, engine="openpyxl"),
        saved(FRAME.to_parquet),
        saved(FRAME.set_axis(["x", "y"]).set_axis(["0", "1"], axis=1).to_parquet),
    ],
    ids=range(3),
)
def test_workbooks_and_parquet_give_the_frames_numbers(data):
    assert numbers(data).tolist() == FRAME.to_numpy().tolist()


def test_a_workbook_needs_one_sheet_and_cells_that_are_no_errors():
    book = openpyxl.Workbook()
    book.active.append([1, "#DIV/0!"])
    book.create_sheet("Blank")
    with pytest.raises(pcmm.FormatError, match=r"line 1, column 2 .* '#DIV/0!'"):
        numbers(saved(book.save))
    book.create_sheet("May").append([3, 4])
    with pytest.raises(pcmm.FormatError, match=r"'Sheet', 'May'\. Give --sheet"):
        numbers(saved(book.save))
    chosen = read_numbers(saved(book.save), Path("f"), CsvOptions(sheet="May"))
    assert chosen.values.tolist() == [[3, 4]]
