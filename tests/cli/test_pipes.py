"""`-` as the input: `pcmm infer` answers a pipe as it comes, with the results of the same file."""

import io
import os
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import pcmm_torch as pcmm
from tests.cli import small_models
from tests.data.swollen import saved, workbook


class Pipe(io.RawIOBase):
    """Gives so many bytes at a time."""

    def __init__(self, data, step, device):
        self._data, self._step, self._device = io.BytesIO(data), step, device

    def fileno(self):
        return self._device.fileno()

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._data.readinto(memoryview(buffer)[: self._step])


@pytest.fixture
def feed(sh, monkeypatch):
    small_models.flat(["n", 2])
    sh("export m.onnx -o m.pcmm --features a,b --classes x,y,z")

    def feed(data, step=2**16):
        data = data.encode() if isinstance(data, str) else data
        Path("file").write_bytes(data)
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BufferedReader(Pipe(data, step, device)))
        )

    with Path(os.devnull).open() as device:
        yield feed


def test_each_line_is_answered_before_the_next_is_written(sh, feed):
    feed("b,a\n1,2\n3,4\n")
    header, first, second = sh("infer m.pcmm file --simulate").encode().splitlines(True)
    command = [sys.executable, "-m", "pcmm_torch", "infer", "m.pcmm", "-"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as child:
        for lines, answers in ((b"b,a\n1,2\n", [header, first]), (b"3,4\n", [second])):
            child.stdin.write(lines)
            assert select.select([child.stdout], [], [], 120)[0]
            assert [child.stdout.readline() for _ in answers] == answers
        assert child.communicate() == (b"", b"")
    assert child.returncode == 0


@pytest.mark.parametrize(
    "data",
    [
        'Title\r\n\r\nid;b;a\r\n"two\r\nlines";1,5;2\r\n\r\nz;1.234;4',
        "id,a,b\nLéa,1,2\nZoë,3,4\n".encode("cp1252"),
        "id,a,b\nLéa,1,2\n".encode("utf-16"),
        saved(workbook(["id", "a", "b"], ["x", 1, 2]).save),
    ],
    ids=range(4),
)
@pytest.mark.parametrize("step", [7, 2**16])
@pytest.mark.parametrize("options", ["", "--top 2", "--json"])
def test_a_pipe_gives_the_files_result_however_it_is_cut(sh, feed, data, step, options):
    feed(data, step)
    expected = sh(f"infer m.pcmm file --keep id --simulate {options}")
    notes = sh.notes.replace("'file'", "standard input")
    result = sh(f"infer m.pcmm - --keep id --simulate {options}")
    assert result == expected.replace("'file'", "standard input")
    assert set(sh.notes.splitlines()) == set(notes.splitlines())
    assert sh.notes.count("\n") == notes.count("\n")


@pytest.mark.parametrize("step", [4, 2**16])
@pytest.mark.parametrize("bad", ["5,x", "5", '5,"6'])
def test_a_bad_line_ends_the_run_once_those_before_it_are_answered(sh, feed, step, bad):
    feed("a,b\n1,2\n3,4\n")
    expected = sh("infer m.pcmm file --simulate")
    feed(f"a,b\n1,2\n3,4\n{bad}\n7,8\n", step)
    status, out, error = sh._run("infer m.pcmm - --simulate")
    assert (status, out) == (1, expected)
    assert "line 4" in error


@pytest.mark.parametrize(("data", "words"), [("", "is empty"), ("a,b\n", "no rows")])
def test_a_pipe_with_no_rows_is_an_error(sh, feed, data, words):
    feed(data)
    assert words in sh.fails("infer m.pcmm -")


def test_a_model_that_may_mix_its_rows_gets_the_whole_pipe(sh, feed):
    signature = "g (float[N, 1] x) => (float[N, 1] y) <float[1, 1] w = {1}>"
    text = f"{signature} {{ z = MatMul(x, w) y = Softmax<axis = 0>(z) }}"
    pcmm.export(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]>{text}'), "mixes")
    feed("1\n1\n", 2)
    assert sh("infer mixes -").split() == ["0.5", "0.5"]
    assert "waiting for the end" in sh.notes


def test_quiet_prints_results_alone(sh, feed):
    feed("1,2\n")
    loud = sh("infer m.pcmm file")
    assert "no header" in sh.notes
    assert (sh("infer m.pcmm - --quiet"), sh.notes) == (loud, "")
    assert (sh("infer m.pcmm file -q -o y.npy"), sh.notes) == ("", "")
    assert np.load("y.npy").shape == (1, 3)


def test_encrypt_reads_standard_input(sh, feed):
    feed("temp;rain\n21,5;0\n")
    sh("keygen -o key.pem")
    assert (sh("encrypt - --key key.pub.pem --max-abs 50 -o x.enc -q"), sh.notes) == ("", "")
    assert sh("decrypt x.enc --key key.pem") == "21.5,0\n"


def test_a_decoders_cache_may_be_empty(sh):
    ports = "(float[1, N, 1] x, float[1, P, 1] past) => (float[1, T, 1] y)"
    text = f"g {ports} <float[1, 1] w = {{2}}> {{ z = MatMul(x, w) y = Concat<axis = 1>(past, z) }}"
    pcmm.export(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]>{text}'), "m.pcmm")
    np.savez("x.npz", x=np.ones((1, 1, 1)), past=np.ones((1, 0, 1)))
    assert float(sh("infer m.pcmm x.npz")) == pytest.approx(2)
