"""Turns layers that are already quantized, or swapped by hand, into ordinary float layers.

What such a layer knew of its own rounding stays on it as a `Prior`, until it is sealed.
"""

import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._io.plain import Floats, peak
from .._model.draft import Quantized, Rounding
from .._pickles import pickled
from .._plan.geometry import Array
from .._tensor.keys import BaseSecretKey
from ..nn._layers import EncryptedLayer, torch_arguments
from .cloning import Reach, replicate
from .sites import Form

PRIORS = "_pcmm_priors"
"""The attribute in which such a layer keeps a `Prior` for each of its weights."""

_QUANTIZED_AS = "_pcmm_quantized_as"  # where a static layer's first hook leaves its input's dtype
_STATIC, _DYNAMIC = "torch.ao.nn.quantized", "torch.ao.nn.quantized.dynamic"
_FAKE_QUANTIZERS = ("weight_fake_quant", "weight_fake_quantizer")  # torch's, and torchao's
_CONVOLUTIONS = [f"{kind}{dims}d" for kind in ("Conv", "ConvTranspose") for dims in (1, 2, 3)]
_UNPACKED = re.compile(r"(Linear|Conv|ConvTranspose)(ReLU)?(\dd)?")  # not other fused ones
_CELLS = ("LSTMCell", "GRUCell", "RNNCell")


class Prior(NamedTuple):
    """The weight's own `integers`, with a `scale` for each row or for all, or else its `bits`."""

    integers: Array | None = None
    scale: Floats | None = None
    bits: int | None = None
    regrouped: bool = False
    """Whether it was quantized in a way that a layer cannot keep, such as with scales by group."""
    trained: tuple[Form, tuple[Rounding, ...]] | None = None
    """The form in which `prepare_qat` had it rounded, and how in each of that form's layers."""

    def quantized(self, form: Form, index: int) -> Quantized | None:
        """The integers of one layer of `form`, if each of its outputs has a single scale."""
        if self.integers is None or self.scale is None:
            return None
        by_row = self.scale.reshape(-1, *[1] * (self.integers.ndim - 1))
        integers, scales = (
            form.blocks(torch.tensor(array).expand(self.integers.shape))[index].numpy()
            for array in (self.integers, by_row)
        )
        scales = form.geometry.by_output(scales)
        if not (scales == scales[:, :1]).all():
            return None
        bits = max(peak(self.integers) - 1, 1).bit_length() + 1  # as its maker counts: 8 reach -128
        return Quantized(integers, np.array(scales[:, 0]), bits)

    def rounding(self, form: Form, index: int) -> Rounding | None:
        """What one layer of `form` was trained for. In another form, only the bits hold."""
        if self.trained is None:
            return None
        usual, roundings = self.trained
        return roundings[index] if form == usual else roundings[0]._replace(balance=None)


def unquantized(model: nn.Module) -> nn.Module:
    """`model` if all its layers are ordinary, or else a copy in which they are."""
    swapped = bool(swapped_layers(model))
    if not swapped and not any(map(_mender, model.modules())):
        return model
    replica = replicate(model)
    with torch.no_grad():
        for module in list(replica.modules()):
            if swapped and isinstance(module, EncryptedLayer):
                _unswap(module)
            elif mend := _mender(module):
                mend(module)
    return replica


def swapped_layers(model: nn.Module) -> list[str]:
    """The encrypted layers, unless the model has a secret key and so gives them ciphertexts."""
    paths = [path for path, m in model.named_modules() if isinstance(m, EncryptedLayer)]
    code = [type(module).forward for module in model.modules()] if paths else None
    reached = Reach([model, code]).objects.values() if paths else ()
    return [] if any(issubclass(type(value), BaseSecretKey) for value in reached) else paths


