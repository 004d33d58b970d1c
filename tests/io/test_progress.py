import io
import sys

from pcmm_torch._io import terminal as _progress
from pcmm_torch._io.terminal import ProgressBar


class Terminal(io.StringIO):
    def isatty(self):
        return True


def output_of_a_bar(monkeypatch, stream, delay):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_progress, "DELAY_SECONDS", delay)
    with ProgressBar("Work\x1b[2J", 4, unit="images") as bar:
        bar.note("first")
        bar.advance()
        bar(3, 4)
    return stream.getvalue()


def test_slow_work_shows_on_a_terminal_as_inert_text(monkeypatch):
    shown = output_of_a_bar(monkeypatch, Terminal(), delay=0)
    assert "Work\\x1b[2J" in shown
    assert "/4 images" in shown


def test_quick_work_shows_nothing(monkeypatch):
    assert output_of_a_bar(monkeypatch, Terminal(), delay=3600) == ""


def test_nothing_is_written_to_a_file_or_pipe(monkeypatch):
    assert output_of_a_bar(monkeypatch, io.StringIO(), delay=0) == ""
