"""A graph's inputs as the columns of a table, with what its encoders and imputers take in each."""

import dataclasses
import math
import unicodedata
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto

from ..._errors import FormatError
from ..._io.names import folded, listed
from ..._io.record import REMEDY
from ..graphs import attributes
from ..protos import to_array
from .ports import Port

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
