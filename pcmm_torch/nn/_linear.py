"""`EncryptedLinear`."""

from typing import Any, Self

import torch
from torch import nn

from .._io.plain import to_numpy
from .._pickles import pickled
from .._plan.geometry import LinearGeometry
from .._tensor.tensor import EncryptedTensor
from ._layer import EncryptedLayer, require_standard


def _float_tensor(value: object, what: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().to_dense()
    array = to_numpy(value, what)
    return torch.tensor(array.astype("float32" if array.dtype == "float32" else "float64"))


@pickled
class EncryptedLinear(EncryptedLayer):
    """`nn.Linear` from one `EncryptedTensor` to another, with fixed-point weights. It needs no key.

    It takes torch's own arguments, and the `state_dict` of the layer that it replaces.

    Args:
        weight_bits: Weights are rounded to signed integers of 2 to 16 bits.
        per_channel: One weight scale for each output. It is more accurate, but a following layer
            then needs `input_scale`.
        input_scale: The input's `scale`, where that differs between features. It is folded into
            the weights before they are rounded.
        method: The planner, as for `Plan.compile`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        weight_bits: int = 8,
        per_channel: bool = False,
        input_scale: object = None,
        method: str = "auto",
    ) -> None:
        geometry = LinearGeometry(in_features, out_features)
        twin = nn.Linear(in_features, out_features, bias, device, dtype)
        super().__init__(twin, geometry, in_features, weight_bits, per_channel, input_scale, method)
        self.in_features, self.out_features = in_features, out_features

    @classmethod
    def from_float(
        cls,
        weight: object,
        bias: object = None,
        *,
        weight_bits: int = 8,
        per_channel: bool = False,
        input_scale: object = None,
        method: str = "auto",
    ) -> Self:
        """A copy of an `nn.Linear`, or the layer for a weight (outputs, inputs) and a bias."""
        if isinstance(weight, nn.Module):
            if not isinstance(weight, nn.Linear):
                raise TypeError(
                    f"EncryptedLinear.from_float takes an nn.Linear or a weight matrix, not a "
                    f"{type(weight).__name__}. See EncryptedConv.from_float and pcmm_torch.convert."
                )
            if bias is not None:
                raise TypeError("an nn.Linear brings its own bias; give bias= only with a matrix")
            require_standard(weight, nn.Linear)
            bias, weight = weight.bias, weight.weight
        matrix = _float_tensor(weight, "the weight")
        vector = None if bias is None else _float_tensor(bias, "the bias").to(matrix)
        if matrix.ndim != 2:
            raise ValueError(f"the weight must be (outputs, inputs), not {tuple(matrix.shape)}")
        if vector is not None and vector.shape != matrix.shape[:1]:
            raise ValueError(
                f"a weight of shape {tuple(matrix.shape)} needs a bias of shape "
                f"({len(matrix)},), not {tuple(vector.shape)}"
            )
        layer = cls(
            matrix.shape[1],
            matrix.shape[0],
            device="meta",
            weight_bits=weight_bits,
            per_channel=per_channel,
            input_scale=input_scale,
            method=method,
        )
        layer._adopt(matrix, vector)
        return layer

    def forward(self, input: EncryptedTensor) -> EncryptedTensor:
        return self._evaluate(input, self._geometry)

    def _twin(self) -> nn.Linear:
        return nn.Linear(self.in_features, self.out_features, self.bias is not None, device="meta")

    def to_float(self) -> nn.Linear:
        """The torch layer with the rounded weights."""
        twin = self._twin()
        self._fill(twin)
        return twin

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {self._describe_rounding()}"
        )
