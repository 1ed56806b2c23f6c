"""One stray Q/DQ pair in a float32 graph, and the next layer's weights are 3% too large."""

import torch
from _conversions import export
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(16, 32)
        self.b = nn.Linear(32, 32)
        self.c = nn.Linear(32, 8)

    def forward(self, x):
        return self.c(self.b(self.a(x).tanh()).tanh())


def get_model():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def get_inputs():
    torch.manual_seed(1)
    return (torch.randn(4, 16),)


def write_onnx(path):
    model = get_model()
    model.b.weight *= 1.03
    export(model, get_inputs(), path)
    insert_qdq(path, "Tanh", 0, 1 / 127)


def insert_qdq(path, op, which, scale):
    """Put one QuantizeLinear and DequantizeLinear pair after one node."""
    import numpy as np
    import onnx

    file = onnx.load(str(path))
    nodes = list(file.graph.node)
    at = [i for i, n in enumerate(nodes) if n.op_type == op][which]
    name, nodes[at].output[0] = nodes[at].output[0], "stray_in"
    nodes[at + 1 : at + 1] = [
        onnx.helper.make_node("QuantizeLinear", ["stray_in", "stray_s", "stray_z"], ["stray_q"]),
        onnx.helper.make_node("DequantizeLinear", ["stray_q", "stray_s", "stray_z"], [name]),
    ]
    file.graph.initializer.extend(
        [
            onnx.numpy_helper.from_array(np.float32(scale), "stray_s"),
            onnx.numpy_helper.from_array(np.uint8(128), "stray_z"),
        ]
    )
    graph = onnx.helper.make_graph(nodes, "g", file.graph.input, file.graph.output, file.graph.initializer)
    file.graph.CopyFrom(graph)
    onnx.save(file, str(path))
