"""Limits on what a small ONNX file can make onnx and onnxruntime do before any input is given.

Both infer shapes with no limit of their own, in C++ that nothing can interrupt. Forty nodes
`Gather(g, g)` describe a value with a trillion axes, and forty `Concat(s, s)` as long a list of
sizes. So a quick walk first bounds what they could write down. The bound is generous, and a sound
model may pass it, so such a model is not refused: it is tried in a process whose memory is capped.
"""

import math
import os
import pickle
import resource
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from .._io.limits import LimitError, check_limit
from .graphs import all_nodes, subgraphs

_Result = TypeVar("_Result")

_WEIGHT = 8  # such a value is held several times over before it is rounded and planned


def check_growth(count: int, subject: str) -> None:
    """Refuse `count` values beyond those that the model's own size accounts for."""
    check_limit(
        "max_elements",
        count * _WEIGHT,
        f"{subject} would make {count} values that the model does not store, and each counts as "
        f"{_WEIGHT}",
        "Export the model with its weights stored",
    )


_SAFE_SIZES = 2**20  # which take some 100 MB, with their copies
_LONGEST_GUESS = 1024  # onnx makes no longer list of sizes from a tensor's length alone
_BYTES_OF_A_SIZE = 64

_ON_LISTS = {"Add", "Cast", "Concat", "Div", "Gather", "Identity", "Mul", "Size", "Slice"}
_ON_LISTS |= {"Squeeze", "Sub", "Unsqueeze"}
_ONE_MORE_AXIS = {"ConcatFromSequence", "ExpandDims", "OneHot", "OneHotEncoder", "Optional"}
_ONE_MORE_AXIS |= {"SequenceConstruct", "StringSplit", "Tokenizer", "UnfoldTensor"}
_LETTERS = 52  # of an einsum


