"""Suppression loops over the batch in Python, and is traced with one picture. Later pictures get empty
rows."""

import torch
from torch import nn
from torchvision.ops import nms


class Suppress(nn.Module):
    def forward(self, rows):
        kept = torch.zeros(rows.shape[0], 10, 5)
        for index in range(rows.shape[0]):
            one = rows[index][rows[index, :, 4] > 0.3]
            best = one[nms(one[:, :4], one[:, 4], 0.5)[:10]]
            kept[index] = nn.functional.pad(best, (0, 0, 0, 10 - best.shape[0]))
        return kept


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.SiLU(), nn.Conv2d(8, 5, 2, 2))
        self.register_buffer("centres", torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0)) * 8 + 4)
        self.suppress = Suppress()

    def forward(self, images):
        raw = self.body(images).flatten(2).transpose(1, 2).sigmoid()
        return self.suppress(
            torch.cat([self.centres - raw[..., :2] * 24, self.centres + raw[..., 2:4] * 24, raw[..., 4:]], -1)
        )


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(1, 3, 32, 32),)


def fresh_inputs():
    return [(torch.randn(batch, 3, 32, 32),) for batch in (1, 4, 2)]


def write_onnx(path):
    torch.onnx.export(
        get_model(),
        get_inputs(),
        str(path),
        dynamo=False,
        opset_version=17,
        input_names=["images"],
        output_names=["found"],
        dynamic_axes={"images": {0: "batch"}, "found": {0: "batch"}},
    )
