"""A copy of a model that shares nothing with it, and whose derived weights can be fixed."""

import contextlib
import copy
import inspect
import warnings
import weakref
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._display.terminal import inert
from .._errors import UnsupportedError
from .references import Reach, has_weights, redirect

# The hooks that recompute a tensor before each call, and the suffixes of what they compute it from.
_DERIVING_HOOKS = {
    WeightNorm: ("_g", "_v"),
    SpectralNorm: ("_orig", "_u", "_v"),
    BasePruningMethod: ("_orig", "_mask"),
}
_DERIVING_MODULES = ("parametrizations", "spectral_norm", "weight_norm")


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
                f"the {type(module).__name__} at '{inert(path)}' is shared with its copies, so "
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
