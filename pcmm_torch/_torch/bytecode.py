"""What a model's code may read and change, as far as its bytecode tells without running it."""

import dataclasses
import dis
import functools
import gc
import itertools
import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import nn

_NOT_FOR_INFERENCE = re.compile("forward|init|reset|load|state|repr|loss|^from_|^__")

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_MUTATORS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"),
    *("popleft", "remove", "setdefault", "update"),
}


def is_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in ("torch", "numpy", "pcmm_torch") or package in sys.stdlib_module_names


def is_library_code(function: types.FunctionType) -> bool:
    return is_library(str(function.__globals__.get("__name__")))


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


def own_classes(kind: type) -> list[type]:
    """A module's class and its bases, but for those that every module has."""
    return [base for base in kind.__mro__ if base not in (nn.Module, object)]


def other_methods(kind: type) -> Iterator[tuple[str, types.FunctionType]]:
    """Those of a module's class, besides `forward`, that a user may call for inference."""
    for base in own_classes(kind):
        for name, method in vars(base).items():
            if not _NOT_FOR_INFERENCE.search(name):
                yield from ((name, function) for function in functions_in(method))


def hooks_of(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        yield from module._forward_pre_hooks.values()
        yield from module._forward_hooks.values()


def _names_of_self(function: types.FunctionType) -> set[str]:
    """Those that it takes from `self`, and uses in no other way."""
    own, others = set(), set()
    for code in codes_in(function.__code__):
        for step, following in itertools.pairwise(dis.get_instructions(code)):
            is_self = step.argval == "self" and step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
            if is_self and following.opname in _LOADS:
                own.add(following.argval)
            elif isinstance(following.argval, str):
                others.add(following.argval)
    return own - others


class CallGraph:
    """A function is taken to call all that it captures, and each method of the model that it names.

    A method's `self.name` is one of its own module's. A function that is `opaque` is left out.
    """

    def __init__(
        self, model: nn.Module, opaque: Callable[[types.FunctionType], bool] = is_library_code
    ) -> None:
        self._opaque = opaque
        self._methods: defaultdict[str, set[types.FunctionType]] = defaultdict(set)
        self._owners: defaultdict[types.FunctionType, set[type]] = defaultdict(set)
        kinds = {type(module) for module in model.modules()}
        holders = [(kind, base) for kind in kinds for base in own_classes(kind)]
        for kind, holder in (*holders, *((type(module), module) for module in model.modules())):
            for name, value in vars(holder).items():
                for function in functions_in(value):
                    self._owners[function].add(kind)
                    if name not in ("forward", "__init__"):
                        self._methods[name].add(function)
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
        callees = {callee for value in captured(function) for callee in functions_in(value)}
        owners, of_self = self._owners.get(function), _names_of_self(function)
        for name in names_in(function):
            for method in self._methods.get(name, ()):
                if not owners or name not in of_self or owners & self._owners[method]:
                    callees.add(method)
        return callees


@dataclasses.dataclass(frozen=True)
class Accesses:
    """The names of the attributes that some code uses, of whichever objects.

    Attributes:
        read: With the code's strings, which may be keys or be meant for `getattr`.
        read_in_eval: Those that it also reads other than beside or under a test of `training`.
        changed: Those that it assigns, or whose lists, sets or dicts it alters.
        looked_up: Those that it subscripts with something other than a constant.
    """

    read: set[str] = dataclasses.field(default_factory=set)
    read_in_eval: set[str] = dataclasses.field(default_factory=set)
    changed: set[str] = dataclasses.field(default_factory=set)
    looked_up: set[str] = dataclasses.field(default_factory=set)

    def including(self, functions: Iterable[types.FunctionType]) -> "Accesses":
        parts = [self, *(_accesses(code) for each in functions for code in codes_in(each.__code__))]
        return Accesses(
            set().union(*(part.read for part in parts)),
            set().union(*(part.read_in_eval for part in parts)),
            set().union(*(part.changed for part in parts)),
            set().union(*(part.looked_up for part in parts)),
        )


@functools.lru_cache(maxsize=4096)
def _accesses(code: types.CodeType) -> Accesses:
    steps = list(dis.get_instructions(code))
    altered, for_training = _altered_containers(steps), _for_training(steps)
    strings = {text for text in code.co_consts if isinstance(text, str)}
    found = Accesses(read=set(strings), read_in_eval=set(strings), looked_up=_looked_up(steps))
    if "setattr" in code.co_names:
        found.changed.update(strings)
    for step in steps:
        if step.opname in ("STORE_ATTR", "DELETE_ATTR") or step.offset in altered:
            found.changed.add(step.argval)
        elif step.opname in _LOADS:
            found.read.add(step.argval)
            if step.offset not in for_training:
                found.read_in_eval.add(step.argval)
    return found


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    """The line and the column at which its expression begins."""
    place = step.positions or dis.Positions()
    return place.lineno, place.col_offset


def _altered_containers(steps: Sequence[dis.Instruction]) -> set[int]:
    """The offsets of the loads of `x` in such as `self.x.append(y)` and `self.x[key] = y`."""
    altered = set()
    loads: dict[object, int] = {}  # the last one at each place in the source
    for step, following in itertools.pairwise(steps):
        if step.opname in _LOADS:
            loads[_start(step)] = step.offset
            if following.opname in _LOADS and following.argval in _MUTATORS:
                altered.add(step.offset)
        elif step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") and _start(step) in loads:
            altered.add(loads[_start(step)])
    return altered


def _looked_up(steps: Sequence[dis.Instruction]) -> set[str]:
    """The names `x` in such as `self.x[key]`, but not in `self.x["key"]`."""
    names = set()
    loads: dict[object, str] = {}  # the last one at each place in the source
    for step, following in itertools.pairwise(steps):
        if step.opname in _LOADS:
            loads[_start(step)] = step.argval
        is_subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        if is_subscript and step.opname != "LOAD_CONST" and _start(following) in loads:
            names.add(loads[_start(following)])
    return names


def _for_training(steps: Sequence[dis.Instruction]) -> set[int]:
    """The offsets on each line that reads `training`, and in the block that it guards."""
    lines: set[int | None] = set()
    offsets: set[int] = set()
    for index, step in enumerate(steps):
        if step.opname in _LOADS and step.argval == "training":
            lines.add(_start(step)[0])
            for jump in steps[index + 1 : index + 3]:  # newer Pythons first cast it to a bool
                if jump.opname.startswith("POP_JUMP") and jump.opname.endswith("IF_FALSE"):
                    offsets.update(range(jump.offset, jump.argval))
    return {step.offset for step in steps if step.offset in offsets or _start(step)[0] in lines}
