"""Faults of a port for which one side has no op, and correct ports that compute in their own way."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import graphcheck

WIDTH = 16


class Block(nn.Module):
    def __init__(self, finish=lambda x, y: x + y):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh(), nn.Linear(24, WIDTH))
        self.finish = finish

    def forward(self, x):
        return self.finish(x, self.mlp(self.norm(x).sin()))


def renamed(model):
    port = nn.Sequential()
    for number, layer in enumerate(copy.deepcopy(model)):
        port.add_module(f"h{number}", layer)
    return port.eval()


def places(model, sample, port):
    findings = graphcheck.compare(model.eval(), sample, against=port.eval()).findings
    return [(finding.modules[0], finding.against.modules[0]) for finding in findings]


def refuse(x, y):
    raise NotImplementedError("later")


@pytest.mark.parametrize(
    "finish",
    [
        pytest.param(lambda x, y: y, id="a-missing-step"),
        pytest.param(lambda x, y: x + y.flip(0), id="an-extra-step"),
        pytest.param(refuse, id="an-error"),
    ],
)
def test_the_module_that_holds_the_fault_is_named_on_both_sides(finish):
    model = nn.Sequential(Block(), Block(), nn.Linear(WIDTH, 4))
    port = renamed(model)
    port.h1.finish = finish
    assert places(model, torch.randn(5, WIDTH), port) == [("1", "h1")]


class Rotation(nn.Module):
    def __init__(self, base=100.0, interleaved=False):
        super().__init__()
        self.base, self.interleaved = base, interleaved

    def forward(self, x):
        angles = torch.arange(x.shape[2])[:, None] * self.base ** -torch.linspace(0, 1, x.shape[3] // 2)
        one, other = (x[..., ::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([one * cos - other * sin, other * cos + one * sin], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.rotation = Rotation()
        self.is_fused, self.scale = False, 8**-0.5

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (2, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = self.rotation(q), self.rotation(k)
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, scale=self.scale)
        else:
            mixed = (q @ k.mT * self.scale).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    ("name", "wrong", "blamed"),
    [
        ("rotation", Rotation(base=3.0), ("0.rotation", "h0.rotation")),
        ("rotation", Rotation(interleaved=True), ("0.rotation", "h0.rotation")),
        ("scale", 1.0, ("0", "h0")),
    ],
)
def test_a_rotation_is_told_from_the_fused_attention_that_reads_it(name, wrong, blamed):
    model = nn.Sequential(Attention(), nn.Linear(WIDTH, 4))
    port = renamed(model)
    port.h0.is_fused = True
    setattr(port.h0, name, wrong)
    assert places(model, torch.randn(2, 9, WIDTH), port) == [blamed]


class Layer(nn.Module):
    """Attention with a table of biases and a padding mask, and then a gated product."""

    def __init__(self):
        super().__init__()
        self.norm, self.table = nn.LayerNorm(WIDTH), nn.Embedding(9, 9)
        self.q, self.k, self.v, self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.is_port, self.fault = False, None

    def forward(self, x, keep):
        normed = self.norm(x)
        q, k, v = (layer(normed)[:, None] for layer in (self.q, self.k, self.v))
        bias = self.table(torch.arange(9))
        if self.is_port:
            causal = torch.ones(9, 9, dtype=torch.bool).tril(1 if self.fault == "mask" else 0)
            mask = bias.masked_fill(~(keep & causal), -torch.inf)
            mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        else:
            mixed = torch.where(keep, q @ k.mT / 4 + bias, -torch.inf).softmax(-1) @ v
        x = (normed if self.fault == "residual" else x) + mixed[:, 0]

        gate, up = self.gate(x), self.up(x)
        if self.fault == "swap":
            gate, up = up, gate
        if self.is_port:
            return x + self.down(functional.gelu(gate, approximate="tanh") * up)
        activated = 0.5 * gate * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)))
        return x + self.down(activated * up)


class Stack(nn.ModuleList):
    def forward(self, x, padding):
        keep = padding[:, None, None]
        if not self[0].is_port:
            keep = keep & torch.ones(9, 9, dtype=torch.bool).tril()
        for layer in self:
            x = layer(x, keep)
        return x


@pytest.mark.parametrize(
    ("fault", "blamed"), [("mask", "0"), ("residual", "0"), ("swap", "0"), ("table", "0.table"), (None, None)]
)
def test_a_gross_fault_is_not_blamed_on_the_sound_layer_next_to_it(fault, blamed):
    model = Stack(Layer() for _ in range(3))
    port = copy.deepcopy(model)
    for layer in port:
        layer.is_port = True
    port[0].fault = fault
    if fault == "table":
        port[0].table.weight.data = port[0].table.weight.roll(1, 0)
    sample = torch.randn(2, 9, WIDTH), torch.arange(9) < torch.tensor([[9], [6]])
    assert port(*sample).allclose(model(*sample), atol=1e-4) == (fault is None)
    assert places(model, sample, port) == ([(blamed, blamed)] if fault else [])


class Experts(nn.Module):
    """Routes by gathering rows, or `is_dense`: by one product over all experts."""

    def __init__(self):
        super().__init__()
        self.router, self.out = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 6)
        self.experts = nn.ModuleList(Block().mlp for _ in range(4))
        self.shared = Block().mlp
        self.is_dense, self.leak = False, 0.0

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        mixed = torch.zeros_like(x)
        if self.is_dense:
            hidden = x.expand(4, -1, -1)
            for position in (0, 2):
                matrices = torch.stack([expert[position].weight.T for expert in self.experts])
                biases = torch.stack([expert[position].bias for expert in self.experts])
                hidden = torch.baddbmm(biases[:, None], hidden.tanh() if position else hidden, matrices)
            mixed = torch.einsum("te,etd->td", x.new_zeros(len(x), 4).scatter(1, chosen, weights), hidden)
        else:
            for number, expert in enumerate(self.experts):
                rows, ranks = torch.where(chosen == number)
                mixed.index_add_(0, rows, expert(x[rows]) * weights[rows, ranks, None])
        masked = (self.shared[0](x).sigmoid() + self.leak - 2).relu().sum(-1, keepdim=True)
        return self.out(mixed + self.shared(x) + masked)


@pytest.mark.parametrize(("leak", "warnings"), [(0.0, 0), (0.01, 1)])
def test_a_long_stretch_without_partners_raises_no_warning_and_hides_none(leak, warnings):
    model = Experts().eval()
    port = copy.deepcopy(model)
    port.is_dense, port.leak = True, leak
    report = graphcheck.compare(model, torch.randn(16, WIDTH), against=port, probe=False)
    assert report.verdict == "pass"
    assert [finding.modules[0] for finding in report.findings] == [""] * warnings


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = None

    def forward(self, x):
        height, width = x.shape[2:]
        table = (torch.arange(height)[:, None] / height + torch.arange(width).cos()).flatten()
        if self.tables is not None:
            table = self.tables.setdefault(height * width, table)
        return x.flatten(2) + table


def test_a_table_that_is_kept_by_its_length_fails_on_swapped_sides():
    layers = [nn.Conv2d(3, 3, 1) for _ in range(100)]  # too many for every extra probe to be paid for
    model = nn.Sequential(*layers, Positions()).eval()
    port = renamed(model)
    port[-1].tables = {}
    report = graphcheck.compare(model, torch.randn(1, 3, 6, 8), against=port)
    assert report.verdict == "mismatch"
    assert report.findings[0].probe
