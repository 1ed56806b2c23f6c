"""The declared form of one input."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Port:
    """An input of a candidate. An axis is a fixed size, the name of a dynamic one, or None."""

    name: str
    dtype: np.dtype | None  # None where it is no tensor
    shape: tuple[int | str | None, ...] | None  # None where even the rank is open
    largest: tuple[int | None, ...] = ()  # for each axis, the end of a dynamic one that has an end

    def has_room(self, shape: tuple[int, ...], axis: int) -> bool:
        """Say whether an axis of an array that fits has an end which it does not reach, and so is dynamic."""
        end = self.largest[axis] if self.largest else None
        return end is not None and shape[axis] < end

    def to_json(self) -> list[Any]:
        return [self.name, None if self.dtype is None else self.dtype.name, self.shape, self.largest]

    @classmethod
    def from_json(cls, record: list[Any]) -> Port:
        name, dtype, shape, largest = record
        if dtype is not None and dtype not in np.sctypeDict:  # such as bfloat16
            dtype = getattr(importlib.import_module("ml_dtypes"), dtype)
        return cls(name, dtype and np.dtype(dtype), None if shape is None else tuple(shape), tuple(largest))

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.name} {self.dtype} any shape"
        axes = [str(axis or "?") for axis in self.shape]
        for position, end in enumerate(self.largest):
            if end is not None:
                axes[position] = f"up to {end}"
        return f"{self.name} {self.dtype} [{', '.join(axes)}]"
