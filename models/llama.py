"""Llama with two layers: RMSNorm, rotary positions and grouped queries."""

from _common import as_if_trained, padded_tokens
from transformers import LlamaConfig, LlamaForCausalLM


def get_model():
    config = LlamaConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64,
        initializer_range=0.1, vocab_size=256, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    return as_if_trained(LlamaForCausalLM(config))


def get_inputs():
    return padded_tokens()
