"""How much memory this process has held, at most."""

import re
import resource
import sys
from pathlib import Path

_MARK = Path("/proc/self/clear_refs")
CAN_RESTART_PEAK = _MARK.exists()


def peak_bytes() -> int:
    """Since the process began."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


class Rise:
    """The peak from now on, above what is held now. Needs `CAN_RESTART_PEAK`, which Linux has."""

    def __init__(self) -> None:
        _MARK.write_text("5")  # starts the high-water mark afresh
        self._before = _status_bytes("VmRSS")

    def peak_bytes(self) -> int:
        return _status_bytes("VmHWM") - self._before


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])
