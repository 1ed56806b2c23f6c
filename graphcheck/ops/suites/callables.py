"""Cases of the DIOPI functions that have no OpInfo, optimizer steps among them."""

from __future__ import annotations

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional as F

from graphcheck.errors import RunError
from graphcheck.ops.call import OpCall

_SHAPES = ((7,), (3, 4), (2, 3, 2, 2))


def _clip_grad_norm() -> Iterator[OpCall]:
    def clip_grad_norm_(gradients: list[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
        parameters = [torch.empty_like(gradient) for gradient in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, foreach=False)

    for limits in itertools.product((0.5, 100.0), (1.0, 2.0, float("inf"))):
        yield OpCall("clip_grad_norm_", clip_grad_norm_, ([torch.randn(shape) for shape in _SHAPES], *limits))


def _fold() -> Iterator[OpCall]:
    for kernel, dilation, padding, stride in itertools.product((2, (1, 3)), (1, 2), (0, (2, 1)), (1, 2)):
        settings = {"kernel_size": kernel, "dilation": dilation, "padding": padding, "stride": stride}
        columns = torch.randn_like(F.unfold(torch.empty(2, 3, 6, 7), **settings))
        yield OpCall("fold", F.fold, (columns, (6, 7)), settings)


def _copy() -> Iterator[OpCall]:
    for shape, dtype in itertools.product(
        ((3, 4), (4,), (3, 1), ()), (torch.float32, torch.int64, torch.bool)
    ):
        source = (torch.randn(shape) * 3).round().to(dtype)
        yield OpCall("copy_", lambda target, source: target.copy_(source), (torch.randn(3, 4), source))


def _vision(name: str, *args: Any, **kwargs: Any) -> OpCall:
    def function(*args: Any, **kwargs: Any) -> Any:
        try:
            from torchvision import ops
        except ImportError as error:
            raise RunError('it needs torchvision, which `pip install ".[hub]"` brings') from error
        return getattr(ops, name)(*args, **kwargs)

    return OpCall(name, function, args, kwargs)


def _boxes(count: int) -> torch.Tensor:
    corners = torch.rand(count, 2) * 5
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * 4], dim=1)


def _nms() -> Iterator[OpCall]:
    for count, threshold in itertools.product((1, 8, 40), (0.2, 0.6)):
        yield _vision("nms", _boxes(count), torch.rand(count), threshold)


def _roi_align() -> Iterator[OpCall]:
    for scale, ratio, aligned in itertools.product((1.0, 0.5), (-1, 2), (False, True)):
        rois = torch.cat([torch.tensor([[0.0], [1.0], [1.0]]), _boxes(3)], dim=1)
        settings = {"spatial_scale": scale, "sampling_ratio": ratio, "aligned": aligned}
        yield _vision("roi_align", torch.randn(2, 3, 10, 11), rois, (3, 2), **settings)


def _focal_loss() -> Iterator[OpCall]:
    for alpha, gamma, reduction in itertools.product((0.25, -1), (2, 0.5), ("none", "mean", "sum")):
        tensors = torch.randn(4, 5), (torch.rand(4, 5) < 0.3).float()
        yield _vision("sigmoid_focal_loss", *tensors, alpha=alpha, gamma=gamma, reduction=reduction)


def _steps(
    name: str, states: dict[str, str | None], fixed: dict[str, Any], **choices: Any
) -> Iterator[OpCall]:
    """One step of torch's own optimizer for each choice of settings; the state goes in and comes out.

    `states` gives each list that the functional form takes, with the setting that it depends on.
    """
    module = "adam" if name == "adamw" else name
    function = getattr(importlib.import_module(f"torch.optim.{module}"), module)

    def step(param: torch.Tensor, grad: torch.Tensor, state: dict[str, torch.Tensor], **settings: Any) -> Any:
        lists = [[state[key]] if key in state else [] for key in states]
        function([param], [grad], *lists, foreach=False, maximize=False, **fixed, **settings)
        return param, state

    for values, shape in zip(itertools.product(*choices.values()), itertools.cycle(_SHAPES)):
        settings = dict(zip(choices, values, strict=True))
        if settings.get("nesterov") and (not settings["momentum"] or settings["dampening"]):
            continue
        kept = [key for key, needs in states.items() if needs is None or settings[needs]]
        state = {key: _state(key, shape) for key in kept}
        arguments = torch.randn(shape), torch.randn(shape), state
        yield OpCall(name, step, arguments, settings, output_names=["param", *state])


def _state(key: str, shape: tuple[int, ...]) -> torch.Tensor:
    if key == "step":
        return torch.randint(0, 30, ()).float()
    if key == "grad_avg":  # its square must stay under square_avg
        return torch.rand(shape) - 0.5
    return torch.randn(shape) if key in ("momentum_buffer", "exp_avg") else torch.rand(shape) + 0.5


_DECAY = (0.0, 0.1)
_ADAM_STATES = {"exp_avg": None, "exp_avg_sq": None, "max_exp_avg_sq": "amsgrad", "step": None}
# In its differentiable form, Adam keeps the count of steps a tensor, and so an input.
_ADAM = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "differentiable": True}

CALLS: dict[str, Callable[[], Iterator[OpCall]]] = {
    "torch.nn.utils.clip_grad_norm_": _clip_grad_norm,
    "torch.nn.functional.fold": _fold,
    "torch.Tensor.copy_": _copy,
    "torchvision.ops.nms": _nms,
    "torchvision.ops.roi_align": _roi_align,
    "torchvision.ops.sigmoid_focal_loss": _focal_loss,
    "torch.optim.SGD": functools.partial(
        _steps,
        "sgd",
        {"momentum_buffer": "momentum"},
        {"lr": 0.1},
        momentum=(0.0, 0.9),
        dampening=(0.0, 0.3),
        nesterov=(False, True),
        weight_decay=_DECAY,
    ),
    "torch.optim.Adam": functools.partial(
        _steps, "adam", _ADAM_STATES, _ADAM, amsgrad=(False, True), weight_decay=_DECAY
    ),
    "torch.optim.AdamW": functools.partial(
        _steps,
        "adamw",
        _ADAM_STATES,
        {**_ADAM, "decoupled_weight_decay": True},
        amsgrad=(False, True),
        weight_decay=_DECAY,
    ),
    "torch.optim.Adadelta": functools.partial(
        _steps,
        "adadelta",
        {"square_avg": None, "acc_delta": None, "step": None},
        {"lr": 0.5, "eps": 1e-6},
        rho=(0.9, 0.5),
        weight_decay=_DECAY,
    ),
    "torch.optim.RMSprop": functools.partial(
        _steps,
        "rmsprop",
        {"square_avg": None, "grad_avg": "centered", "momentum_buffer": "momentum", "step": None},
        {"lr": 0.1, "alpha": 0.9, "eps": 1e-8},
        centered=(False, True),
        momentum=(0.0, 0.9),
        weight_decay=_DECAY,
    ),
}
