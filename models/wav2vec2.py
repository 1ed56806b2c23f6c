"""wav2vec 2.0 with a CTC head: strided convolutions on raw audio, and weight norm."""

import torch
from _common import as_if_trained
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC


def get_model():
    config = Wav2Vec2Config(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64,
        initializer_range=0.1, conv_dim=(16, 16, 16), conv_stride=(5, 4, 4), conv_kernel=(10, 4, 4),
        num_conv_pos_embeddings=16, num_conv_pos_embedding_groups=4,
    )  # fmt: skip
    return as_if_trained(Wav2Vec2ForCTC(config))


def get_inputs():
    return {"input_values": torch.randn(1, 4000)}
