"""Two LSTMs, one over each sequence reversed within its length, exported by dynamo with a dynamic time
axis."""

import torch
from torch import nn

TIME = torch.export.Dim("time")
EXPORT_OPTIONS = {"dynamic_shapes": {"x": {1: TIME}, "lengths": None}}


class TwoWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.ahead, self.back = nn.LSTM(8, 8, batch_first=True), nn.LSTM(8, 8, batch_first=True)

    def forward(self, x, lengths):
        steps = torch.arange(x.shape[1])[None]
        order = torch.where(steps < lengths[:, None], lengths[:, None] - 1 - steps, steps)[..., None]
        backward = self.back(x.gather(1, order.expand_as(x)))[0]
        return torch.cat([self.ahead(x)[0], backward.gather(1, order.expand_as(backward))], -1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rnn, self.last = nn.Linear(5, 8), TwoWay(), nn.Linear(16, 4)

    def forward(self, x, lengths):
        return self.last(self.rnn(self.first(x), lengths))


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def get_inputs():
    torch.manual_seed(1)
    return torch.randn(2, 6, 5), torch.tensor([6, 4])


def fresh_inputs():
    return [(torch.randn(2, time, 5), torch.tensor([time, 3])) for time in (6, 9, 4)]
