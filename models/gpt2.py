"""GPT-2 with two layers."""

from _common import as_if_trained, padded_tokens
from transformers import GPT2Config, GPT2LMHeadModel


def get_model():
    config = GPT2Config(
        vocab_size=256, n_embd=32, n_layer=2, n_head=4, n_positions=64, initializer_range=0.1,
        bos_token_id=1, eos_token_id=2, use_cache=False,
    )  # fmt: skip
    return as_if_trained(GPT2LMHeadModel(config))


def get_inputs():
    return padded_tokens()
