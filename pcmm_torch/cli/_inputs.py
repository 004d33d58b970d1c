"""Decides which of the files for `pcmm infer` or `--check` goes to which of a model's inputs."""

import argparse
import contextlib
import io
import itertools
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto

from .._data.arrays import Picture, is_image
from .._data.layout import read_lines
from .._data.names import candidates, folded, listed
from .._data.sources import STDIN, Content, header_names, name_of, read_data, read_input
from .._data.table import DataFile, Table
from .._io.limits import check_limit, read_rest
from .._onnx.run.client_half import Metadata
from .._onnx.run.ports import Column, Port, columns_of, named_columns, table_inputs, width_of
from ._feeds import Batch, PixelOptions, calls_for, from_picture, in_batches, scale_array
from ._options import csv_options, metadata_keywords, stated_pixels

_CHUNK_BYTES = 2**20
_HELD_BYTES = 2**23  # of prepared images; the rest are read again when their turn comes


class Signature(NamedTuple):
    """What a model takes."""

    inputs: tuple[Port, ...]
    columns: list[Column]
    metadata: Metadata

    def names(self) -> list[str]:
        """Those of the columns that it uses, if it has any."""
        return [column.name for column in self.columns if column.used and column.name]

    def takes_rows(self) -> bool:
        """Whether each row of a table is a sample whose result depends on no other."""
        fixed = all(port.shape and isinstance(port.shape[0], int) for port in self.inputs)
        return all(map(width_of, self.inputs)) and (self.metadata.by_row or fixed)


class InputFile(NamedTuple):
    path: Path
    port: str | None  # the input that the user named for it

    @property
    def name(self) -> str:
        return name_of(self.path)


def input_files(arguments: Sequence[str]) -> list[InputFile]:
    """Each is `FILE`, `NAME=FILE`, `-` or a folder of images. A path that exists is never split."""
    files = []
    for text in arguments:
        name, equals, rest = text.partition("=")
        is_named = equals and not Path(text).exists()
        paths = [path := Path(rest if is_named else text)]
        if path != STDIN and stat.S_ISDIR(path.stat().st_mode):
            shown = (p for p in path.iterdir() if not p.name.startswith("."))
            paths = sorted(
                p for p in shown if is_image(b"", p.suffix) or p.suffix.lower() == ".heic"
            )
            if not paths:
                raise ValueError(f"{str(path)!r} is a folder with no images. Give the files.")
        files += [InputFile(path, name if is_named else None) for path in paths]
    if arguments.count("-") > 1:
        raise ValueError("standard input can be read only once. Give files for the other inputs.")
    return files


class _Part(NamedTuple):
    """What one file gives, or the files that go to a model's inputs together."""

    file: InputFile
    calls: list[Batch] | None  # None for an image that is not held
    samples: list[int | None]  # of each call
    kept: list[list[str]]  # the cells of each column that `--keep` names


