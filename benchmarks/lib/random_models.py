"""Small random torch models, with the kinds of interface that a fault can hide behind."""

from __future__ import annotations

import collections
import io
import warnings
from dataclasses import dataclass
from random import Random
from typing import Any

import onnx
import torch
from torch import Tensor, nn

INPUT_NAMES = ("left", "right", "side")
_OUTPUT_NAMES = ("logits", "scores", "boxes", "labels")
_DYNAMIC_SHARE = 0.65  # of the models, whose export declares some axes dynamic
_MASKED = -1e9
_MAGNITUDES = (1e-4, 1e-2, 1.0, 1e3, 1e6)
_VARYING_AXES = {
    "vector": (0,),
    "sequence": (0, 1),
    "image": (0, 2, 3),
}  # a model takes any size there
_ACTIVATIONS = (nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.LeakyReLU, nn.ELU, nn.Hardswish)


class Attention(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.scale, self.causal = width**-0.5, causal

    def forward(self, x: Tensor) -> Tensor:
        scores = self.query(x) @ self.key(x).transpose(-1, -2) * self.scale
        if self.causal:
            scores = scores + torch.full(scores.shape[-2:], _MASKED).triu(1)
        return scores.softmax(-1) @ self.value(x)


class Residual(nn.Module):
    def __init__(self, inner: nn.Module, gated: bool) -> None:
        super().__init__()
        self.inner, self.gated = inner, gated

    def forward(self, x: Tensor) -> Tensor:
        return x * self.inner(x).sigmoid() if self.gated else x + self.inner(x)


class Tokens(nn.Module):
    """Turns an image's positions into a sequence."""

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(2).transpose(1, 2)


class Positions(nn.Module):
    """Adds a wave along the last axis but one, whose size it reads."""

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.arange(x.shape[-2], dtype=x.dtype).sin().unsqueeze(-1)


class Gain(nn.Module):
    """A second path from an input, as a normalization by its level is."""

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        return x / (0.5 + source.abs().mean())


class Branch(nn.Module):
    """Takes one of two paths. Ordinary values take each half of the time; sizes part at a small one."""

    CONDITIONS = ("mean", "ends", "size")

    def __init__(self, rng: Random, width: int) -> None:
        super().__init__()
        self.condition = rng.choice(self.CONDITIONS)
        self.in_python = rng.random() < 0.5  # an `if`, which the export alone spells as a `where`
        self.small_batch = rng.randint(1, 3)
        self.then, self.otherwise = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        match self.condition:
            case "mean":
                holds = source.mean() > 0
            case "ends":
                holds = source.flatten()[0] > source.flatten()[-1]
            case _:
                holds = source.new_ones(source.shape[0]).sum() > self.small_batch + 0.5
        if self.in_python and not torch.onnx.is_in_onnx_export():
            return self.then(x) if holds else self.otherwise(x)
        return torch.where(holds, self.then(x), self.otherwise(x))


class Head(nn.Module):
    """One output. Its `unit` is the usual size of each column, which an element's error is held to."""

    KINDS = ("plain", "softmax", "pooled", "averaged", "parts", "parts", "masked", "masked by input")
    KINDS += ("argmax", "count")

    def __init__(self, rng: Random, width: int, columns: int) -> None:
        super().__init__()
        self.kind = rng.choice(self.KINDS)
        self.magnitudes = rng.sample(_MAGNITUDES, rng.randint(2, 3)) if self.kind == "parts" else [1.0]
        sizes = [rng.randint(1, 4) for _ in self.magnitudes] if self.kind == "parts" else [columns]
        self.parts = nn.ModuleList(nn.Linear(width, size) for size in sizes)
        self.unit = torch.tensor(self.magnitudes).repeat_interleave(torch.tensor(sizes)).numpy()
        self.register_buffer("banned", torch.arange(columns) % 3 == 1)

    def forward(self, x: Tensor, first_input: Tensor) -> Tensor:
        if self.kind == "parts":
            return torch.cat([part(x) * by for part, by in zip(self.parts, self.magnitudes, strict=True)], -1)
        y = self.parts[0](x)
        match self.kind:
            case "softmax":
                return y.softmax(-1)
            case "pooled":
                return y.mean(-2)
            case "averaged":
                return y.sum(-2) / y.shape[-2]
            case "masked":
                return y.masked_fill(self.banned, _MASKED)
            case "masked by input":
                return y + (first_input.flatten()[: y.shape[-1]] > 0).to(y.dtype) * _MASKED
            case "argmax":
                return y.argmax(-1)
            case "count":
                return (y > 0).sum(-1)
        return y


class Net(nn.Module):
    """A stem for each input, a trunk, and a head for each output."""

    def __init__(self, rng: Random) -> None:
        super().__init__()
        family, width = rng.choice(("vector", "sequence", "image")), rng.choice((4, 6, 8))
        batch, length = rng.randint(1, 3), rng.choice((3, 5, width))
        shapes = {"vector": (batch + 1, 8), "sequence": (batch, length, 8), "image": (batch, 3, 6, 6)}
        self.shape, image = shapes[family], family == "image"
        self.stems = nn.ModuleList(
            nn.Conv2d(3, width, 3, padding=1) if image else nn.Linear(8, width)
            for _ in range(rng.randint(1, len(INPUT_NAMES)))
        )
        self.varying_axes = _VARYING_AXES[family]
        # One more input, which it never reads.
        self.takes_spare = len(self.stems) < len(INPUT_NAMES) and rng.random() < 0.3
        self.join = rng.choice((torch.add, torch.sub, torch.mul, torch.maximum))
        blocks = [(_image_block if image else _block)(rng, width) for _ in range(rng.randint(1, 3))]
        self.trunk = nn.Sequential(*blocks, *[Tokens()] * image)
        self.positions = Positions() if rng.random() < 0.3 else nn.Identity()
        self.steered = nn.ModuleList()  # each reads one of the inputs again
        if rng.random() < 0.4:
            self.steered.append(Gain())
        if rng.random() < 0.4:
            self.steered.append(Branch(rng, width))
        self.steering_input = rng.randrange(len(self.stems))
        columns = rng.choice((3, 5, width))  # shared, so that outputs can be mistaken for each other
        self.heads = nn.ModuleList(Head(rng, width, columns) for _ in range(rng.randint(1, 4)))
        self.container = rng.choice(("tuple", "tuple", "dict", "namedtuple"))
        self.names = [] if self.container == "tuple" else rng.sample(_OUTPUT_NAMES, len(self.heads))
        self.record = collections.namedtuple("Outputs", self.names)

    def forward(self, left: Tensor, right: Tensor | None = None, side: Tensor | None = None) -> Any:
        x = self.stems[0](left)
        for stem, other in zip(self.stems[1:], (right, side), strict=False):
            x = self.join(x, stem(other))
        x = self.positions(self.trunk(x))
        for module in self.steered:
            x = module(x, (left, right, side)[self.steering_input])
        outputs = [head(x, left) for head in self.heads]
        if self.container == "dict":
            return dict(zip(self.names, outputs, strict=True))
        if self.container == "namedtuple":
            return self.record(*outputs)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _block(rng: Random, width: int) -> nn.Module:
    layers = [Attention(width, rng.random() < 0.5) if rng.random() < 0.4 else nn.Linear(width, width)]
    layers += [nn.LayerNorm(width)] * (rng.random() < 0.4)
    return _finished(rng, layers)


def _image_block(rng: Random, width: int) -> nn.Module:
    kernel, groups = rng.choice((1, 3)), rng.choice((1, 1, 2, width))
    layers = [nn.Conv2d(width, width, kernel, padding="same", groups=groups)]
    layers += rng.choice(([], [nn.BatchNorm2d(width)], [nn.GroupNorm(2, width)]))
    layers += rng.choice(([], [], [nn.MaxPool2d(3, 1, 1)], [nn.AvgPool2d(3, 1, 1)]))
    return _finished(rng, layers)


def _finished(rng: Random, layers: list[nn.Module]) -> nn.Module:
    block = nn.Sequential(*layers, rng.choice(_ACTIVATIONS)(), *[nn.Dropout(0.2)] * (rng.random() < 0.3))
    return Residual(block, rng.random() < 0.3) if rng.random() < 0.5 else block


@dataclass(frozen=True)
class Original:
    """A model, a sample and the correct export. All inputs have one shape, and are standard normal."""

    model: Net
    inputs: tuple[Tensor, ...]
    graph: onnx.ModelProto
    dynamic_axes: tuple[int, ...]  # of every input


def build(seed: int) -> Original:
    """Return the model of a seed. Its values stay near 1 from layer to layer."""
    rng = Random(f"model {seed}")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = Net(rng).eval()
        for name, tensor in model.state_dict().items():
            if tensor.ndim > 1:
                tensor.normal_(0, tensor[0].numel() ** -0.5)
            elif tensor.is_floating_point():
                tensor.uniform_(*(0.5, 1.5) if name.endswith(("weight", "var")) else (-0.5, 0.5))
        inputs = tuple(torch.randn(model.shape) for _ in range(len(model.stems) + model.takes_spare))
    input_names = INPUT_NAMES if rng.random() < 0.6 else ("in0", "in1", "in2")
    input_names = input_names[: len(model.stems)]  # the exporter drops the spare one
    dynamic_axes = ()
    if rng.random() < _DYNAMIC_SHARE:
        dynamic_axes = tuple(sorted(rng.sample(model.varying_axes, rng.randint(1, len(model.varying_axes)))))
    options = {
        "input_names": list(input_names),
        "output_names": model.names if rng.random() < 0.8 else None,
        "dynamic_axes": {name: {axis: axis_name(axis) for axis in dynamic_axes} for name in input_names},
    }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, inputs, file := io.BytesIO(), dynamo=False, opset_version=17, **options)
    return Original(model, inputs, onnx.load_from_string(file.getvalue()), dynamic_axes)


def axis_name(axis: int) -> str:
    """Return the name under which a file declares an axis of its inputs dynamic."""
    return ("batch", "length", "height", "width")[axis]
