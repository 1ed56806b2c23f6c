"""A keyword spotter that really converts wrongly. Needs nothing but torch.

The exporter turns `torch.hamming_window` into ONNX's HammingWindow, whose coefficient is 25/46 where
PyTorch's is 0.54. Nothing warns, and every later layer is slightly off.
"""

import torch
from torch import nn


class Framing(nn.Module):
    """Cuts 16 kHz audio into windows of 25 ms, every 10 ms."""

    def forward(self, audio):
        frames = audio.unfold(1, 400, 160)
        return frames * torch.hamming_window(400)


class LogSpectrum(nn.Module):
    def __init__(self, bands):
        super().__init__()
        phase = 2 * torch.pi * torch.arange(400.0)[:, None] * torch.arange(200.0) / 400
        self.register_buffer("cos", phase.cos())
        self.register_buffer("sin", phase.sin())
        centres = torch.linspace(5, 195, bands)
        self.register_buffer("filters", (1 - (torch.arange(200.0)[:, None] - centres).abs() / 5).relu())

    def forward(self, frames):
        power = (frames @ self.cos) ** 2 + (frames @ self.sin) ** 2
        return torch.log(power @ self.filters + 1e-6).transpose(1, 2)


def separable(width):
    depthwise = nn.Conv1d(width, width, 9, padding=4, groups=width)
    return nn.Sequential(depthwise, nn.Conv1d(width, width, 1), nn.BatchNorm1d(width), nn.ReLU())


class KeywordSpotter(nn.Module):
    def __init__(self, bands=40, width=64, keywords=12):
        super().__init__()
        self.frontend = nn.Sequential()
        self.frontend.framing = Framing()
        self.frontend.spectrum = LogSpectrum(bands)
        self.stem = nn.Conv1d(bands, width, 3, padding=1)
        self.blocks = nn.Sequential(*(separable(width) for _ in range(4)))
        self.head = nn.Linear(width, keywords)

    def forward(self, audio):
        features = self.blocks(self.stem(self.frontend(audio)))
        return self.head(features.mean(-1))


def get_model():
    model = KeywordSpotter()
    with torch.no_grad():
        for _ in range(40):  # gives the batch norms their statistics
            model(*get_inputs())
    return model.eval()


def get_inputs():
    return (0.1 * torch.randn(1, 16000),)
