"""What a model's code may read and change, as far as its bytecode tells without running it."""

import dis
import functools
import gc
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn


def is_library_code(function: types.FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package in ("torch", "numpy", "pcmm_torch") or package in sys.stdlib_module_names


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def functions_in(value: Any) -> list[types.FunctionType]:
    """The Python functions behind a method, a partial or a property."""
    kind = type(value)
    if kind in (types.MethodType, staticmethod, classmethod):
        return functions_in(value.__func__)
    if kind is functools.partial:
        return [function for part in (value.func, *value.args) for function in functions_in(part)]
    if kind is property:
        return functions_in(value.fget)
    return [value] if kind is types.FunctionType else []


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> frozenset[str]:
    steps = (step for part in codes_in(code) for step in dis.get_instructions(part))
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def globals_read(function: types.FunctionType) -> dict[str, Any]:
    names = () if is_library_code(function) else _global_names(function.__code__)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def enclosed(function: types.FunctionType) -> list[Any]:
    """The values in a function's closure, and its defaults."""
    closed = (value for cell in function.__closure__ or () for value in gc.get_referents(cell))
    return [*closed, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def captured(function: types.FunctionType) -> list[Any]:
    """The values that a function takes from outside: closure, defaults and globals."""
    return [*enclosed(function), *globals_read(function).values()]


def names_in(function: types.FunctionType) -> set[str]:
    """With its strings, which may be meant for `getattr`."""
    names: set[str] = set()
    for code in codes_in(function.__code__):
        names.update(code.co_names)
        names.update(text for text in code.co_consts if isinstance(text, str))
    return names


def hooks_of(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        yield from module._forward_pre_hooks.values()
        yield from module._forward_hooks.values()


class CallGraph:
    """A function is taken to call all that it captures, and each method of the model that it names.

    The code of a function that is `opaque` is left out.
    """

    def __init__(
        self, model: nn.Module, opaque: Callable[[types.FunctionType], bool] = is_library_code
    ) -> None:
        self._opaque = opaque
        self._methods: defaultdict[str, list[types.FunctionType]] = defaultdict(list)
        kinds = {kind for module in model.modules() for kind in type(module).__mro__}
        for holder in (*(kinds - {nn.Module, object}), *model.modules()):
            for name, value in vars(holder).items():
                if name not in ("forward", "__init__"):
                    self._methods[name] += functions_in(value)
        self._callees: dict[types.FunctionType, set[types.FunctionType]] = {}

    def reached(self, roots: Iterable[Any]) -> list[types.FunctionType]:
        """The functions that a call of one of `roots` may run."""
        stack = [function for root in roots for function in functions_in(root)]
        seen = set(stack)
        while stack:
            caller = stack.pop()
            if caller not in self._callees:
                self._callees[caller] = self._called_by(caller)
            stack += self._callees[caller] - seen
            seen |= self._callees[caller]
        return [function for function in seen if not self._opaque(function)]

    def names(self, roots: Iterable[Any]) -> set[str]:
        """The names that a call of one of `roots` may use."""
        return set().union(*map(names_in, self.reached(roots)))

    def _called_by(self, function: types.FunctionType) -> set[types.FunctionType]:
        if self._opaque(function):  # a decorator of a library's may wrap the model's own code
            return set(functions_in(getattr(function, "__wrapped__", None)))
        named = {method for name in names_in(function) for method in self._methods.get(name, ())}
        return named.union(*map(functions_in, captured(function)))
