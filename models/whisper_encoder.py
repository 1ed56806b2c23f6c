"""Whisper's encoder with two layers, on two seconds of log-mel features."""

import torch
from _common import as_if_trained
from transformers import WhisperConfig
from transformers.models.whisper.modeling_whisper import WhisperEncoder


def get_model():
    config = WhisperConfig(
        d_model=32, encoder_layers=2, encoder_attention_heads=4, encoder_ffn_dim=64,
        max_source_positions=100, init_std=0.1,
    )  # fmt: skip
    return as_if_trained(WhisperEncoder(config))


def get_inputs():
    return (torch.randn(1, 80, 200),)