def _mender(module: nn.Module) -> Callable[[Any], None] | None:
    if _kind_among(_STATIC, module, ("Linear", *_CONVOLUTIONS)):
        return _unpack if _UNPACKED.fullmatch(type(module).__name__) else None
    if _kind_among(_DYNAMIC, module, ("LSTM", "GRU", *_CELLS)):
        return _unpack_recurrent
    if isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and _fake_quantizer(module):
        return _bake
    return _dequantize if any(map(_is_torchaos, module._parameters.values())) else None


def _kind_among(package: str, module: nn.Module, names: Iterable[str]) -> Any:
    """The float class of the first of `names` that `module` is in `package`, if that is loaded."""
    home = sys.modules.get(package)
    return next((getattr(nn, n) for n in names if isinstance(module, getattr(home, n, ()))), None)


def _become(module: nn.Module, plain: nn.Module, priors: dict[str, Prior]) -> None:
    """In place, so that the module keeps its hooks, and all that refers to it still does."""
    hooks = {name: value for name, value in vars(module).items() if "forward" in name}
    vars(module).clear()
    vars(module).update(vars(plain.eval()) | hooks | {PRIORS: priors})
    module.__class__ = type(plain)


def _parameter(tensor: Tensor | None) -> Any:
    return None if tensor is None else nn.Parameter(tensor.dequantize().detach(), False)


def _unswap(layer: Any) -> None:
    plain = layer._twin()
    plain.weight, plain.bias = layer.weight, layer.bias
    _become(layer, plain, {"weight": Prior(bits=layer.weight_bits)})


def _prior(integers: Tensor, scale: Tensor) -> Prior:
    """`scale` broadcasts over `integers`."""
    if scale.numel() > 1 and scale.shape[:1].numel() != scale.numel():
        return Prior(regrouped=True)
    scales = scale.detach().double().flatten().numpy(force=True)
    return Prior(integers.numpy(force=True).astype(np.int32), scales)


def _prior_of_packed(weight: Tensor) -> Prior:
    if not weight.is_quantized:  # float16
        return Prior()
    integers = weight.int_repr().int()
    if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return _prior(
            integers - weight.q_zero_point(), torch.tensor(weight.q_scale(), dtype=torch.float64)
        )
    shape = [-1 if axis == weight.q_per_channel_axis() else 1 for axis in range(weight.dim())]
    zeros, scales = weight.q_per_channel_zero_points(), weight.q_per_channel_scales()
    return _prior(integers - zeros.view(shape), scales.view(shape))


def _unpack(layer: Any) -> None:
    """A linear layer or a convolution of `torch.ao`, dynamic or static, with or without a ReLU."""
    if kind := _kind_among(_STATIC, layer, _CONVOLUTIONS):
        plain = kind(**torch_arguments(layer))
    else:
        plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
    weight = layer.weight()
    plain.weight, plain.bias = _parameter(weight), _parameter(layer.bias())
    static = not any(".dynamic." in kind.__module__ for kind in type(layer).__mro__)
    if static:
        plain.register_buffer("output_scale", torch.tensor(layer.scale, dtype=torch.float64))
        plain.register_buffer("output_zero_point", torch.tensor(layer.zero_point))
    rectified = "ReLU" in type(layer).__name__
    _become(layer, plain, {"weight": _prior_of_packed(weight)})
    if static:
        layer.register_forward_pre_hook(_dequantized_input)
        layer.register_forward_hook(_quantized_output, prepend=True)
    if rectified:
        layer.register_forward_hook(_rectified_output, prepend=True)


