"""The ONNX front end: cuts a model at its products, into layers and the client's graph."""

import contextlib
import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx
from onnx import ModelProto, NodeProto
from onnx.checker import ValidationError

from ..._errors import FormatError, PcmmError
from ..._io.files import StrPath, write_atomically
from ..._io.terminal import ProgressBar, escape
from ..._model.draft import TIED, Draft, DraftLayer, RoundedModel, all_tied, shows_offsets
from ..._model.selection import Only, choose
from ..graphs import (
    CONTROL,
    MICROSOFT,
    MULTIPLYING,
    OPSET_OF_SCAN,
    all_nodes,
    attributes,
    named,
    operator_of,
    optional_input,
    remove_nodes,
    subgraphs,
)
from ..run.client import Graph
from ..run.client_half import ClientHalf, Metadata, write_half
from ..run.client_weights import held_weights
from ..runtime import make_model, reason
from . import classical, client_weights, einsum, experts, fused, products, recurrent
from .builder import CALL, Builder, Obstacle
from .constants import Array, Constants, fold_sizes
from .metadata import Stated, make_metadata
from .reading import FlatModel, read_source


class _Family(Protocol):
    """A module that replaces the nodes of some operators."""

    @property
    def OPERATORS(self) -> Sequence[str]: ...

    def weights_of(self, build: Builder, node: NodeProto) -> list[str]:
        """The constants that the node's layers would be made from. It may raise `Obstacle`."""

    def replace(self, build: Builder, node: NodeProto) -> None: ...


_TAKE_A_BIAS = (
    *("Conv", "ConvTranspose", "Gemm", "MatMul"),
    *("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor"),
)
_FAMILIES: list[_Family] = [classical, einsum, fused, products, experts, recurrent]


class _Product(NamedTuple):
    family: _Family
    constants: list[str]


def draft_graph(
    model: ModelProto | StrPath, only: Only = None, exclude: Only = None, **stated: Any
) -> Draft[Graph]:
    """`stated` goes into the metadata. What no client could load is refused here."""
    only, exclude = (list(rule) if isinstance(rule, Iterator) else rule for rule in (only, exclude))
    draft, tied = _cut(read_source(model), only, exclude, Stated(**stated), [])
    if only is None and tied:  # which shows only once the client's graph is known
        del draft
        draft, _ = _cut(read_source(model), only, exclude, Stated(**stated), tied)
    return draft


def _cut(
    source: FlatModel, only: Only, exclude: Only, stated: Stated, tied: Sequence[str]
) -> tuple[Draft[Graph], list[str]]:
    """The nodes in `tied` stay plain. Also gives those whose weights the client has in any case."""
    metadata = make_metadata(source, stated)
    classical.drop_zipmaps(source)
    fold_sizes(source)
    build = Builder(source, Constants(source))
    found = _find_products(build)
    candidates = [node for node in all_nodes(source.nodes) if node.name in found]
    marks = choose(only, [(node.name,) for node in candidates], candidates, exclude)
    chosen = {n: found[n] for n in itertools.compress(found, marks) if n not in tied}
    if not chosen:
        raise all_tied(tied[0])
    left_out = [name for name in found if name not in chosen]
    build.make_room(len(chosen))
    with ProgressBar("Cutting", len(chosen), unit="nodes") as bar:
        _rewrite(build, source.nodes, chosen, bar)
    layers = list(_with_what_follows(build))

    plain = client_weights.plain(build, chosen, left_out) | dict.fromkeys(tied, TIED)
    stored = {
        node: [tensor.name for name in constants for tensor in build.constants.sources(name)]
        for node, (_, constants) in chosen.items()
    }
    client_weights.prune(build, {name for names in stored.values() for name in names})
    client_weights.check_no_nan(build)
    alive = {node.name for node in all_nodes(build.nodes)}
    plain = {name: kind for name, kind in plain.items() if name in alive} | build.kept
    exposed, held = client_weights.tied(build, stored)
    layers = [dataclasses.replace(layer, exposed_as=exposed.get(layer.name)) for layer in layers]
    geometries = {layer.name: layer.geometry for layer in layers}
    graph = Graph(_client_half(build, metadata), plain, geometries)
    return Draft(layers, [(name,) for name in left_out], graph.with_layers), held


def _within_reach(nodes: Iterable[NodeProto], opset: int) -> Iterator[NodeProto]:
    """The nodes at which a client can stop."""
    for node in nodes:
        yield node
        if node.op_type in CONTROL and (node.op_type != "Scan" or opset >= OPSET_OF_SCAN):
            for graph in subgraphs(node):
                yield from _within_reach(graph.node, opset)


def _find_products(build: Builder) -> dict[str, _Product]:
    """For each node that can be encrypted, by its name."""
    found, obstacles = {}, {}
    reached = {node.name for node in _within_reach(build.source.nodes, build.source.opsets[""])}
    for node in all_nodes(build.source.nodes):
        if operator_of(node) in MULTIPLYING:
            try:
                if node.name not in reached:
                    raise Obstacle("is inside an operator in which a client cannot stop")
                found[node.name] = _product(build, node)
            except Obstacle as obstacle:
                obstacles[node.name] = f"the {node.op_type} node {named(node.name)} {obstacle}"
    if not found:
        raise ValueError(f"nothing to encrypt: {_cause(build.source, obstacles)}.")
    return found


