"""A vision transformer with two layers."""

import torch
from _common import as_if_trained
from transformers import ViTConfig, ViTForImageClassification


def get_model():
    config = ViTConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64,
        initializer_range=0.1, image_size=64, patch_size=16, num_labels=10,
    )  # fmt: skip
    return as_if_trained(ViTForImageClassification(config))


def get_inputs():
    return {"pixel_values": torch.randn(1, 3, 64, 64)}
