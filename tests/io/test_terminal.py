import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcmm_torch._io.terminal import escape, format_bytes, format_count, format_seconds, format_table


@given(st.text(st.characters()))
def test_any_text_becomes_one_printable_line(text):
    assert escape(text).isprintable()


def test_escapes_are_spelled_out_and_letters_are_kept():
    assert escape("é層\x1b[2J\n\u202e") == "é層\\x1b[2J\\n\\u202e"


def test_long_text_loses_its_middle():
    assert escape("encoder.layer.11.output", limit=13) == "encod...utput"


@pytest.mark.parametrize(
    ("formatter", "value", "text"),
    [
        (format_bytes, 0, "0 B"),
        (format_bytes, 51_744, "51.7 kB"),
        (format_bytes, 999_600, "1 MB"),
        (format_bytes, 5e15, "5,000 TB"),
        (format_count, 640, "640"),
        (format_count, 1_814_000_000, "1.81 G"),
        (format_seconds, 0, "0 s"),
        (format_seconds, 18e-6, "18 us"),
        (format_seconds, 2.5, "2.5 s"),
        (format_seconds, 252, "4.2 min"),
        (format_seconds, 7200, "2.0 h"),
    ],
)
def test_quantities_read_in_a_fitting_unit(formatter, value, text):
    assert formatter(value) == text


def test_a_table_lines_up_wide_letters_and_escapes():
    table = format_table(["name", "n"], [["層層", 1], ["a\nb", 200]], footer=["all", 201])
    assert table.splitlines() == [
        "name    n",
        "----  ---",
        "層層    1",
        "a\\nb  200",
        "----  ---",
        "all   201",
    ]
