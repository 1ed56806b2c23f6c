"""`transformer.py` with one row of positions for the whole batch, as most code has it.

It is correct, and passes on the CPU. QNN's simulator computes the first LayerNorm wrongly: `--ep qnn`.
"""

import torch
import transformer
from transformer import get_inputs  # noqa: F401


class Transformer(transformer.Transformer):
    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))


def get_model():
    model = Transformer()
    model.load_state_dict(transformer.get_model().state_dict())
    return model.eval()
