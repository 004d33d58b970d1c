"""Argument types that several commands share."""

import argparse
from collections.abc import Callable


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


def add_method(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--method",
        choices=["auto", "bitplane", "cussen", "schoolbook"],
        default="auto",
        help="how weights are compiled to additions (default: auto, the cheapest)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, and no more")
