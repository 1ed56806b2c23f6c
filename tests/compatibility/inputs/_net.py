import torch


class Act(torch.nn.Module):
    def __init__(self, exported_gain):
        super().__init__()
        self.exported_gain = exported_gain

    def forward(self, x):
        return x.tanh() * (self.exported_gain if torch.onnx.is_in_onnx_export() else 2.0)


def net(exported_gain):
    return torch.nn.Sequential(torch.nn.Linear(4, 8), Act(exported_gain), torch.nn.Linear(8, 2)).eval()
