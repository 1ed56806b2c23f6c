"""The changes that plant a fault from outside, so that the ports themselves stay clean.

Each sets an attribute, changes a weight, or puts a subclass or a thin wrapper in the place of one module.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Attributes and classes


@dataclass(frozen=True)
class Set:
    """Gives an attribute a wrong value."""

    attribute: str
    value: Any

    def apply(self, port: nn.Module, path: str) -> None:
        module = port.get_submodule(path)
        if not hasattr(module, self.attribute):
            raise AttributeError(f"{path} has no attribute {self.attribute!r} to change")
        setattr(module, self.attribute, self.value)


@dataclass(frozen=True)
class Become:
    """Turns a module into a faulty subclass, with the weights that it has."""

    subclass: type[nn.Module]

    def apply(self, port: nn.Module, path: str) -> None:
        port.get_submodule(path).__class__ = self.subclass


# Weights


@dataclass(frozen=True)
class DropBias:
    """Leaves out a layer's bias."""

    def apply(self, port: nn.Module, path: str) -> None:
        port.get_submodule(path).bias = None


@dataclass(frozen=True)
class TransposeWeight:
    """Transposes a square matrix, or the height and width of a kernel."""

    def apply(self, port: nn.Module, path: str) -> None:
        weight = port.get_submodule(path).weight
        weight.copy_(weight.transpose(-2, -1).clone())


@dataclass(frozen=True)
class TakeWeight:
    """Loads the weight of another module of the port, and keeps the bias."""

    donor: str

    def apply(self, port: nn.Module, path: str) -> None:
        port.get_submodule(path).weight.copy_(port.get_submodule(self.donor).weight)


@dataclass(frozen=True)
class ScaleWeight:
    """Multiplies a layer's weight, and keeps the bias."""

    factor: float

    def apply(self, port: nn.Module, path: str) -> None:
        port.get_submodule(path).weight.mul_(self.factor)


@dataclass(frozen=True)
class SwapTensors:
    """Loads two of a module's parameters or buffers into each other's place."""

    first: str
    second: str

    def apply(self, port: nn.Module, path: str) -> None:
        module = port.get_submodule(path)
        _exchange(getattr(module, self.first), getattr(module, self.second))


@dataclass(frozen=True)
class FuseKeyBeforeQuery:
    """Fuses three equal projections in the order key, query, value."""

    def apply(self, port: nn.Module, path: str) -> None:
        for fused in port.get_submodule(path).parameters():
            query, key, _ = fused.chunk(3)
            _exchange(query, key)


def _exchange(first: Tensor, second: Tensor) -> None:
    kept = first.clone()
    first.copy_(second)
    second.copy_(kept)


# The folding of a batch norm into a `FoldedConv`


@dataclass(frozen=True)
class FoldWithEpsilon:
    """Folds a batch norm with a wrong epsilon."""

    eps: float

    def apply(self, port: nn.Module, path: str) -> None:
        conv = port.get_submodule(path)
        conv.load(dataclasses.replace(conv.folding, eps=self.eps))


@dataclass(frozen=True)
class FoldWithMeanAndShiftSwapped:
    """Folds the bias as `mean - shift * scale`, where `shift - mean * scale` is right."""

    def apply(self, port: nn.Module, path: str) -> None:
        conv = port.get_submodule(path)
        conv.load(dataclasses.replace(conv.folding, mean=conv.folding.shift, shift=conv.folding.mean))


@dataclass(frozen=True)
class FoldWithSubtractionReversed:
    """Folds the bias as `mean * scale - shift`, where `shift - mean * scale` is right."""

    def apply(self, port: nn.Module, path: str) -> None:
        port.get_submodule(path).bias.neg_()


# Results and operands


@dataclass(frozen=True)
class ScaleResult:
    """Multiplies what a module returns."""

    factor: float

    def apply(self, port: nn.Module, path: str) -> None:
        port.set_submodule(path, _Scaled(port.get_submodule(path), self.factor))


class _Scaled(nn.Module):
    def __init__(self, inner: nn.Module, factor: float):
        super().__init__()
        self.inner = inner
        self.factor = factor

    def forward(self, *operands: Tensor) -> Tensor:
        return self.inner(*operands) * self.factor


@dataclass(frozen=True)
class SwapOperands:
    """Passes two of a module's operands in each other's place; by default the first two."""

    first: int = 0
    second: int = 1

    def apply(self, port: nn.Module, path: str) -> None:
        port.set_submodule(path, _Swapped(port.get_submodule(path), self.first, self.second))


SWAP_QUERY_AND_KEY = SwapOperands(0, 1)
SWAP_KEY_AND_VALUE = SwapOperands(1, 2)


class _Swapped(nn.Module):
    def __init__(self, inner: nn.Module, first: int, second: int):
        super().__init__()
        self.inner = inner
        self.first = first
        self.second = second

    def forward(self, *operands: Tensor) -> Tensor:
        swapped = list(operands)
        swapped[self.first] = operands[self.second]
        swapped[self.second] = operands[self.first]
        return self.inner(*swapped)


# Padding and masks


@dataclass(frozen=True)
class ShiftPadding:
    """Pads a 2D convolution by one pixel less before the image, and by one more after it.

    With a stride of 2 on an even size, this is what TensorFlow's "SAME" does.
    """

    def apply(self, port: nn.Module, path: str) -> None:
        port.set_submodule(path, _UnevenlyPadded(port.get_submodule(path)))


class _UnevenlyPadded(nn.Module):
    def __init__(self, inner: nn.Conv2d):
        super().__init__()
        self.inner = inner
        self.before = inner.padding[0] - 1
        self.after = inner.padding[0] + 1
        inner.padding = (0, 0)

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(functional.pad(x, (self.before, self.after, self.before, self.after)))


class _MaskEdit:
    """Changes the mask that the core of one attention gets."""

    def change(self, allowed: Tensor) -> Tensor | None:
        """Return the wrong mask, given the right one, which is true where a query may see a key."""
        raise NotImplementedError

    def apply(self, port: nn.Module, path: str) -> None:
        port.set_submodule(path, _Remasked(port.get_submodule(path), self))


class _Remasked(nn.Module):
    def __init__(self, inner: nn.Module, edit: _MaskEdit):
        super().__init__()
        self.inner = inner
        self.edit = edit

    def forward(self, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None = None) -> Tensor:
        if allowed is None:
            allowed = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device)
        return self.inner(query, key, value, self.edit.change(allowed))


@dataclass(frozen=True)
class DropMask(_MaskEdit):
    """Lets every query see every key."""

    def change(self, allowed: Tensor) -> None:
        return None


@dataclass(frozen=True)
class InvertMask(_MaskEdit):
    """Takes true for "hidden", as `nn.MultiheadAttention` does."""

    def change(self, allowed: Tensor) -> Tensor:
        return ~allowed


@dataclass(frozen=True)
class ShiftMask(_MaskEdit):
    """Lets each query see one key too many: the next token, or the first of the padding."""

    def change(self, allowed: Tensor) -> Tensor:
        return torch.cat([allowed[..., :1], allowed[..., :-1]], dim=-1)


@dataclass(frozen=True)
class HideLastKey(_MaskEdit):
    """Masks by a length that is one short, as one that forgets the class token is."""

    def change(self, allowed: Tensor) -> Tensor:
        return functional.pad(allowed[..., :-1], (0, 1), value=False)


@dataclass(frozen=True)
class MakeCausal(_MaskEdit):
    """Hides later tokens in an encoder, as a block that was copied from a decoder does."""

    def change(self, allowed: Tensor) -> Tensor:
        return allowed.tril()
