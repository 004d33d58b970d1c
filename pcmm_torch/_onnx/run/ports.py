"""A graph's inputs and outputs, and its inputs as the columns of a table or a frame."""

import dataclasses
import math
import unicodedata
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ..._data.names import candidates, find_columns, folded, listed
from ..._errors import FormatError, RangeError, UnsupportedError
from ..._io.extras import is_tensor
from ..._io.plain import to_numpy
from ..._io.record import REMEDY
from ..._pickles import pickled
from ..graphs import attributes, named
from ..runtime import to_array

_PASSABLE = {
    *(TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.BOOL),
    *(TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64),
    *(TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64),
    TensorProto.STRING,
}


@pickled
class Port(NamedTuple):
    """In `shape`, a name or None is a dynamic axis. `dtype` is None for what is not a tensor."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype[Any] | None

    @classmethod
    def of(cls, value: ValueInfoProto) -> Self:
        tensor = value.type.tensor_type
        if not tensor.elem_type:
            return cls(value.name, None, None)
        if tensor.elem_type not in _PASSABLE:
            names = {number: name for name, number in TensorProto.DataType.items()}
            raise UnsupportedError(
                f"the model's {named(value.name)} has the type {names.get(tensor.elem_type)}, "
                "which cannot pass to or from onnxruntime. Export the model in float32 or float16."
            )
        sizes = (d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim)
        shape = tuple(sizes) if tensor.HasField("shape") else None
        return cls(value.name, shape, np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)))

    def shape_text(self) -> str:
        sizes = [str(size) if isinstance(size, int) else "any" for size in self.shape or ()]
        return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"

    def feed(self, value: Any) -> Any:
        """`value` as onnxruntime takes it for this input."""
        if self.dtype is None:
            return [_detached(item) for item in value] if isinstance(value, list | tuple) else value
        subject = f"the input {named(self.name)}"
        array = _strings(value, subject) if self.dtype == object else _numbers(value, self, subject)
        if self.shape is not None and (
            len(self.shape) != array.ndim
            or any(
                isinstance(n, int) and n != m for n, m in zip(self.shape, array.shape, strict=True)
            )
        ):
            batch = self.shape[:1] == (1,) and array.shape[1:] == self.shape[1:] and array.ndim
            raise ValueError(
                f"{subject} has shape {array.shape}, but the model takes {self.shape_text()}."
                + (" Its batch is fixed, so give it one sample at a time." if batch else "")
            )
        return array


def _detached(item: Any) -> Any:
    return item.numpy(force=True) if is_tensor(item) else item


def _strings(value: Any, subject: str) -> np.ndarray:
    array = np.array(_detached(value), dtype=object)
    if not all(isinstance(item, str) for item in array.flat):
        raise TypeError(f"{subject} takes strings, in a list or an array.")
    return array


def _numbers(value: Any, port: Port, subject: str) -> np.ndarray:
    """Any number may become a float. An integer input takes only what it can hold exactly."""
    array, dtype = to_numpy(value, subject), np.dtype(port.dtype)
    if dtype.kind != "f" and array.dtype.kind == "f" and array.size:
        raise TypeError(f"{subject} takes {dtype}, not floats. Round and cast it first.")
    with np.errstate(over="ignore"):
        cast = np.asarray(array, dtype, order="C")
    if cast.dtype != array.dtype:
        lost = np.isinf(cast) & (abs(array) != np.inf) if dtype.kind == "f" else cast != array
        if lost.any():
            raise RangeError(f"{subject} holds {array[lost][0]}, which {dtype} cannot hold.")
    return cast


GAPS = ("", "na", "n/a", "nan", "-nan", "<na>", "#n/a", "#na", "null", "none")
"""How files spell a missing value, in lower case. pandas reads these so too."""

Place = Callable[[int], str]

_TAKE_NAN = ("Imputer", "IsNaN", "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
_KEEP_VALUES = ("Identity", "Cast", "Concat", "Imputer", "Flatten", "Squeeze", "Unsqueeze")
_MOST_COLUMNS = 2**20


@dataclasses.dataclass(eq=False)
class Column:
    """`name` is empty if the model has none for it. `gap` stands for a missing value, if any can.

    `known` has the categories of its encoders. If `strict`, one of those fails on any other.
    """

    name: str
    port: Port
    used: bool = False
    gap: Any = None
    known: dict[Any, None] = dataclasses.field(default_factory=dict)
    strict: bool = False

    @property
    def is_text(self) -> bool:
        return self.port.dtype == object

    def numbers(self, values: NDArray[Any], place: Place, notes: list[str]) -> NDArray[Any]:
        """`values`, in which NaN is a missing one, as the model takes them."""
        gaps = np.flatnonzero(values != values)
        if self.known:
            narrow = self.port.dtype == np.float32 and values.dtype.kind == "f"
            with np.errstate(over="ignore"):
                known = np.isin(values.astype(np.float32) if narrow else values, [*self.known])
            if (rows := np.flatnonzero(~known & (values == values))).size:
                self._unknown(f"{place(rows[0])} is {values[rows[0]]}", len(rows), notes)
        if not gaps.size:
            return values
        if self.gap is None:
            whole = np.dtype(self.port.dtype).kind != "f"
            why = "takes only whole numbers there" if whole else "has no imputer for that column"
            raise FormatError(
                f"{place(gaps[0])} is missing, but the model {why}. Fill it in, or remove the row."
            )
        notes.append(f"{place(gaps[0])} is missing{_more(len(gaps))}, which the model fills in")
        return np.where(values != values, self.gap, values)

    def text(self, cells: Sequence[str | None], place: Place, notes: list[str]) -> NDArray[Any]:
        """`cells`, in which None is a missing one, as the model takes them."""
        values = np.array(cells, object)
        gaps = np.flatnonzero([cell is None for cell in cells])
        if gaps.size and self.gap is not None:
            notes.append(f"{place(gaps[0])} is missing{_more(len(gaps))}, which the model allows")
        values[gaps] = "" if self.gap is None else self.gap
        if self.known and (rows := [i for i, cell in enumerate(values) if cell not in self.known]):
            shown = "missing" if (cell := cells[rows[0]]) is None else repr(cell[:60])
            self._unknown(f"{place(rows[0])} is {shown}", len(rows), notes)
        return values

    def as_known(self, cells: Sequence[str], place: Place, notes: list[str]) -> list[str | None]:
        """A file's cells as the categories that they spell, with None for a missing value."""
        meanings: dict[str, str | None] = {}
        bare, alike = _by(_bare, self.known), _by(_loose, self.known)
        for row, cell in enumerate(cells):
            if cell in meanings:
                continue
            same, near = bare.get(_bare(cell), []), alike.get(_loose(cell), [])
            missing = cell.lower() in GAPS and bool(self.known)
            found = cell if cell in self.known else same[0] if same else None
            if found is None and not missing:
                found = near[0] if len(near) == 1 else cell
            meanings[cell] = found
            if found is not None and (len(same) > 1 or _bare(found) != _bare(cell)):
                notes.append(f"{place(row)} is {cell[:60]!r}, taken as the category {found[:60]!r}")
        return [meanings[cell] for cell in cells]

    def _unknown(self, first: str, count: int, notes: list[str]) -> None:
        if self.strict:
            raise FormatError(
                f"{first}, but the model takes only {listed(self.known)} there. Correct it, or "
                "remove the row."
            )
        notes.append(f"{first}{_more(count)}, which is not a category that the model knows")


