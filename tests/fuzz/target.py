"""What a fuzz target is, and what counts as a fault."""

import abc
import contextlib
import dis
from pathlib import Path

import pcmm_torch as pcmm

PACKAGE = Path(pcmm.__file__).parent

LIMITS = {"PCMM_MAX_ELEMENTS": "2**16", "PCMM_MAX_PLAN_SIDE": "2**12", "PCMM_MAX_GIANT_STEPS": "99"}
"""So low that whatever they admit is quick, and any slow or large input is a fault."""


class Target(contextlib.ExitStack, abc.ABC):
    """A parser with its oracle. It keeps its files in `folder`, and is closed after use."""

    seeds: list[bytes]

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    @abc.abstractmethod
    def mutate(self, data, rng): ...

    @abc.abstractmethod
    def check(self, data):
        """Parse `data`, use the result, and assert that it is right."""

    def accepts(self, data):
        """Whether `data` passed, or was refused by one of the package's own errors.

        A `ValueError` counts only if the package worded it. Any other exception is a fault.
        """
        try:
            self.check(data)
        except pcmm.PcmmError:
            return False
        except ValueError as error:
            if not raised_by_the_package(error):
                raise
            return False
        return True


def raised_by_the_package(error):
    """Whether a `raise` in the package made the error, and not a builtin that it called."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    operation = dis.opname[code.co_code[last.tb_lasti]]
    return operation == "RAISE_VARARGS" and Path(code.co_filename).is_relative_to(PACKAGE)
