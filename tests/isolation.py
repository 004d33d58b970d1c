"""Running part of a test in an interpreter of its own, where it may cap memory, fork or die."""

import contextlib
import resource
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


def command(function, *arguments):
    """The command that calls a module's function with these strings. Run it in `ROOT`."""
    code = f"import sys, {function.__module__} as m; m.{function.__name__}(*sys.argv[1:])"
    return [sys.executable, "-c", code, *map(str, arguments)]


def isolated(function, *arguments):
    """Call `function` in a new interpreter, which must succeed, and return what it printed."""
    done = subprocess.run(command(function, *arguments), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@contextlib.contextmanager
def memory_cap(spare):
    """Let this process's address space grow by only `spare` bytes."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
