"""Public architectures at tiny sizes. Each name has a function that builds it, and its inputs."""

import functools

import pytest
import torch
from torch import nn

TOKENS = {"input_ids": torch.tensor([[5, 9, 17, 3, 21, 8]])}
TWO_SIDES = TOKENS | {"decoder_input_ids": torch.tensor([[2, 7, 11]])}


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


PIXELS = {"pixel_values": _random(1, 3, 32, 32)}
WAVE = {"input_values": _random(1, 400)}

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DENSE = SIZES | {"intermediate_size": 32}
VOCABULARY = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = DENSE | VOCABULARY
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
ROUTED = DECODER | {"num_experts_per_tok": 2}
SEQ2SEQ = {
    "d_model": 16,
    **VOCABULARY,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
}
T5 = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
PATCHES = DENSE | {"image_size": 32, "patch_size": 8}
SPEECH = DENSE | {
    "conv_dim": (8, 8),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 4),
    "vocab_size": 32,
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}

TRANSFORMERS = {
    # Text encoders
    "BertForMaskedLM": (TEXT, TOKENS),
    "RobertaForSequenceClassification": (TEXT, TOKENS),
    "AlbertModel": (TEXT | {"embedding_size": 8}, TOKENS),
    "DebertaV2Model": (TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, TOKENS),
    "MobileBertForMaskedLM": (
        TEXT | {"embedding_size": 8, "intra_bottleneck_size": 8, "num_feedforward_networks": 2},
        TOKENS,
    ),
    "ModernBertModel": (TEXT | {"cls_token_id": 1, "sep_token_id": 2}, TOKENS),
    "ConvBertModel": (
        TEXT | {"embedding_size": 16, "num_groups": 2, "conv_kernel_size": 3},
        TOKENS,
    ),
    "XLNetModel": (
        {"vocab_size": 32, "d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 32},
        TOKENS,
    ),
    "FunnelBaseModel": (
        {
            "vocab_size": 32,
            "block_sizes": [1, 1],
            "d_model": 16,
            "n_head": 2,
            "d_head": 8,
            "d_inner": 32,
        },
        TOKENS,
    ),
    "FNetModel": (TEXT, TOKENS),
    # Decoders
    "GPT2LMHeadModel": ({"vocab_size": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}, TOKENS),
    "LlamaForCausalLM": (DECODER, TOKENS),
    "Qwen3ForCausalLM": (DECODER, TOKENS),
    "Gemma2ForCausalLM": (DECODER, TOKENS),
    "Phi3ForCausalLM": (DECODER, TOKENS),
    "GPTNeoXForCausalLM": (TEXT, TOKENS),
    "BloomForCausalLM": (SIZES | {"vocab_size": 32}, TOKENS),
    "FalconForCausalLM": (SIZES | {"vocab_size": 32}, TOKENS),
    # Experts
    "MixtralForCausalLM": (ROUTED | {"num_local_experts": 4}, TOKENS),
    "Qwen2MoeForCausalLM": (
        ROUTED
        | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
        TOKENS,
    ),
    "GptOssForCausalLM": (ROUTED | {"num_local_experts": 4}, TOKENS),
    "OpenAIPrivacyFilterModel": (ROUTED | {"num_local_experts": 4}, TOKENS),
    "GraniteMoeForCausalLM": (ROUTED | {"num_local_experts": 4}, TOKENS),
    "Llama4ForCausalLM": (DECODER | {"num_local_experts": 4, "intermediate_size_mlp": 32}, TOKENS),
    "JetMoeForCausalLM": (
        {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 32}
        | {"num_key_value_heads": 2, "kv_channels": 8, "num_local_experts": 4},
        TOKENS,
    ),
    "SwitchTransformersModel": (
        T5
        | {"num_experts": 2, "num_decoder_layers": 2}
        | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
        TWO_SIDES,
    ),
    # State-space models and hybrids
    "MambaForCausalLM": (
        {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
        TOKENS,
    ),
    "Mamba2ForCausalLM": (
        {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}
        | {"num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 2},
        TOKENS,
    ),
    "Lfm2ForCausalLM": (
        DECODER | {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
        TOKENS,
    ),
    "RecurrentGemmaForCausalLM": (DECODER | {"num_hidden_layers": 3, "lru_width": 16}, TOKENS),
    "RwkvForCausalLM": (
        {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "rescale_every": 0},
        TOKENS,
    ),
    # Encoders with decoders
    "T5ForConditionalGeneration": (T5, TWO_SIDES),
    "BartForConditionalGeneration": (SEQ2SEQ, TWO_SIDES),
    # Images
    "ViTForImageClassification": (PATCHES, PIXELS),
    "Dinov2Model": (SIZES | {"image_size": 32, "patch_size": 8}, PIXELS),
    "SwinModel": (
        {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4},
        PIXELS,
    ),
    "SiglipVisionModel": (PATCHES, PIXELS),
    "CLIPModel": (
        {"text_config": TEXT, "vision_config": PATCHES, "projection_dim": 8},
        TOKENS | PIXELS,
    ),
    "YolosForObjectDetection": (
        PATCHES | {"image_size": [32, 32], "num_detection_tokens": 4},
        PIXELS,
    ),
    # Segmentation
    "SegformerForSemanticSegmentation": (
        {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16]}
        | {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2]}
        | {"mlp_ratios": [2, 2], "decoder_hidden_size": 16},
        PIXELS,
    ),
    "BeitForSemanticSegmentation": (
        PATCHES
        | {
            "num_hidden_layers": 4,
            "out_indices": [1, 2, 3, 4],
            "auxiliary_channels": 8,
            "pool_scales": [1, 2],
        },
        PIXELS,
    ),
    # Speech and sound
    "Wav2Vec2ForCTC": (SPEECH, WAVE),
    "WavLMModel": (SPEECH, WAVE),
    "Wav2Vec2ConformerModel": (SPEECH | {"conv_depthwise_kernel_size": 3}, WAVE),
    "WhisperForConditionalGeneration": (
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 8, "decoder_start_token_id": 1},
        {"input_features": _random(1, 8, 16), "decoder_input_ids": TWO_SIDES["decoder_input_ids"]},
    ),
    "ASTModel": (
        DENSE
        | {
            "patch_size": 8,
            "max_length": 24,
            "num_mel_bins": 16,
            "frequency_stride": 4,
            "time_stride": 4,
        },
        {"input_values": _random(1, 24, 16)},
    ),
    "SpeechT5HifiGan": (
        {"model_in_dim": 8, "upsample_initial_channel": 16, "upsample_rates": [2, 2]}
        | {
            "upsample_kernel_sizes": [4, 4],
            "resblock_kernel_sizes": [3],
            "resblock_dilation_sizes": [[1, 3]],
        },
        {"spectrogram": _random(1, 6, 8)},
    ),
    # Time series
    "PatchTSTModel": (
        {
            "context_length": 16,
            "patch_length": 4,
            "patch_stride": 4,
            "d_model": 16,
            "ffn_dim": 32,
            "num_hidden_layers": 1,
        },
        {"past_values": _random(1, 16, 1)},
    ),
}

TIMM = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},
    "test_byobnet": {},
    "test_mambaout": {},
    "test_nfnet": {},
    "test_vit": {"img_size": 32, "depth": 2},
    "mobilenetv3_small_050": {},
    "MlpMixer": {"img_size": 32, "num_blocks": 2, "embed_dim": 16},
    "beit_base_patch16_224": {"img_size": 32, "depth": 2, "embed_dim": 16, "num_heads": 2},
    "eva02_tiny_patch14_224": {"img_size": 32, "patch_size": 8, "depth": 2, "embed_dim": 24},
    "swinv2_tiny_window8_256": {
        "img_size": 32,
        "embed_dim": 12,
        "depths": (1, 1),
        "num_heads": (1, 2),
        "window_size": 4,
    },
    "xcit_nano_12_p8_224": {"img_size": 32, "depth": 1, "embed_dim": 16},
    "cait_xxs24_224": {"img_size": 32, "depth": 1, "embed_dim": 16},
    "MetaFormer": {"depths": (1, 1), "dims": (8, 16)},
    "edgenext_xx_small": {"dims": (8, 16, 16, 16), "depths": (1, 1, 1, 1)},
    "sequencer2d_s": {
        "layers": (1, 1, 1, 1),
        "embed_dims": (8, 8, 8, 8),
        "hidden_sizes": (4, 4, 4, 4),
    },
}


