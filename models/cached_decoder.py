"""One decoding step of Qwen2: it takes a transformers KV cache and returns the longer one."""

import torch
from _common import as_if_trained
from transformers import DynamicCache, Qwen2Config, Qwen2ForCausalLM

LAYERS, KV_HEADS, HEAD_WIDTH = 2, 2, 8


def get_model():
    config = Qwen2Config(
        vocab_size=256, hidden_size=32, num_hidden_layers=LAYERS, num_attention_heads=4,
        num_key_value_heads=KV_HEADS, intermediate_size=64, initializer_range=0.1,
    )  # fmt: skip
    return as_if_trained(Qwen2ForCausalLM(config))


def step(past):
    cache = DynamicCache()
    for layer in range(LAYERS):
        cache.update(*torch.randn(2, 2, KV_HEADS, past, HEAD_WIDTH), layer)
    return {
        "input_ids": torch.randint(256, (2, 1)),
        "attention_mask": torch.ones(2, past + 1, dtype=torch.long),
        "past_key_values": cache,
    }


def get_inputs():
    return [step(past=5), step(past=9)]
