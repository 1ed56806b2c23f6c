"""Small models, and edits that plant a fault in their exports."""

import numpy as np
import torch
from onnx import helper, numpy_helper
from torch import nn


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sandwich(middle, width=8):
    """Modules `0` and `2` are linear, and `1` is the one under test."""
    middle = middle if isinstance(middle, nn.Module) else Lambda(middle)
    return nn.Sequential(nn.Linear(6, width), middle, nn.Linear(width, 3)).eval()


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


class Cnn(nn.Module):
    def __init__(self, width=20, trained=True):
        super().__init__()
        self.stem, self.act = nn.Conv2d(3, width, 3, padding=1), nn.ReLU()
        self.blocks = nn.Sequential(Residual(width), Residual(width))
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(width, 10)
        for norm in self.modules():
            if trained and isinstance(norm, nn.BatchNorm2d):
                for tensor, low in ((norm.weight, 0.5), (norm.running_var, 0.5), (norm.bias, -0.5)):
                    nn.init.uniform_(tensor, low, low + 1)
        self.eval()

    def forward(self, x):
        return self.head(self.pool(self.blocks(self.act(self.stem(x)))).flatten(1))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (4, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.norm(x + self.out(mixed.transpose(1, 2).flatten(2)))


def encoder(width=32):
    return nn.Sequential(nn.Linear(6, width), Attention(width), Attention(width), nn.Linear(width, 5)).eval()


def node(graph, prefix, op=None):
    return next(n for n in graph.graph.node if n.name.startswith(prefix) and op in (None, n.op_type))


def change(graph, name, function):
    tensor = next(t for t in graph.graph.initializer if t.name == name)
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(function(array.copy()), array.dtype), name))
    return graph


def change_weight(graph, prefix, function):
    """Change the weight of the first product whose name starts with `prefix`."""
    products = (n for n in graph.graph.node if n.op_type in ("Conv", "Gemm", "MatMul"))
    return change(graph, next(n for n in products if n.name.startswith(prefix)).input[1], function)


def insert_after(graph, producer, *steps):
    """Put nodes between a node and its readers; a step is (op, constant operand or None, attributes)."""
    last, position = producer.output[0], list(graph.graph.node).index(producer)
    producer.output[0] = source = f"{last}_0"
    for number, (op, operand, attributes) in enumerate(steps, 1):
        target, inputs = last if number == len(steps) else f"{last}_{number}", [source]
        if operand is not None:
            inputs.append(f"{last}_operand{number}")
            graph.graph.initializer.append(numpy_helper.from_array(np.float32(operand), inputs[-1]))
        graph.graph.node.insert(position + number, helper.make_node(op, inputs, [target], **attributes))
        source = target
    return graph


def shuffled(array):
    return np.random.default_rng(0).permutation(array.ravel()).reshape(array.shape)


def blamed(result):
    return [finding.modules[0] for finding in result.findings]


IMAGE = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(1))
SEQUENCE = torch.randn(2, 9, 6, generator=torch.Generator().manual_seed(1))
ROWS = torch.randn(16, 6, generator=torch.Generator().manual_seed(1))


class Attending(nn.Module):
    """Attention to the positions where the mask has the value `keeps`."""

    def __init__(self, keeps=1):
        super().__init__()
        self.keeps = keeps

    def forward(self, x, mask):
        scores = (x @ x.mT / 8).masked_fill(mask[:, None] != self.keeps, -1e9)
        return (scores.softmax(-1) @ x + x).tanh()
