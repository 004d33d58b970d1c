"""Argument types that several commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path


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
        help="how weights are compiled to additions (default: auto, the cheapest)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, and no more")


def add_compact(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--compact",
        action=argparse.BooleanOptionalAction,
        default="auto",
        help="send one point for each value, after a set-up (default: once that pays)",
    )
