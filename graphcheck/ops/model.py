"""What a run is made of, as plain data that travels between processes. Imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

PLAIN = "plain"
VARIANTS = (PLAIN, "inplace", "out", "channels_last", "backward")

# What became of one case.
PASS = "pass"
MISMATCH = "mismatch"
EXPORT_FAILED = "export_failed"
REFUSED = "refused"  # the provider would not load the graph, or has no kernel for it
FELL_BACK = "fell_back"  # the CPU ran it in the provider's place
FOLDED = "folded"  # it leaves the provider nothing to run
RUNTIME_FAILED = "runtime_failed"  # an error while running, a crash or a hang
REJECTED = "rejected"  # a kind of that, and no breakdown: a healthy provider's kernel would not take the case
REFERENCE_FAILED = "reference_failed"  # eager torch rejects the call
SHAPE_ONLY = "shape_only"  # random, and too small for a test of its distribution
INVALID = "invalid"  # its pattern rules it out for this configuration
IGNORED = "ignored"  # skipped by a known-failure entry

UNSUPPORTED = (REJECTED, EXPORT_FAILED, REFUSED, FELL_BACK)
FAILURES = (MISMATCH, RUNTIME_FAILED, *UNSUPPORTED)


@dataclass(frozen=True)
class Target:
    """Where a case runs."""

    provider: str  # the short name where it has one, or a runtime and its device, as in "torch:cuda"
    threads: int | None = None


@dataclass(frozen=True)
class Group:
    """The cases of one operator in one dtype and variant: a row of the report for each target."""

    name: str
    dtype: str
    variant: str = PLAIN
    source: str = "opinfo"  # the module of `graphcheck.ops.suites` whose `calls` builds the cases
    recipe: Any = field(default=None, compare=False, repr=False)  # what else that module needs, as JSON data
    count: int = 0
    minimum: int = 0  # fewer compared cases than this, averaged over its configurations, fail the run
    providers: Sequence[str] = ()  # the only ones that it is enabled on; empty for all
    reason: str | None = None  # why there are no cases
    unread: Sequence[Sequence[str]] = field(default=(), compare=False)  # a dump's lost tensors, each with why


@dataclass(frozen=True)
class Result:
    """One case on one target."""

    index: int
    target: Target
    verdict: str
    case: str = ""  # the call, as text
    size: int = 0  # elements in and out; the smallest failure is the one reported
    kind: str | None = None  # value, shape, dtype, nonfinite, distribution, fusion or kernel; or REJECTED
    reason: str | None = None
    output: int | None = None  # position of the output that differs from torch's
    error: float | None = None
    limit: float | None = None
    known: int | None = None  # position of the known-failure entry that accepts it
    unchecked: str | None = None  # the case's assertions that this runtime cannot show

    @property
    def outcome(self) -> str:
        """The verdict, with a kernel's rejection apart from other failures at run time."""
        return REJECTED if self.kind == REJECTED else self.verdict


@dataclass(frozen=True)
class ExaminedFailure:
    """A row's smallest failure of one outcome, examined alone."""

    result: Result
    stage: str | None = None
    hint: str | None = None
    workaround: str | None = None
    blob: str | None = None  # replays a generated case
    script: str | None = None  # the reproducer, among `files`
    files: dict[str, str] = field(default_factory=dict, repr=False)  # by relative path, in base64
    repro: str | None = None  # where the reproducer was written
