"""CSV files as people save them: the clean file's numbers, or a message with the line and cause."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pcmm_torch as pcmm
from pcmm_torch._data.layout import read_csv
from pcmm_torch._data.sources import read_numbers
from pcmm_torch._data.text import CsvOptions

BODY = "21.5,40,1013.25\n-3.25,85,998.5\n0.5,62,1201.75\n"
CLEAN = "temp,humidity,pressure\n" + BODY
VALUES = [[21.5, 40, 1013.25], [-3.25, 85, 998.5], [0.5, 62, 1201.75]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read(data, **options):
    data = data.encode() if isinstance(data, str) else data
    return read_numbers(data, Path("f.csv"), CsvOptions(**options))


SPELLINGS = {
    "no header": BODY,
    "no last line ending": CLEAN.rstrip(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr cr lf": CLEAN.replace("\n", "\r\r\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas and thousands": GERMAN.replace("1013", "1.013").replace("1201", "1.201"),
    "spaces in thousands": GERMAN.replace("1013", "1\u202f013").replace("1201", "1 201"),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "quoted thousands": CLEAN.replace("1013.25", '"1,013.25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "aligned with spaces": "  " + CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "space after comma": CLEAN.replace(",", ", "),
    "excel's sep line": "sep=;\n" + GERMAN,
    "title": "Greenhouse 4\n\n" + CLEAN,
    "padded title": "Greenhouse 4;;\n;;\n" + GERMAN,
    "title and no header": "Greenhouse 4\n" + BODY,
    "metadata": "Exported,2024-05-01\nStation,17\n\n" + CLEAN,
    "numpy's header": "# " + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "margin": "," + CLEAN.replace("\n", "\n,")[:-1],
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "exponents": CLEAN.replace("21.5", "+2.15E+01").replace("0.5", ".5"),
    "windows-1252": CLEAN.replace("temp", "°C").encode("cp1252"),
    **{c: BODY.encode(c) for c in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_files_numbers(spelling):
    assert read(SPELLINGS[spelling]).values.tolist() == VALUES


@pytest.mark.parametrize(
    "text",
    [
        "1.5\n-2.25\n",
        "v\n1.5\n-2.25",
        'Title\n""\nv\n1.5\n-2.25',
        '"1,5"\n"-2,25"',
        "1,5;\n-2,25;",
    ],
)
def test_one_column(text):
    assert read(text).values.tolist() == [[1.5], [-2.25]]


@pytest.mark.parametrize("row", [1, 2, 3])
@pytest.mark.parametrize("cell", ["", "n/a", "NaN", "inf", "#DIV/0!", "4O", "1_0", "0x1F", "5%"])
def test_a_bad_cell_is_refused_by_line_and_column_even_in_the_first_row(row, cell):
    rows = [line.split(",") for line in BODY.splitlines()]
    rows[row - 1][1] = cell
    with pytest.raises(pcmm.FormatError, match=f"line {row}, column 2 of 'f.csv' is "):
        read("\n".join(map(",".join, rows)))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("1,2,3\n4,5\n", "line 2 .*has 2 cells, but line 1 has 3"),
        ("a,b\n1,2,3\n", "line 2 .*has 3 cells, but line 1 has 2"),
        ("1,2\n3,\n", "line 2, column 2 .* is empty"),
        ("NA,NA\n1,2\n", "line 1, column 1 .* 'NA'"),
        ("1,2\nx,y\n3,4\n", "line 2, column 1 .* is text"),
        ('v\n1\n""\n2\n', "line 3, column 1 .* is empty"),
        ("1\nabout 2\n3\n", "line 2, column 1 .* is text"),
        ("about 1\n2\n3\n", "line 1 .*may be a header"),
        ("a,b\nkg,m\n1,2\n", "line 2 .*--skip-lines 2"),
        ("1.234;5\n", "may mean 1.234 or 1234"),
        ("1,234\t5\n", "line 1, column 1 .* --decimal comma"),
        ("1,5;2\n2.5;3\n", "line 1.* decimal comma, but line 2.* decimal point"),
        ("weight\n1,5\n2,5\n", "line 2 .*may be one number under the header"),
        ("1,5\n2,05\n", "line 2 .*may be one number or 2"),
        (",a,b\n0,1,2\n", "index that pandas"),
        ("0,1,2\n.5,.6,.7\n", "may number the columns"),
        ('1,"2\n3,4\n', "line 1 .*quotes"),
        ("0,1\n7.5,8.25\n", "may number the columns"),
        ("2021,2022\n7,8\n", "may number the columns"),
        ("400,410,420,430\n.1,.2,.3,.4\n", "may number the columns"),
        ("a b\n1.200 3\n2.500 4\n", "line 2, column 1 .* group thousands"),
        ("1.200|3\n", "line 1, column 1 .* group thousands"),
        ("1 200,5\n2 300,25\n", "line 1 .*may be one number or 2"),
        ("300,25\n1\u00a0200,5\n", "line 2 .*may be one number or 2"),
        ("1'200,5\n", "may be one number or 2"),
        ("a\n1\x002\n", "line 2 holds"),
        ("1,1e999\n", "line 1, column 2 .* no float can hold"),
        ("a,b\n", "no rows of numbers"),
        ("\n\n", "holds nothing"),
        (b"\x00\x01\x02\x03", "not whole text"),
        (BODY.encode("utf-16")[:-1], "not whole text"),
    ],
)
def test_what_could_be_misread_is_refused(data, words):
    with pytest.raises(pcmm.FormatError, match=words):
        read(data)


@pytest.mark.parametrize(
    ("data", "options", "values"),
    [
        ("1.234;5\n", {"decimal": "."}, [[1.234, 5]]),
        ("1.234;5\n", {"decimal": ","}, [[1234, 5]]),
        ("weight\n1,5\n2,5\n", {"decimal": ","}, [[1.5], [2.5]]),
        ("weight\n1,5\n2,5\n", {"delimiter": ","}, [[1, 5], [2, 5]]),
        ("1,5\n2,05\n", {"delimiter": ";"}, [[1.5], [2.05]]),
        ("a,b\nkg,m\n1,2\n", {"skip_lines": 2}, [[1, 2]]),
        ("0,1,2\n.5,.6,.7\n", {"skip_lines": 0}, [[0, 1, 2], [0.5, 0.6, 0.7]]),
        ("1 200,5\n2 300,25\n", {"delimiter": ";"}, [[1200.5], [2300.25]]),
        ("1 200,5\n2 300,25\n", {"decimal": ","}, [[1200.5], [2300.25]]),
        ("1 200,5\n", {"delimiter": " "}, [[1, 200.5]]),
        ("a b\n1.200 3\n", {"decimal": ","}, [[1200, 3]]),
        ("ж;я\n1;2\n".encode("cp1251"), {"encoding": "cp1251", "columns": ("Я",)}, [[2]]),
        (",a,b\n0,1,2\n", {"columns": ("B", "2")}, [[2, 1]]),
        ('at,site,t\n2024-01-02 10:00,"N, up",1.5\n', {"columns": ("t",)}, [[1.5]]),
    ],
)
def test_the_option_that_a_message_names_settles_it(data, options, values):
    assert read(data, **options).values.tolist() == values


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("region,2021,2022\nnorth,7,8\n", "2,3"),
        ("region,2021,2022\nnorth,7,8\n", "2021,2022"),
        ("id,0,1\n5,7,8\n", "2,3"),
        (",0,1\n0,7,8\n", "2,3"),
        ("a,b,2021\n5,7,8\n", "b,2021"),
    ],
)
def test_a_header_of_numbers_is_no_sample(text, columns):
    table = read(text, columns=tuple(columns.split(",")))
    assert (table.values.tolist(), table.table.lines) == ([[7, 8]], [2])


def test_a_word_above_a_column_of_numbers_casts_doubt_though_it_is_not_read():
    with pytest.raises(pcmm.FormatError, match=r"line 1 .*may be data"):
        read("id,25,50\n1,7,8\n", columns=("2", "3"))


@pytest.mark.parametrize("text", ["0\n7.5\n", "0,1\n7,8\n", "1,2,3\n.5,.6,.7\n", "1 200\n2 300\n"])
def test_a_lesser_doubt_is_a_note_that_names_the_option(text):
    table = read(text)
    assert table.table.lines == [1, 2]
    assert "give --" in table.notes[0]


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ("x,1,2/y,3,4/Total,9,9", 4),
        ("x,1,2/y,3,4/Total (2 sites),4,6", 4),
        ("x,1,2/y,3,4/All sites,4,6", 4),
        ("x,1,2/y,3,4/Mean of both,2,3", 4),
        ("x,1,2/y,3,4/North total,4,6/z,5,5", 4),
        ("Total of all,4,6/x,1,2/y,3,4", 2),
        ("x,1,2/y,3,4/z,1,1/,5,7", 5),
        ("x,1,2/y,3,4/z,1,1/Yhteensä,5,7", 5),
    ],
)
def test_a_row_of_totals_is_refused_though_its_label_is_not_read(rows, line):
    with pytest.raises(pcmm.FormatError, match=f"line {line} .*totals"):
        read("site,a,b\n" + rows.replace("/", "\n"), columns=("a", "b"))


@pytest.mark.parametrize(
    "rows",
    ["x,1,2/y,3,4/z,4,6", "x,1,2/y,3,4/Total Recall,5,5", "average,1,2/good,3,4/average,5,9"],
)
def test_a_sample_that_only_resembles_a_total_is_read(rows):
    assert read("site,a,b\n" + rows.replace("/", "\n"), columns=("a", "b")).table.lines == [2, 3, 4]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-32-be"])
def test_a_short_file_is_never_taken_for_another_encoding(encoding):
    table = read("Größe;€\n1\u2019200;1\xa0300\n".encode(encoding))
    assert (table.table.names, table.values.tolist()) == (["Größe", "€"], [[1200, 1300]])


def test_a_table_behind_thousands_of_empty_columns_is_found():
    margin = "," * 10_000
    assert read(f"{margin}a,b\n{margin}1,2\n").values.tolist() == [[1, 2]]


def test_an_unknown_column_lists_the_known_ones():
    with pytest.raises(pcmm.FormatError, match=r"no column 'wind'.* 'temp', 'humidity'"):
        read(CLEAN, columns=("wind",))


def test_all_that_is_left_out_is_reported():
    table = read("Title\na,b\n1,2\n,\n3,4\n")
    assert (table.table.names, table.table.lines) == (["a", "b"], [3, 5])
    assert table.notes == [
        "in 'f.csv', took line 1 ('Title') as a title",
        "in 'f.csv', passed over the blank line 4",
        "in 'f.csv', took line 2 ('a,b') as the header",
    ]
    assert read("1,2,\n3,4,\n").notes == ["in 'f.csv', passed over the empty cells after column 2"]
    assert read(BODY).notes == []


@pytest.mark.parametrize("large", [2**53 + 1, 2**63 - 1, 2**63, 10**40])
def test_integers_of_any_size_are_exact(large):
    assert read(f"-1,{large}\n").values.tolist() == [[-1, large]]


def test_one_fraction_in_a_long_file_makes_all_floats_and_moves_none():
    values = read("1,2\n" * 20000 + "3,4.5\n").values
    assert values.dtype == np.float64
    assert values.tolist() == [[1, 2]] * 20000 + [[3, 4.5]]


@pytest.mark.parametrize("text", ["1\n" * 11, "1," * 11, "1 " * 11])
def test_the_limit_on_values_holds(text, monkeypatch):
    monkeypatch.setenv("PCMM_MAX_ELEMENTS", "10")
    with pytest.raises(pcmm.FormatError, match="max_elements=10"):
        read(text)


NUMBERS = st.integers(-(10**7), 10**7) | st.integers(-(10**7), 10**7).map(lambda k: k / 1000)


@settings(max_examples=300)
@given(
    rows=st.integers(2, 4).flatmap(
        lambda width: st.lists(st.lists(NUMBERS, min_size=width, max_size=width), min_size=1)
    ),
    dialect=st.sampled_from([",.", ",,", ";.", ";,", "\t.", "\t,", " ."]),
    header=st.booleans(),
)
def test_what_the_csv_module_writes_is_read_back_or_called_ambiguous(rows, dialect, header):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=dialect[0])
    writer.writerows(["abcd"[: len(rows[0])]] * header)
    writer.writerows([str(value).replace(".", dialect[1]) for value in row] for row in rows)
    try:
        outcome = read(text.getvalue()).values.tolist()
    except pcmm.FormatError as error:
        outcome = str(error)
    assert outcome == rows or " may " in outcome


@settings(max_examples=300)
@given(st.text('01.,;e-"\t\n a#', max_size=20))
def test_any_text_gives_finite_numbers_or_a_format_error(text):
    try:
        table = read(text)
    except pcmm.FormatError:
        return
    assert table.values.shape == (len(table.table.lines), len(table.columns))
    assert np.isfinite(table.values.astype(float)).all()


@settings(max_examples=300)
@given(st.text('01.,;-"\n ab', max_size=20), st.sampled_from(["", "a,b\n", "b;c;a\n", "x\n"]))
def test_any_text_gives_the_wanted_columns_or_a_format_error(text, header):
    try:
        table = read_csv(f"{header}{text}\n".encode(), "'f.csv'", CsvOptions(), ["a", "b"])
        first, second = table.find(["a", "b"])
        values, texts = table.numbers([first], gaps=True), table.texts(second)
    except pcmm.FormatError:
        return
    assert values.shape == (len(table.lines), 1)
    assert len(texts) == len(table.lines)


@pytest.mark.parametrize(
    "rows", ["77,77x", "77", "7,7,77", '"77,5",77.5', '"7,777",7', '77,"77', "7,7e777", "a77,b77"]
)
def test_an_error_never_quotes_a_row(rows):
    with pytest.raises(pcmm.FormatError) as caught:
        read(f"a,b\n{rows}\n", delimiter=",")
    assert "77" not in str(caught.value)
