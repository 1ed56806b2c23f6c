"""Gives a new model random weights that behave like trained ones.

A model as initialized hides faults: its biases are zero, its norms do nothing, its layer scales switch whole
branches off, and its signal fades from layer to layer.
"""

from __future__ import annotations

import re

import torch
from plain import Sample
from torch import nn

from architectures.running import call

_PRODUCTS = nn.Linear | nn.modules.conv._ConvNd
_SCALE_NAME = re.compile(r"weight|gamma|scale|lambda|gain|ls\d")
_LIVE_SCALES = (0.2, 0.6)  # a constant scale below these all but switches its branch off
_JITTER = 0.1  # of any other constant
_FEW_VALUES = 16  # of a channel; fewer give no variance worth the name


@torch.no_grad()
def enliven(model: nn.Module, sample: Sample) -> None:
    """Leave no weight constant, give products about unit gain, and fit the batch norms to the sample."""
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and weight.numel():
            _redraw(model, name, weight)
    model.train().eval()  # empties the caches that timm fills from the old weights

    norms = [module for module in model.modules() if getattr(module, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(_fit_statistics) for norm in norms]
    if hooks:
        call(model, sample)
    for hook in hooks:
        hook.remove()


def _redraw(model: nn.Module, name: str, weight: torch.Tensor) -> None:
    owner, _, own_name = name.rpartition(".")
    first = float(weight.flatten()[0])
    is_constant = bool((weight == first).all())
    is_faint_scale = abs(first) < _LIVE_SCALES[0] and _SCALE_NAME.search(own_name)

    if isinstance(model.get_submodule(owner), _PRODUCTS) and name.endswith("weight"):
        weight.normal_(0, weight[0].numel() ** -0.5)
    elif weight.dim() == 3 and "experts" in name:
        weight.normal_(0, weight.shape[-1] ** -0.5)
    elif is_constant and is_faint_scale:
        weight.uniform_(*_LIVE_SCALES)
    elif is_constant:
        weight.add_(torch.randn_like(weight) * _JITTER * (abs(first) or 1))


def _fit_statistics(norm: nn.Module, operands: tuple[torch.Tensor, ...]) -> None:
    """Set a norm's statistics near those of its operand, as another batch's would be."""
    channels = operands[0].transpose(0, 1).flatten(1)
    if len(channels) != norm.running_var.numel():
        return  # its channels lie on another axis
    if channels.shape[1] < _FEW_VALUES:
        mean = channels.mean(1) * 0.2
        spread = channels.square().mean(1)
    else:
        mean = channels.mean(1) * 0.7
        spread = channels.var(1)
    norm.running_mean.copy_(mean)
    # The other terms keep the norm from blowing up a channel that is nearly constant.
    norm.running_var.copy_(spread + 0.5 * channels.square().mean() + 1e-4)
