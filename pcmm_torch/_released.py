"""Opens the pickles of releases 0.1.0 and 0.2.0, which name private modules that are gone.

`pickle` looks in `sys.modules` before it looks for a file, so an empty module there, which finds
its names when it is asked for them, is all that it takes. A name that is still in its old module,
with its old attributes, needs no entry here.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import _plan
from ._errors import UnsupportedError
from ._pickles import find


def _becoming(name: str, revive: Callable[..., None]) -> type:
    """A class whose unpickled objects turn into today's, by `revive(object, **old_state)`."""

    class Released:
        def __setstate__(self, state: dict[str, Any]) -> None:
            self.__class__ = find(name)
            revive(self, **state)

    return Released


class _Unused:
    """Stands for what today's objects make anew."""

    def _run(self) -> None: ...


def _kernel(kernel: Any, geometry: Any, _matrix: Any, **_: Any) -> None:
    kernel.geometry, kernel.matrix = geometry, _matrix


def _link(link: Any, kernels: Any, residuals: Any, transport: Any, **options: Any) -> None:
    """A pickle has the kind of key, and no key."""
    options["key"] = options["key"].generate()
    link.__init__(transport=None if isinstance(transport, _Unused) else transport, **options)
    link.kernels.update(kernels)
    link._released_residuals = residuals  # until each layer takes its own


def _first_link(
    link: Any, key: Any, kernels: Any, residuals: Any, evaluator: Any, simulate: bool, **_: Any
) -> None:
    arrays = {name: residual.numpy() for name, residual in residuals.items()}
    compact = "auto" if isinstance(evaluator, _Unused) else False
    _link(link, kernels, arrays, evaluator, key=key, simulate=simulate, compact=compact)


def _second_link(link: Any, compact: Any, fit: Any, _scheme: Any, **state: Any) -> None:
    options = compact or {"compact": False, "verify": False}
    if options["verify"] and not isinstance(state["transport"], _Unused | find("Evaluator")):
        state["transport"] = _unverifiable
    _link(link, **state, compact=options["compact"])


def _unverifiable(name: str, request: Any) -> Any:
    """Stands for a server that commitments held to its weights. The pickle has no hashes."""
    raise UnsupportedError(
        "this model was pickled by release 0.2.0 with verify=True, and the pickle lacks what "
        "results are now checked against. Load its bundle again."
    )


def _compact_options(eager: bool, verify: bool) -> dict[str, Any]:
    return {"compact": True if eager else "auto", "verify": verify}


def _second_layer(layer: Any, name: str, link: Any, **fields: Any) -> None:
    fields.pop("commitments", None)
    residual = link._released_residuals.pop(name, None)
    layer.__init__(name=name, link=link, residual=residual, **fields)


def _first_layer(layer: Any, scale: Any, **fields: Any) -> None:
    bound = 2 ** (fields["activation_bits"] - 1) - 1
    _second_layer(layer, scale=scale.numpy(), input_bound=bound, **fields)


def _begin_pass(hook: Any, _layers: int, **_: Any) -> None:
    hook.__init__(_layers)


def _sealed_weight(arguments: dict[str, Any], attributes: dict[str, Any]) -> Any:
    if "layers" in arguments:  # 0.1.0 kept layers, one below another
        layers, flipped = arguments.pop("layers"), arguments.pop("flipped")
        attributes = {k: v for k, v in attributes.items() if k not in ("layers", "flipped")}
        form = find("Form").usual(layers[0].geometry, len(layers), flipped)
        arguments["sources"] = (find("SealedTensor")(layers[0].name, form.shape, {form: layers}),)
    return find("SealedWeight")._rebuilt(arguments, attributes)


def _first_onnx_module(module: Any, **state: Any) -> None:
    """Its graph is read again from the client half. Only the calls knew the bounds of integers."""
    products = (each for call in state.pop("_products").values() for each in call.args[1])
    bounds = dict(each.args for each in products if isinstance(each, functools.partial))
    layers = [
        dataclasses.replace(layer, input_bound=bounds.get(layer, layer.input_bound))
        for layer in state["_client_layers"]
    ]
    module.__init__(find("Graph").reopened(state["_client_half"], state["_plain"], layers))
    ours = ("_client_half", "_calls", "_stages", "_client_layers", "_plain", "inputs", "outputs")
    module.__setstate__({name: value for name, value in state.items() if name not in ours})


