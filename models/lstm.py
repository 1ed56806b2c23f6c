"""A tagger with a two-layer bidirectional LSTM."""

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 24)
        self.lstm = nn.LSTM(24, 32, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(64, 9)

    def forward(self, ids):
        states, (hidden, cell) = self.lstm(self.embedding(ids))
        return self.head(states).log_softmax(-1), hidden, cell


def get_model():
    return Tagger().eval()


def get_inputs():
    return (torch.randint(256, (2, 12)),)
