"""The declared form of one input."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Port:
    """An input of a candidate. An axis is a fixed size, the name of a dynamic one, or None."""

    name: str
    dtype: np.dtype | None  # None where it is no tensor
    shape: tuple[int | str | None, ...] | None  # None where even the rank is open

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.name} {self.dtype} any shape"
        axes = ", ".join(str(axis or "?") for axis in self.shape)
        return f"{self.name} {self.dtype} [{axes}]"
