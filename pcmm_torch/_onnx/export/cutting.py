"""Cuts an ONNX model at its linear nodes, into encrypted layers and the client's graph."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import ModelProto, NodeProto

from ..._bundle.selection import (
    DEFAULT_ACTIVATION_BITS,
    DEFAULT_WEIGHT_BITS,
    Bits,
    Only,
    bits_for,
    choose,
)
from ..._bundle.writing import Cut, WholeLayer
from ..._display.progress import ProgressBar
from ..._display.terminal import inert
from ..._errors import FormatError, PcmmError
from ..._io.atomic import StrPath, write_atomically
from ..._plan.matrix import check_method
from ..graphs import MICROSOFT, named
from ..run.client_half import ClientHalf, describe
from ..runtime import make_model, reason, serialized
from . import classical, leftovers, linear_nodes
from .builder import Builder
from .constants import Constants
from .reading import read_source
from .sizes import fold_sizes


def cut_model(
    model: ModelProto | StrPath,
    weight_bits: Bits,
    activation_bits: Bits,
    only: Only,
    method: str,
    commit: bool,
) -> Cut:
    check_method(method)
    source = read_source(model)
    classical.drop_zipmaps(source)
    fold_sizes(source)
    build = Builder(source, Constants(source), method)
    weights = _find_weights(build)
    candidates = [node for node in source.nodes if node.name in weights]
    names = [(node.name,) for node in candidates]
    options = zip(
        candidates,
        choose(only, names, candidates),
        bits_for("weight_bits", weight_bits, names, default=DEFAULT_WEIGHT_BITS),
        bits_for("activation_bits", activation_bits, names, default=DEFAULT_ACTIVATION_BITS),
        strict=True,
    )
    bits = {node.name: pair for node, chosen, *pair in options if chosen}

    sources: dict[str, list[str]] = {}  # the initializers that each layer was made from
    with ProgressBar("Rounding", len(bits), unit="nodes") as bar:
        for node in source.nodes:
            if node.name not in bits:
                build.nodes.append(node)
                continue
            bar.note(node.name)
            build.weight_bits, build.activation_bits = bits[node.name]
            _replace(build, node)
            stored = build.constants.sources(weights[node.name]) if weights[node.name] else []
            sources |= {name: [t.name for t in stored] for name in build.calls[-1].layers}
            bar.advance()

    plain = leftovers.plain(build, bits)
    wanted = [value.name for value in (*source.outputs, *build.requests)]
    leftovers.prune(build, wanted, {name for names in sources.values() for name in names})
    leftovers.check_no_nan(build)
    exposed = leftovers.exposed(build, sources)
    whole = [layer.whole(committed=commit) for layer in build.layers]
    data = _client_half(build, whole)
    ClientHalf.parse(data).stages(build.calls)  # what no client could load is refused here
    return Cut(
        "onnx",
        whole,
        lambda path: write_atomically(path, [data]),
        plain,
        exposed,
    )


def _find_weights(build: Builder) -> dict[str, str]:
    """For each node that can be encrypted, its constant, or "" if its weights are attributes."""
    weights, nodes = {}, build.source.nodes
    for node in nodes:
        if node.op_type in (*classical.OPERATORS, *linear_nodes.OPERATORS):
            _check_node(build, node)
        if node.op_type in classical.OPERATORS and node.input[0] not in build.constants:
            weights[node.name] = ""
        elif name := linear_nodes.weight_of(build, node):
            weights[node.name] = name
    if not weights:
        raise ValueError(
            "nothing to encrypt: outside If and Loop, the model has no matrix product, convolution "
            f"or linear model with constant weights. Its operators are {_operators(nodes)}."
        )
    return weights


def _operators(nodes: Sequence[NodeProto]) -> str:
    commonest = [inert(name) for name, _ in Counter(n.op_type for n in nodes).most_common()]
    return ", ".join(commonest[:6] or ["none"]) + (" and others" if len(commonest) > 6 else "")


def _invalid(node: NodeProto, error: Exception) -> FormatError:
    return FormatError(
        f"the {node.op_type} node {named(node.name)} is not valid: {reason(error).rstrip('.')}. "
        "Export the model again from its framework."
    )


def _check_node(build: Builder, node: NodeProto) -> None:
    """Against its schema, so that its inputs and the types of its attributes can be relied on."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, dict(build.source.opsets)
    try:
        if node.domain != MICROSOFT:
            onnx.checker.check_node(node, context)
    except (onnx.checker.ValidationError, ValueError) as error:
        raise _invalid(node, error) from None


def _replace(build: Builder, node: NodeProto) -> None:
    family = classical if node.op_type in classical.OPERATORS else linear_nodes
    try:
        family.replace(build, node)
    except PcmmError:
        raise
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise _invalid(node, error) from None


def _client_half(build: Builder, layers: Sequence[WholeLayer]) -> bytes:
    source = build.source
    scales = {layer.name: build.constant(layer.scale, np.float64) for layer in layers}
    extras = {
        layer.name: {kind: build.constant(a, a.dtype) for kind, a in layer.extras.items()}
        for layer in layers
        if layer.extras
    }
    model = make_model(
        source.opsets,
        build.nodes,
        [*source.inputs, *build.answers],
        [*source.outputs, *build.requests],
        build.initializers.values(),
    )
    describe(model, build.calls, scales, extras)
    return serialized(model)
