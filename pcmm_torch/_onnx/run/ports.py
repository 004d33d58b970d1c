"""A graph's inputs and outputs, and the way from callers' values to onnxruntime's."""

from typing import Any, NamedTuple, Self

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from ..._errors import RangeError, UnsupportedError
from ..._io.extras import is_tensor
from ..._io.plain import to_numpy
from ..._pickles import pickled
from ..graphs import named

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
