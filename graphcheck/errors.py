"""Exceptions. One means that a check could not be made; a mismatch is a result, never an exception."""

from __future__ import annotations


class GraphcheckError(Exception):
    """A failure with a cause and a next step, shown without a traceback."""

    exit_status = 3

    def __init__(self, cause: str, next_step: str = "") -> None:
        super().__init__(cause, next_step)
        self.cause = cause
        self.next_step = next_step

    @property
    def clause(self) -> str:
        """The cause without its full stop, as the `why` of a gap has it."""
        return self.cause.rstrip(".")

    def __str__(self) -> str:
        return f"{self.cause}\nNext: {self.next_step}" if self.next_step else self.cause


class GraphcheckWarning(UserWarning):
    """A pass has a warning or a gap."""


class InputError(GraphcheckError):
    """The call or an input file is wrong."""

    exit_status = 2


class MetricError(InputError):
    """The user's own metric raised an exception."""


class Unwritable(InputError):
    """A place that the user named cannot take what is to be written there."""

    @classmethod
    def of(cls, path: object, error: OSError) -> Unwritable:
        return cls(f"Cannot write {path}: {error.strerror or error}.", "choose another place.")


class RunError(GraphcheckError):
    """The input is fine, but something could not run."""


class TimedOut(RunError):
    """A time limit has passed. It is no `ProviderError`, as those may become a finding or a mere gap."""


class ExportError(RunError):
    """The exporter refused the model."""


class ProviderError(RunError):
    """The provider is missing, refused the graph, or failed on an input."""


class ProviderCrash(ProviderError):
    """The provider itself broke down, which says nothing about the graph.

    Its process died or hung, it ran out of memory, or its device failed or was passed over.
    """


class KernelCrash(ProviderCrash):
    """Its process died of its own fault, such as a bad address or a division by zero."""


def first_line(error: BaseException, limit: int = 400) -> str:
    """Return `Type: message` of somebody else's exception, cut to one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:limit]}" if lines else type(error).__name__
