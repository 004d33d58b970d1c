"""A copy of a model that shares nothing with it, even through closures and weak references.

`copy.deepcopy` keeps all of those as they are. A copy whose layer has a wrapped `forward` would so
go on calling the original layer, in the clear.
"""

import contextlib
import copy
import functools
import gc
import inspect
import types
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._errors import UnsupportedError
from .._io.terminal import escape
from .bytecode import captured, globals_read

_ENDS = (type, types.ModuleType, types.FrameType, Tensor)
_WEAK = (weakref.ref, *weakref.ProxyTypes)
_WEAK_MAPPINGS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_KEPT = "_pcmm_kept"
"""The attribute that holds on to new objects, of which a model has weak references only."""

# The hooks that recompute a tensor before each call, and the suffixes of what they compute it from.
_DERIVING_HOOKS = {
    WeightNorm: ("_g", "_v"),
    SpectralNorm: ("_orig", "_u", "_v"),
    BasePruningMethod: ("_orig", "_mask"),
}
_DERIVING_MODULES = ("parametrizations", "spectral_norm", "weight_norm")


def _is(value: object, kinds: Any) -> bool:
    """`isinstance`, which a proxy cannot deceive."""
    return issubclass(type(value), kinds)


def has_weights(part: nn.Module | Tensor) -> bool:
    """A copy may share anything else with its original, such as a ReLU or a constant table."""
    if isinstance(part, Tensor):
        return isinstance(part, nn.Parameter)
    return next(part.parameters(), None) is not None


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
        holder = f"the module '{escape(paths[way[-1]])}'" if paths[way[-1]] else "the model"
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
            make = getattr(kind, "_make", kind)  # a named tuple takes its items one by one
            return make([self(item) for item in value])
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
        changed = {name: value for name, value in globals_read(old).items() if leads(value)}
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


def replicate(model: nn.Module, given: Mapping[int, Any] | None = None) -> nn.Module:
    """A deep copy in eval mode. `given` has the copies of some tensors, by their identities."""
    # deepcopy refuses the result of a computation, which pruning and weight norm leave behind.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for value in held_tensors(model)
        if type(value) is torch.Tensor and not value.is_leaf
    }
    memo |= given or {}
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's own
            replica = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise UnsupportedError(
            f"the model cannot be copied ({error}). Remove the attribute that copy.deepcopy "
            "refuses, and set it again on the result."
        ) from error
    originals: dict[int, Any] = {
        id(part): part for part in (*model.modules(), *held_tensors(model))
    }
    _check_classes(replica, {identity for identity, part in originals.items() if has_weights(part)})
    redirect(replica, {identity: memo[identity] for identity in originals if identity in memo})
    try:
        replica.eval()
    except NotImplementedError:  # the module of an exported program, whose mode is fixed
        for module in replica.modules():
            module.training = False
    return replica


def held(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Its own parameters and buffers, and the tensors that it holds without registering them."""
    for holder in (module._parameters, module._buffers, vars(module)):
        yield from ((n, value) for n, value in holder.items() if isinstance(value, torch.Tensor))


def held_tensors(model: nn.Module) -> Iterator[torch.Tensor]:
    return (tensor for module in model.modules() for _, tensor in held(module))


def loose_tensors(model: nn.Module) -> Iterator[tuple[torch.Tensor, Reach]]:
    """Those that the model reaches in other ways: through a list, a closure or a global."""
    reach, own = Reach(model), set(map(id, held_tensors(model)))
    for identity, value in reach.objects.items():
        if issubclass(type(value), torch.Tensor) and identity not in own and reach.is_held(value):
            yield value, reach


@contextlib.contextmanager
def replacing_tensors(model: nn.Module) -> Iterator[None]:
    """Afterwards, a closure or a list that held one of the model's tensors holds its successor."""
    before = [(m, name, weakref.ref(tensor)) for m in model.modules() for name, tensor in held(m)]
    yield
    present = set(map(id, held_tensors(model)))
    olds = [(module, name, reference()) for module, name, reference in before]
    successors = {
        id(old): getattr(module, name)
        for module, name, old in olds
        if old is not None and id(old) not in present and hasattr(module, name)
    }
    if successors:
        redirect(model, successors)


def _check_classes(replica: nn.Module, originals: Container[int]) -> None:
    """Refuse what no copy can mend: a class is shared, and a `__deepcopy__` may share anything."""
    for path, module in replica.named_modules():
        if id(module) in originals:
            raise UnsupportedError(
                f"the {type(module).__name__} at '{escape(path)}' is shared with its copies, so "
                "converting it would change the original. Remove the `__deepcopy__` that shares it."
            )
    forwards = {type(m): inspect.getattr_static(type(m), "forward") for m in replica.modules()}
    leading = Reach([*forwards.values()], originals).leading_to(originals)
    for kind, forward in forwards.items():
        if id(forward) in leading:
            raise UnsupportedError(
                f"{kind.__name__}.forward reaches the original model through a global or a "
                "closure, so it could run in the clear. Have it reach its layers through `self`."
            )


def fix_derived_weights(module: nn.Module) -> None:
    """Replace parametrised, normalised and pruned tensors by parameters with their present values.

    torch's own `remove` functions will not do: they edit a class that the copy shares with the
    original, or overwrite a parameter that may be tied to another module's.
    """
    values: dict[str, torch.Tensor] = {}
    with torch.no_grad():
        for key, hook in list(module._forward_pre_hooks.items()):
            for kind, suffixes in _DERIVING_HOOKS.items():
                if isinstance(hook, kind):
                    hook(module, ())
                    name = vars(hook).get("name") or vars(hook)["_tensor_name"]
                    values[name] = getattr(module, name)
                    del module._forward_pre_hooks[key]
                    for suffix in ("", *suffixes):
                        delattr(module, name + suffix)
        if parametrize.is_parametrized(module):
            derived = module.get_submodule("parametrizations")
            values |= {name: getattr(module, name) for name, _ in derived.named_children()}
            module.__class__ = parametrize.type_before_parametrizations(module)
            del module.parametrizations
    for name, value in values.items():
        module.register_parameter(name, nn.Parameter(value.detach()))
    if values:
        _forget_checkpoint_hooks(module)


def _forget_checkpoint_hooks(module: nn.Module) -> None:
    """Drop the hooks with which torch saves and loads the tensors that are now gone."""
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            origin = getattr(getattr(hook, "hook", hook), "__module__", "")
            if origin.removeprefix("torch.nn.utils.") in _DERIVING_MODULES:
                del hooks[key]
