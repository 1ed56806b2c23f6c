"""T5, encoder and decoder, with relative position buckets."""

import torch
from _common import as_if_trained, padded_tokens
from transformers import T5Config, T5ForConditionalGeneration


def get_model():
    config = T5Config(
        vocab_size=256, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, use_cache=False,
    )  # fmt: skip
    return as_if_trained(T5ForConditionalGeneration(config))


def get_inputs():
    return {**padded_tokens(), "decoder_input_ids": torch.randint(256, (2, 5))}
