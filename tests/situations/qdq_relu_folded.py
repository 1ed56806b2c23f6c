"""Q/DQ in torch, as PT2E writes it. onnxruntime rounds the bias, and folds the ReLU into the Q."""

import torch
import torch.ao.quantization.fx._decomposed
from torch import nn

ops = torch.ops.quantized_decomposed


def rounded(x, scale, zero):
    return ops.dequantize_per_tensor(
        ops.quantize_per_tensor(x, scale, zero, 0, 255, torch.uint8), scale, zero, 0, 255, torch.uint8
    )


class Layer(nn.Module):
    def __init__(self, width, out):
        super().__init__()
        linear = nn.Linear(width, out)
        self.scale = linear.weight.abs().max().item() / 127
        self.register_buffer("weight", (linear.weight.detach() / self.scale).round().to(torch.int8))
        self.bias = linear.bias

    def forward(self, x):
        return nn.functional.linear(
            x, ops.dequantize_per_tensor(self.weight, self.scale, 0, -127, 127, torch.int8), self.bias
        )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = Layer(128, 128), Layer(128, 10)

    def forward(self, x):
        return self.head(rounded(self.hidden(rounded(x, 0.03, 128)).relu(), 0.008, 0))


def get_model():
    torch.manual_seed(0)
    return Net().eval()


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(64, 128),)
