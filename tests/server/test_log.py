"""The lines on standard error. What they say of requests is tested with the tokens."""

import json
import logging
import os
import threading

import pytest

from pcmm_torch._server import monitoring
from tests.server.parties import PATIENCE, wait_until


@pytest.mark.parametrize("as_json", [False, True])
def test_a_message_is_one_line_whatever_it_holds(capfd, monkeypatch, as_json):
    monkeypatch.setattr(logging.root, "handlers", [])  # pytest cannot pass on such a message
    with monitoring.logging_to_stderr(as_json=as_json):
        monitoring.logger.error("a\nb\x1b[2J\ud800", exc_info=ValueError("c"))
    (line,) = capfd.readouterr().err.splitlines()
    assert (line.isprintable(), "ValueError: c" in line) == (True, True)
    assert (json.loads(line)["level"] if as_json else line.split()[1]) == "error"


def test_lines_that_nobody_reads_are_dropped_and_counted(monkeypatch):
    lines, reading, write = [], threading.Event(), os.write

    def blocked(descriptor, data):
        if descriptor != 2:
            return write(descriptor, data)
        lines.append(data.decode().split(maxsplit=2)[2].strip())
        assert reading.wait(PATIENCE)
        return len(data)

    monkeypatch.setattr(os, "write", blocked)
    monkeypatch.setattr(monitoring, "_HELD_LINES", 2)
    with monitoring.logging_to_stderr(as_json=False):
        for number in range(10):
            monitoring.logger.info("%d", number)
            wait_until(lambda: lines)
        reading.set()
        wait_until(lambda: len(lines) == 3)
        monitoring.logger.info("last")
    assert lines[:3] + lines[4:] == ["0", "1", "2", "last"]
    assert lines[3].startswith("7 lines of this log were dropped")
