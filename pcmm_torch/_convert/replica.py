"""A copy of a model that shares nothing with it, and whose derived weights can be fixed."""

import copy
import types
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._errors import UnsupportedError

# The hooks that recompute a tensor before each call, and the suffixes of what they compute it from.
_DERIVING_HOOKS = {
    WeightNorm: ("_g", "_v"),
    SpectralNorm: ("_orig", "_u", "_v"),
    BasePruningMethod: ("_orig", "_mask"),
}
_DERIVING_MODULES = ("parametrizations", "spectral_norm", "weight_norm")


def replicate(model: nn.Module) -> nn.Module:
    """A deep copy in eval mode."""
    # deepcopy refuses the result of a computation, which pruning and weight norm leave behind.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        replica = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise UnsupportedError(
            f"the model cannot be copied ({error}). Remove the attribute that copy.deepcopy "
            "refuses, and set it again on the result."
        ) from error
    for module in replica.modules():
        _rebind_functions(vars(module), memo)
        for value in vars(module).values():
            if isinstance(value, dict | list):  # such as the hooks
                _rebind_functions(value, memo)
    replica.eval()
    return replica


def _rebind_functions(holder: dict[Any, Any] | list[Any], copies: dict[int, Any]) -> None:
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(value, types.FunctionType):
            holder[key] = _rebound(value, copies)


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """`value`, referring to copies in place of the original's modules and tensors.

    deepcopy keeps functions as they are. One such as `self.step = lambda x: self.fc(x)` would go
    on calling the original layer, in the clear.
    """
    if isinstance(value, nn.Module | torch.Tensor):
        return copies.get(id(value), value)
    if isinstance(value, types.MethodType):
        owner = _rebound(value.__self__, copies)
        return value if owner is value.__self__ else types.MethodType(value.__func__, owner)
    if not isinstance(value, types.FunctionType) or not (value.__closure__ or value.__defaults__):
        return value
    if (known := copies.get(id(value))) is not None:
        return known
    copies[id(value)] = value  # ends the recursion of a function that refers to itself

    def cell_for(cell: types.CellType) -> types.CellType:
        if cell == types.CellType():  # not yet assigned
            return cell
        contents = _rebound(cell.cell_contents, copies)
        return cell if contents is cell.cell_contents else types.CellType(contents)

    cells = tuple(map(cell_for, value.__closure__ or ()))
    defaults = tuple(_rebound(default, copies) for default in value.__defaults__ or ())
    before = (*(value.__closure__ or ()), *(value.__defaults__ or ()))
    if any(new is not old for new, old in zip((*cells, *defaults), before, strict=True)):
        function = types.FunctionType(value.__code__, value.__globals__, None, defaults, cells)
        function.__kwdefaults__ = value.__kwdefaults__
        vars(function).update(vars(value))
        copies[id(value)] = function
    return copies[id(value)]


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