def _second_onnx_module(
    module: Any, _graph: Any, _tied: Any, _client_layers: Any, _plain: Any, **state: Any
) -> None:
    tied = _tied or {}
    layers = [dataclasses.replace(each, exposed_as=tied.get(each.name)) for each in _graph.layers]
    module.__setstate__(state | {"graph": _graph.with_layers(layers)})


def _plan_from_bytes(data: bytes) -> Any:
    return find("Plan")._from_bytes(data)


def _graph(*arguments: Any) -> Any:
    return find("Graph").reopened(*arguments)


def _tfhe_integers(data: bytes) -> Any:
    return find("tfhe.EncryptedIntegers")._unpickled(data)


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


# For each module that is gone, what its names are now: a lasting name, or a stand-in.
_FIRST_RELEASE: dict[str, dict[str, Any]] = {
    "_convert.client": {"ClientLayer": _becoming("Layer", _first_layer)},
    "_convert.link": {"Link": _becoming("Link", _first_link), "_InProcess": _Unused},
    "_convert.report": _same("LayerReport", "Report", "Totals"),
    "_convert.watch": {
        "_BeginPass": _becoming("BeginPass", _begin_pass),
        "_end_pass": "after_pass",
    },
    "_keys": {"PublicKey": "PublicKey", "SecretKey": "SecretKey"},
    "_matrix": _same("DenseMatrix", "SparseMatrix"),
    "bundle": {},
    "bundle.evaluator": _same("Evaluator"),
    "bundle.manifest": {"Layer": "LayerFacts", **_same("Half", "Manifest")},
    "nn._geometry": _same("ConvGeometry", "LinearGeometry"),
    "nn._kernel": {"Kernel": _becoming("Kernel", _kernel)},
    "onnx": {},
    "onnx.calls": dict.fromkeys(("ConvCall", "MatMulCall", "_exact"), _Unused),
    "onnx.module": {"OnnxModule": _becoming("OnnxModule", _first_onnx_module)},
    "onnx.ports": _same("Port"),
}
_SECOND_RELEASE: dict[str, dict[str, Any]] = {
    "_client.layer": {"ClientLayer": _becoming("Layer", _second_layer)},
    "_client.compact": {"Compact": _compact_options},
    "_client.link": {"Link": _becoming("Link", _second_link), "InProcess": _Unused},
    "_client.passes": {"Paths": _Unused},
    "_client.rounding": _same("Rounding"),
    "_convert": {},
    "_convert.forms": {"Form": "Form", "Source": "SealedTensor"},
    "_convert.hooks": {
        "BeginPass": _becoming("BeginPass", _begin_pass),
        **_same("after_pass", "check_still_sealed"),
    },
    "_convert.marks": _same("Mark", "TrainedWeight"),
    "_convert.onnx_module": {"OnnxModule": _becoming("OnnxModule", _second_onnx_module)},
    "_convert.sealed": {"_rebuild": _sealed_weight},
    "_convert.surgery": {
        "_check_still_sealed": "check_still_sealed",
        "_refuse_other_weights": "refuse_other_weights",
        "_save_rounded_weights": "save_rounded_weights",
    },
    "_convert.twins": {
        "_dequantized_input": "dequantized_input",
        "_quantized_output": "quantized_output",
        "_rectified_output": "rectified_output",
    },
    "_onnx.run.graph": {"_reopened": _graph},
    "_plan.limbs": _same("Limbs"),
    "_summary": {},
    "_summary.report": _same("CompactCost", "LayerReport", "Report", "Totals"),
    "_tensor.plan": {"_from_bytes": _plan_from_bytes},
    "nn._conv": _same("EncryptedConv"),
    "nn._linear": _same("EncryptedLinear"),
    "packed._linear": {
        "EncryptedLinear": "packed.EncryptedLinear",
        "LinearJob": "packed.LinearJob",
    },
    "tfhe._tensor": {"_unpickle": _tfhe_integers},
    "tfhe._evaluation_key": {"EvaluationKey": "tfhe.EvaluationKey"},
}


def _today(module: str, names: dict[str, Any], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return find(names[name]) if isinstance(names[name], str) else names[name]


def install() -> None:
    for path, names in (_FIRST_RELEASE | _SECOND_RELEASE).items():
        module = ModuleType(f"{__package__}.{path}", "Gone, but named by pickles of past releases.")
        vars(module)["__getattr__"] = functools.partial(_today, module.__name__, names)
        sys.modules[module.__name__] = module
    vars(_plan)["_from_bytes"] = _plan_from_bytes  # 0.1.0's module of this name is now a folder
