"""BERT with two layers, on a padded batch."""

from _common import as_if_trained, padded_tokens
from transformers import BertConfig, BertModel


def get_model():
    config = BertConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64,
        initializer_range=0.1, vocab_size=256,
    )  # fmt: skip
    return as_if_trained(BertModel(config))


def get_inputs():
    return padded_tokens()
