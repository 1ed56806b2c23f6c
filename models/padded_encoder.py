"""`nn.TransformerEncoder` with a padding mask."""

import torch
from _common import as_if_trained
from torch import nn


def get_model():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, norm=nn.LayerNorm(32))
    for parameter in model.parameters():  # the layers start as copies of one another
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)
    return as_if_trained(model)


def get_inputs():
    padding = torch.arange(10) >= torch.tensor([[10], [6]])
    return {"src": torch.randn(2, 10, 32), "src_key_padding_mask": padding}