def _transformers(name, options):
    import transformers

    if (kind := getattr(transformers, name, None)) is None:
        pytest.skip(f"this transformers has no {name}")
    return kind(kind.config_class(**options))


def _timm(name, options):
    import timm

    if not timm.is_model(name):
        return getattr(timm.models, name)(num_classes=5, **options)
    return timm.create_model(name, num_classes=5, **options)


def _torchvision(build):
    from torchvision import models

    return build(models)


def _deeplab(models):
    body = nn.Sequential(nn.Conv2d(3, 8, 3, 4), nn.ReLU())
    head = nn.Sequential(models.segmentation.deeplabv3.ASPP(8, (1, 2), 8), nn.Conv2d(8, 3, 1))
    backbone = models._utils.IntermediateLayerGetter(body, {"1": "out"})
    return models.segmentation.DeepLabV3(backbone, head)


def _lraspp(models):
    body = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Hardswish(), nn.Conv2d(8, 8, 3, 2))
    backbone = models._utils.IntermediateLayerGetter(body, {"1": "low", "2": "high"})
    return models.segmentation.LRASPP(backbone, 8, 8, 3, 8)


def _regnet(models):
    blocks = models.regnet.BlockParams([1, 1], [8, 16], [4, 4], [1.0, 1.0], [2, 2], 0.25)
    return models.RegNet(blocks, num_classes=5, stem_width=8)