class Inputs:
    """The calls that run a model on files, in their order. All the files are checked at once.

    `read` has the content of any that are read already.
    """

    def __init__(
        self,
        files: Sequence[InputFile],
        model: Signature,
        options: argparse.Namespace,
        read: Mapping[InputFile, Content] | None = None,
    ) -> None:
        self._model, self._csv, stated = model, csv_options(options), stated_pixels(options)
        self._stated = PixelOptions(**stated)
        self._pixels = PixelOptions(**{**model.metadata.pixels, **stated})
        self._leader: tuple[str, list[str]] | None = None  # the first file with a header
        self._parts: list[_Part] = []
        self.notes: list[str] = []
        names, held = [port.name for port in model.inputs], 0
        for file in files:
            if file.port is not None and file.port not in names:
                raise ValueError(f"the model has no input {file.port!r}; it has {listed(names)}")
        for file in files:
            content = read[file] if read else self._read(file)
            if len(names) > 1 and not self._is_whole(file, content, len(files) == len(names)):
                self._parts = [self._together(files, {file: content})]
                break
            part = self._alone(file, content)
            if isinstance(content, Picture) and file.path.is_file():
                held += sum(call.inputs[0].nbytes for call in part.calls or ())
                part = part if held < _HELD_BYTES else part._replace(calls=None)
            self._parts.append(part)
            del content  # or two photographs would be in memory at once
        self.several_files = len(self._parts) > 1
        self.samples = [samples for part in self._parts for samples in part.samples]
        self.count = sum(samples or 1 for samples in self.samples)

    def __iter__(self) -> Iterator[Batch]:
        for file, calls, *_ in self._parts:
            yield from calls or self._alone(file, self._read(file)).calls or ()

    def kept(self) -> list[list[str]]:
        """The cells of each column that `--keep` names."""
        columns = zip(*(part.kept for part in self._parts), strict=True)
        return [list(itertools.chain(*parts)) for parts in columns]

    def paths(self) -> list[str]:
        """The file of each sample."""
        return [str(p.file.path) for p in self._parts for n in p.samples for _ in range(n or 1)]

    def _read(self, file: InputFile) -> Content:
        return read_data(read_input(file.path), file.path, self._csv, self._model.names())

    def _is_whole(self, file: InputFile, content: Content, one_each: bool) -> bool:
        """Whether the file holds all the inputs. There may be `one_each` of them instead."""
        if file.port is not None or isinstance(content, Picture | DataFile):
            return False
        if isinstance(content, dict):
            return not one_each or all(port.name in content for port in self._model.inputs)
        names, stated = self._model.names(), self._csv.columns
        found = len(stated) == len(names) if stated else all(candidates(content.names, names))
        return bool(names) and (found or not one_each)

    def _alone(self, file: InputFile, content: Content) -> _Part:
        ports, sources = self._model.inputs, [content]
        if isinstance(content, Table):
            sources = [*self._spread(content)]
        elif isinstance(content, dict) and len(ports) > 1:
            sources = [_member(file, content, port.name) for port in ports]
        return self._part([file] * len(ports), sources, content)

    def _spread(self, table: Table) -> list[DataFile]:
        """A source for each input, from a table that has them all."""
        (ports, columns, _), stated = self._model, self._csv.columns
        kept, names = table.find(self._csv.keep), self._model.names()
        remedy = "name them in order with --columns"
        chosen = None if stated else named_columns(table, columns, len(kept), remedy)
        chosen = chosen or self._in_order(table, table.by_position(stated, kept))
        if len(chosen) == sum(column.used for column in columns):
            return table_inputs(table, chosen, ports, columns)
        if stated and names:
            raise ValueError(
                f"--columns has {len(stated)} columns, but the model takes {len(names)}: "
                f"{listed(names)}. Give one for each, in that order."
            )
        return [table.array(chosen)]

    def _in_order(self, table: Table, chosen: list[int]) -> list[int]:
        """For a model with no names, the first file that has a header sets the columns' order."""
        if self._csv.columns or len(chosen) < 2 or not table.names:
            return chosen
        names = [folded(table.names[column]) for column in chosen]
        leader, wanted = self._leader = self._leader or (table.name, names)
        if names == wanted or len(names) != len(wanted):
            return chosen
        places = dict(zip(names, chosen, strict=True))
        if sorted(places) != sorted(wanted):
            raise ValueError(
                f"{table.name} has the columns {listed(names)}, but {leader} has {listed(wanted)}. "
                "Give both the same names, or choose by number with --columns."
            )
        table.notes.append(f"put the columns of {table.name} in the order that {leader} has")
        return [places[name] for name in wanted]

    def _together(self, files: Sequence[InputFile], read: dict[InputFile, Content]) -> _Part:
        ports = self._model.inputs
        named = {file.port: file for file in files if file.port is not None}
        others = [file for file in files if file.port is None]
        if len(files) != len(ports) or len(named) + len(others) != len(files):
            table = ", or a table with those columns" if self._model.names() else ""
            raise ValueError(
                f"the model has {len(ports)} inputs: {listed(port.name for port in ports)}. Give "
                "one file for each, in that order or as NAME=FILE, or an .npz with arrays of those "
                f"names{table}."
            )
        files = [named.get(port.name) or others.pop(0) for port in ports]
        contents = [read[file] if file in read else self._read(file) for file in files]
        return self._part(files, contents, contents[0])

    def _part(self, files: list[InputFile], contents: Sequence[Content], first: Content) -> _Part:
        """There is a file and its content for each input. `first` has the kept columns."""
        (ports, columns, metadata), sources = self._model, []
        if self._stated.scales and len(ports) > 1 and Picture not in map(type, contents):
            raise ValueError(
                "--divide-by, --mean and --std scale only the images of a model with several "
                "inputs, and none was given. Scale the arrays before you save them."
            )
        for file, content, port in zip(files, contents, ports, strict=True):
            if isinstance(content, dict):
                key = next(iter(content)) if len(content) == 1 else port.name
                content = _member(file, content, key)
            elif isinstance(content, Table):
                chosen = content.by_position(self._csv.columns, content.find(self._csv.keep))
                content = content.array(chosen, gaps=any(c.gap is not None for c in columns))
            if isinstance(content, Picture):
                content = from_picture(content, file.name, port, self._pixels, self.notes)
            elif len(ports) == 1:
                content = scale_array(content, port, self._stated, self._pixels)
            sources.append(port.cast(content, columns))
        for table in dict.fromkeys(source.table for source in sources if source.table):
            self.notes += table.notes
        calls = calls_for(sources, ports)
        calls = in_batches(calls, ports) if metadata.by_row else calls
        kept = (
            [first.texts(c) for c in first.find(self._csv.keep)] if isinstance(first, Table) else []
        )
        return _Part(files[0], calls, [call.samples for call in calls], kept)


