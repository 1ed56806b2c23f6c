"""The models of the files in this folder. Run as a script, this makes each file that is missing.

The converter takes seconds for the smallest model, so the tests keep what it wrote.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim, export

HERE = Path(__file__).resolve().parent


class Mixed(nn.Module):
    """XNNPACK takes all but the norm."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.depthwise = nn.Conv2d(8, 8, 3, groups=8, padding=1)
        self.norm = nn.LayerNorm(8)
        self.hidden = nn.Linear(8, 32)
        self.head = nn.Linear(32, 16)

    def forward(self, x):
        tokens = self.depthwise(self.stem(x).relu()).flatten(2).transpose(1, 2)
        return self.head(self.hidden(self.norm(tokens)).relu())


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 64)
        self.hidden = nn.Linear(64, 64)
        self.head = nn.Linear(64, 32)

    def forward(self, ids):
        return self.head(self.hidden(self.table(ids)).tanh())


class Odd(nn.Module):
    """It changes an input and a buffer, branches, and takes and returns what is no tensor."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x, factor, *, mask):
        x.mul_(2)
        self.total.add_(x)
        y = self.linear(x + self.total) * factor
        z = torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))
        return {"p": z * mask, "n": 3, "none": None, "q": (y.argmax(1), mask)}


class Looping(nn.Module):
    def forward(self, x):
        from torch._higher_order_ops.map import map as map_rows

        return map_rows(lambda row: row.sin().cumsum(0), x.exp().cos()).tanh()


class Scores(nn.Module):
    """Its sizes grow with the square of an axis, and with one that a call fills."""

    def forward(self, x, y):
        return torch.bmm(x, x.transpose(1, 2)).softmax(-1).sum(-1), y.cumsum(0).sigmoid().neg()


def mixed():
    torch.manual_seed(0)
    return Mixed().eval(), (torch.randn(2, 3, 8, 8),)


def words():
    torch.manual_seed(0)
    return Words().eval(), (torch.randint(50, (2, 7)),)


def odd():
    torch.manual_seed(0)
    return Odd().eval(), (torch.randn(2, 4), 3), {"mask": torch.rand(2, 4)}


def in_four_bits():
    from torchao import quantization as ao

    model, inputs = words()
    blocks = ao.PerGroup(32)
    ao.quantize_(
        model, ao.Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=blocks)
    )
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, blocks), lambda _, name: name == "table")
    return export(model, inputs)


def recipes():
    """Return for each file's name what writes it into a folder."""
    sys.path.insert(0, str(HERE.parents[3] / "benchmarks" / "lib"))
    from converters import for_executorch as tools
    from executorch.exir import ExecutorchBackendConfig as Config
    from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs

    model, (x,) = mixed()

    def lowered(program, **options):
        return lambda folder: tools.saved(program(), folder, **options)

    def with_integer_ports(folder):
        edge = tools.to_edge_transform_and_lower(tools.quantized(model, [(x,)]))
        edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])
        (folder / "model.pte").write_bytes(edge.to_backend(tools.XnnpackPartitioner()).to_executorch().buffer)

    axes = ({0: Dim("batch", max=5), 2: Dim("height", min=2, max=40)},)
    lengths = ({1: Dim("tokens", max=512)}, {0: Dim("rows", max=6)})
    return {
        "float": lowered(lambda: export(model, (x,))),
        "portable": lowered(lambda: export(model, (x,)), xnnpack=False),
        "fp16": lowered(lambda: export(mixed()[0].half(), (x.half(),))),
        "bf16": lowered(lambda: export(mixed()[0].bfloat16(), (x.bfloat16(),))),
        "channels_last": lowered(lambda: export(model, (x.to(memory_format=torch.channels_last),))),
        "dynamic": lowered(lambda: export(model, (x,), dynamic_shapes=axes)),
        "apart": lowered(lambda: export(model, (x,)), config=Config(external_constants=True)),
        "int8": lowered(lambda: tools.quantized(model, [(x,)])),
        "int8_dynamic": lowered(lambda: tools.quantized(model, [(x,)], is_dynamic=True)),
        "int8_portable": lowered(lambda: tools.quantized(model, [(x,)]), xnnpack=False),
        "int8_ports": with_integer_ports,
        "int4": lowered(in_four_bits, config=Config(do_quant_fusion_and_const_prop=True)),
        "odd": lowered(lambda: export(*odd())),
        "loop": lowered(
            lambda: {"encode": export(Looping(), (torch.ones(3, 4),))},
            xnnpack=False,
            constant_methods={"get_width": 4},
        ),
        "scores": lowered(
            lambda: export(Scores(), (torch.ones(1, 5, 3), torch.ones(4)), dynamic_shapes=lengths)
        ),
    }


if __name__ == "__main__":
    for name, write in recipes().items():
        if not (HERE / f"{name}.pte").exists():
            with tempfile.TemporaryDirectory(dir=HERE) as folder:
                write(Path(folder))
                for path in Path(folder).iterdir():
                    path.rename(HERE / f"{name}{path.suffix}")
