"""Files that outlive a process, by the SHA-256 of their content: client halves and layers' images.

None holds a secret of the client's. Each is checked when it is read, so no lock is needed: whatever
a kill, a full disk or another process leaves behind is only a miss.
"""

import contextlib
import hashlib
import os
import re
import secrets
from pathlib import Path

from .._io.files import StrPath
from .._io.limits import limit

Caching = bool | StrPath

_FOLDER = "by-sha256"
_OURS = re.compile(r"[a-z0-9-]+\.[0-9a-f]{64}(\.[0-9a-f]{16})?")  # a file, or its draft
_LEAST_BYTES = 2**16  # that a file counts for, so that the cap also bounds their number


class Cache:
    """The files that were used last, up to the limit `max_cache_bytes`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute() / _FOLDER

    def get(self, kind: str, sha256: str, size: int) -> bytes | None:
        """The `size` bytes that have this hash, if they are here."""
        path = self._folder / f"{kind}.{sha256}"
        try:
            data = path.read_bytes() if path.stat().st_size == size else b""
        except OSError:
            return None
        if hashlib.sha256(data).hexdigest() != sha256:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data

    def put(self, kind: str, sha256: str, data: bytes) -> None:
        """Keep bytes that have been checked against this hash, if the folder can be written."""
        room = limit("max_cache_bytes") - max(len(data), _LEAST_BYTES)
        if room < 0:
            return
        path = self._folder / f"{kind}.{sha256}"
        draft = self._folder / f"{path.name}.{secrets.token_hex(8)}"
        try:
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._shrink_to(room)
            draft.touch(mode=0o600, exist_ok=False)
            draft.write_bytes(data)
            draft.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _shrink_to(self, room: int) -> None:
        files = []
        for entry in os.scandir(self._folder):
            if _OURS.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):  # another process was quicker
                    status = entry.stat()
                    files.append((status.st_mtime_ns, status.st_size, entry.path))
        for _, size, path in sorted(files, reverse=True):
            room -= max(size, _LEAST_BYTES)
            if room < 0:
                Path(path).unlink(missing_ok=True)


def open_cache(cache: Caching) -> Cache | None:
    """The cache that the option `cache=` names. Nothing is made until there is a file to keep."""
    if cache is False:
        return None
    if cache is True:
        return _usual_cache()
    if not isinstance(cache, str | os.PathLike) or not os.fspath(cache):
        raise TypeError(f"cache must be True, False or a folder's path, not {cache!r}.")
    return Cache(Path(cache).expanduser())


def _usual_cache() -> Cache | None:
    if setting := os.environ.get("PCMM_CACHE"):
        return open_cache(setting)
    import platformdirs  # here, as a short run that needs no cache should not pay for it

    folder = platformdirs.user_cache_path("pcmm")
    return Cache(folder) if folder.is_absolute() else None  # a user may have no home
