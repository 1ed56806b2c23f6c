"""Tensors that stay on disk until their values are needed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import numpy as np


class LazyTensor(Protocol):
    """An array whose form is known before it is read."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def read(self) -> np.ndarray: ...


Outputs = Mapping[str, LazyTensor]  # of one run, by the candidate's names for them
