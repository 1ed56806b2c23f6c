"""onnxruntime's transformer optimizer reduces the mask to a length. The validation input has zeros inside
its mask."""

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)

    def heads(self, x):
        return x.view(x.size(0), x.size(1), 4, 8).permute(0, 2, 1, 3)

    def forward(self, x, bias):
        q, k, v = self.heads(self.query(x)), self.heads(self.key(x)), self.heads(self.value(x))
        weights = torch.softmax(q @ k.transpose(-1, -2) / 8**0.5 + bias, -1)
        return (weights @ v).permute(0, 2, 1, 3).reshape(x.size(0), x.size(1), 32)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.project, self.norm1 = Attention(), nn.Linear(32, 32), nn.LayerNorm(32)
        self.up, self.down, self.norm2 = nn.Linear(32, 64), nn.Linear(64, 32), nn.LayerNorm(32)

    def forward(self, x, bias):
        x = self.norm1(self.project(self.attention(x, bias)) + x)
        return self.norm2(self.down(nn.functional.gelu(self.up(x))) + x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.norm = nn.Embedding(100, 32), nn.Embedding(64, 32), nn.LayerNorm(32)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, input_ids, attention_mask):
        x = self.norm(self.words(input_ids) + self.places(torch.arange(input_ids.size(1))[None]))
        bias = (1.0 - attention_mask[:, None, None, :].float()) * -10000.0
        for block in self.blocks:
            x = block(x, bias)
        return x


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def sample(batch, length):
    mask = torch.randint(2, (batch, length))
    mask[:, 2] = 1
    return torch.randint(100, (batch, length)), mask


def get_inputs():
    torch.manual_seed(1)
    return sample(2, 16)


def fresh_inputs():
    return [sample(2, 16), sample(3, 9), sample(1, 40)]


def write_onnx(path):
    from onnxruntime.transformers import fusion_options, optimizer

    names = ["input_ids", "attention_mask"]
    axes = {name: {0: "batch", 1: "length"} for name in [*names, "hidden"]}
    torch.onnx.export(
        get_model(),
        get_inputs(),
        str(path),
        dynamo=False,
        opset_version=17,
        input_names=names,
        output_names=["hidden"],
        dynamic_axes=axes,
    )
    options = fusion_options.FusionOptions("bert")
    options.use_raw_attention_mask(False)
    options.enable_embed_layer_norm = False
    optimizer.optimize_model(str(path), "bert", 4, 32, options, opt_level=0).save_model_to_file(str(path))
