"""Looks for an input on which an idle setting acts: a value passes the bound, or the epsilon counts.

The model's own steps are replayed on a few louder or quieter inputs. Only one that wakes a setting becomes a
probe, whose outputs decide. A setting that none wakes is a gap.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from graphcheck.check.probes import varying
from graphcheck.check.probes.idle_settings import IdleSetting
from graphcheck.check.probes.probe import Probe, TapeInputs, replacing_on_tape, replay_on
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.interface.capabilities import SettingKind
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Value
from graphcheck.results import Gap

_MOST_GAIN_IN_HALF = 16  # more may rightly overflow 16 bits somewhere else


class Waking:
    """The cases on which some idle settings act, the most ordinary first."""

    def __init__(self, runner: ProbeRunner, idle: list[IdleSetting], *, low_precision: bool) -> None:
        self._runner = runner
        self._idle = idle
        self._gains = [gain for gain in varying.GAINS if gain <= _MOST_GAIN_IN_HALF or not low_precision]

    def __iter__(self) -> Iterator[Case]:
        for name, inputs in self._tries():
            replay = replay_on(inputs)
            operands = replay.get_all(idle.operand for idle in self._idle)
            woken = []
            for idle, operand in zip(self._idle, operands, strict=True):
                if operand is not None and idle.acts_on(operand):
                    woken.append(idle)
            if not woken:
                continue
            case = self._runner.run_quick(Probe(name, replacing_on_tape(inputs)))
            if case is not None:
                self._idle = [idle for idle in self._idle if idle not in woken]
                yield case
            if not self._idle:
                return

    def gaps(self) -> Iterator[Gap]:
        """Yield one gap for the bounds that no case has woken, and one for the epsilons."""
        noun = self._runner.candidate.interface.noun
        for alike in (self._bounds, self._epsilons):
            if not alike:
                continue
            first = alike[0]
            what = f"the {first.setting.kind.value} {first.setting.number:g} of node {first.setting.node}"
            if len(alike) > 1:
                what += f", and {len(alike) - 1} more"
            if first.setting.kind is SettingKind.EPSILON:
                why = f"the model's is {first.models_epsilon:g}, and no input was small enough to show that"
            else:
                why = f"the {noun} clamps there and the model does not, but no input went past that bound"
            yield Gap(what, why)

    @property
    def _epsilons(self) -> list[IdleSetting]:
        return [idle for idle in self._idle if idle.setting.kind is SettingKind.EPSILON]

    @property
    def _bounds(self) -> list[IdleSetting]:
        return [idle for idle in self._idle if idle.setting.kind is not SettingKind.EPSILON]

    def _tries(self) -> Iterator[tuple[str, TapeInputs]]:
        """Yield named changes of the measurements, as long as some setting may be woken by them."""
        free = [value for value in self._runner.first.tape.inputs if value.name in self._runner.measurements]
        if not free:
            return
        if self._bounds and all(map(_holds_fractions, free)):
            for end in (1, 0):
                yield f"all values {end}", {value: torch.full_like(value.data, end) for value in free}

        is_signed = all(varying.has_both_signs(value.data) for value in free)
        for gain in self._gains:
            if self._bounds:
                yield _scaled(free, gain)
            if self._bounds and is_signed:
                yield _scaled(free, -gain)
            if self._epsilons:
                yield _scaled(free, 1 / gain)


def _holds_fractions(value: Value) -> bool:
    """Say whether an input lies between 0 and 1, as a picture does between black and white."""
    return bool(value.data.min() >= 0 and value.data.max() <= 1)


def _scaled(measurements: list[Value], gain: float) -> tuple[str, TapeInputs]:
    return f"values times {gain:g}", {value: value.data * gain for value in measurements}
