"""The file holds the network without its front end, and is right. The user's own features have another
floor under the log."""

import torch
from torch import nn


def bands():
    centres = torch.linspace(0, 64, 18)
    return (1 - (torch.arange(65.0)[None] - centres[1:-1, None]).abs() / centres[1]).clamp(min=0)


def power(audio):
    return torch.stft(audio, 128, 64, window=torch.hann_window(128), return_complex=True).abs().square()


class FrontEnd(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bands", bands())

    def forward(self, audio):
        return torch.log(self.bands @ power(audio) + 2**-24)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.preprocessor = FrontEnd()
        self.encoder = nn.Sequential(
            nn.Conv1d(16, 24, 5, padding=2), nn.ReLU(), nn.Conv1d(24, 24, 3, padding=1), nn.ReLU()
        )
        self.decoder = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(24, 2))

    def forward(self, audio):
        return self.decoder(self.encoder(self.preprocessor(audio)))


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def sample(length):
    return (torch.randn(1, length) * torch.logspace(-4, -1, length),)


def get_inputs():
    torch.manual_seed(1)
    return sample(2000)


def fresh_inputs():
    return [sample(2000), sample(3500)]


def to_onnx_inputs(audio):
    return (torch.log(bands() @ power(audio) + 1e-6),)


def write_onnx(path):
    model = get_model()
    network = nn.Sequential(model.encoder, model.decoder).eval()
    torch.onnx.export(
        network,
        (torch.randn(1, 16, 50),),
        str(path),
        dynamo=False,
        opset_version=17,
        input_names=["features"],
        dynamic_axes={"features": {0: "batch", 2: "time"}},
    )
