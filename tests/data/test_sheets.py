"""Workbooks and Parquet files: typed cells stay as they are, and limits come before the work."""

import datetime
import decimal
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import pcmm_torch as pcmm
from pcmm_torch._data.sources import read_data, read_numbers
from pcmm_torch._data.text import CsvOptions
from tests.data import swollen
from tests.data.swollen import edited, parquet, saved, workbook


def read(data, **options):
    data = data if isinstance(data, bytes) else saved(data.save)
    return read_numbers(data, Path("f"), CsvOptions(**options))


def texts(data, name):
    table = read_data(data, Path("f"), CsvOptions())
    return table.texts(*table.find([name]))


@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
def test_a_decimal_mark_is_for_text_alone(options):
    rows = [[2.125, 1.234], [4.375, True]]
    sheet = workbook(["a", "b"], *rows, ["1,5", False])
    assert read(sheet, **options).values.tolist() == [[2.125, 1.234], [4.375, 1], [1.5, 0]]
    assert read(parquet([1.234, 2.125]), **options).values[:, 1].tolist() == [1.234, 2.125]


@pytest.mark.parametrize("data", [workbook([2.5, "1.234"]), parquet(["1.234"])], ids=range(2))
def test_typed_numbers_do_not_settle_the_mark_of_text(data):
    with pytest.raises(pcmm.FormatError, match=r"may mean 1\.234 or 1234"):
        read(data)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ([True, False], [1, 0]),
        ([decimal.Decimal("1.250")], [1.25]),
        (pa.array([2**64 - 1], pa.uint64()), [2**64 - 1]),
        ([2**53 + 1, -1], [2**53 + 1, -1]),
        (pa.array(["7", "8", "7"]).dictionary_encode(), [7, 8, 7]),
    ],
)
def test_parquets_types_give_their_numbers(column, values):
    assert read(parquet(column), columns=("b",)).values.ravel().tolist() == values


def formulas(stored, recalculate):
    def edit(_, data):
        data = data.replace(b"</f><v />", b"</f><v>%b</v>" % stored)
        return data if recalculate else data.replace(b'fullCalcOnLoad="1"', b"")

    return edited(workbook(["a", "b", "c"], [1, 2, 3], [4, 5, "=A3-4"]), edit)


@pytest.mark.parametrize(
    ("data", "place"),
    [
        (formulas(b"", False), "line 3, column 3"),
        (formulas(b"0", True), "line 3, column 3"),
        (workbook(["a", "b"], [1, 2], ["=A2", "=B2"], [5, 6]), "line 3, column 1"),
        (workbook(["=1", "=2"], [5, 6]), "line 1, column 1"),
    ],
    ids=range(4),
)
def test_a_formula_with_no_value_is_refused(data, place):
    with pytest.raises(pcmm.FormatError, match=f"{place} .* formula"):
        read(data)


def test_a_formula_that_has_a_value_or_is_not_read_does_no_harm():
    assert read(formulas(b"0", False)).values.tolist() == [[1, 2, 3], [4, 5, 0]]
    assert read(formulas(b"7", True)).values[1, 2] == 7
    assert read(formulas(b"", True), columns=("a",)).values.tolist() == [[1], [4]]


def test_hidden_rows_are_read_and_empty_ones_are_named():
    book = workbook(["a", "b"], [1, 2], [3, 4], [], [None, " "], [5, 6])
    book.active.row_dimensions[3].hidden = True
    source = read(book)
    assert source.values.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert source.notes[0].endswith("hidden or filtered rows 3")
    assert source.notes[1].endswith("blank lines 4, 5")


def test_ids_and_dates_are_as_the_sheet_shows_them():
    book = workbook(["id", "day"], [7, datetime.date(2024, 1, 31)], [1234567, None])
    book.active["A2"].number_format = book.active["A3"].number_format = "00000"
    assert texts(saved(book.save), "id") == ["00007", "1234567"]
    assert texts(saved(book.save), "day") == ["2024-01-31", ""]
    assert read(book, columns=("id",)).values.tolist() == [[7], [1234567]]
    times = pa.array([1_706_659_200 * 10**9 + 1], pa.timestamp("ns"))
    assert texts(parquet(times), "b") == ["2024-01-31"]


def test_a_strict_workbook_is_read():
    def strict(_, data):
        for kind in (b"spreadsheetml/%bmain", b"officeDocument/%brelationships"):
            usual = b"http://schemas.openxmlformats.org/" + kind % b"2006/"
            data = data.replace(usual, b"http://purl.oclc.org/ooxml/" + kind % b"")
        return data

    assert read(edited(workbook(["a", "b"], [1.5, 2]), strict)).values.tolist() == [[1.5, 2]]


@pytest.mark.parametrize("ids", [[901, 17, 44], pd.RangeIndex(5, 11, 2), ["x", "y", "z"]], ids=str)
def test_pandas_index_is_read_only_by_name(ids):
    data = saved(pd.DataFrame({"a": [1, 2, 5]}, pd.Index(ids, name="id")).to_parquet)
    assert read(data).values.tolist() == [[1], [2], [5]]
    assert texts(data, "id") == [str(each) for each in ids]


@pytest.mark.parametrize("column", [["x" * 140_000], [[1, 2]], [b"\0"]], ids=range(3))
def test_a_column_that_is_not_read_may_hold_anything(column):
    assert read(parquet(column), columns=("a",)).values.tolist() == [[1]]


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (swollen.with_rows([2, 2_000_000_000]), 2),
        (swollen.with_rows([2, 1_048_576]), 2),
        (swollen.with_rows(range(2, 502), '<c r="XFD{0}"/>'), 500),
    ],
    ids=range(3),
)
def test_far_rows_and_far_empty_cells_cost_nothing(data, rows):
    tracemalloc.start()
    try:
        assert read(data).values.tolist() == [[1, 2]] * rows
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: swollen.with_rows(range(2, 2002), '<c r="XFD{0}"><v>1</v></c>'), "16384 columns"),
        (lambda: swollen.with_rows([2], "<c/>" * 2_000_000), "unpacks to"),
        (lambda: swollen.list_of_zeros(1000), "several values in a row"),
        (lambda: parquet(swollen.repeated_text(4_000_000, 5000)), "unpacks to"),
        (lambda: swollen.tall_png(100_000), "a side may have 65536"),
    ],
    ids=range(5),
)
def test_a_small_file_that_describes_too_much_is_refused(make, words):
    with pytest.raises(pcmm.FormatError, match=words):
        read(make())


def test_parquets_rows_are_counted_before_they_are_read(monkeypatch):
    monkeypatch.setenv("PCMM_MAX_ELEMENTS", "1000")
    with pytest.raises(pcmm.FormatError, match="2000 cells"):
        read(parquet(np.zeros(1000)))
