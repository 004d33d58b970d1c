"""The bundles that a server has, how they are read again, and the engine that runs each."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from .._bundle.evaluator import Evaluator
from .._bundle.folder import is_bundle, quoted, read_half, read_manifest
from .._bundle.manifest import MANIFEST_NAME, LayerFacts, Manifest
from .._io.terminal import escape
from .._plan.scheme import PAILLIER
from .._tensor.tensor import EncryptedTensor
from .monitoring import logger

Heed = Callable[..., None]
"""Called now and then during the work, and raises once nobody waits for the result."""


class Engine(Protocol):
    """Any number of threads may call one. `work` is the request's, as the limits count it."""

    def __call__(self, name: str, request: bytes, work: int, heed: Heed) -> bytes: ...


class LocalEngine:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator

    def __call__(self, name: str, request: bytes, work: int, heed: Heed) -> bytes:
        return self.answer(name, request, heed=heed)

    def answer(
        self, name: str, request: bytes, rows: range | None = None, *, heed: Heed | None = None
    ) -> bytes:
        """Multiply by all the weights' rows or some. An ordinary reply is re-randomised."""
        x = EncryptedTensor.from_bytes(request)  # which may be a `CompactTensor`
        if rows is None:
            y = self._evaluator(name, x, progress=heed)
        else:
            y = self._evaluator._block(name, rows, x)
        if isinstance(y, EncryptedTensor):
            # The manifest's gain and not the weights' own, which a search over bounds would find.
            gain = self._evaluator._manifest.layers[name].gain
            y = y._with(y._cipher, bound=gain * x.bound)
        return y.to_bytes()


_SUFFIX = ".pcmm"


class BundleFolder(NamedTuple):
    """A bundle, or a folder of bundles. With no `name`, a bundle is named after its folder."""

    path: Path
    name: str | None = None


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """A bundle held whole in memory, so that one replaced on disk cannot mix with it."""

    manifest: Manifest
    manifest_bytes: bytes
    client_half: bytes
    layers: Mapping[str, LayerFacts]  # by their index, as a route spells it
    engine: Engine


class Models:
    """A request takes its model from `by_name` once, and keeps it through any reload."""

    def __init__(
        self,
        sources: Sequence[BundleFolder],
        engine: Callable[[Evaluator], Engine],
        *,
        paillier: bool,
    ) -> None:
        if not sources:
            raise ValueError("a server needs at least one bundle")
        self._engine, self._paillier = engine, paillier
        self._shelves = [path for path, name in sources if name is None and _is_shelf(path)]
        self._named = [
            (_name_of(path) if name is None else _checked_name(name), path)
            for path, name in sources
            if name is not None or path not in self._shelves
        ]
        self.by_name: Mapping[str, ServedModel] = {}
        for name, folder in self._folders().items():
            self.by_name = {**self.by_name, name: self._load(folder)}
        self.sole = self._named[0][0] if len(self._named) == len(sources) == 1 else None
        """The name of the model that also answers at the routes without /models/NAME."""

    def reload(self) -> bool:
        """Take up what has changed on disk. A bundle that fails leaves its last version serving."""
        folders, complete = self._folders(), True
        for name in self.by_name.keys() - folders:
            logger.info("The model '%s' is gone, and is no longer served.", name)
        self.by_name = {name: model for name, model in self.by_name.items() if name in folders}
        for name, folder in folders.items():
            old = self.by_name.get(name)
            try:
                model = self._load(folder)
            except Exception as error:  # whatever it is, the server must go on
                outcome = "stays as it was" if old else "is not served"
                logger.error("The model '%s' %s: %s", name, outcome, str(error) or repr(error))
                complete = False
                continue
            if model is not old:
                self.by_name = {**self.by_name, name: model}
                logger.info("The model '%s' now has the digest %s.", name, model.manifest.digest)
        return complete

    def _folders(self) -> dict[str, Path]:
        shelved = [(_name_of(path), path) for shelf in self._shelves for path in _on_shelf(shelf)]
        folders: dict[str, Path] = {}
        for name, path in [*self._named, *shelved]:
            if name in folders:
                raise ValueError(
                    f"{quoted(folders[name])} and {quoted(path)} would both be served as "
                    f"'{name}'. Give one another name, as NAME=FOLDER."
                )
            folders[name] = path
        return folders

    def _load(self, folder: Path) -> ServedModel:
        digest = read_manifest(folder).digest
        for model in self.by_name.values():
            if model.manifest.has_digest(digest):
                return model
        evaluator = Evaluator(folder)
        manifest = evaluator._manifest
        if self._paillier:
            manifest.check_scheme(PAILLIER)
        layers = {str(index): layer for index, layer in enumerate(manifest.layers.values())}
        client_half = read_half(folder, manifest.client)
        return ServedModel(
            manifest, manifest.to_bytes(), client_half, layers, self._engine(evaluator)
        )


def _is_shelf(path: Path) -> bool:
    return path.is_dir() and not (path / MANIFEST_NAME).exists() and bool(_on_shelf(path))


def _on_shelf(shelf: Path) -> list[Path]:
    """A hidden folder may be a bundle that is still being exported."""
    folders = (path for path in shelf.iterdir() if not path.name.startswith("."))
    readable = (path for path in folders if path.is_dir() and os.access(path, os.X_OK))
    return sorted(path for path in readable if path.suffix == _SUFFIX or is_bundle(path))


def _name_of(folder: Path) -> str:
    """A link keeps its own name, so that it can be pointed at a new bundle."""
    return escape(Path(os.path.normpath(folder.absolute())).name.removesuffix(_SUFFIX))


def _checked_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a model's name is a str, not {name!r}")
    if not name.strip(".") or "/" in name or not name.isprintable():
        raise ValueError(
            f"{name!r} cannot be a model's name in an address. Use a word such as 'mlp'."
        )
    return name
