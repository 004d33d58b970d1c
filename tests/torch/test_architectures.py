"""Many public architectures through both routes, against float and against a count made here."""

import math

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import pcmm_torch as pcmm
from pcmm_torch._torch.routing import wrap_forwards

from .architectures import ARCHITECTURES, TOKENS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

BITS = {"weight_bits": 14, "activation_bits": 14}

REFUSED = {"test_nfnet": r"layer 'model\.stem\.conv1'.*batch_norm.*exclude="}
"""Its convolutions standardise their weights at each call."""

ROUTING = {
    *("GptOssForCausalLM", "GraniteMoeForCausalLM", "JetMoeForCausalLM", "MixtralForCausalLM"),
    *("OpenAIPrivacyFilterModel", "Qwen2MoeForCausalLM", "SwitchTransformersModel"),
}
"""Each token goes to some of their experts. Llama 4 asks all of its own."""


class FirstOutput(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        if len(inputs) == 1 and self.names == ["x"]:
            y = self.model(*inputs)
        else:
            y = self.model(**dict(zip(self.names, inputs, strict=True)))
        return y if isinstance(y, torch.Tensor) else next(iter(y.values()))


def build(name, seed):
    """With noise on every parameter, since many start at zero and would hide a whole branch."""
    package, make, inputs = ARCHITECTURES[name]
    pytest.importorskip(package)
    torch.manual_seed(seed)
    model = FirstOutput(make(), list(inputs)).eval()
    for parameter in model.parameters():
        fan_in = parameter[0].numel() if parameter.dim() > 1 else 25
        parameter.data += torch.randn_like(parameter) / 2 / math.sqrt(fan_in)
    return model, tuple(inputs.values())


def options_for(model):
    """A tied head stays plain unless it is asked for, and the counts here include it."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    is_tied = len(names) > len(list(model.parameters()))
    return BITS | {"only": "*"} if is_tied else BITS


class Work(TorchDispatchMode):
    """The float model's multiply-accumulates: all, and those with a copy or view of a parameter."""

    COPIES = ("clone", "cat", "index", "_to_copy", "_weight_norm_interface", "repeat")

    def __init__(self, model):
        super().__init__()
        self.weights = {p.untyped_storage().data_ptr(): p for p in model.parameters()}
        self.total = self.with_weights = 0

    def is_weight(self, tensor):
        return tensor.untyped_storage().data_ptr() in self.weights

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in self.COPIES and all(map(self.is_weight, args[0] if name == "cat" else args[:1])):
            copy = result if isinstance(result, torch.Tensor) else result[0]
            self.weights[copy.untyped_storage().data_ptr()] = copy
        if name in ("mm", "bmm", "mv", "addmm", "baddbmm", "_grouped_mm"):
            operands = args[1:3] if "add" in name else args[:2]
            count = result.numel() * operands[0].shape[-1]
        elif name == "convolution":
            operands = args[1:2]
            count = (args[0] if args[6] else result).numel() * math.prod(args[1].shape[1:])
        else:
            return result
        self.total += count
        self.with_weights += count * any(map(self.is_weight, operands))
        return result


def counted(model, inputs):
    """The output, and the share. With autograd on and these switches off, nothing is fused."""
    work = Work(model)
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False), work:
        y = model(*inputs)
    return y.detach(), work.with_weights / work.total


def assert_within_one_percent(got, expected):
    assert got.shape == expected.shape
    assert (got - expected).norm() / expected.norm() < 0.01


def assert_agrees(loaded, inputs, expected, share):
    with torch.no_grad():
        y = loaded(*inputs)
    assert_within_one_percent(y[0] if isinstance(y, tuple) else y, expected)
    reported = pcmm.summary(loaded, *inputs).totals.encrypted_share
    assert math.isnan(reported) or reported == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_through_pytorch(name, tmp_path):
    model, inputs = build(name, 0)
    if name in REFUSED:
        with pytest.raises(pcmm.UnsupportedError, match=REFUSED[name]):
            pcmm.convert(model, simulate=True, **BITS)
        return
    expected, share = counted(model, inputs)
    pcmm.export(pcmm.convert(model, simulate=True, **options_for(model)), tmp_path / "b")
    loaded = pcmm.load(tmp_path / "b", model=build(name, 1)[0], simulate=True)
    assert_agrees(loaded, inputs, expected, share)
    wrap_forwards(loaded, holds=True)  # as for a server, without the time that encryption takes
    if name in ROUTING:
        with pytest.raises(pcmm.UnsupportedError, match="the model's code routes"):
            loaded(*inputs)
    else:
        assert_within_one_percent(loaded(*inputs).detach(), expected)


def counted_in_onnx(path, inputs):
    """As `counted`, on the graph: its exporter has folded some products and written out others."""
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model = onnx.load(path)
    graph, kinds = model.graph, ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "LSTM")
    private = {port.name for port in graph.input}
    for node in graph.node:
        if node.op_type != "Shape" and private.intersection(node.input):
            private.update(node.output)
    products, weights = [], set()  # a product that only makes another's weight is done at export
    for node in reversed(graph.node):
        if weights.intersection(node.output):
            weights.update(() if node.op_type == "Shape" else node.input)
        elif node.op_type in kinds:
            products.append(node)
            weights.update(
                set(node.input[:2]) - private if private.intersection(node.input[:2]) else ()
            )
    names = {name for node in products for name in (*node.input[:3], node.output[0]) if name}
    names = [graph.output[0].name, *names - {graph.output[0].name}]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[1:])
    feeds = {port.name: x.numpy() for port, x in zip(graph.input, inputs, strict=True)}
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(names, feeds)
    values, total, with_weights = dict(zip(names, results, strict=True)), 0, 0
    for node in products:
        x, w, y = (values[name] for name in (*node.input[:2], node.output[0]))
        if node.op_type == "Einsum":
            terms = node.attribute[0].s.decode().partition("->")[0]
            pairs = zip(filter(str.isalpha, terms), x.shape + w.shape, strict=True)
            count = math.prod(dict(sorted(pairs)).values())
        elif node.op_type == "LSTM":
            count = x[..., 0].size * (w.size + values[node.input[2]].size)
        elif node.op_type.startswith("Conv"):
            count = (y if node.op_type == "Conv" else x).size * w[0].size
        else:
            count = y.size * x.shape[-1]
        total += count
        with_weights += count * (len(private.intersection(node.input[:2])) == 1)
    return torch.from_numpy(results[0]), with_weights / total


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_through_onnx(name, tmp_path):
    model, inputs = build(name, 0)
    try:
        torch.onnx.export(model, inputs, tmp_path / "net.onnx", dynamo=False)
        pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "net.onnx")
    except Exception as error:
        pytest.skip(f"torch gives no ONNX model that onnxruntime runs: {str(error)[:100]}")
    expected, share = counted_in_onnx(tmp_path / "net.onnx", inputs)
    options = options_for(model) | {"reveal_path": name in ROUTING}
    pcmm.export(tmp_path / "net.onnx", tmp_path / "b", **options)
    assert_agrees(pcmm.load(tmp_path / "b", simulate=True), inputs, expected, share)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "MambaForCausalLM", "Lfm2ForCausalLM"])
def test_generating_with_a_cache_gives_the_float_models_scores(name):
    model = build(name, 0)[0].model
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got, expected = (
        torch.stack(each.generate(**TOKENS, do_sample=False, **options).logits)
        for each in (pcmm.convert(model, **BITS), model)
    )
    assert_within_one_percent(got, expected)
