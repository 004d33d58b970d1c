"""A result that cannot be written, or a command that is stopped, loses and leaves nothing."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import pcmm_torch as pcmm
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


@pytest.fixture
def decrypt(sh):
    sh("keygen -o k.pem")
    pcmm.PublicKey.load("k.pub.pem").encrypt([[7, -1], [0, 2]], max_abs=9).save("x.enc")
    return "decrypt x.enc --key k.pem -o"


@pytest.mark.parametrize("name", ["o.csv", "o.txt", "o", "o.npy", "o.npz", "o.json"])
def test_a_result_is_for_its_owner_alone_and_replaces_an_earlier_one(sh, decrypt, name):
    sh(f"{decrypt} {name}")
    assert Path(name).stat().st_mode & 0o777 == 0o600
    Path(name).chmod(0o444)
    sh(f"{decrypt} {name}")
    assert Path(name).stat().st_mode & 0o777 == 0o400


def test_outputs_that_are_written_together_are_for_their_owner_alone(sh):
    Path("out.1.npy").touch(0o444)
    write_results(Path("out.npy"), ARRAYS, vector_is_row=False)
    modes = [path.stat().st_mode & 0o777 for path in sorted(Path().iterdir())]
    assert modes == [0o400, 0o600, 0o600]


OTHER_KINDS = {
    "accounts.xlsx": lambda path: openpyxl.Workbook().save(path),
    "workbook.csv": lambda path: openpyxl.Workbook().save(path),
    "workbook.npz": lambda path: openpyxl.Workbook().save(path),
    "table.parquet": lambda path: pd.DataFrame({"a": [1]}).to_parquet(path),
    "frame.pkl": lambda path: pd.DataFrame({"a": [1]}).to_pickle(path),
    "w.plan": lambda path: pcmm.Plan.compile([[1]]).save(path),
    "train.py": lambda path: path.write_text('"""Trains."""\nimport torch\n'),
    "notes.txt": lambda path: path.write_text("1, the first thing to do\n"),
    "token": lambda path: path.write_text("c2VjcmV0"),
}


@pytest.mark.parametrize("name", OTHER_KINDS)
def test_a_file_of_another_kind_is_not_replaced(sh, name):
    OTHER_KINDS[name](Path(name))
    Path("x.csv").write_text("1\n")
    for line in ("decrypt x.enc --key k", "encrypt x.csv --key k --max-abs 1", "apply x.csv x.enc"):
        assert "would be lost" in sh.fails(f"{line} -o {name}")


def test_results_and_ciphertexts_do_not_replace_each_other(sh, decrypt):
    Path("y.enc").write_bytes(Path("x.enc").read_bytes())
    assert "is a ciphertext, not CSV text" in sh.fails(f"{decrypt} y.enc")
    Path("o.csv").write_text("name,age\n", "utf-16")
    assert "is CSV text, not a ciphertext" in sh.fails("apply w.csv x.enc -o o.csv")


def test_csv_is_not_written_under_a_workbooks_name(sh):
    assert "ends in .csv" in sh.fails("decrypt x.enc --key k.pem -o new.xlsx")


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
