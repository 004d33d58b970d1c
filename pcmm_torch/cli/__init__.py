"""The `pcmm` command: finds the subcommands, runs one, and turns a failure into one line."""

import argparse
import contextlib
import gc
import importlib
import io
import os
import pkgutil
import signal
import sys
import textwrap
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

from .. import PcmmError, __version__
from .._io.terminal import escape
from . import commands

__all__ = ["main"]

_EXAMPLES = """
pcmm demo                           classify encrypted digits
pcmm export net.onnx -o net.pcmm    prepare a model of your own
pcmm infer net.pcmm samples.csv     run it encrypted
pcmm encrypt --help                 the options of one command
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, _line(f"{self.prog}: {message}. See `{self.prog} --help`."))


def _line(message: str) -> str:
    """`message` on one line. It may quote a file or a server, so control codes are spelled out."""
    joined = " ".join(line.strip() for line in message.split("\n"))
    return escape(joined) + "\n"


def _epilog(examples: str) -> str:
    return "examples:\n" + textwrap.indent(examples.strip("\n"), "  ")


def _parser(first_word: str = "") -> argparse.ArgumentParser:
    """If the `first_word` of the arguments is a command, the others are left out."""
    parser = _Parser(
        prog="pcmm",
        description="Run a model's linear layers on a server that sees only encrypted data.",
        epilog=_epilog(_EXAMPLES),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"pcmm {__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    modules = pkgutil.iter_modules(commands.__path__)
    names = [module.name for module in modules if not module.name.startswith("_")]
    for name in [first_word] if first_word in names else names:
        command = importlib.import_module(f"{commands.__name__}.{name}")
        subparser = subparsers.add_parser(
            name,
            help=command.SUMMARY,
            description=command.__doc__,
            epilog=_epilog(command.EXAMPLES),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run, needs=getattr(command, "NEEDS", ()))
    return parser


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, PcmmError | OSError | ValueError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error} (set PCMM_TRACEBACK=1 to see where)"


def _run(arguments: Sequence[str] | None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    parser = _parser(*words[:1])
    options = parser.parse_args(words)
    if options.command is None:
        parser.print_help(sys.stderr)
        return 2
    with _signals_unwinding(), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        if arguments is None:  # so the process is the command's own
            _start_quickly(options.needs)
        return options.run(options) or 0


def _start_quickly(modules: Sequence[str]) -> None:
    """Import `modules` with no waste, since that is most of the work of a run on one row."""
    # numpy's idle threads would spin for 2**26 cycles before they sleep.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # What an import makes lives until the end, so it is never searched for garbage.
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module, __package__)
    finally:
        gc.freeze()
        gc.enable()


def _show_warning(message: object, *_: object, **__: object) -> None:
    sys.stderr.write(_line(f"pcmm: warning: {message}"))


@contextlib.contextmanager
def _signals_unwinding() -> Iterator[None]:
    """SIGTERM and a closed terminal end a command as Ctrl-C does, which removes its drafts."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `pcmm` with `arguments`, or with the command line's, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack "×" or "µ"
    try:
        try:
            return _run(arguments)
        finally:
            sys.stdout.flush()  # a closed pipe must show here, not while Python exits
    except KeyboardInterrupt:
        sys.stderr.write("pcmm: interrupted\n")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more
        return 128 + signal.SIGPIPE
    except Exception as error:
        if os.environ.get("PCMM_TRACEBACK") == "1":
            raise
        sys.stderr.write(_line(f"pcmm: {_explain(error)}"))
        return 1
