"""The options that settle what a table's file leaves open."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from . import _arguments

if TYPE_CHECKING:
    from .data.records import CsvOptions

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}
_MARKS = {"point": ".", "comma": ","}


def _delimiter(text: str) -> str:
    delimiter = _DELIMITERS.get(text, text)
    if len(delimiter) != 1 or delimiter.isalnum() or delimiter in '"+-.\r\n':
        raise argparse.ArgumentTypeError(
            f"{text!r} cannot part numbers; give one character such as ';', or tab or space"
        )
    return delimiter


def column_list(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is no encoding, as cp1251 is") from None
    return text


def add_csv_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tables (by default, worked out from the file)")
    group.add_argument(
        "--columns",
        type=column_list,
        metavar="C[,C...]",
        help="the columns to read, in this order: names, or numbers from 1",
    )
    group.add_argument(
        "--delimiter", type=_delimiter, metavar="D", help="what parts the cells, such as ';' or tab"
    )
    group.add_argument("--decimal", choices=list(_MARKS), help="the decimal mark")
    group.add_argument(
        "--skip-lines",
        type=_arguments.whole_number(0),
        metavar="N",
        help="leave out the first N lines",
    )
    group.add_argument(
        "--encoding",
        type=_encoding,
        metavar="E",
        help="such as cp1251 or shift_jis (default: Unicode, or else Windows-1252)",
    )
    group.add_argument("--sheet", metavar="NAME", help="the sheet to read from a workbook")


def csv_options(options: argparse.Namespace) -> CsvOptions:
    from .data.records import CsvOptions

    stated = options.skip_lines, options.columns, options.encoding, options.sheet
    return CsvOptions(options.delimiter, _MARKS.get(options.decimal), *stated)
