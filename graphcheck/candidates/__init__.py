"""The side that is checked: an ONNX graph on a provider, or a dump."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from graphcheck.loading.subject import Sample
from graphcheck.options import Options
from graphcheck.precision import Tolerance
from graphcheck.tensors.trace import Trace


class Tensor(Protocol):
    """An array that is read only when needed."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def read(self) -> np.ndarray: ...


Outputs = Mapping[str, Tensor]


class Given(Protocol):
    """A sample, which is enough to feed a candidate."""

    @property
    def label(self) -> str: ...
    @property
    def sample(self) -> Sample: ...
    @property
    def inputs(self) -> Mapping[str, np.ndarray]: ...  # by the model's own paths


class Asked(Given, Protocol):
    """A sample, with what the reference's run suggests about the candidate's."""

    @property
    def sizes(self) -> list[int]: ...  # of the results, in bytes
    @property
    def shapes(self) -> set[tuple[int, ...]]: ...
    @property
    def quantizes(self) -> bool: ...


class Candidate(Protocol):
    """What every kind of candidate can do. One that `runs` new inputs also shows its graph."""

    @property
    def label(self) -> str: ...
    @property
    def provider(self) -> str | None: ...
    @property
    def runs(self) -> bool: ...
    @property
    def notices(self) -> list[str]: ...
    def tolerance(self, options: Options, sample: Asked) -> Tolerance: ...
    def outputs(self, sample: Asked) -> Outputs: ...
    def trace(self, sample: Asked) -> Trace: ...
    def close(self) -> None: ...
