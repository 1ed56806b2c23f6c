"""Windows are put together again with a batch size that went through int(). The batch axis is declared
dynamic."""

import torch
from torch import nn


class Windows(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 16)

    def forward(self, x):
        _, channels, height, width = x.shape
        tiles = (
            x.view(-1, channels, height // 4, 4, width // 4, 4)
            .permute(0, 2, 4, 1, 3, 5)
            .reshape(-1, channels, 16)
        )
        tiles = self.mix(tiles)
        count = int(tiles.shape[0] / (height * width / 16))
        return (
            tiles.view(count, height // 4, width // 4, -1, 4, 4)
            .permute(0, 3, 1, 4, 2, 5)
            .reshape(count, -1, height, width)
        )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.windows, self.head = nn.Conv2d(3, 12, 4, 4), Windows(), nn.Linear(12, 5)

    def forward(self, image):
        return self.head(self.windows(self.stem(image)).relu().mean((2, 3)).view(-1, 12))


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(1, 3, 32, 32),)


def fresh_inputs():
    return [(torch.randn(batch, 3, 32, 32),) for batch in (1, 5, 2)]


def write_onnx(path):
    torch.onnx.export(
        get_model(),
        get_inputs(),
        str(path),
        dynamo=False,
        opset_version=17,
        input_names=["input"],
        output_names=["output"],
        dynamic_axes={"input": {0: "batch"}, "output": {0: "batch"}},
    )