def _product(build: Builder, node: NodeProto) -> _Product:
    if build.constants.makes(node):
        raise Obstacle("works on constants alone, and never meets an input")
    obstacles = []
    for family in (family for family in _FAMILIES if operator_of(node) in family.OPERATORS):
        try:
            with _blaming(node):
                _check_schema(build, node)
                return _Product(family, family.weights_of(build, node))
        except Obstacle as obstacle:
            obstacles.append(obstacle)
    raise obstacles[0] if obstacles else Obstacle("has no encrypted form")


def _cause(source: FlatModel, obstacles: Mapping[str, str]) -> str:
    if obstacles:
        first, *others = obstacles.values()
        return first + (f". Nor can {len(others)} more be encrypted" if others else "")
    counts = Counter(node.op_type for node in all_nodes(source.nodes))
    commonest = [escape(name) for name, _ in counts.most_common()]
    return (
        "the model has no matrix product, convolution, recurrence or linear model. Its operators "
        f"are {', '.join(commonest[:6] or ['none'])}{' and others' * (len(commonest) > 6)}"
    )


@contextlib.contextmanager
def _blaming(node: NodeProto) -> Iterator[None]:
    """Whatever trips over the node's attributes or shapes is the file's fault."""
    try:
        yield
    except PcmmError:
        raise
    except (ArithmeticError, LookupError, TypeError, ValueError, ValidationError) as error:
        raise FormatError(
            f"the {node.op_type} node {named(node.name)} is not valid: "
            f"{reason(error).rstrip('.')}. Export the model again from its framework."
        ) from None


def _check_schema(build: Builder, node: NodeProto) -> None:
    """So that the node's inputs and the types of its attributes can be relied on."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, dict(build.source.opsets)
    if node.domain != MICROSOFT:
        onnx.checker.check_node(node, context)


def _rewrite(
    build: Builder, nodes: Iterable[NodeProto], chosen: Mapping[str, _Product], bar: ProgressBar
) -> None:
    for node in nodes:
        if node.name in chosen:
            bar.note(node.name)
            build.owner = node.name
            with _blaming(node):
                chosen[node.name].family.replace(build, node)
            bar.advance()
        elif node.op_type in CONTROL:
            build.nodes.append(copy := NodeProto())
            copy.CopyFrom(node)
            for old, new in zip(subgraphs(node), subgraphs(copy), strict=True):
                with build.subgraph() as inner:
                    _rewrite(build, old.node, chosen, bar)
                del new.node[:]
                new.node.extend(inner)
        else:
            build.nodes.append(node)


def _with_what_follows(build: Builder) -> Iterator[DraftLayer]:
    """The layers, with the biases that the graph adds to them, and what their batch norms show."""
    nodes = {node.name: node for node in all_nodes(build.source.nodes)}
    readers = defaultdict(list)
    for node in nodes.values():
        for name in node.input:
            readers[name].append(node)
    for layer in build.layers.values():
        node = nodes[layer.names[1]]
        if node.op_type not in _TAKE_A_BIAS or layer.exact or node.input[0] in build.constants:
            yield layer
            continue
        kind, constants = "", []
        if len(following := readers[node.output[0]]) == 1:
            kind = following[0].op_type
            if kind in ("Add", "BatchNormalization"):
                constants = [build.constants[n] for n in following[0].input if n in build.constants]
        is_norm = kind == "BatchNormalization" and len(constants) == 4
        is_norm = is_norm and constants[2].shape == constants[3].shape
        yield dataclasses.replace(
            layer,
            later_bias=_bias(build, node, layer, constants if kind == "Add" else []),
            has_offsets=is_norm and shows_offsets(*constants[2:]),
        )


def _bias(build: Builder, node: NodeProto, layer: DraftLayer, added: list[Array]) -> Array | None:
    """For each output, the sum of the node's own bias and of what is `added` to it."""
    options, channels = attributes(node), layer.geometry.channel_shape
    terms = [np.array(options.get("intercepts", options.get("rho", [])))]
    if (own := optional_input(node, 2)) in build.constants:
        terms.append(build.constants[own] * options.get("beta", 1))
    terms += [term for term in added if term.shape[-len(channels) :] == channels]
    bias = np.zeros(channels[0])
    with np.errstate(all="ignore"):
        bias += sum(term.ravel() for term in terms if term.size in (1, len(bias)))
        bias /= options.get("alpha", 1)
    return bias if bias.any() and np.isfinite(bias).all() else None


def _client_half(build: Builder, metadata: Metadata) -> bytes:
    source = build.source
    outermost = {name for node in build.nodes for name in node.output}
    model = make_model(
        source.opsets,
        build.nodes,
        [*source.inputs, *build.answers],
        [*source.outputs, *(value for value in build.requests if value.name in outermost)],
        build.initializers.values(),
    )
    remove_nodes(model.graph, lambda node: node.op_type == CALL)
    return write_half(model, build.calls, metadata)


def rounded_graph(graph: Graph) -> RoundedModel:
    half = ClientHalf.parse(graph.client_half)
    return RoundedModel(
        "onnx",
        graph.layers,
        graph.plain,
        held_weights(graph.client_half),
        client_weights.copied(half.model, graph.layers),
        write_client=lambda path, arrays: write_atomically(path, [half.with_arrays(arrays)]),
    )
