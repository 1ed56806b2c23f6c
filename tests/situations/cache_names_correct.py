"""A correct file whose cache inputs are grouped by layer, as optimum does; the model groups them by kind."""

import itertools

import torch
from torch import nn

LAYERS = 4
KEYS = list(itertools.product(range(LAYERS), ("decoder", "encoder"), ("key", "value")))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.ModuleList(nn.Linear(8, 16) for _ in range(LAYERS))
        self.head = nn.Linear(8, 5)

    def forward(self, x, past_key_values):
        for project, own, cross in zip(
            self.project, past_key_values["decoder"], past_key_values["encoder"], strict=False
        ):
            key, value = project(x).chunk(2, -1)
            key, value = torch.cat([own["key"], key], 1), torch.cat([own["value"], value], 1)
            x = x + (x @ key.transpose(1, 2)).softmax(-1) @ value
            x = x + (x @ cross["key"].transpose(1, 2)).softmax(-1) @ cross["value"]
        return self.head(x)


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = get_model()

    def forward(self, x, *tensors):
        cache = {kind: [{} for _ in range(LAYERS)] for kind in ("decoder", "encoder")}
        for (layer, kind, part), tensor in zip(KEYS, tensors, strict=False):
            cache[kind][layer][part] = tensor
        return self.net(x, cache)


def get_model():
    torch.manual_seed(0)
    return Net().eval()


def get_inputs():
    torch.manual_seed(1)
    cache = {
        kind: [{"key": torch.randn(1, 3, 8), "value": torch.randn(1, 3, 8)} for _ in range(LAYERS)]
        for kind in ("decoder", "encoder")
    }
    return {"x": torch.randn(1, 1, 8), "past_key_values": cache}


def write_onnx(path):
    sample = get_inputs()
    tensors = [sample["past_key_values"][kind][layer][part] for layer, kind, part in KEYS]
    names = [f"past_key_values.{layer}.{kind}.{part}" for layer, kind, part in KEYS]
    torch.onnx.export(Flat().eval(), (sample["x"], *tensors), path, dynamo=False, input_names=["x", *names])
