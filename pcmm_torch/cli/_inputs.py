"""Decides which of the files for `pcmm infer` or `--check` goes to which of a model's inputs."""

import argparse
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from .._data.arrays import Picture, is_image
from .._data.names import listed
from .._data.sources import Content, DataFile, read_data
from .._io.limits import read_file
from .._onnx.export.metadata import Stated, make_metadata
from .._onnx.export.reading import read_source
from .._onnx.run.client_half import Metadata
from .._onnx.run.ports import Column, Port, columns_of
from ._feeds import (
    Batch,
    ColumnOrder,
    PixelOptions,
    TableModel,
    calls_for,
    cast,
    from_picture,
    has_all_columns,
    in_batches,
    scale_array,
    spread,
    wanted_for,
)
from ._options import csv_options, metadata_keywords, stated_pixels

_HELD_BYTES = 2**23  # of prepared images; the rest are read again when their turn comes


class InputFile(NamedTuple):
    path: Path
    port: str | None  # the input that the user named for it

    @property
    def name(self) -> str:
        return repr(str(self.path))


def input_files(arguments: Sequence[str]) -> list[InputFile]:
    """Each is `FILE`, `NAME=FILE` or a folder of images. A path that exists is never split."""
    files = []
    for text in arguments:
        name, equals, rest = text.partition("=")
        port, path = (
            (name, Path(rest)) if equals and not Path(text).exists() else (None, Path(text))
        )
        path.stat()
        paths = [path]
        if path.is_dir():
            shown = (p for p in path.iterdir() if not p.name.startswith("."))
            paths = sorted(
                p for p in shown if is_image(b"", p.suffix) or p.suffix.lower() == ".heic"
            )
            if not paths:
                raise ValueError(f"{str(path)!r} is a folder with no images. Give the files.")
        files += [InputFile(path, port) for path in paths]
    return files


class _Part(NamedTuple):
    """What one file gives, or the files that go to a model's inputs together."""

    file: InputFile
    calls: list[Batch] | None  # None for an image that is not held
    samples: list[int | None]  # of each call
    kept: list[str]  # the cells of each column, joined by NUL, which spares a string for each