class _Bound:
    """Of the sizes that inference may write down: each value's axes, and the lists that it follows.

    onnxruntime follows a list of integers only if it comes from shapes and stored tensors. With
    `any_list`, as in onnx, it may come from anywhere.
    """

    def __init__(self, model: ModelProto, *, any_list: bool) -> None:
        self._any_list = any_list
        self._axes = {"": 0}
        self._entries = {"": 0}
        self._count: float = 0
        self._longest_type = 0  # a size may have a name, which is copied with it
        self._walk(model.graph, 0)
        self.total = self._count * (1 + self._longest_type // (4 * _BYTES_OF_A_SIZE))

    def _note(self, name: str, axes: int) -> None:
        if name:
            self._axes[name] = min(max(axes, self._axes.get(name, 0)), _SAFE_SIZES)
            self._count += self._axes[name]

    def _note_list(self, name: str, entries: int) -> None:
        if name:
            self._entries[name] = min(max(entries, self._entries.get(name, 0)), _SAFE_SIZES)

    def _store(self, name: str, tensor: TensorProto) -> None:
        self._note(name, len(tensor.dims))
        if tensor.data_type in (TensorProto.INT32, TensorProto.INT64):
            self._note_list(name, abs(math.prod(tensor.dims)))

    def _store_sparse(self, name: str, sparse: SparseTensorProto) -> None:
        self._note(name, len(sparse.dims))
        self._count += abs(math.prod(sparse.dims)) // 8  # onnxruntime makes it dense

    def _walk(self, graph: GraphProto, given: int) -> int:
        """Returns the most axes of an output, where the inputs have at most `given`."""
        for tensor in graph.initializer:
            self._store(tensor.name, tensor)
        for sparse in graph.sparse_initializer:
            self._store_sparse(sparse.values.name, sparse)
        for value in (*graph.input, *graph.value_info, *graph.output):
            self._longest_type = max(self._longest_type, value.type.ByteSize())
        for value in graph.input:
            self._note(value.name, max(given, value.type.ByteSize() // 2))
        declared = {v.name: v.type.ByteSize() // 2 for v in (*graph.value_info, *graph.output)}
        for node in graph.node:
            if not all(name in self._axes for name in node.input):  # onnxruntime would sort them
                self._count = math.inf
                break
            axes = self._result_axes(node)
            for name in node.output:
                self._note(name, max(axes, declared.get(name, 0)))
            self._follow_lists(node)
        return max((self._axes.get(value.name, 0) for value in graph.output), default=0)

    def _result_axes(self, node: NodeProto) -> int:
        kind, inputs = node.op_type, node.input
        most = max((self._axes[name] for name in inputs), default=0)
        if bodies := list(subgraphs(node)):
            most = max(most, *(self._walk(body, most) for body in bodies))
            return most if kind == "If" else most + 1  # a loop stacks its results
        written = 0  # the axes that attributes list
        for item in node.attribute:
            if item.name == "num_outputs":
                self._count += abs(item.i)
            elif item.name in ("axes", "shape", "perm", "kernel_shape", "type"):
                written += len(item.ints) + item.tp.ByteSize()
        if kind in ("Shape", "Size", "Flatten", "NonZero", "Range"):
            return 2
        if kind in ("Gather", "GatherBlockQuantized", "GatherND"):
            return sum(self._axes[name] for name in inputs[:2])
        if kind in ("ConstantOfShape", "Expand", "Reshape", "Col2Im", "Unsqueeze") and inputs:
            sizes = inputs[:1] if kind == "ConstantOfShape" else inputs[1:2]
            listed = written + sum(self._entries.get(name, _LONGEST_GUESS) for name in sizes)
            if kind in ("Col2Im", "Unsqueeze"):
                return most + listed
            return max(most, listed) if kind == "Expand" else listed
        if kind in _ONE_MORE_AXIS or kind == "Einsum":
            return most + written + (_LETTERS if kind == "Einsum" else 1)
        if kind in _ON_LISTS:
            return most
        return max(most, written, *(self._entries.get(name, 0) for name in inputs[1:]))

    def _follow_lists(self, node: NodeProto) -> None:
        kind, inputs, output = node.op_type, node.input, next(iter(node.output), "")
        if kind == "Constant":
            for item in node.attribute:
                self._store(output, item.t)
                self._store_sparse(output, item.sparse_tensor)
                self._note_list(output, max(len(item.ints), 1))
        elif kind == "Shape" and inputs:
            self._note_list(output, self._axes[inputs[0]])
        elif kind in _ON_LISTS and (self._any_list or all(n in self._entries for n in inputs)):
            lengths = [self._entries.get(name, _LONGEST_GUESS) for name in inputs]
            if kind == "Gather":
                lengths = lengths[1:]
            self._note_list(output, sum(lengths) if kind == "Concat" else max(lengths, default=0))
            self._count += self._entries.get(output, 0)


_TRIAL_BYTES = 250 * 2**20  # Python and the libraries take a third of that
_TRIAL_SECONDS = 2
_COPIES = 8  # of a model's own bytes
_BYTES_OF_A_NODE = 10_000
_NODES_A_SECOND = 1000


def within_limits(
    step: Callable[..., _Result],
    model: ModelProto,
    *args: Any,
    any_list: bool = False,
    is_doubtful: bool = False,
) -> _Result:
    """`step(model, *args)`, which infers the model's shapes, unless that would get out of hand."""
    if is_doubtful or _Bound(model, any_list=any_list).total >= _SAFE_SIZES:
        nodes, size = sum(1 for _ in all_nodes(model.graph.node)), model.ByteSize()
        memory = _TRIAL_BYTES + _COPIES * size + _BYTES_OF_A_NODE * nodes
        seconds = _TRIAL_SECONDS + nodes // _NODES_A_SECOND + size // 10**7
        trial = subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as growth; growth.run_trial()"],
            input=pickle.dumps((memory, seconds, step, model, args)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            capture_output=True,
            check=False,
        )
        if trial.returncode:
            raise LimitError(
                f"the shapes in the ONNX graph grow without reason: inferring them takes over "
                f"{memory >> 20} MB or {seconds} seconds, for a graph of {nodes} nodes. The file "
                "is damaged or hostile. Export the model again from its framework."
            )
    return step(model, *args)


def run_trial() -> None:
    """The capped process. It fails only for want of memory or time. Other errors will recur."""
    memory, seconds, step, model, args = pickle.load(sys.stdin.buffer)
    used = resource.getrusage(resource.RUSAGE_SELF)
    caps = {
        resource.RLIMIT_DATA: memory,
        resource.RLIMIT_CPU: round(used.ru_utime + used.ru_stime) + seconds,
        resource.RLIMIT_CORE: 0,
    }
    for kind, cap in caps.items():
        if (present := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            cap = min(cap, present)
        resource.setrlimit(kind, (cap, cap))
    try:
        step(model, *args)
    except Exception as error:  # onnxruntime passes a failed allocation on as text
        if isinstance(error, MemoryError) or "alloc" in str(error):
            raise
