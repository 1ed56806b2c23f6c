"""SegFormer, for segmentation, with two stages."""

import torch
from _common import as_if_trained
from transformers import SegformerConfig, SegformerForSemanticSegmentation


def get_model():
    config = SegformerConfig(
        num_encoder_blocks=2, depths=[1, 1], sr_ratios=[4, 2], hidden_sizes=[16, 32], patch_sizes=[7, 3],
        strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2], decoder_hidden_size=32,
        initializer_range=0.1,
    )  # fmt: skip
    return as_if_trained(SegformerForSemanticSegmentation(config))


def get_inputs():
    return {"pixel_values": torch.randn(1, 3, 64, 64)}
