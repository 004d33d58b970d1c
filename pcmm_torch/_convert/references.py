"""Follows what a model refers to, through closures, partials and weak references, and redirects it.

`copy.deepcopy` keeps all of those as they are. A copy whose layer has a wrapped `forward` would so
go on calling the original layer, in the clear.
"""

import copy
import dis
import functools
import gc
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .._display.terminal import inert
from .._errors import UnsupportedError

_ENDS = (type, types.ModuleType, types.FrameType, Tensor)
_WEAK = (weakref.ref, *weakref.ProxyTypes)
_WEAK_MAPPINGS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_KEPT = "_pcmm_kept"
"""The attribute that holds on to new objects, of which a model has weak references only."""


def _is(value: object, kinds: Any) -> bool:
    """`isinstance`, which a proxy cannot deceive."""
    return issubclass(type(value), kinds)


def has_weights(part: nn.Module | Tensor) -> bool:
    """A copy may share anything else with its original, such as a ReLU or a constant table."""
    return (
        isinstance(part, nn.Parameter) if isinstance(part, Tensor) else bool([*part.parameters()])
    )


def is_library_code(function: types.FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package in ("torch", "numpy", "pcmm_torch") or package in sys.stdlib_module_names


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> frozenset[str]:
    steps = (step for part in codes_in(code) for step in dis.get_instructions(part))
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def _globals_read(function: types.FunctionType) -> dict[str, Any]:
    names = () if is_library_code(function) else _global_names(function.__code__)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def captured(function: types.FunctionType) -> list[Any]:
    """The values that a function takes from outside: closure, defaults and globals."""
    closed = (value for cell in function.__closure__ or () for value in gc.get_referents(cell))
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return [*closed, *defaults, *_globals_read(function).values()]


def _weak_target(reference: Any) -> Any:
    if _is(reference, weakref.ref):
        return weakref.ref.__call__(reference)
    try:
        return reference.__getattribute__.__self__  # a proxy hands out its target's methods
    except (ReferenceError, AttributeError):
        return None


def _referents(value: Any) -> list[Any]:
    if _is(value, types.FunctionType):
        return [*captured(value), *vars(value).values()]
    if _is(value, _WEAK):
        return [_weak_target(value)]
    return [] if _is(value, _ENDS) else gc.get_referents(value)


class Reach:
    """Every object that `root` reaches without passing one of `stops`, which holds identities."""

    def __init__(self, root: object, stops: Container[int] = ()) -> None:
        self.objects: dict[int, Any] = {id(root): root}
        self._holders: defaultdict[int, list[int]] = defaultdict(list)
        queue = deque([root])
        while queue:
            holder = queue.popleft()
            for value in filter(gc.is_tracked, _referents(holder)):
                self._holders[id(value)].append(id(holder))
                if id(value) not in self.objects:
                    self.objects[id(value)] = value
                    if id(value) not in stops:
                        queue.append(value)

    def leading_to(self, targets: Container[int]) -> set[int]:
        found = {identity for identity in self.objects if identity in targets}
        stack = list(found)
        while stack:
            holders = set(self._holders[stack.pop()]) - found
            found |= holders
            stack += holders
        return found

    def is_held(self, value: object) -> bool:
        """Whether by more than weak references, such as those with which a cache is checked."""
        return not all(_is(self.objects[holder], _WEAK) for holder in self._holders[id(value)])

    def way_to(self, model: nn.Module, value: object) -> str:
        """The start of a sentence on how the module of `model` that is nearest reaches `value`."""
        paths = {id(module): path for path, module in model.named_modules()}
        way = [id(value)]
        while way[-1] not in paths:
            way.append(self._holders[way[-1]][0])
        kinds = (type(self.objects[identity]) for identity in way[-2:0:-1])
        through = next((kind.__name__ for kind in kinds if kind is not dict), "reference")
        holder = f"the module '{inert(paths[way[-1]])}'" if paths[way[-1]] else "the model"
        return f"{holder} holds a {through} that leads to"


class _Globals(dict[str, Any]):
    """Some names of a function's globals with other values. The rest are the module's own."""

    def __init__(self, changed: Mapping[str, Any], rest: dict[str, Any]) -> None:
        super().__init__({name: rest[name] for name in rest if name.startswith("__")}, **changed)
        self._rest = rest

    def __missing__(self, name: str) -> Any:
        return self._rest[name]


class _Redirection:
    """Copies each object on a way to a target. Whatever lies on no such way stays shared."""

    def __init__(self, model: nn.Module, targets: Mapping[int, Any], leading: set[int]) -> None:
        self._model, self._leading = model, leading
        self._own = {id(module) for module in model.modules()}
        self._done = dict(targets)
        self._alive: list[Any] = []  # so that no identity in `_done` is given out again

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._done and id(value) in self._leading:
            self._note(value, self._remade(value))
        return self._done.get(id(value), value)

    def _note(self, old: Any, new: Any) -> Any:
        """Called before `new` is filled, where `old` may refer to itself."""
        self._alive.append(old)
        self._done[id(old)] = new
        return new

    def _remade(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            return kind(self(value.__func__), self(value.__self__))
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):
            return getattr(self(value.__self__), value.__name__)
        if _is(value, _WEAK):
            return self._weak(value)
        if _is(value, (tuple, set, frozenset, weakref.WeakSet)):
            return getattr(kind, "_make", kind)([*map(self, value)])
        try:
            new = self._note(value, value if id(value) in self._own else copy.copy(value))
        except (TypeError, RuntimeError, copy.Error):
            return value
        if new is not value or id(value) in self._own:
            self._fill(new)
        return new

    def _fill(self, new: Any) -> None:
        if isinstance(new, functools.partial):
            keywords = {name: self(value) for name, value in new.keywords.items()}
            state = (self(new.func), tuple(map(self, new.args)), keywords, dict(vars(new)))
            new.__setstate__(state)  # type: ignore[attr-defined]
        elif isinstance(new, (dict, *_WEAK_MAPPINGS)):
            items = [(self(key), self(value)) for key, value in new.items()]
            new.clear()
            for key, value in items:
                new[key] = value
        elif isinstance(new, list | deque):
            for index in range(len(new)):
                new[index] = self(new[index])
        for name, value in list(getattr(new, "__dict__", {}).items()):
            vars(new)[name] = self(value)
        for slot in (slot for kind in type(new).__mro__[:-1] for slot in vars(kind).values()):
            if isinstance(slot, types.MemberDescriptorType):
                old = getattr(new, slot.__name__, None)
                if not slot.__name__.startswith("__") and self(old) is not old:
                    slot.__set__(new, self(old))

    def _weak(self, reference: Any) -> Any:
        target = self(_weak_target(reference))
        if id(target) not in self._own and not _is(target, Tensor):
            vars(self._model).setdefault(_KEPT, []).append(target)
        if _is(reference, weakref.WeakMethod):
            return weakref.WeakMethod(types.MethodType(reference().__func__, target))
        return weakref.ref(target) if _is(reference, weakref.ref) else weakref.proxy(target)

    def _function(self, old: types.FunctionType) -> types.FunctionType:
        def leads(value: object) -> bool:
            return id(value) in self._leading

        cells = tuple(
            types.CellType() if any(map(leads, gc.get_referents(cell))) else cell
            for cell in old.__closure__ or ()
        )
        changed = {name: value for name, value in _globals_read(old).items() if leads(value)}
        scope = _Globals(changed, old.__globals__) if changed else old.__globals__
        new = types.FunctionType(old.__code__, scope, old.__name__, None, cells)
        self._note(old, new)
        scope.update({name: self(value) for name, value in changed.items()})
        for cell, old_cell in zip(cells, old.__closure__ or (), strict=True):
            if cell is not old_cell:
                cell.cell_contents = self(old_cell.cell_contents)
        new.__defaults__ = tuple(map(self, old.__defaults__ or ())) or None
        new.__kwdefaults__ = {name: self(v) for name, v in (old.__kwdefaults__ or {}).items()}
        vars(new).update({name: self(value) for name, value in vars(old).items()})
        return new


def redirect(model: nn.Module, targets: Mapping[int, Any]) -> None:
    """Make all in `model` that refers to an object of an identity in `targets` refer to its value.

    The caller keeps those objects alive. A reference to weights that cannot be changed is refused.
    """
    before = Reach(model, targets)
    if not (leading := before.leading_to(targets)):
        return
    _Redirection(model, targets, leading)(model)
    after = Reach(model, targets)
    for identity, value in after.objects.items():
        if identity in targets and has_weights(value):
            raise UnsupportedError(
                f"{after.way_to(model, value)} the original model's {type(value).__name__}, which "
                "would go on running in the clear. Remove that wrapper, and put it back on the "
                "converted model."
            )