@pickled
def _dequantized_input(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    x = inputs[0].dequantize()
    vars(x)[_QUANTIZED_AS] = inputs[0].dtype if inputs[0].is_quantized else torch.quint8
    return x


@pickled
def _rectified_output(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.relu()


@pickled
def _quantized_output(module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A static layer does not know its output's type: signed or not, it is that of the input."""
    scale, zero = float(module.output_scale), int(module.output_zero_point)
    return torch.quantize_per_tensor(output.detach(), scale, zero, vars(inputs[0])[_QUANTIZED_AS])


def _unpack_recurrent(layer: Any) -> None:
    names = ["input_size", "hidden_size", "bias"]
    if (kind := _kind_among(_DYNAMIC, layer, _CELLS)) is None:
        kind = _kind_among(_DYNAMIC, layer, ("LSTM", "GRU"))
        names += ["num_layers", "batch_first", "dropout", "bidirectional"]
    if kind is nn.RNNCell:
        names.append("nonlinearity")
    plain = kind(**{name: getattr(layer, name) for name in names}, device="meta")
    weights = layer.get_weight()
    for name, tensor in (weights | layer.get_bias() if layer.bias else weights).items():
        setattr(plain, name, _parameter(tensor))
    _become(layer, plain, {name: _prior_of_packed(weight) for name, weight in weights.items()})


def _fake_quantizer(layer: nn.Module) -> str | None:
    held = (name for name in _FAKE_QUANTIZERS if layer._modules.get(name) is not None)
    return next((name for name in held if type(layer._modules[name]) is not nn.Identity), None)


def _bake(layer: Any) -> None:
    """A layer in quantization-aware training keeps its code, with the weight rounded already."""
    name, weight = str(_fake_quantizer(layer)), layer.weight
    quantizer, layer._modules[name] = layer._modules[name], nn.Identity().eval()
    if weight.is_meta:
        return
    by_row = (-1, *[1] * (weight.dim() - 1))
    folded = torch.ones(1).view(by_row)
    if isinstance(norm := getattr(layer, "bn", None), nn.modules.batchnorm._BatchNorm):
        folded = (layer.bn.weight / (layer.bn.running_var + norm.eps).sqrt()).view(by_row)
    rounded = quantizer(weight * folded.to(weight))
    layer.weight = nn.Parameter(rounded / folded.to(weight), weight.requires_grad)
    prior, scale = Prior(regrouped=True), getattr(quantizer, "scale", None)
    if isinstance(scale, Tensor) and scale.numel() in (1, len(weight)):
        steps = rounded.double() / scale.view(by_row)
        exact = (steps - steps.round()).abs().max() < 0.01  # not if the quantizer is switched off
        signed, scale = steps.round() * folded.sign(), scale.view(by_row) / folded.abs()
        prior = _prior(signed, scale) if exact else Prior()
    vars(layer)[PRIORS] = {"weight": prior}


def _is_torchaos(tensor: Tensor | None) -> bool:
    base = getattr(sys.modules.get("torchao.utils"), "TorchAOBaseTensor", ())
    return isinstance(tensor, base)


def _dequantize(module: nn.Module) -> None:
    """A module whose weight is one of torchao's tensors."""
    vars(module).pop("extra_repr", None)  # which describes that tensor
    for name, weight in module._parameters.items():
        if weight is None or not _is_torchaos(weight):
            continue
        own = vars(weight)
        try:
            values = weight.dequantize()
        except (NotImplementedError, AttributeError):  # its product is then the one way to read it
            eye = torch.eye(weight.shape[-1], dtype=weight.dtype, device=weight.device)
            values, own = nn.functional.linear(eye, weight).T, {}
        prior = Prior(regrouped=True)
        integers, scale, zeros = (own.get(part) for part in ("qdata", "scale", "zero_point"))
        if own.get("act_pre_scale") is not None:
            values = values * own["act_pre_scale"]
        elif getattr(integers, "dtype", None) == torch.int8 and not values.is_meta:
            assert integers is not None
            assert scale is not None
            if integers.shape == values.shape and scale.numel() in (1, len(scale)):
                prior = _prior(integers.int() - (0 if zeros is None else zeros), scale)
        module._parameters[name] = nn.Parameter(values.detach().to(weight.dtype), False)
        vars(module).setdefault(PRIORS, {})[name] = prior
