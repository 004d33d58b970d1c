"""A graph's inputs and outputs, and its inputs as the columns of a table or a frame."""

import dataclasses
import datetime
import decimal
import functools
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ..._data.names import as_numbered, candidates, find_columns, folded, grouped, listed
from ..._data.table import GAPS, DataFile, Frame, Table, as_text, is_missing
from ..._errors import FormatError, RangeError, UnsupportedError
from ..._io.extras import is_tensor
from ..._io.plain import first_index, to_numpy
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
        return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"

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

    def cast(self, source: DataFile, columns: Sequence["Column"]) -> DataFile:
        """The values in this dtype, if that changes none by more than a float's rounding."""
        values = source.values
        dtype: np.dtype[Any] = np.dtype(self.dtype)
        text = values.dtype.kind == "U" or any(isinstance(v, str) for v in values.flat[:1])
        if text != (dtype.kind == "O"):
            found, wanted = ("text", dtype.name) if text else ("numbers", "text")
            raise ValueError(f"{source.name} holds {found}, but the model takes {wanted}")
        if not text and (unknown := values != values).any():
            imputed = [column.gap != column.gap for column in columns if column.port == self]
            unknown &= ~np.resize(np.array(imputed, bool), values.shape)
            source.refuse_any(unknown, "where a finite number belongs")
        if dtype.kind == "f":
            most = np.array(
                float(np.finfo(dtype).max), object if values.dtype == object else float, ndmin=1
            )
            with np.errstate(invalid="ignore"):
                huge = ((values > most) | (values < -most)).reshape(values.shape)
            source.refuse_any(huge, f"but past the model's {dtype}, which ends at {most[0]:g}")
        elif not text and values.dtype != dtype:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            exact = values.astype(object)  # Python compares floats with integers exactly
            with np.errstate(invalid="ignore"):
                wrong = (exact < low) | (exact > high) | (exact % 1 != 0)
            source.refuse_any(wrong, f"but the model takes only whole numbers from {low} to {high}")
        return source._replace(values=values.astype(dtype, copy=False))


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
            index = list(first_index(lost))
            raise RangeError(f"{subject} has a value at {index} that {dtype} cannot hold.")
    return cast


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
    none_is_gap: bool | None = False  # of a category "None". None if the model does not show it

    @property
    def is_text(self) -> bool:
        return self.port.dtype == object

    @functools.cached_property
    def _alike(self) -> dict[Any, dict[Any, list[str]]]:
        """For each way to compare text, the categories by what they come to."""
        return {key: grouped(self.known, key) for key in (_value, _bare, _loose)}

    @functools.cached_property
    def _has_dates(self) -> bool:
        values = [_value(text) for text in self.known if text.lower() not in GAPS]
        return {type(value) for value in values} == {datetime.datetime}

    def numbers(self, values: NDArray[Any], table: Table, column: int) -> NDArray[Any]:
        """`values`, in which NaN is a missing one, as the model takes them."""
        gaps = np.flatnonzero(values != values)
        if self.known:
            narrow = self.port.dtype == np.float32 and values.dtype.kind == "f"
            with np.errstate(over="ignore"):
                known = np.isin(values.astype(np.float32) if narrow else values, [*self.known])
            if (rows := np.flatnonzero(~known & (values == values))).size:
                self._unknown(f"{table.place(rows[0], column)} is", len(rows), table)
        if not gaps.size:
            return values
        missing = f"{table.place(gaps[0], column)} is missing"
        if self.gap is None:
            whole = np.dtype(self.port.dtype).kind != "f"
            why = "takes only whole numbers there" if whole else "has no imputer for that column"
            raise FormatError(f"{missing}, but the model {why}. Fill it in, or remove the row.")
        table.notes.append(f"{missing}{_more(len(gaps))}, which the model fills in")
        return np.where(values != values, self.gap, values)

    def texts(self, table: Table, column: int) -> list[str]:
        """The categories that a column's cells stand for, or else their text."""
        cells, meanings = table.cells(column), dict[Any, str | None]()
        for row, cell in enumerate(cells):
            if cell not in meanings:
                meanings[cell] = self._meaning(cell, table, table.place(row, column))
        found = [meanings[cell] for cell in cells]
        if self.gap is not None and (count := found.count(None)):
            place = table.place(found.index(None), column)
            table.notes.append(f"{place} is missing{_more(count)}, which the model allows")
        texts = [(self.gap or "") if text is None else text for text in found]
        if self.known and (rows := [i for i, text in enumerate(texts) if text not in self.known]):
            verb = "is missing, which is" if found[rows[0]] is None else "is"
            self._unknown(f"{table.place(rows[0], column)} {verb}", len(rows), table)
        return texts

    def _meaning(self, cell: Any, table: Table, place: str) -> str | None:
        """None is a missing value."""
        if cell is None and self.none_is_gap is None:
            raise FormatError(
                f"{place} is None, and the model does not show whether its category 'None' is that "
                "or a word. Put the text 'None' for that category, and NaN for any other gap."
            )
        if is_missing(cell):
            return "None" if cell is None and self.none_is_gap else None
        text, typed = as_text(cell), not isinstance(cell, str)
        if not self.known or text in self.known or (table.exact and not typed):
            return text
        for key in (_bare, _value, _loose):
            if len(alike := self._alike[key].get(key(text), [])) == 1:
                if key is not _bare and not typed:
                    table.notes.append(f"{place} is taken as the category that it nearly spells")
                return alike[0]
            if text.strip().lower() in GAPS:
                return None
        if self._has_dates and not isinstance(_value(text), datetime.datetime):
            raise FormatError(
                f"{place} is not a date like 2024-01-31, as the model's categories there are. A "
                "spreadsheet may have respelled it. Save the dates in that form."
            )
        return text

    def _unknown(self, subject: str, count: int, table: Table) -> None:
        problem = f"{subject} not a category that the model knows{_more(count)}"
        if self.strict:
            raise FormatError(
                f"{problem}. It takes only {listed(self.known)} there. Correct the cell, or remove "
                "the row."
            )
        table.notes.append(problem)


