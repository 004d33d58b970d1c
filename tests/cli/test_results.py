"""A result that cannot be written, or a command that is stopped, loses and leaves nothing."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pcmm_torch.cli._results import write_results

ARRAYS = {"a": np.zeros(1), "b": np.ones(1), "c": np.ones(2)}


@pytest.mark.parametrize("block", [lambda path: path.symlink_to("unplugged/x"), os.mkfifo])
def test_an_output_that_cannot_be_written_leaves_the_others_as_they_were(sh, block):
    np.save("out.npy", [42])
    block(Path("out.2.npy"))
    with pytest.raises(OSError, match=r"out\.2\.npy"):
        write_results(Path("out.npy"), ARRAYS, vector_is_row=False)
    assert np.load("out.npy").tolist() == [42]
    assert sorted(path.name for path in Path().iterdir()) == ["out.2.npy", "out.npy"]


def test_outputs_that_were_replaced_before_an_interruption_are_put_back(sh, monkeypatch):
    def interrupt(_):
        if Path("out.1.npy").exists():
            raise KeyboardInterrupt

    np.save("out.npy", [42])
    monkeypatch.setattr("pcmm_torch.cli._results.sync_folder", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_results(Path("out.npy"), ARRAYS, vector_is_row=False)
    assert np.load("out.npy").tolist() == [42]
    assert [path.name for path in Path().iterdir()] == ["out.npy"]


COMMAND = """
import signal, sys, tempfile, warnings
from pcmm_torch.cli import main
from pcmm_torch.cli.commands import inspect

def run(options):
    with tempfile.TemporaryDirectory(dir=folder):
        warnings.warn("two\\nlines")
        signal.raise_signal(number)

folder, number, inspect.run = sys.argv[1], int(sys.argv[2]), run
signal.signal(number, signal.SIG_DFL)
sys.exit(main(["inspect", "x"]))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_removes_temporary_folders_and_a_warning_is_one_line(tmp_path, number):
    command = [sys.executable, "-c", COMMAND, tmp_path, str(int(number))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (128 + number, "pcmm: warning: two lines\n")
    assert not any(tmp_path.iterdir())