TORCHVISION = {
    "squeezenet": lambda m: m.squeezenet1_1(num_classes=5),
    "mobilenet_v2": lambda m: m.mobilenet_v2(width_mult=0.1, num_classes=5),
    "shufflenet": lambda m: m.ShuffleNetV2([1, 1, 1], [8, 16, 16, 16, 16], 5),
    "densenet": lambda m: m.DenseNet(4, (2, 2), 8, num_classes=5),
    "regnet": _regnet,
    "vision_transformer": lambda m: m.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=5),
    "swin": lambda m: m.SwinTransformer([4, 4], 8, [2, 1], [1, 2], [4, 4], num_classes=5),
    "swin_v2": lambda m: m.SwinTransformer(
        [4, 4], 8, [2], [2], [4, 4], num_classes=5, block=m.swin_transformer.SwinTransformerBlockV2
    ),
    "maxvit": lambda m: m.MaxVit((32, 32), 8, 2, [8, 16], [1, 1], 4, 0.0, num_classes=5),
    "deeplab": _deeplab,
    "lraspp": _lraspp,
}
VIDEO = {"x": _random(1, 3, 4, 16, 16)}


def _video(models):
    return models.video.SwinTransformer3d([2, 4, 4], 8, [1, 1], [1, 2], [2, 2, 2], num_classes=5)


def _encodec():
    sizes = {"hidden_size": 8, "num_filters": 4, "upsampling_ratios": [2, 2], "codebook_size": 4}
    return _transformers("EncodecModel", sizes).encoder


IMAGE = {"x": PIXELS["pixel_values"]}
ARCHITECTURES = {
    **{
        name: ("transformers", functools.partial(_transformers, name, options), inputs)
        for name, (options, inputs) in TRANSFORMERS.items()
    },
    "EncodecEncoder": ("transformers", _encodec, {"hidden_states": _random(1, 1, 32)}),
    **{name: ("timm", functools.partial(_timm, name, o), IMAGE) for name, o in TIMM.items()},
    **{
        name: ("torchvision", functools.partial(_torchvision, build), IMAGE)
        for name, build in TORCHVISION.items()
    },
    "video_swin": ("torchvision", functools.partial(_torchvision, _video), VIDEO),
}
