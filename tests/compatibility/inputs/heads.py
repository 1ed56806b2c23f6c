"""Two named outputs, of which `heads.onnx` has only the logits."""

import torch


class Model(torch.nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Linear(4, 8)
        self.classify, self.locate = torch.nn.Linear(8, classes), torch.nn.Linear(8, 4)

    def forward(self, x):
        features = self.body(x).tanh()
        return {"logits": self.classify(features), "boxes": self.locate(features)}


def get_inputs():
    torch.manual_seed(1)
    return [(torch.randn(3, 4),) for _ in range(3)]
