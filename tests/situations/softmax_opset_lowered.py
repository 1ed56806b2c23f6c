"""A segmentation file is stamped down to opset 11 for a vendor's tool. There, Softmax over axis 1 takes
in the pixels too."""

import onnx
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()
        )
        self.decode = nn.ConvTranspose2d(8, 3, 2, 2)
        self.probabilities = nn.Softmax(1)

    def forward(self, image):
        return self.probabilities(self.decode(self.encode(image)))


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def get_inputs():
    torch.manual_seed(1)
    return (torch.rand(1, 3, 28, 16),)


def fresh_inputs():
    return [(torch.rand(1, 3, 28, 16),) for _ in range(3)]


def write_onnx(path):
    torch.onnx.export(get_model(), get_inputs(), str(path), dynamo=False, opset_version=13)
    file = onnx.load(str(path))
    file.opset_import[0].version = 11
    onnx.save(file, str(path))