def arriving(file: InputFile, model: Signature, options: argparse.Namespace) -> Iterator[Inputs]:
    """The lines of a pipe, as they come. Anything but plain text is read to its end first."""

    def prepared(content: Content) -> Inputs:
        return Inputs([file], model, options, {file: content})

    csv, names = csv_options(options), model.names()
    with contextlib.ExitStack() as opened:
        pipe: Any = (
            sys.stdin.buffer if file.path == STDIN else opened.enter_context(file.path.open("rb"))
        )
        start = pipe.read1(_CHUNK_BYTES)
        if not start or b"\0" in start or is_image(start, file.path.suffix):
            data = read_rest(pipe, "max_file_bytes", file.name, start)
            yield prepared(read_data(data, file.path, csv, names))
        else:
            chunks = _whole_lines(start, pipe, file.name)
            yield from read_lines(chunks, file.name, csv, header_names(csv, names), prepared)


def _whole_lines(chunk: bytes, pipe: io.BufferedReader, name: str) -> Iterator[bytes]:
    held = bytearray()
    while chunk:
        lines, newline, rest = chunk.rpartition(b"\n")
        if newline:
            yield bytes(held) + lines + newline
            held.clear()
        held += rest
        check_limit("max_file_bytes", len(held), f"{name} has a line of over {len(held)} bytes")
        chunk = pipe.read1(_CHUNK_BYTES)
    if held:
        yield bytes(held)


def _member(file: InputFile, arrays: dict[str, DataFile], name: str) -> DataFile:
    if name not in arrays:
        raise ValueError(
            f"{file.name} has no array for the input {name[:80]!r}; it has {listed(arrays)}"
        )
    return arrays[name]


def read_samples(arguments: Sequence[str], options: argparse.Namespace) -> Inputs:
    """`options` are those of `pcmm export`, with the options for metadata and for tables."""
    from .._onnx.export.metadata import Stated, make_metadata
    from .._onnx.export.reading import read_source

    files, source = input_files(arguments), read_source(options.model)
    metadata = make_metadata(source, Stated(**metadata_keywords(options)))
    outline = ModelProto()
    outline.graph.node.extend(source.nodes)
    outline.graph.output.extend(source.outputs)
    outline.graph.initializer.extend(t for t in source.initializers.values() if len(t.dims) < 2)
    ports = tuple(map(Port.of, source.inputs))
    model = Signature(ports, columns_of(outline, ports, metadata.features), metadata)
    # At export the options for pixels are recorded, so they apply to images alone.
    unstated = argparse.Namespace(**vars(options) | dict.fromkeys(metadata.pixels))
    return Inputs(files, model, unstated)