def _more(count: int) -> str:
    return f" (the first of {count:,})" * (count > 1)


def _bare(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _loose(text: str) -> str:
    return folded(text).rstrip(".")


def _by(key: Callable[[str], str], texts: Collection[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for text in texts:
        groups.setdefault(key(text), []).append(text)
    return groups


def width_of(port: Port) -> int | None:
    """The values in one sample, if that is fixed."""
    if port.dtype is None or port.shape is None:
        return None
    batched = port.shape[:1] == (1,) or not all(isinstance(n, int) for n in port.shape[:1])
    sizes = [size for size in port.shape[batched:] if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(port.shape) - batched else None


def columns_of(model: ModelProto, ports: Sequence[Port], features: Sequence[str]) -> list[Column]:
    """One for each value of a sample, or none for a model that takes plain numbers by position."""
    widths = [width_of(port) or _MOST_COLUMNS + 1 for port in ports]
    if features and len(features) != sum(widths):
        raise FormatError(f"the client half's features do not fit its inputs. {REMEDY}")
    names = features or [port.name for port in ports if max(widths) == 1]
    prepares = any(node.op_type in (*_TAKE_NAN, "OneHotEncoder") for node in model.graph.node)
    if not (names or prepares) or sum(widths) > _MOST_COLUMNS:
        return []
    owners = [port for port, width in zip(ports, widths, strict=True) for _ in range(width)]
    columns = [Column(*pair) for pair in zip(names or [""] * len(owners), owners, strict=True)]
    _trace(model, ports, columns)
    return columns


class _Carried(NamedTuple):
    """The columns that a value depends on. If `as_given`, it is just those, side by side."""

    columns: list[Column]
    as_given: bool


def _trace(model: ModelProto, ports: Sequence[Port], columns: Sequence[Column]) -> None:
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    carried = {port.name: _Carried([], True) for port in ports}
    for column in columns:
        carried[column.port.name].columns.append(column)
    read = {name for node in model.graph.node for name in node.input}
    read |= {value.name for value in model.graph.output}
    branches = any(item.HasField("g") for node in model.graph.node for item in node.attribute)
    for column in columns:
        column.used = branches or column.port.name in read
    for node in model.graph.node:
        # An imputer of text is Where(missing, filler, column).
        inputs = node.input[2:] if node.op_type == "Where" else node.input
        if sources := [carried[name] for name in inputs if name in carried]:
            given = [column for source in sources for column in source.columns]
            value = _Carried(given, all(source.as_given for source in sources))
            _learn(node, value)
            carried |= dict.fromkeys(node.output, _passed_on(node, value, len(sources), constants))


def _passed_on(
    node: NodeProto, value: _Carried, sources: int, constants: dict[str, TensorProto]
) -> _Carried:
    kind, columns = node.op_type, value.columns
    if value.as_given and len(columns) <= _MOST_COLUMNS:
        whole = sources == len(node.input) or kind != "Concat"
        if (kind in _KEEP_VALUES and whole) or (kind in ("Reshape", "Where") and sources == 1):
            return value
        index = constants.get(node.input[-1])
        picks = kind == "ArrayFeatureExtractor" or (kind == "Gather" and _attribute(node, "axis"))
        if picks and index is not None and index.data_type == TensorProto.INT64:
            chosen = to_array(index).ravel().tolist()
            if all(-len(columns) <= i < len(columns) for i in chosen):
                return _Carried([columns[i] for i in chosen], True)
    return _Carried([*dict.fromkeys(columns)], False)


def _attribute(node: NodeProto, name: str) -> int:
    return next((item.i for item in node.attribute if item.name == name), 0)


def _learn(node: NodeProto, value: _Carried) -> None:
    """Note in the columns what an imputer or an encoder takes."""
    if node.op_type in _TAKE_NAN:
        marker = attributes(node).get("replaced_value_float") if node.op_type == "Imputer" else None
        for column in value.columns:
            kind = np.dtype(column.port.dtype).kind
            if kind == "f" and (marker != marker or node.op_type != "Imputer"):
                column.gap = math.nan
            elif kind == "i" and _attribute(node, "replaced_value_int64") == -(2**63):
                column.gap = -(2**63)  # NaN as skl2onnx casts it
    if node.op_type not in ("OneHotEncoder", "LabelEncoder") or not value.as_given:
        return
    lists = [item for item in node.attribute if item.name.startswith(("cats_", "keys_"))]
    texts = [text.decode(errors="replace") for item in lists for text in item.strings]
    numbers = [number for item in lists for number in (*item.ints, *item.floats)]
    is_imputer = any(i.name == "values_int64s" and i.ints == [1] for i in node.attribute)
    fails = any(item.name == "zeros" and not item.i for item in node.attribute)
    for column in value.columns:
        column.known |= dict.fromkeys(keys := texts if column.is_text else numbers)
        column.strict |= fails
        # scikit-learn makes a category of NaN or None, which skl2onnx writes as text.
        marks = [key for key in keys if is_imputer or key in ("nan", "None") or key != key]
        if marks and (column.gap is None or is_imputer):
            column.gap = marks[-1]


def is_frame(value: object) -> bool:
    return hasattr(type(value), "columns") and hasattr(type(value), "to_numpy")


def frame_inputs(frame: Any, ports: Sequence[Port], columns: Sequence[Column]) -> tuple[Any, ...]:
    """An array for each input. Columns go by name, or by position if the model has no names."""
    labels = list(frame.columns)
    names = [str(label) for label in labels]
    used = [column for column in columns if column.used]
    wanted = [column.name for column in used]
    lone = len(ports) == len(names) == 1 and wanted == [ports[0].name]
    if used and all(wanted) and not (lone and not all(candidates(names, wanted))):
        found = find_columns(names, wanted, "the frame", "give arrays in place of the frame")
    elif len(used) == len(names) == len(set(names)):
        found = list(range(len(names)))
    else:
        return (frame.to_numpy(),)
    given = {c: _values(frame[labels[i]], names[i], c) for c, i in zip(used, found, strict=True)}
    arrays = []
    for port in ports:
        filler = np.full(len(frame), "" if port.dtype == object else 0, port.dtype)
        block = np.stack([given.get(c, filler) for c in columns if c.port.name == port.name], 1)
        shape = port.shape or ()
        sample = shape[1:] if len(shape) > 1 or block.shape[1] == 1 else shape
        fixed = [size for size in sample if isinstance(size, int)]
        array = block.reshape(len(frame), *fixed)
        arrays.append(array[0] if array.ndim > len(shape) and len(frame) == 1 else array)
    return tuple(arrays)


def _values(series: Any, name: str, column: Column) -> NDArray[Any]:
    def place(row: int) -> str:
        return f"position {row} of the frame's column {name[:80]!r}"

    values = np.asarray(series.to_numpy())
    if column.is_text:
        texts = [None if _is_missing(cell) else str(cell) for cell in series.to_list()]
        return column.text(texts, place, [])
    if values.dtype.kind not in "biuf":
        values = np.array([_number(cell, row, place) for row, cell in enumerate(series.to_list())])
    values = column.numbers(values, place, [])
    if values.dtype.kind != "f" or np.dtype(column.port.dtype).kind == "f":
        return values
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.int64)
    for row in np.flatnonzero(integers != values)[:1].tolist():
        raise FormatError(
            f"{place(row)} is {values[row]}, but the model takes whole numbers there."
        )
    return integers


def _is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


def _number(cell: Any, row: int, place: Place) -> float:
    if _is_missing(cell):
        return math.nan
    if isinstance(cell, str) or not hasattr(cell, "__float__"):
        raise FormatError(
            f"{place(row)} is {cell!r:.60}, where a number belongs. Convert it first."
        )
    return cell if isinstance(cell, int) else float(cell)
