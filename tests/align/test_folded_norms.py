"""A converter may fold a layer norm's weights into the products that read it."""

import copy

import pytest
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)
        self.query, self.key, self.value, self.head = (nn.Linear(16, 16) for _ in range(4))
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)
        nn.init.normal_(self.norm.bias, 0, 0.2)

    def forward(self, x):
        x = self.norm(self.stem(x))
        return self.head(
            nn.functional.scaled_dot_product_attention(self.query(x), self.key(x), self.value(x))
        )


@torch.no_grad()
def folded(block):
    block = copy.deepcopy(block)
    for product in (block.query, block.key, block.value):
        product.bias += product.weight @ block.norm.bias
        product.weight *= block.norm.weight
    block.norm = nn.LayerNorm(16, eps=block.norm.eps, elementwise_affine=False)
    return block


def wrong_epsilon(block):
    block.norm.eps = 0.1
    return folded(block)


def weights_lost(block):
    block.norm = folded(block).norm
    return block


def wrong_key(block):
    block.key.weight.data[3].neg_()
    return folded(block)


@pytest.mark.parametrize(
    ("convert", "modules"),
    [(folded, []), (wrong_epsilon, ["norm"]), (weights_lost, ["norm"]), (wrong_key, ["key"])],
)
def test_a_folded_norm_passes_and_a_fault_near_it_is_one_finding(check, exported, convert, modules):
    block, x = Block().eval(), torch.randn(2, 6, 16)
    report = check(block, x, exported(convert(copy.deepcopy(block)), x), depth="layers")
    assert [finding.modules[0] for finding in report.findings] == modules, str(report)