def _more(count: int) -> str:
    return f" (the first of {count:,})" if count > 1 else ""


def _bare(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _loose(text: str) -> str:
    return folded(text).rstrip(".")


def _value(text: str) -> object:
    """The number or the time that a category spells, as a spreadsheet stores 007 or a date."""
    text = text.strip()
    if re.fullmatch(r"-?[0-9]+(\.[0-9]*)?", text):
        return decimal.Decimal(text)
    try:
        return datetime.datetime.fromisoformat(text)
    except ValueError:
        return text


def width_of(port: Port) -> int | None:
    """The values in one sample, if that is fixed."""
    if port.dtype is None or port.shape is None:
        return None
    batched = port.shape[:1] == (1,) or not all(isinstance(n, int) for n in port.shape[:1])
    sample = port.shape[1:] if batched else port.shape
    sizes = [size for size in sample if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(sample) else None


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
            as_given = all(source.as_given for source in sources)
            if sum(len(source.columns) for source in sources) > _MOST_COLUMNS:  # some repeat
                sources, as_given = [*{id(source): source for source in sources}.values()], False
            given = [column for source in sources for column in source.columns]
            value = _Carried(given, as_given)
            _learn(node, value)
            carried |= dict.fromkeys(node.output, _passed_on(node, value, len(sources), constants))


def _passed_on(
    node: NodeProto, value: _Carried, sources: int, constants: dict[str, TensorProto]
) -> _Carried:
    kind, columns = node.op_type, value.columns
    if value.as_given:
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
        # scikit-learn makes categories of None and NaN, and skl2onnx writes them as text. They
        # follow the others, which are sorted, and so a "None" in its sorted place may be a word.
        words = [text for text in texts if text != "nan"]
        if words[-1:] == ["None"] and words[:-1] == sorted(words[:-1]) and not is_imputer:
            column.none_is_gap = True if max(words[:-1], default="") >= "None" else None
        marks = ["None"] if column.none_is_gap else []
        marks += [key for key in keys if is_imputer or key == "nan" or key != key]
        if marks and (column.gap is None or is_imputer):
            column.gap = marks[-1]


def named_columns(
    table: Table, columns: Sequence[Column], kept: int, remedy: str
) -> list[int] | None:
    """Where the table has the columns that the model uses, or None if they go by position."""
    wanted = [column.name for column in columns if column.used]
    if not wanted or not all(wanted):
        return None
    names = as_numbered(table.names, [column.name for column in columns])
    if not all(candidates(names, wanted)) and len(table.columns) - kept == len(wanted):
        # Among text, a file's header looks like a row.
        sure = table.exact or not any(column.is_text for column in columns if column.used)
        if sure and len(columns) == 1 and wanted == [columns[0].port.name]:
            return None  # the name of a lone input, such as "x", need not be a column's
        if sure and not names:
            table.notes.append(
                f"in {table.name}, found no header, and took the columns as {listed(wanted)}"
            )
            return None
    return find_columns(names, wanted, table.name, remedy)


def table_inputs(
    table: Table, chosen: Sequence[int], ports: Sequence[Port], columns: Sequence[Column]
) -> list[DataFile]:
    """A matrix for each input. The table's `chosen` columns are those that the model uses."""
    where = dict(zip((column for column in columns if column.used), chosen, strict=True))
    numeric = {column: i for i, column in enumerate(c for c in where if not c.is_text)}
    read = [where[column] for column in numeric]
    values = table.numbers(read, gaps=any(column.gap is not None for column in where))
    table.refuse_totals(values, chosen)
    has_gaps = (values != values).any(0).tolist()
    for column, index in numeric.items():
        if column.known or has_gaps[index]:
            values[:, index] = column.numbers(values[:, index], table, where[column])
    by_input, sources = grouped(columns, lambda column: column.port.name), []
    for port in ports:
        own = by_input[port.name]
        used = [i for i, column in enumerate(own) if column.used]
        if port.dtype == object:
            block = np.full((len(values), len(own)), "", object)
            for index in used:
                block[:, index] = own[index].texts(table, where[own[index]])
        elif len(used) == len(columns):
            block = values
        else:
            block = np.zeros((len(values), len(own)), values.dtype)
            block[:, used] = values[:, [numeric[own[index]] for index in used]]
        sources.append(DataFile(table.name, block, table, [where.get(c, 0) for c in own]))
    return sources


def is_frame(value: object) -> bool:
    return hasattr(type(value), "columns") and hasattr(type(value), "to_numpy")


def frame_inputs(frame: Any, ports: Sequence[Port], columns: Sequence[Column]) -> tuple[Any, ...]:
    """An array for each input. Columns go by name, or by position if the model has no names."""
    table = Frame(frame)
    chosen = named_columns(table, columns, 0, "give arrays in place of the frame") or table.columns
    if len(chosen) != sum(column.used for column in columns):
        array = frame.to_numpy()
        mixed = array.dtype == object and ports[0].dtype != object
        return (table.numbers(chosen, gaps=True) if mixed else array,)
    arrays = []
    for port, source in zip(ports, table_inputs(table, chosen, ports, columns), strict=True):
        block, shape = port.cast(source, columns).values, port.shape or ()
        sample = shape[1:] if len(shape) > 1 or block.shape[1] == 1 else shape
        array = block.reshape(len(frame), *(size for size in sample if isinstance(size, int)))
        arrays.append(array[0] if array.ndim > len(shape) and len(frame) == 1 else array)
    return tuple(arrays)
