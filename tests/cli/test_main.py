"""What every command shares: discovery, help, and how a failure ends."""

import os
import pkgutil
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from pcmm_torch import __version__, cli
from pcmm_torch.cli import commands
from tests.cli import small_models

COMMANDS = [m.name for m in pkgutil.iter_modules(commands.__path__) if not m.name.startswith("_")]


@pytest.fixture
def start(tmp_path):
    """Starts `pcmm extra` in a new process, where that command's `run` is the given body."""

    def start(body, **options):
        (tmp_path / "extra.py").write_text(
            "SUMMARY = EXAMPLES = 'extra'\ndef add_arguments(parser): pass\ndef run(options):\n"
            + textwrap.indent(body, "    ")
        )
        script = (
            "import sys; from pcmm_torch.cli import commands, main;"
            "commands.__path__.append(sys.argv[1]); sys.exit(main(['extra']))"
        )
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [sys.executable, "-c", script, tmp_path], text=True, **pipes | options
        )

    return start


def finish(process):
    out, err = process.communicate(timeout=120)
    return process.returncode, out, err


def test_help_lists_every_command_without_importing_torch_or_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "pcmm_torch", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not {"torch", "numpy"} & imported
    assert {"demo", "bench"} <= set(COMMANDS) <= set(done.stdout.split())


def test_a_run_on_one_row_imports_nothing_heavy_that_it_does_not_use(sh):
    small_models.flat(["n", 3])
    sh("export m.onnx -o m.pcmm")
    Path("row.csv").write_text("1,2,3\n")
    script = "import sys; from pcmm_torch.cli import main; assert not main(); print(*sys.modules)"
    command = [sys.executable, "-c", script, "infer", "m.pcmm", "row.csv"]
    imported = set(subprocess.check_output(command, text=True).split())
    assert "onnxruntime" in imported
    unused = {"torch", "cryptography", "numpy.ma", "scipy", "PIL", "tqdm"}
    unused |= {"h11", "pyarrow", "pcmm_torch._model", "pcmm_torch.cli.commands.serve"}
    assert not unused & imported


def test_the_demo_and_the_sensors_commands_need_no_extra(tmp_path):
    (tmp_path / "x.csv").write_text("1,2\n")
    script = """
import sys
extras = "torch onnx onnxruntime PIL pyarrow openpyxl scipy fastapi h11 gmpy2 tenseal"
sys.modules.update(dict.fromkeys(extras.split()))
from pcmm_torch.cli import main
for command in sys.argv[1:]:
    assert main(command.split()) == 0, command
"""
    lines = [
        "demo --count 1 --model mlp",
        "keygen -o key.pem",
        "encrypt x.csv --key key.pub.pem --max-abs 9 -o x.enc",
        "apply x.csv x.enc -o y.enc",
        "inspect y.enc",
        "decrypt y.enc --key key.pem",
    ]
    subprocess.run([sys.executable, "-c", script, *lines], cwd=tmp_path, check=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    lines = capsys.readouterr().out.partition("examples:")[2].replace("\\\n", "").splitlines()
    examples = [shlex.split(line, comments=True) for line in lines if f"pcmm {command}" in line]
    assert examples
    for words in examples:
        assert cli._parser().parse_args(words[words.index("pcmm") + 1 :]).command in COMMANDS


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"pcmm {__version__}\n"


def test_no_command_shows_the_help_and_fails(capsys):
    assert cli.main([]) == 2
    assert "demo" in capsys.readouterr().err


def test_a_commands_status_is_the_exit_status(start):
    assert finish(start("return 3")) == (3, "", "")


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("raise ValueError('two\\n  lines \\x1b[2J')", "pcmm: two lines \\x1b[2J"),
        ("open('no such file')", "pcmm: no such file: No such file or directory"),
        ("{}['a']", "pcmm: KeyError: 'a' (set PCMM_TRACEBACK=1 to see where)"),
    ],
)
def test_a_failure_is_one_inert_line(start, body, line):
    assert finish(start(body)) == (1, "", line + "\n")


def test_a_traceback_can_be_asked_for(start):
    assert "Traceback" in finish(start("{}['a']", env=os.environ | {"PCMM_TRACEBACK": "1"}))[2]


def test_ctrl_c_ends_quietly(start):
    process = start("import time\nprint('ready', flush=True)\ntime.sleep(120)")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert finish(process) == (130, "", "pcmm: interrupted\n")


def test_a_closed_pipe_ends_silently(start):
    reader, writer = os.pipe()
    os.close(reader)
    process = start("print('lost')", stdout=writer)
    os.close(writer)
    assert finish(process) == (141, None, "")


def test_an_ascii_terminal_is_no_error(start):
    process = start("print('2 \\xd7 2')", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert finish(process) == (0, "2 ? 2\n", "")
