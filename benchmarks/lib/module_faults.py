"""Plants one fault in a copy of a torch model, so that any converter makes a faulty file of it."""

import copy
from dataclasses import dataclass

import torch
from torch import nn

_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm)
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Hardswish, nn.Tanh, nn.Sigmoid)


def gain(module):
    module.weight.mul_(1.05)


def negated_row(module):
    module.weight[len(module.weight) // 2].neg_()


def reversed_rows(module):
    module.weight.copy_(module.weight.flip(0))


def noisy_weight(module):
    module.weight.mul_(1 + 0.1 * torch.randn(module.weight.shape, generator=torch.Generator().manual_seed(0)))


def lost_bias(module):
    module.bias.zero_()


def epsilon(module):
    module.eps = 0.1


def reflected_padding(module):
    module.padding_mode = "reflect"


def other_activation(module):
    module.__class__ = nn.LeakyReLU
    module.negative_slope, module.inplace = 0.1, False


def dropped_activation(module):
    module.__class__ = nn.Identity


def _has(module, name):
    return isinstance(getattr(module, name, None), torch.Tensor)


# Each kind of fault, and whether a module can have it.
KINDS = {
    gain: lambda module: isinstance(module, (*_PRODUCTS, *_NORMS, nn.Embedding)) and _has(module, "weight"),
    negated_row: lambda module: isinstance(module, _PRODUCTS),
    reversed_rows: lambda module: isinstance(module, _PRODUCTS),
    noisy_weight: lambda module: isinstance(module, (*_PRODUCTS, nn.Embedding)),
    lost_bias: lambda module: isinstance(module, (*_PRODUCTS, *_NORMS)) and _has(module, "bias"),
    epsilon: lambda module: isinstance(module, _NORMS),
    reflected_padding: lambda module: type(module) is nn.Conv2d and module.padding == (1, 1),
    other_activation: lambda module: isinstance(module, _ACTIVATIONS),
    dropped_activation: lambda module: isinstance(module, _ACTIVATIONS),
}


@dataclass(frozen=True)
class Planted:
    kind: str
    module: str
    model: nn.Module


def planted(model, kind, rng):
    """Return a copy with one kind of fault in a module that is drawn; None if no module can have it."""
    tied = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    names = []
    for name, module in model.named_modules():
        shares_a_weight = any(tied.count(id(weight)) > 1 for weight in module.parameters(recurse=False))
        if KINDS[kind](module) and not shares_a_weight:
            names.append(name)
    if not names:
        return None
    name = rng.choice(names)
    faulty = copy.deepcopy(model)
    with torch.no_grad():
        kind(faulty.get_submodule(name))
    return Planted(kind.__name__, name, faulty)
