"""Static int8, calibrated on both samples. One fault: the Q/DQ after the last Concat zeroes every score."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.SiLU()) for _ in range(3))
        )
        self.box, self.cls = nn.Conv2d(8, 4, 1), nn.Conv2d(8, 6, 1)

    def forward(self, x):
        h = self.body(x)
        return torch.cat([self.box(h).sigmoid() * 640, self.cls(h).sigmoid()], 1).flatten(2)


def get_model():
    torch.manual_seed(0)
    return Net().eval()


def get_inputs():
    torch.manual_seed(1)
    return [(torch.randn(1, 8, 12, 12) * 8,), (torch.randn(1, 8, 12, 12) * 0.7,)]


def write_onnx(path):
    from onnxruntime import quantization as q

    feeds = iter([{"x": x.numpy()} for (x,) in get_inputs()])

    class Reader(q.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    torch.onnx.export(
        get_model(), get_inputs()[0], str(path), dynamo=False, opset_version=18, input_names=["x"]
    )
    q.quantize_static(str(path), str(path), Reader(), per_channel=True, activation_type=q.QuantType.QUInt8)
