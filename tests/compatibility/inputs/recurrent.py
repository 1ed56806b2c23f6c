import torch

EXPORT_OPTIONS = {"dynamo": False, "input_names": ["x", "state"], "output_names": ["y", "next_state"]}
STATE = {"next_state": "state"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(4, 4)

    def forward(self, x, state):
        state = self.mix(x + state).tanh()
        return state * 2, state


def get_inputs():
    return [(torch.randn(1, 4), torch.zeros(1, 4)) for _ in range(3)]
