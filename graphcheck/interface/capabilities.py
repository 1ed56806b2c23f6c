"""What only some candidates can do. A candidate has a capability by having its methods.

The stage of a fault and a reproducer are capabilities too. They need the evidence of a whole check, so they
belong to a candidate's kind, in `candidates/kind.py`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from graphcheck.reference.model import Case
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.trace import Trace


@runtime_checkable
class Optimizes(Protocol):
    """Its runtime fuses ops, and a tap stops a fusion, so `trace` may not show what is deployed."""

    def trace_as_deployed(self, case: Case, is_faithful: Callable[[Outputs], bool]) -> Trace:
        """Return the tensors that are left after fusing. `is_faithful` tests the outputs of a tapped run."""


@runtime_checkable
class Saturates(Protocol):
    """Its int8 products may saturate, as on a CPU without VNNI. Its `trace` has exact ones."""

    def cpu_saturates(self) -> bool:
        """Say whether products with signed weights saturate where it runs."""

    def has_signed_weights(self) -> bool:
        """Say whether it is written with such products, before any fusion."""

    def outputs_unsaturated(self, case: Case) -> Outputs:
        """Return what it would give, as deployed, if its products were exact."""


class Use(enum.Enum):
    """What an op does with a constant number."""

    SIZE = "size"  # cuts, counts or compares a length with it
    BOUND = "bound"  # clips or compares values with it


@runtime_checkable
class ShowsConstants(Protocol):
    """Its constants can be read. Probes aim at them, since its behaviour may change there."""

    def constants(self, use: Use) -> list[float]:
        """Return the numbers that its ops may use so."""


class SettingKind(enum.Enum):
    """What a number does that matters only for some of a node's operands."""

    LOWER_BOUND = "lower bound"
    UPPER_BOUND = "upper bound"
    EPSILON = "epsilon"


@dataclass(frozen=True)
class NodeSetting:
    """One such number of one node. Its operand and its result are named as in a trace."""

    kind: SettingKind
    number: float
    node: str
    operand: str
    result: str


@runtime_checkable
class ShowsSettings(Protocol):
    """Its clamps and norms can be read, so one that is idle on the samples need not go unchecked."""

    def settings(self) -> list[NodeSetting]:
        """Return the constant bounds of its clamps, and the epsilons of its norms."""
