"""Workbooks with chosen XML, and small files that describe far more than they store."""

import io
import struct
import zipfile
import zlib

import numpy as np
import onnx.parser
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import PngImagePlugin

SHEET = "xl/worksheets/sheet1.xml"


def saved(save, *args, **kwargs):
    save(stream := io.BytesIO(), *args, **kwargs)
    return stream.getvalue()


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def edited(book, edit):
    """The workbook's file, with `edit(name, data)` in place of each part."""
    source, stream = zipfile.ZipFile(io.BytesIO(saved(book.save))), io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, edit(name, source.read(name)))
    return stream.getvalue()


def with_rows(lines, more=""):
    """A header of a and b, and then 1, 2 and `more` on each of the lines."""
    row = f'<row r="{{0}}"><c r="A{{0}}"><v>1</v></c><c r="B{{0}}"><v>2</v></c>{more}</row>'
    xml = "".join(map(row.format, lines)).encode() + b"</sheetData>"
    return edited(workbook(["a", "b"]), lambda _, data: data.replace(b"</sheetData>", xml))


def parquet(b, **options):
    stream = io.BytesIO()
    table = pa.table({"a": np.ones(len(b)), "b": b})
    pq.write_table(table, stream, compression="zstd", store_schema=False, **options)
    return stream.getvalue()


def repeated_text(length, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), ["x" * length])


def list_of_zeros(count):
    return parquet(pa.ListArray.from_arrays([0, count], np.zeros(count, np.int8)))


def tall_png(height):
    stream = io.BytesIO()
    stream.write(b"\x89PNG\r\n\x1a\n")
    PngImagePlugin.putchunk(stream, b"IHDR", struct.pack(">IIBBBBB", 1, height, 8, 0, 0, 0, 0))
    PngImagePlugin.putchunk(stream, b"IDAT", zlib.compress(bytes(2 * height), 1))
    PngImagePlugin.putchunk(stream, b"IEND")
    return stream.getvalue()


def _graph(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')


def padded_convolution(padding):
    return _graph(
        f"""(float[N, 1, 2, 2] x) => (float[N, 1, H, W] y) <float[1, 1, 1, 1] w = {{2}}>
        {{ y = Conv<pads = {[padding] * 4}>(x, w) }}"""
    )


def chained_gathers(count, *, stored):
    """Each `Gather(g, g)` doubles the axes. The first g is `stored`, or else comes from x."""
    steps = " ".join(f"g{i + 1} = Gather(g{i}, g{i})" for i in range(count))
    return _graph(
        f"""(float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {{1, 2}}, int64[1, 1] s = {{0}}>
        {{ g0 = {"Identity(s)" if stored else "Cast<to = 7>(x)"}  {steps}
        f = Cast<to = 1>(g{count})  t = ReduceSum<keepdims = 0>(f)
        h = MatMul(x, w)  y = Add(h, t) }}"""
    )