class Inputs:
    """The calls that run a model on files, in their order. All the files are checked at once."""

    def __init__(
        self, files: Sequence[InputFile], model: TableModel, options: argparse.Namespace
    ) -> None:
        self._model, self._csv, stated = model, csv_options(options), stated_pixels(options)
        self._stated = PixelOptions(**stated)
        self._pixels = PixelOptions(**{**model.metadata.pixels, **stated})
        self._order = ColumnOrder()
        self._parts: list[_Part] = []
        self.notes: list[str] = []
        names, held = [port.name for port in model.inputs], 0
        for file in files:
            if file.port is not None and file.port not in names:
                raise ValueError(f"the model has no input {file.port!r}; it has {listed(names)}")
        one_each = 1 < len(names) == len(files)
        self._wanted = wanted_for(model, self._csv, getattr(options, "keep", ()), one_each)
        for file in files:
            content = self._read(file)
            if len(names) > 1 and not self._is_whole(file, content, one_each):
                self._parts = [self._together(files, {file: content})]
                break
            part = self._alone(file, content, self.notes)
            if isinstance(content, Picture) and file.path.is_file():
                held += sum(call.inputs[0].nbytes for call in part.calls or ())
                part = part if held < _HELD_BYTES else part._replace(calls=None)
            self._parts.append(part)
            del content  # or two photographs would be in memory at once
        self.several_files = len(self._parts) > 1
        self.samples = [samples for part in self._parts for samples in part.samples]

    def __iter__(self) -> Iterator[Batch]:
        for file, calls, *_ in self._parts:
            yield from calls or self._alone(file, self._read(file), []).calls or ()

    def kept(self) -> list[list[str]]:
        """The cells of each column that `--keep` names."""
        columns = zip(*(part.kept for part in self._parts), strict=True)
        return [[cell for cells in column for cell in cells.split("\0")] for column in columns]

    def paths(self) -> list[str]:
        """The file of each sample."""
        return [str(p.file.path) for p in self._parts for n in p.samples for _ in range(n or 1)]

    def _read(self, file: InputFile) -> Content:
        content = read_data(read_file(file.path), file.path, self._csv, self._wanted)
        self.notes += content.notes if isinstance(content, DataFile) else ()
        return content

    def _is_whole(self, file: InputFile, content: Content, one_each: bool) -> bool:
        """Whether the file holds all the model's inputs."""
        if file.port is not None or isinstance(content, Picture):
            return False
        if isinstance(content, dict):
            return not one_each or all(port.name in content for port in self._model.inputs)
        return has_all_columns(content, self._wanted, self._csv)

    def _alone(self, file: InputFile, content: Content, notes: list[str]) -> _Part:
        ports = self._model.inputs
        if isinstance(content, DataFile) and has_all_columns(content, self._wanted, self._csv):
            sources: Sequence[Content] = spread(content, ports, self._model.columns, notes)
        elif isinstance(content, dict) and len(ports) > 1:
            sources = [_member(file, content, port.name) for port in ports]
        elif isinstance(content, DataFile) and not self._csv.columns:
            sources = [self._order.apply(content, notes)]
        else:
            sources = [content]
        return self._part([file] * len(ports), sources, content, notes)

    def _together(self, files: Sequence[InputFile], read: dict[InputFile, Content]) -> _Part:
        ports = self._model.inputs
        named = {file.port: file for file in files if file.port is not None}
        others = [file for file in files if file.port is None]
        if len(files) != len(ports) or len(named) + len(others) != len(files):
            raise ValueError(
                f"the model has {len(ports)} inputs: {listed(port.name for port in ports)}. Give "
                "one file for each, in that order or as NAME=FILE, or an .npz with arrays of those "
                f"names{', or a table with those columns' * bool(self._wanted.names)}."
            )
        files = [named.get(port.name) or others.pop(0) for port in ports]
        contents = [read[file] if file in read else self._read(file) for file in files]
        return self._part(files, contents, contents[0], self.notes)

    def _part(
        self, files: list[InputFile], contents: Sequence[Content], first: Content, notes: list[str]
    ) -> _Part:
        """There is a file and its content for each input. `first` has the kept columns."""
        ports, sources = self._model.inputs, []
        if self._stated.scales and len(ports) > 1 and Picture not in map(type, contents):
            raise ValueError(
                "--divide-by, --mean and --std scale only the images of a model with several "
                "inputs, and none was given. Scale the arrays before you save them."
            )
        for file, content, port in zip(files, contents, ports, strict=True):
            if isinstance(content, dict):
                key = next(iter(content)) if len(content) == 1 else port.name
                content = _member(file, content, key)
            if isinstance(content, Picture):
                content = from_picture(content, file.name, port, self._pixels, notes)
            elif len(ports) == 1:
                content = scale_array(content, port, self._stated, self._pixels, notes)
            gaps = [c.gap != c.gap for c in self._model.columns if c.port.name == port.name]
            sources.append(cast(content, port, gaps))
        calls = calls_for(sources, ports)
        calls = in_batches(calls, ports) if self._model.metadata.by_row else calls
        table = first.table if isinstance(first, DataFile) else None
        kept = table.texts[len(table.texts) - len(self._wanted.keep) :] if table else []
        return _Part(files[0], calls, [call.samples for call in calls], [*map("\0".join, kept)])


def _member(file: InputFile, arrays: dict[str, DataFile], name: str) -> DataFile:
    if name not in arrays:
        raise ValueError(
            f"{file.name} has no array for the input {name[:80]!r}; it has {listed(arrays)}"
        )
    return arrays[name]


@dataclasses.dataclass
class _Unexported:
    inputs: tuple[Port, ...]
    columns: list[Column]
    metadata: Metadata


def read_samples(arguments: Sequence[str], options: argparse.Namespace) -> Inputs:
    """`options` are those of `pcmm export`, with the options for metadata and for tables."""
    files, source = input_files(arguments), read_source(options.model)
    metadata = make_metadata(source, Stated(**metadata_keywords(options)))
    outline = ModelProto()
    outline.graph.node.extend(source.nodes)
    outline.graph.output.extend(source.outputs)
    outline.graph.initializer.extend(t for t in source.initializers.values() if len(t.dims) < 2)
    ports = tuple(map(Port.of, source.inputs))
    model = _Unexported(ports, columns_of(outline, ports, metadata.features), metadata)
    # At export the options for pixels are recorded, so they apply to images alone.
    unstated = argparse.Namespace(**vars(options) | dict.fromkeys(metadata.pixels))
    return Inputs(files, model, unstated)
