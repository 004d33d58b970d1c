"""The options that several commands share: numbers, paths, tables, images and metadata."""

from __future__ import annotations

import argparse
import csv
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import FormatError
from .._io.files import encoding_of
from .._io.limits import read_file

if TYPE_CHECKING:
    from .._data.text import CsvOptions


def whole_number(lowest: int, highest: int | None = None) -> Callable[[str], int]:
    """An argparse type for integers from `lowest` to `highest`, both included."""
    allowed = f"of {lowest} or more" if highest is None else f"from {lowest} to {highest}"

    def parse(text: str) -> int:
        refusal = argparse.ArgumentTypeError(f"{text!r} is not a whole number {allowed}")
        try:
            value = int(text)
        except ValueError:
            raise refusal from None
        if value < lowest or (highest is not None and value > highest):
            raise refusal
        return value

    return parse


bits = whole_number(2, 16)


def numbers(text: str) -> list[float]:
    """An argparse type for finite numbers between commas. Integers stay exact."""
    parts = [part.strip() for part in text.split(",")]
    try:
        if all(math.isfinite(float(part)) for part in parts):
            return [int(part) if part.isdecimal() else float(part) for part in parts]
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number, or numbers between commas")


def positive_numbers(text: str) -> list[float]:
    if min(values := numbers(text)) <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} has a number that is not above 0")
    return values


def positive_number(text: str) -> float:
    if len(values := positive_numbers(text)) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not one number; a decimal mark is a point")
    return values[0]


def add_output(parser: argparse.ArgumentParser, metavar: str, what: str) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar=metavar, help=what)


def add_results_file(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=lambda text: None if text == "-" else Path(text),
        metavar=metavar,
        help="write .npy, .npz or .json, by this name, or else CSV (default: print CSV)",
    )


def add_method(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--method",
        choices=["auto", "bitplane", "cussen", "schoolbook"],
        default="auto",
        help="how the server multiplies; results are the same (default: auto, the fastest)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, and no more")


def add_quiet(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-q", "--quiet", action="store_true", help="print results, warnings and errors alone"
    )


def add_curve(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--curve",
        choices=["p256", "gls254"],
        help="gls254 is faster on most CPUs, but in no standard (default: p256)",
    )


def curve_option(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword that --curve stands for, if it was given."""
    return {} if options.curve is None else {"curve": options.curve}


def add_compact(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--compact",
        action=argparse.BooleanOptionalAction,
        default="auto",
        help="prepare each layer for fast calls at its first use (default: once that pays); "
        "--no-compact doubles the traffic, and checks no result",
    )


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
        type=whole_number(0),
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
    from .._data.text import CsvOptions

    keep = getattr(options, "keep", ())  # only `infer` has it
    stated = options.skip_lines, options.columns, options.encoding, options.sheet
    return CsvOptions(options.delimiter, _MARKS.get(options.decimal), *stated, keep)


_PIXELS = ("divide_by", "mean", "std", "resize", "invert", "bgr", "background", "channels")


def add_pixel_options(parser: argparse.ArgumentParser, use: str) -> None:
    formula = "An image's values run from 0 to 255, and each becomes (value / D - M) / S."
    group = parser.add_argument_group("pixels", f"{formula}\n{use}")
    group.add_argument(
        "--divide-by",
        type=positive_number,
        metavar="D",
        help="default: 255 for an image that goes to a float input, and otherwise 1",
    )
    each = "one for all channels, or one for each"
    group.add_argument("--mean", type=numbers, metavar="M[,M...]", help=f"{each} (default: 0)")
    group.add_argument(
        "--std", type=positive_numbers, metavar="S[,S...]", help=f"{each} (default: 1)"
    )
    for flag, does in (
        ("--resize", "stretch images to the input's size"),
        ("--invert", "swap dark and light in images"),
        ("--bgr", "put an image's blue first, as OpenCV does"),
    ):
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=does)
    group.add_argument(
        "--background",
        type=whole_number(0, 255),
        metavar="V",
        help="the grey behind transparent pixels (default: 255, white)",
    )
    group.add_argument(
        "--channels",
        choices=["first", "last"],
        help="where the input has its channels (default: from its shape)",
    )


def stated_pixels(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _PIXELS if (value := getattr(options, name)) is not None}


def add_metadata_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "names", "Give them in the model's order: between commas, or in a file with one to a line."
    )
    group.add_argument("--features", metavar="NAMES", help="the columns that the model takes")
    group.add_argument("--classes", metavar="NAMES", help="the classes that it scores")
    add_pixel_options(parser, "The bundle records these, so that `pcmm infer` needs no options.")


def metadata_keywords(options: argparse.Namespace) -> dict[str, Any]:
    """What `add_metadata_options` gathered, as keywords for `export`."""
    features, classes = _names(options.features), _names(options.classes)
    return {"features": features, "classes": classes, "pixels": stated_pixels(options) or None}


def _names(text: str | None) -> list[str] | None:
    if text is None:
        return None
    if os.path.exists(text) or text.lower().endswith((".txt", ".csv")):  # noqa: PTH110
        data = read_file(path := Path(text))
        try:
            text = data.decode(encoding_of(data))
        except UnicodeDecodeError:
            raise FormatError(f"{str(path)!r} is not Unicode text. Save it as UTF-8.") from None
    lines = [line.strip() for line in text.strip().splitlines()]
    return (
        lines if len(lines) != 1 else [*map(str.strip, *csv.reader(lines, skipinitialspace=True))]
    )
