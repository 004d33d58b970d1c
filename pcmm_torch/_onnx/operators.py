"""The operators that a client runs, and which of them multiply."""

from collections.abc import Iterable

from onnx import NodeProto, defs

from .graphs import MICROSOFT, ML, all_nodes, named


def _of_onnxruntime(names: str) -> set[str]:
    return {f"{MICROSOFT}.{name}" for name in names.split()}


CONTROL = ("If", "Loop", "Scan")
"""The operators in whose subgraphs a client can stop for an encrypted layer."""

OPSET_OF_SCAN = 9
"""Before it, `Scan` had a batch axis and other inputs."""

RECURRENT = ("LSTM", "GRU", "RNN", f"{MICROSOFT}.DynamicQuantizeLSTM")

# onnxruntime's own operators are listed one by one, because some that are left out, such as
# EPContext, load files. These compute on their inputs and do nothing else.
_OWN_MULTIPLYING = _of_onnxruntime(
    """Attention AttnLSTM CDist CausalConvWithState ConvTransposeWithDynamicPads
    DecoderMaskedMultiHeadAttention DynamicQuantizeLSTM DynamicQuantizeMatMul FusedConv FusedGemm
    FusedMatMul GatedDeltaNet GroupQueryAttention Inverse LinearAttention MatMulBnb4 MatMulInteger16
    MatMulIntegerToFloat MatMulNBits MoE MultiHeadAttention QAttention QGemm QLinearConv QMoE
    SparseAttention TransposeMatMul WordConvEmbedding"""
)
_OWN = _OWN_MULTIPLYING | _of_onnxruntime(
    """BiasGelu CropAndResize DequantizeLinear DynamicTimeWarping EmbedLayerNormalization ExpandDims
    FastGelu GatedRMSNorm GatherBlockQuantized GatherND Gelu GridSample MRotaryEmbedding
    MaxpoolWithMask MurmurHash3 NGramRepeatBlock NhwcMaxPool Pad QEmbedLayerNormalization QLinearAdd
    QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul
    QLinearSigmoid QLinearSoftmax QLinearWhere QuantizeLinear QuickGelu Range RotaryEmbedding
    SkipLayerNormalization SkipSimplifiedLayerNormalization Tokenizer Trilu UnfoldTensor Unique"""
)
_OWN |= {  # which it keeps in the standard domain
    *("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh"),
    "SimplifiedLayerNormalization",
}

MULTIPLYING = {
    *("Conv", "ConvInteger", "ConvTranspose", "DeformConv", "QLinearConv", "CausalConvWithState"),
    *("Einsum", "Gemm", "GroupedMatMul", "MatMul", "MatMulInteger", "QLinearMatMul"),
    *("Attention", "LinearAttention", "DFT", "STFT", "Det", *RECURRENT),
    *("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor"),
    *("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
    *_OWN_MULTIPLYING,
}
"""All that does a model's real work, as against the steps that take each value by itself."""


def operator_of(node: NodeProto) -> str:
    """With its domain, unless that is a standard one."""
    return node.op_type if node.domain in ("", ML) else f"{node.domain}.{node.op_type}"


def first_custom(nodes: Iterable[NodeProto]) -> str | None:
    """The first operator, at any depth, that a client half may not have."""
    for node in all_nodes(nodes):
        operator = operator_of(node)
        standard = node.domain in ("", ML) and defs.has(operator, node.domain)
        if not standard and (node.domain == ML or "." in node.op_type or operator not in _OWN):
            return named(f"{node.domain}.{node.op_type}".removeprefix("."))
    return None
