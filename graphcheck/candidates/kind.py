"""What a kind of candidate supplies: how its candidates are opened, and how their faults are explained."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphcheck.errors import InputError, ProviderError
from graphcheck.options import Options
from graphcheck.runtime.client import Workers

if TYPE_CHECKING:
    from graphcheck.check.schedules.schedule import Check, Schedule
    from graphcheck.check.totals.logbook import Logbook
    from graphcheck.explain.explainer import Explainer
    from graphcheck.interface.deployment import Deployment
    from graphcheck.loading.subject import Subject
    from graphcheck.reference.model import Reference


@dataclass(frozen=True)
class Setting:
    """All that the candidates of one job are opened with."""

    reference: Reference
    options: Options
    workers: Workers
    scratch: Path  # a folder that lasts as long as the job


@dataclass(frozen=True)
class SecondRun:
    """The same candidate in another arithmetic, which shows what the first run would hide."""

    what: str  # as a report says it: "in float32, where a small fault would show"
    options: Options
    open: Callable[[], Deployment[Any]]
    repeats_the_first: bool  # at the same limits, so its layers are compared only where it does worse


@dataclass(frozen=True)
class FailedCall:
    """One call of an operator, as a module, which a candidate got wrong or would not run."""

    subject: Subject
    text: str  # as a report prints it
    output: int | None  # the position of the one that is wrong; None if the call did not run
    limit: float


class NothingToRun(ProviderError):
    """A call of an operator leaves the runtime no work, so its result would prove nothing."""


class Kind(abc.ABC):
    """One kind, for one command.

    It is made before torch is imported, so that it can refuse bad options at once and start its workers
    early. Its methods therefore import what they need when they are called. Only `open` is required.
    """

    # It runs a module's own code, autograd included. Any other kind gets gradients as a traced graph.
    runs_autograd = False

    def __init__(self, options: Options, workers: Workers) -> None:
        self.options = options
        self.workers = workers

    def look_ahead(self) -> None:  # noqa: B027
        """Start on the candidate's files while the model loads, which is known to leave them alone."""

    @abc.abstractmethod
    def open(self, setting: Setting) -> dict[str, Deployment[Any]]:
        """Return what is to be checked, by the name of its provider. More than one is a sweep."""

    def converted_file(self, deployment: Deployment[Any]) -> Path:
        """Return the file that `open` made of the model, for `--save`."""
        raise InputError("--save keeps a conversion, and this call converts nothing.", "leave it out.")

    def schedules(self, check: Check, deployment: Deployment[Any]) -> list[Schedule]:
        """Return the calls to take through a deployment; by default the model's samples or steps."""
        from graphcheck.check.schedules import planning

        return planning.schedules_for(check, deployment)

    def explainer(self, setting: Setting, *, searches: bool) -> Explainer:
        """Return what gives each fault its stage and reproducer. If it `searches`, it makes further runs."""
        from graphcheck.explain.explainer import Explainer

        return Explainer()

    def second_run(self, setting: Setting, deployment: Deployment[Any], log: Logbook) -> SecondRun | None:
        """Return a further check that the verdict needs, given the first one's logbook."""
        return None

    def at_precision(self, setting: Setting, deployment: Deployment[Any]) -> Deployment[Any]:
        """Return what would be checked under the setting's `--precision`, which mostly just sets limits."""
        return deployment

    def located(self, error: ProviderError, deployment: Deployment[Any]) -> ProviderError:
        """Return the error that ended a check, with its place in the candidate if that can be found."""
        return error

    def for_operators(self, *, is_isolated: bool) -> Kind:
        """Return the kind that `ops` opens its packs with: modules whose children each make one call.

        An error of `open` then says that the runtime lacks an operator, and a refusal that it rejects the
        inputs. A process that `is_isolated` may crash, at the cost of one case.
        """
        return self

    @property
    def only_stage(self) -> str | None:
        """The stage of any fault, where a single step lies between the reference and the candidate."""
        return None

    def write_script(self, call: FailedCall, home: Path) -> Path | None:
        """Write a script that makes a call on this runtime without graphcheck; None if it cannot."""
        return None

    def close(self) -> None:  # noqa: B027
        """End the processes of its own that `open` started; those of `workers` are the caller's."""
