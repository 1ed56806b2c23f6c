"""What a planted fault is, and which blame for it is right."""

import dataclasses
import enum
from typing import Protocol

import torch
from torch import nn


class Kind(enum.StrEnum):
    """The kinds of mistake that people make in a port."""

    SCALE = "scale"
    EPSILON = "epsilon"
    MASK = "mask"  # in a convolution, its padding
    SWAP = "swap"  # of two operands
    WEIGHT = "weight"


class Edit(Protocol):
    """A change to one module of a port."""

    def apply(self, port: nn.Module, path: str) -> None:
        """Change the port's module at this path, or put another in its place."""


@dataclasses.dataclass(frozen=True)
class Fault:
    """One mistake in one module of a port.

    Attributes:
        kind: What sort of mistake it is.
        module: The path of the port's module that holds it.
        edit: The change that makes it. Its `repr` describes the fault.
        blame: The paths of the original's modules whose work the faulty module does; naming any is right.
            A path stands for that module's own code, and not for its children's; "" is the model itself.
            Folded layers all count, since the port has no tensor between them. Of layers that are fused
            side by side, only those count whose part the fault changes.
    """

    kind: Kind
    module: str
    edit: Edit
    blame: tuple[str, ...]

    @property
    def name(self) -> str:
        """A name that no other fault of the architecture has."""
        return f"{self.kind}-{self.module}"

    def plant(self, port: nn.Module) -> None:
        """Make the mistake in a correct port, in place."""
        with torch.no_grad():
            self.edit.apply(port, self.module)
        port.eval()  # a module that was put in starts in training mode
