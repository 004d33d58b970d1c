"""A bundle's folder: reading its files, and writing a new one whole or not at all.

The server half has each layer's integer weights with their compiled plan, in one file.
"""

import contextlib
import ctypes
import errno
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._errors import FormatError
from .._io.container import Container, write_container
from .._io.files import StrPath, draft_beside, narrow_mode
from .._io.limits import power_of_two, read_file
from .._io.terminal import ProgressBar, escape
from .._plan.kernel import Kernel
from .._plan.matrix import Matrix, restore_plan, store_plan
from .manifest import CLIENT_NAMES, MANIFEST_NAME, SERVER_NAME, Half, Manifest

CLIENT_VERSION = 3
"""Of the client half, in both of its forms."""

_FILE_NAMES = {MANIFEST_NAME, SERVER_NAME, *CLIENT_NAMES.values()}
_SIGNATURES = {MANIFEST_NAME: b'"pcmm.bundle"', SERVER_NAME: b'"pcmm.server"'}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def quoted(path: StrPath) -> str:
    return repr(os.fspath(path))


def is_bundle(folder: StrPath) -> bool:
    """Whether the manifest or the server half begins as ours do. The rest may be damaged."""
    for name, signature in _SIGNATURES.items():
        if (path := Path(folder, name)).is_file():
            with path.open("rb") as file:
                if signature in file.read(4096):
                    return True
    return False


def read_manifest(folder: StrPath) -> Manifest:
    path = Path(folder, MANIFEST_NAME)
    if not Path(folder).exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(folder))
    if not path.is_file():
        raise FormatError(
            f"{quoted(folder)} is not a bundle, which is a folder with a {MANIFEST_NAME}. Make one "
            "with `pcmm export` or pcmm_torch.export."
        )
    return Manifest.parse(read_file(path, "max_header_bytes"), origin=quoted(path))


def read_half(folder: StrPath, half: Half) -> bytes:
    """The bytes of the file, checked against the manifest."""
    path = Path(folder, half.name)
    if not path.is_file():
        remedy = ", or pass evaluator= to use a server half that is elsewhere"
        raise FormatError(
            f"the bundle {quoted(folder)} has no {half.name}. Copy it there"
            f"{remedy if half.name == SERVER_NAME else ''}."
        )
    if half.name == SERVER_NAME and not os.access(path, os.R_OK):
        raise PermissionError(
            f"{quoted(path)} is a server half, which only its owner can read. Run as that user (in "
            "Docker, with --user), or give the bundle to this one with chown -R."
        )
    data = read_file(path)
    half.verify(data, quoted(path))
    return data


def describe_half(path: Path) -> Half:
    with path.open("rb") as file:
        half = Half(path.name, path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())
        if path.name != CLIENT_NAMES["pytorch"]:
            return half
        file.seek(0)
        header = file.read(8)  # the length of the rest
        header += file.read(int.from_bytes(header, "little"))
    return half._replace(header=Half(path.name, len(header), hashlib.sha256(header).hexdigest()))


def check_destination(folder: StrPath, overwrite: bool) -> Path:
    """Where a new bundle goes, if nothing but an old bundle would be lost by it."""
    if not isinstance(overwrite, bool):
        raise TypeError(f"overwrite must be True or False, not {overwrite!r}.")
    target = Path(os.path.realpath(folder))
    if not target.exists():
        if not target.parent.is_dir():
            raise FileNotFoundError(f"{quoted(folder)} is in a folder that does not exist.")
        return target
    if target.samefile(os.curdir):
        raise FileExistsError(
            f"{quoted(folder)} is the working directory, which a bundle would replace. Give the "
            "bundle a name of its own, such as net.pcmm."
        )
    names = {path.name for path in target.iterdir()} if target.is_dir() else None
    if names is None or (names and not is_bundle(target)):
        raise FileExistsError(
            f"{quoted(folder)} exists and is not a bundle, so it is never overwritten. Choose "
            "another path."
        )
    if names and not overwrite:
        raise FileExistsError(
            f"the bundle {quoted(folder)} exists. To replace it, pass overwrite=True (--force on "
            "the command line)."
        )
    if foreign := sorted(n for n in names if n not in _FILE_NAMES or (target / n).is_dir()):
        raise FileExistsError(
            f"{quoted(folder)} holds {foreign[0]!r}, which is no part of a bundle and would be "
            "lost. Move it out, or choose another path."
        )
    return target


@contextlib.contextmanager
def drafting(folder: StrPath, overwrite: bool) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `folder` if the block succeeds."""
    target = check_destination(folder, overwrite)
    with draft_beside(target, folder) as draft:
        draft.mkdir()
        yield draft
        check_destination(folder, overwrite)  # once more, as writing may have taken a while
        if target.exists():
            for file in draft.iterdir():
                narrow_mode(file, target / file.name)
            shutil.copymode(target, draft)
            _exchange(draft, target)
        else:
            draft.rename(target)


def _exchange(draft: Path, target: Path) -> None:
    """Swap two folders: in one step where the system can, so that a kill leaves one in place."""
    if _exchange_at_once(draft, target):
        return
    aside = draft.with_suffix(".old")
    try:
        target.rename(aside)
        draft.rename(target)
    finally:
        if aside.exists():
            aside.rename(draft if target.exists() else target)


def _exchange_at_once(a: Path, b: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and not rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE))


FORMAT = "pcmm.server"
VERSION = 1


def write_plans(path: Path, plans: Sequence[Matrix]) -> None:
    fields: dict[str, str] = {}
    arrays: dict[str, Any] = {}
    for index, plan in enumerate(plans):
        its_fields, its_arrays = store_plan(plan, f"{index}.")
        fields |= its_fields
        arrays |= its_arrays
    write_container(path, FORMAT, VERSION, fields, arrays, private=True)


def read_kernels(folder: StrPath, manifest: Manifest, *, plans: bool = True) -> dict[str, Kernel]:
    """Each layer's kernel. Without `plans` only the weights are read, as a simulation needs."""
    origin = quoted(Path(folder, manifest.server.name))
    container = Container(read_half(folder, manifest.server), origin)
    container.expect(FORMAT, VERSION)
    matrices: dict[int, Matrix] = {}
    kernels = {}
    with ProgressBar("Loading", len(manifest.layers), unit="layers") as bar:
        for name, layer in manifest.layers.items():
            prefix, subject = f"{layer.plan}.", f"layer '{escape(name, limit=200)}'"
            if layer.plan not in matrices:
                matrices[layer.plan] = restore_plan(container, prefix, compiled=plans)
            try:
                kernels[name] = Kernel.from_matrix(layer.geometry, matrices[layer.plan])
            except ValueError as error:
                raise container.error(prefix, f"is not the plan of {subject}: {error}") from None
            if power_of_two(kernels[name].gain * layer.input_bound) != layer.output_bound:
                raise container.error(prefix, f"does not give the manifest's bound for {subject}")
            bar.advance()
    return kernels
