"""The options that say how images are prepared, and what `pcmm export` records in a bundle."""

import argparse
import csv
import os
from pathlib import Path
from typing import Any

from .._errors import FormatError
from .._io.limits import read_file
from .._io.text import encoding_of
from . import _arguments

_PIXELS = ("divide_by", "mean", "std", "resize", "invert", "bgr", "background", "channels")


def add_pixel_options(parser: argparse.ArgumentParser, use: str) -> None:
    formula = "An image's values run from 0 to 255, and each becomes (value / D - M) / S."
    group = parser.add_argument_group("pixels", f"{formula}\n{use}")
    group.add_argument(
        "--divide-by",
        type=_arguments.positive_number,
        metavar="D",
        help="default: 255 for an image that goes to a float input, and otherwise 1",
    )
    each = "one for all channels, or one for each"
    group.add_argument(
        "--mean", type=_arguments.numbers, metavar="M[,M...]", help=f"{each} (default: 0)"
    )
    group.add_argument(
        "--std", type=_arguments.positive_numbers, metavar="S[,S...]", help=f"{each} (default: 1)"
    )
    for flag, does in (
        ("--resize", "stretch images to the input's size"),
        ("--invert", "swap dark and light in images"),
        ("--bgr", "put an image's blue first, as OpenCV does"),
    ):
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=does)
    group.add_argument(
        "--background",
        type=_arguments.whole_number(0, 255),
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


def add_legend_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "names", "Give them in the model's order: between commas, or in a file with one to a line."
    )
    group.add_argument("--features", metavar="NAMES", help="the columns that the model takes")
    group.add_argument("--classes", metavar="NAMES", help="the classes that it scores")
    add_pixel_options(parser, "The bundle records these, so that `pcmm infer` needs no options.")


def legend_keywords(options: argparse.Namespace) -> dict[str, Any]:
    """What `add_legend_options` gathered, as keywords for `export`."""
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
