"""YOLOS, a transformer that detects objects, with interpolated position embeddings."""

import torch
from _common import as_if_trained
from transformers import YolosConfig, YolosForObjectDetection


def get_model():
    config = YolosConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64,
        initializer_range=0.1, image_size=[96, 96], num_detection_tokens=8, use_mid_position_embeddings=False,
    )  # fmt: skip
    return as_if_trained(YolosForObjectDetection(config))


def get_inputs():
    return {"pixel_values": torch.randn(1, 3, 64, 64)}
