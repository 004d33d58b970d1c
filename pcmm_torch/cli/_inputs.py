"""Decides which of the files given to `pcmm infer` goes to which of a model's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .._io.limits import read_file
from ._feeds import Call, calls_for
from ._pixels import PixelOptions, from_picture, scale_array
from .data.images import Picture
from .data.records import CsvOptions
from .data.sources import Source, read_data

if TYPE_CHECKING:
    from .._onnx.run.ports import Port


class InputFile(NamedTuple):
    path: Path
    port: str | None  # the input that the user named for it
    content: Source | dict[str, Source] | Picture

    @property
    def name(self) -> str:
        return repr(str(self.path))


def split_argument(text: str) -> tuple[str | None, Path]:
    """`FILE` or `NAME=FILE`. A file that exists is never taken apart."""
    name, equals, rest = text.partition("=")
    return (name, Path(rest)) if equals and not Path(text).exists() else (None, Path(text))


def read_input(text: str, options: CsvOptions) -> InputFile:
    port, path = split_argument(text)
    return InputFile(path, port, read_data(read_file(path), path, options))


def plan_calls(
    files: Sequence[InputFile], ports: Sequence[Port], pixels: PixelOptions
) -> list[Call]:
    """Every call of the model, in the order of the files."""
    names = [port.name for port in ports]
    listed = ", ".join(repr(name[:80]) for name in names)
    for file in files:
        if file.port is not None and file.port not in names:
            raise ValueError(f"the model has no input {file.port!r}; it has {listed}")
    if len(ports) == 1:
        groups = [[_source(file, ports[0], pixels, scale=True)] for file in files]
    elif all(isinstance(file.content, dict) and file.port is None for file in files):
        groups = [[_member(file, name) for name in names] for file in files]
    else:
        named = {file.port: file for file in files if file.port is not None}
        others = [file for file in files if file.port is None]
        if len(files) != len(ports) or len(named) + len(others) != len(files):
            raise ValueError(
                f"the model has {len(ports)} inputs: {listed}. Give one file for each, in that "
                "order or as NAME=FILE, or an .npz with arrays of those names."
            )
        chosen = [(named.get(port.name) or others.pop(0), port) for port in ports]
        groups = [[_source(file, port, pixels, scale=False) for file, port in chosen]]
    if pixels.scales and len(ports) > 1 and not any(isinstance(f.content, Picture) for f in files):
        raise ValueError(
            "--divide-by, --mean and --std scale only the images of a model with several inputs, "
            "and none was given. Scale the arrays before you save them."
        )
    return [call for group in groups for call in calls_for(group, ports)]


def _member(file: InputFile, name: str) -> Source:
    assert isinstance(file.content, dict)
    if name not in file.content:
        found = ", ".join(repr(key[:80]) for key in file.content)[:300]
        raise ValueError(f"{file.name} has no array for the input {name[:80]!r}; it has {found}")
    return file.content[name]


def _source(file: InputFile, port: Port, pixels: PixelOptions, *, scale: bool) -> Source:
    content = file.content
    if isinstance(content, Picture):
        return from_picture(content, file.name, port, pixels)
    if isinstance(content, dict):
        content = next(iter(content.values())) if len(content) == 1 else _member(file, port.name)
    return scale_array(content, port, pixels) if scale else content
