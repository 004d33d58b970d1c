"""Runs `pcmm` in this process, in an empty folder."""

import json
import shlex
from pathlib import Path

import pytest

from pcmm_torch.cli import main


class Shell:
    def __init__(self, capsys):
        self._capsys = capsys
        self.notes = ""

    def _run(self, line):
        try:
            status = main(shlex.split(line))
        except SystemExit as exit:
            status = exit.code
        return status, *self._capsys.readouterr()

    def __call__(self, line):
        """What a command that succeeds prints. Its standard error goes to `notes`."""
        status, out, self.notes = self._run(line)
        assert status == 0, self.notes
        return out

    def json(self, line):
        return json.loads(self(f"{line} --json"))

    def fails(self, line):
        """The one line of a command that fails, having printed nothing and changed no file."""

        def files():
            return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

        before = files()
        status, out, err = self._run(line)
        assert (bool(status), out, err.count("\n")) == (True, "", 1), err
        assert "PCMM_TRACEBACK" not in err
        assert files() == before
        return err


@pytest.fixture
def sh(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PCMM_TOKEN", raising=False)
    return Shell(capsys)
