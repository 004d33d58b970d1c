"""Adds new public names and signatures to the record: python -m tests.release.public_api

It removes none. Annotations are left out, since they are spelled differently by each Python.
"""

import dis
import importlib
import inspect
from pathlib import Path

from pcmm_torch._model.report import CompactCost, LayerReport, Report, Totals

RECORD = Path(__file__).with_name("public_api.txt")
MODULES = (
    "pcmm_torch",
    "pcmm_torch.paillier",
    "pcmm_torch.packed",
    "pcmm_torch.serve",
    "pcmm_torch.tfhe",
)

# Their constructors take the package's own parts. Users get them from functions.
MADE_BY_FUNCTIONS = {
    *("EncryptedIntegers", "EncryptedMatrix", "EncryptedTensor", "EvaluationKey", "LinearJob"),
    *("Plan", "PublicKey", "SecretKey", "SparseMatvec", "Cost", "Report", "LayerReport", "Totals"),
    *("CompactCost", "CompactTensor", "packed.EncryptedLinear"),
}
OPERATORS = ("call", "getitem", "iter", "len", "add", "sub", "mul", "truediv", "matmul", "neg")


def signature(function):
    full = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for p in full.parameters.values() if p.name != "self"]
    return str(inspect.Signature(kept))


def own_names(kind):
    """What a class defines, declares, or sets in its constructor."""
    yield from (*vars(kind), *inspect.get_annotations(kind))
    if inspect.isfunction(constructor := vars(kind).get("__init__")):
        yield from (i.argval for i in dis.get_instructions(constructor) if i.opname == "STORE_ATTR")


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("pcmm_torch")]
    for key in sorted({key for base in ours for key in own_names(base)}):
        if key in [f"__{operator}__" for operator in OPERATORS] or not key.startswith("_"):
            value = getattr(kind, key, None)
            if (parameters := signature(value) if inspect.isroutine(value) else "") != "(*_)":
                yield f"{name}.{key}{parameters}"  # the others only say what to call instead


def describe(name, value):
    if not inspect.isclass(value):
        yield f"{name}{signature(value)}"
    elif issubclass(value, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        made = any(name.endswith(f".{tail}") for tail in MADE_BY_FUNCTIONS)
        yield name if made else f"{name}{signature(value.__init__)}"
        yield from members(name, value)


def listing(module_name):
    module = importlib.import_module(module_name)
    values = {name: getattr(module, name) for name in module.__all__}
    if module_name == "pcmm_torch":  # what `summary` and `export` return has no name to import
        values |= {
            f"summary().{kind.__name__}": kind
            for kind in (Report, LayerReport, Totals, CompactCost)
        }
    return [line for name in values for line in describe(f"{module_name}.{name}", values[name])]


def recorded():
    """The lines of each module. Its section begins with its name in brackets."""
    sections = (section.splitlines() for section in RECORD.read_text().split("\n\n"))
    return {lines[0].strip("[]"): lines[1:] for lines in sections if lines}


if __name__ == "__main__":
    old = recorded()
    sections = [[f"[{name}]", *sorted({*old.get(name, ()), *listing(name)})] for name in MODULES]
    RECORD.write_text("\n\n".join(map("\n".join, sections)) + "\n")
