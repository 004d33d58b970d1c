"""Loads the tensors that a model keeps in files beside it, and no other file of this machine."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from onnx import ModelProto, TensorProto, external_data_helper

from ..._errors import FormatError
from ..._io.limits import check_limit
from ..graphs import named
from ..runtime import external_tensors, reason

_MOST_LINKS = 40  # as Linux has it
_WIDEST_ELEMENT = 16


def load_external(model: ModelProto, path: Path | None) -> None:
    """`path` is that of the model's own file, if it has one."""
    total = 0
    for tensor in external_tensors(model):
        if external_data_helper.uses_external_data(tensor):
            entries = {entry.key: entry.value for entry in tensor.external_data}
            location = entries.get("location", "")
            subject = f"the tensor {named(tensor.name)} has its data in {named(location)}"
            file = _find(path, location, subject)
            try:
                offset, size = int(entries.get("offset", 0)), file.stat().st_size
                length = int(entries.get("length", 0)) or size - offset
                if not 0 <= offset <= offset + length <= size:
                    raise ValueError(f"it has {size} bytes, not {length} from byte {offset} on")
                total += (length := min(length, math.prod(tensor.dims) * _WIDEST_ELEMENT))
            except (OSError, ValueError) as error:
                raise FormatError(f"{subject}, which cannot be read: {reason(error)}") from None
            check_limit("max_file_bytes", total, f"the model has at least {total} bytes of weights")
            with file.open("rb") as stream:
                stream.seek(offset)
                tensor.raw_data = stream.read(max(length, 0))
            tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]


def _stations(path: Path) -> Iterator[Path]:
    """The path and each one that its links lead on to, with their folders resolved."""
    for _ in range(_MOST_LINKS):
        yield (path := Path(os.path.realpath(path.parent), path.name))
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()


def _find(model: Path | None, location: str, subject: str) -> Path:
    """The data lies in the model's folder, or where the model's own links lead.

    In Hugging Face's cache both files are links into a folder of blobs, and a blob may be a link
    in its turn. A model's author can ship a link, but cannot put the model itself beside a file
    of the user's.
    """
    if model is None:
        raise FormatError(f"{subject}, which is not loaded. Give the path of the .onnx file.")
    try:
        own, *linked = (station.parent for station in _stations(model))
        folder = next((f for f in (own, *linked) if os.path.lexists(f / location)), own)
        first, *onward = _stations(folder / location)
        real = Path(os.path.realpath(first))
        inside = first.is_relative_to(folder) and (
            real.is_relative_to(folder)
            or real.parent in linked
            or (any(s.parent in linked for s in onward) and _is_shared_blob(real, linked))
        )
        if inside and real.is_file():
            return real
    except (OSError, TypeError, ValueError):
        raise FormatError(f"{subject}, which is not a usable path.") from None
    if not inside:
        raise FormatError(f"{subject}, outside the model's folder. Keep it beside the .onnx file.")
    raise FormatError(f"{subject}, which is missing. Copy it beside the .onnx file.")


def _is_shared_blob(file: Path, linked: list[Path]) -> bool:
    """Whether the file is in the store that all the repositories of the model's cache share."""
    store = file.parent.parent
    marked = (store / ".huggingface-shared-blobs").is_file()
    return marked and any(folder.parent.parent == store.parent for folder in linked)
