"""Follows the input's values through a client half, to find the requests that would show them.

The server sees which layers are asked for, in which shapes, and when. So no value may reach the
shape of a request, or a condition or a trip count that comes before or around one.

The graph may be hostile. An operator that is not listed here is taken to make a shape of any value,
a name that is defined twice has the taints of both, and no shape that the graph declares for its
own results is believed.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from onnx import GraphProto, NodeProto, TensorProto

from ..._client.forward import Leak
from ..graphs import MICROSOFT, all_nodes, attributes, named, operator_of, subgraphs, writes
from ..runtime import MOST_AXES, to_array
from .calls import Call, MatMulCall

Axes = tuple[bool, ...]


class _Taint(NamedTuple):
    """What of a value depends on the input's values.

    `sizes` says so for each axis, or for the whole shape where the count of axes is not known.
    """

    values: bool
    sizes: Axes | bool

    @property
    def shape(self) -> bool:
        return any(self.sizes) if isinstance(self.sizes, tuple) else self.sizes

    @property
    def axes(self) -> Axes:
        if not isinstance(self.sizes, tuple):
            raise LookupError("the count of axes is not known")
        return self.sizes

    def joined(self, other: "_Taint") -> "_Taint":
        values = self.values or other.values
        ours, theirs = self.sizes, other.sizes
        if isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
            return _Taint(values, tuple(a or b for a, b in zip(ours, theirs, strict=True)))
        return _Taint(values, self.shape or other.shape)


_PUBLIC, _TAINTED = _Taint(False, False), _Taint(True, True)


def _operators(standard: str, of_onnxruntime: str = "") -> list[str]:
    return [*standard.split(), *(f"{MICROSOFT}.{name}" for name in of_onnxruntime.split())]


_AS_FIRST_INPUT = _operators(
    """Abs Acos Acosh Affine Asin Asinh Atan Atanh BatchNormalization Bernoulli Binarizer BitwiseNot
    Cast CastLike CategoryMapper Ceil Celu Clip Cos Cosh CumProd CumSum DequantizeLinear Dropout
    DynamicQuantizeLinear Elu Erf Exp Expm1 EyeLike Floor Gelu GroupNormalization HardSigmoid
    HardSwish Hardmax Identity ImageScaler Imputer InstanceNormalization IsInf IsNaN LRN
    LabelEncoder LayerNormalization LeakyRelu Log Log1p LogCumSumExp LogSoftmax LpNormalization
    MeanVarianceNormalization Mish Neg Normalizer Not ParametricSoftplus QuantizeLinear
    RMSNormalization RandomNormalLike RandomUniformLike Reciprocal RegexFullMatch Relu
    ReverseSequence Round Scale ScaledTanh Scaler Scatter ScatterElements ScatterND Selu Shrink
    Sigmoid Sign SimplifiedLayerNormalization Sin Sinh Softmax Softplus Softsign Sqrt Swish Tan Tanh
    TensorScatter ThresholdedRelu Trilu""",
    "DequantizeLinear FastGelu Gelu MurmurHash3 QuantizeLinear QuickGelu Trilu",
)
_BROADCASTING = _operators(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or PRelu Pow StringConcat Sub Sum Where Xor"""
)
_REDUCING = _operators(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)
_READING_SHAPES = _operators("OptionalHasElement SequenceLength Shape Size")
_OTHERS_BY_SHAPES = _operators(
    """ArgMax ArgMin ArrayFeatureExtractor Attention AveragePool BitCast CausalConvWithState Concat
    ConcatFromSequence Constant Conv ConvInteger ConvTranspose Crop DeformConv DepthToSpace Det
    DictVectorizer Einsum FeatureVectorizer Flatten GRU Gather GatherElements GatherND GeGLU Gemm
    GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample GroupedMatMul LSTM LinearAttention
    LinearClassifier LinearRegressor LpPool MatMul MatMulInteger MaxPool MaxRoiPool Multinomial
    NegativeLogLikelihoodLoss OneHotEncoder Optional OptionalGetElement QLinearConv QLinearMatMul
    RNN RandomNormal RandomUniform RoiAlign RotaryEmbedding SVMClassifier SVMRegressor
    SequenceConstruct SequenceEmpty SoftmaxCrossEntropyLoss SpaceToDepth SwiGLU TfIdfVectorizer
    Transpose TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ZipMap""",
    """AttnLSTM BiasGelu CDist CausalConvWithState DynamicQuantizeLSTM DynamicQuantizeMatMul
    EmbedLayerNormalization FusedConv FusedGemm FusedMatMul GatedRMSNorm GatherBlockQuantized
    GatherND GridSample Inverse LinearAttention MRotaryEmbedding MatMulBnb4 MatMulInteger16
    MatMulIntegerToFloat MatMulNBits MaxpoolWithMask MoE NGramRepeatBlock NhwcMaxPool QAttention
    QEmbedLayerNormalization QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearConv
    QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere
    QMoE RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization TransposeMatMul
    UnfoldTensor WordConvEmbedding""",
)
_SIZED_BY_SECOND = _operators(
    """AffineGrid CenterCropPad Expand OneHot Reshape SequenceAt SequenceErase Split SplitToSequence
    Squeeze Tile TopK Unsqueeze Upsample""",
    "ExpandDims Pad",
)
_SIZING: dict[str, tuple[int, ...]] = {
    **dict.fromkeys((*_AS_FIRST_INPUT, *_BROADCASTING, *_READING_SHAPES, *_OTHERS_BY_SHAPES), ()),
    **dict.fromkeys(_operators("BlackmanWindow ConstantOfShape HammingWindow HannWindow"), (0,)),
    **dict.fromkeys((*_SIZED_BY_SECOND, *_REDUCING), (1,)),
    **dict.fromkeys(_operators("MaxUnpool SequenceInsert", "ConvTransposeWithDynamicPads"), (2,)),
    **dict.fromkeys(("Col2Im", "DFT"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    **dict.fromkeys(("DynamicSlice", "Resize", "Slice"), (1, 2, 3, 4)),
    **dict.fromkeys(_operators("Range", "Range"), (0, 1, 2)),
    "MelWeightMatrix": (0, 1),
    f"{MICROSOFT}.Attention": (6,),
    f"{MICROSOFT}.CropAndResize": (3,),
    f"{MICROSOFT}.DecoderMaskedMultiHeadAttention": (7, 8),
    f"{MICROSOFT}.GatedDeltaNet": (9, 10),
    f"{MICROSOFT}.GroupQueryAttention": (6,),
    f"{MICROSOFT}.MultiHeadAttention": (8,),
    f"{MICROSOFT}.SparseAttention": (7,),
}
"""For each operator that is known, the inputs whose values its results' shapes depend on."""

KNOWN_OPERATORS = frozenset(_SIZING)


class _Operands(NamedTuple):
    """A node, with the taints of its inputs. `setting` is its second input, if that is stored."""

    node: NodeProto
    inputs: Sequence[_Taint]
    setting: TensorProto | None

    def option(self, name: str, default: int) -> int:
        return int(attributes(self.node).get(name, default))

    def integers(self, attribute: str) -> list[int]:
        """The list that early opsets give as this attribute, and later ones as the second input."""
        if not any(self.node.input[1:]):
            return list(attributes(self.node).get(attribute, []))
        if self.setting is None or self.setting.data_type != TensorProto.INT64:
            raise LookupError("the list is computed")
        return [int(number) for number in to_array(self.setting).ravel()]


def _broadcast(given: _Operands) -> Axes:
    backwards = (reversed(each.axes) for each in given.inputs)
    return tuple(map(any, itertools.zip_longest(*backwards)))[::-1]


def _reduced(given: _Operands) -> Axes:
    listed, keeps = given.integers("axes"), given.option("keepdims", 1)
    if not listed and given.option("noop_with_empty_axes", 0):
        return given.inputs[0].axes
    if not listed and not keeps:
        return ()
    axes = dict(enumerate(given.inputs[0].axes))
    for axis in {axis % len(axes) for axis in listed or axes}:
        if keeps:
            axes[axis] = False
        else:
            del axes[axis]
    return tuple(axes.values())


def _reshaped(given: _Operands) -> Axes:
    """A size of 0 is copied, and one of -1 is what the others leave."""
    return tuple(size <= 0 and given.inputs[0].shape for size in given.integers("shape"))


def _flattened(given: _Operands) -> Axes:
    axes, at = given.inputs[0].axes, given.option("axis", 1)
    return any(axes[:at]), any(axes[at:])


def _unsqueezed(given: _Operands) -> Axes:
    axes, listed = list(given.inputs[0].axes), given.integers("axes")
    count = len(axes) + len(listed)
    for axis in sorted(axis % count for axis in listed):
        axes.insert(axis, False)
    return tuple(axes)


def _gathered(given: _Operands) -> Axes:
    table, places = (each.axes for each in given.inputs)
    at = given.option("axis", 0) % len(table)
    return *table[:at], *places, *table[at + 1 :]


def _compressed(given: _Operands) -> Axes:
    if "axis" not in attributes(given.node):
        return (True,)
    axes = list(given.inputs[0].axes)
    axes[given.option("axis", 0)] = True
    return tuple(axes)


def _tokens(given: _Operands) -> Axes:
    return *given.inputs[0].axes, True


def _normalized(given: _Operands) -> Axes | bool:
    if "stopwords" in attributes(given.node):
        return *given.inputs[0].axes[:-1], True
    return given.inputs[0].sizes


_BY_AXIS: dict[str, Callable[[_Operands], Axes | bool]] = {
    **dict.fromkeys(_AS_FIRST_INPUT, lambda given: given.inputs[0].sizes),
    **dict.fromkeys(_BROADCASTING, _broadcast),
    **dict.fromkeys(_REDUCING, _reduced),
    **dict.fromkeys(_operators("StringSplit", "Tokenizer"), _tokens),
    "Compress": _compressed,
    "Flatten": _flattened,
    "Gather": _gathered,
    "Reshape": _reshaped,
    "Size": lambda _: (),
    "StringNormalizer": _normalized,
    "TfIdfVectorizer": lambda given: (*given.inputs[0].axes[:-1], False),
    "Unsqueeze": _unsqueezed,
}
"""The sizes of the first result, for the operators that may drop a count of tokens on its way."""


def _results(given: _Operands) -> list[_Taint]:
    """The taint of each output of a node that has no subgraph."""
    operator, inputs = operator_of(given.node), given.inputs
    sizing = _SIZING.get(operator, range(len(inputs)))
    shape = any(x.shape or (x.values and at in sizing) for at, x in enumerate(inputs))
    values = shape
    if operator not in _READING_SHAPES:
        read = inputs[:1] if operator == "CastLike" else inputs  # whose second gives only a type
        values = any(x.values or x.shape for x in read)
    results = [_Taint(values, shape) for _ in given.node.output]
    if operator in _BY_AXIS and results:
        try:
            sizes = _BY_AXIS[operator](given)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return results
        if isinstance(sizes, tuple) and len(sizes) <= MOST_AXES:
            sizes = tuple(size and values for size in sizes)
            results[0] = _Taint(values, sizes)
        elif isinstance(sizes, bool):
            results[0] = _Taint(values, sizes)
    if operator == "StringSplit" and len(results) == 2:  # the count of each text's tokens
        results[1] = _Taint(values, inputs[0].sizes)
    return results


class _Step(NamedTuple):
    """`rule` gives the taints of `outputs` from those of `inputs`."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    rule: Callable[[list[_Taint]], list[_Taint]]
    node: NodeProto | None = None


def _passed(source: str, target: str) -> _Step:
    return _Step([source], [target], lambda taints: taints)


def _sliced(source: str, target: str) -> _Step:
    """Into or out of a body, which takes an axis away or adds one."""
    return _Step([source], [target], lambda taints: [_Taint(taints[0].values, taints[0].shape)])


def _answered(call: Call) -> _Step:
    def rule(taints: list[_Taint]) -> list[_Taint]:
        keeps_axes = isinstance(call, MatMulCall) and len(call.shape) == 2
        if keeps_axes and not taints[0].shape:
            return [_Taint(True, taints[0].sizes)]
        return [_Taint(True, taints[0].shape)]

    return _Step([call.input], [call.output], rule)


def _crossings(node: NodeProto, body: GraphProto) -> Iterator[_Step]:
    """The steps by which values enter a subgraph, go round it, and leave it."""
    given, outputs = list(node.input), list(node.output)
    inputs, results = ([value.name for value in each] for each in (body.input, body.output))
    match operator_of(node):
        case "If":
            yield from map(_passed, results, outputs)
            return
        case "Loop":
            yield from map(_sliced, given[:2], inputs[:2])
            yield from map(_sliced, results[:1], inputs[1:2])
            given, inputs, results = given[2:], inputs[2:], results[1:]
            states = len(given)
        case "Scan" if len(given) == len(inputs):  # opset 8's has one more
            states = max(len(given) - _scanned(node), 0)
        case "SequenceMap":
            states = 0
        case _:
            for name in (*inputs, *outputs):
                yield _Step([], [name], lambda _: [_TAINTED], node)
            return
    for sources, targets in itertools.product((given, results), (inputs, outputs)):
        yield from map(_passed, sources[:states], targets[:states])
    yield from map(_sliced, given[states:], inputs[states:])
    yield from map(_sliced, results[states:], outputs[states:])


def _scanned(node: NodeProto) -> int:
    return next((item.i for item in node.attribute if item.name == "num_scan_inputs"), 0)


class _Flow:
    """The taint of every value in a graph. `causes` has the node that tainted each shape."""

    def __init__(self, graph: GraphProto, calls: Sequence[Call]) -> None:
        self._taints: dict[str, _Taint] = {"": _PUBLIC}
        self.causes: dict[str, NodeProto] = {}
        nodes = list(all_nodes(graph.node))
        graphs = [graph, *(body for node in nodes for body in subgraphs(node))]
        tensors = [tensor for each in graphs for tensor in each.initializer]
        sparse = [tensor.values.name for each in graphs for tensor in each.sparse_initializer]
        answers = [call.output for call in calls]
        defined = Counter([*answers, *(tensor.name for tensor in tensors)])
        defined.update(value.name for each in graphs for value in each.input)
        defined.update(name for node in nodes for name in node.output)
        defined.update(sparse)
        self._stored = {tensor.name: tensor for tensor in tensors if defined[tensor.name] == 1}
        for tensor in tensors:
            self._raise(tensor.name, _Taint(False, (False,) * len(tensor.dims)))
        for name in sparse:  # export writes none
            self._raise(name, _TAINTED)
        for value in graph.input:
            if value.name not in answers:  # a client holds each input to its declared axes
                tensor_type = value.type.tensor_type
                known = bool(tensor_type.elem_type) and tensor_type.HasField("shape")
                sizes = (False,) * len(tensor_type.shape.dim) if known else False
                self._raise(value.name, _Taint(True, sizes))
        steps = [*map(_answered, calls), *(step for node in nodes for step in self._steps(node))]
        self._settle(steps)
        # A step that never got its inputs would pass on no taint at all.
        if unknown := {name for step in steps for name in step.inputs} - self._taints.keys():
            self._taints |= dict.fromkeys(unknown, _TAINTED)
            self._settle(steps)

    def __getitem__(self, name: str) -> _Taint:
        return self._taints.get(name, _TAINTED)

    def _steps(self, node: NodeProto) -> Iterator[_Step]:
        if bodies := list(subgraphs(node)):
            for body in bodies:
                yield from _crossings(node, body)
            return
        inputs = list(node.input)
        setting = self._stored.get(inputs[1]) if len(inputs) > 1 else None
        if setting is not None and any(size > MOST_AXES for size in setting.dims):
            setting = None
        yield _Step(inputs, node.output, lambda x: _results(_Operands(node, x, setting)), node)

    def _raise(self, name: str, taint: _Taint) -> bool:
        """Add to a value's taint, and say whether that changed it."""
        if not name:
            return False
        before = self._taints.get(name)
        self._taints[name] = taint if before is None else before.joined(taint)
        return self._taints[name] != before

    def _settle(self, steps: Sequence[_Step]) -> None:
        """Take each step once it has its inputs, and again if one changes. Taints only grow."""
        readers = defaultdict(list)
        for index, step in enumerate(steps):
            for name in set(step.inputs):
                readers[name].append(index)
        queue = list(range(len(steps)))
        queued = set(queue)
        while queue:
            queued.remove(index := heapq.heappop(queue))
            step = steps[index]
            if not all(name in self._taints for name in step.inputs):
                continue
            results = step.rule([self._taints[name] for name in step.inputs])
            for name, taint in zip(step.outputs, results, strict=True):
                if self._raise(name, taint):
                    for reader in set(readers[name]) - queued:
                        heapq.heappush(queue, reader)
                        queued.add(reader)
                    if taint.shape:
                        self._blame(name, step)

    def _blame(self, name: str, step: _Step) -> None:
        earlier = (self.causes[source] for source in step.inputs if source in self.causes)
        if (cause := next(earlier, step.node)) is not None:
            self.causes.setdefault(name, cause)

    def steers(self, node: NodeProto) -> bool:
        """Whether the input's values decide which of the node's subgraphs run, or how often."""
        if not (bodies := list(subgraphs(node))):
            return False
        given = [self[name] for name in node.input]
        match operator_of(node):
            case "If":
                return any(x.values for x in given)
            case "Loop":
                onward = [self[value.name] for body in bodies for value in body.output[:1]]
                return any(x.values for x in (*given[:2], *onward))
            case "Scan" | "SequenceMap" if all(len(body.input) == len(given) for body in bodies):
                return any(x.shape for x in given[-_scanned(node) :])
        return True


def find_leak(graph: GraphProto, calls: Sequence[Call], levels: Mapping[str, int]) -> Leak | None:
    """`levels` has the first stage that can read each of the outermost graph's values."""
    if not calls:
        return None
    flow = _Flow(graph, calls)
    if misshapen := [call for call in calls if flow[call.input].shape]:
        cause = flow.causes.get(misshapen[0].input)
        where = "the graph" if cause is None else _described(cause)
        return Leak(_layers(misshapen), f"{where} makes a shape of them")

    # A stage runs its nodes and then its calls, whose answers are of the next level.
    answered = {call.input: levels[call.output] for call in calls if call.output in levels}
    requests = {call.input for call in calls}
    steering: list[tuple[int, NodeProto]] = []
    for outer in graph.node:
        if any(subgraphs(outer)) and writes(outer):
            level, nodes = levels[writes(outer)[0]], list(all_nodes([outer]))
            own = {name for node in nodes[1:] for name in node.output} & requests
            answered |= {name: max(level, answered.get(name, 0)) for name in own}
            stage = level - 1 if own else level
            steering += [(stage, node) for node in nodes if flow.steers(node)]
    if steering:
        stage, node = min(steering, key=lambda pair: pair[0])
        if later := [call for call in calls if answered.get(call.input, stage + 1) > stage]:
            return Leak(_layers(later), f"they steer {_described(node)}")
    return None


def _layers(calls: Sequence[Call]) -> list[str]:
    return [name for call in calls for name in call.layers]


def _described(node: NodeProto) -> str:
    return f"the {named(node.op_type)[1:-1]} node {named(node.name or ' '.join(node.output))}"
