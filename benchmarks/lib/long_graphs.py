"""Models of any length, each as a torch module and as an ONNX file, for timing how a check grows.

The files are written node by node, since the exporters take minutes for such a length. Each kind of block
makes the search for partners hard in another way.
"""

import itertools

import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

ROWS, WIDTH = 8, 32
FAULT = 1.05  # the factor on one weight


def _rotation():
    """Return a linear layer that keeps its operand's length, so that a long chain forgets nothing."""
    linear = nn.Linear(WIDTH, WIDTH, bias=False)
    nn.init.orthogonal_(linear.weight)
    return linear


class Chain(nn.Module):
    """Unrelated tensors, all of one shape."""

    NODES = (("Gemm", "x", "turn.weight"), ("Add", 0, "shift"))
    SPOILED = "turn.weight"

    def __init__(self):
        super().__init__()
        self.turn = _rotation()
        self.shift = nn.Parameter(0.01 * torch.randn(WIDTH))

    def forward(self, x):
        return self.turn(x) + self.shift


class Residual(nn.Module):
    """Each block changes its operand so little that thousands of tensors look alike."""

    NODES = (("Gemm", "x", "turn.weight"), ("Tanh", 0), ("Mul", 1, "gain"), ("Add", "x", 2))
    SPOILED = "turn.weight"

    def __init__(self):
        super().__init__()
        self.turn = _rotation()
        self.gain = nn.Parameter(1e-4 * torch.randn(WIDTH))

    def forward(self, x):
        return x + torch.tanh(self.turn(x)) * self.gain


class Weights(nn.Module):
    """Small weights of one size, and a result that is computed from a weight alone."""

    NODES = (("Exp", "log_gain"), ("Mul", "x", 0), ("Add", 1, "shift"))
    SPOILED = "shift"

    def __init__(self):
        super().__init__()
        self.log_gain = nn.Parameter(0.01 * torch.randn(WIDTH))
        self.shift = nn.Parameter(0.01 * torch.randn(WIDTH))

    def forward(self, x):
        return x * self.log_gain.exp() + self.shift


class Equal(nn.Module):
    """An untrained block that gives its operand back, so that only their places tell tensors apart."""

    NODES = (("Exp", "log_gain"), ("Mul", "x", 0), ("Neg", 1), ("Mul", 2, "sign"))
    SPOILED = "sign"

    def __init__(self):
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(WIDTH))
        self.sign = nn.Parameter(-torch.ones(WIDTH))

    def forward(self, x):
        return -(x * self.log_gain.exp()) * self.sign


BLOCKS = {block.__name__.lower(): block for block in (Chain, Residual, Weights, Equal)}


def model_of(shape, nodes):
    """Return the model whose graph has about so many nodes."""
    torch.manual_seed(0)
    block = BLOCKS[shape]
    return nn.Sequential(*(block() for _ in range(nodes // len(block.NODES)))).eval()


def sample():
    """Return an input for any of the models."""
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))


def faulty_block(model):
    """Return the name of the block that `write` spoils."""
    return str(len(model) // 2)


def write(model, path, *, faulty=False):
    """Write a model's graph. A node's operand is the block's `x`, a weight, or an earlier node by number."""
    nodes, weights, numbers = [], [], itertools.count()
    current = "x"
    for name, block in model.named_children():
        names = {"x": current}
        for key, weight in block.state_dict().items():
            is_spoiled = faulty and name == faulty_block(model) and key == block.SPOILED
            names[key] = f"w{next(numbers)}"
            array = (weight * FAULT if is_spoiled else weight).numpy()
            weights.append(numpy_helper.from_array(array, names[key]))
        for position, (op, *operands) in enumerate(block.NODES):
            current = names[position] = f"t{next(numbers)}"
            attributes = {"transB": 1} if op == "Gemm" else {}
            inputs = [names[operand] for operand in operands]
            nodes.append(helper.make_node(op, inputs, [current], f"/{name}/{op}_{position}", **attributes))

    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    first, last = (helper.make_tensor_value_info(name, element, (ROWS, WIDTH)) for name in ("x", current))
    graph = helper.make_graph(nodes, "long", [first], [last], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
