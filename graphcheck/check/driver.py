"""The one loop that takes calls through a candidate, be they a list of samples, a stream, steps or a dump's.

Most calls are right, and a tape costs several plain runs, a trace more still. So a call climbs only as far as
it must:

    1. `screen`      its outputs, against a plain run of the model, at the limits of an examined call
    2. `record`      its outputs, against its own tape, which gives it measured limits
    3. `find_cause`  its layers, or those of the earlier step that spoiled it

A cheaper rung passes a call only where the next one would. The first call of each kind has its layers
compared in any case, which finds faults that no output shows yet.

A `Schedule` says which calls there are. The samples of a short list, as most model files have, never reach
`find_cause`: `Samples.turns` in `schedules/samples.py` compares their layers once all have been observed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from graphcheck.check.call.examination import Examination
from graphcheck.check.probes import probing
from graphcheck.check.schedules.schedule import Check, Schedule, Turn
from graphcheck.check.totals import pooled_flips
from graphcheck.check.totals.logbook import Logbook
from graphcheck.errors import InputError, MetricError


def drive(check: Check, schedules: Sequence[Schedule]) -> Logbook:
    """Take every call of the schedules, and then the probes, through their candidate; return the logbook."""
    log = check.log
    for schedule in schedules:
        if log.is_faulty:  # a further schedule has the same samples, and would show the same fault again
            break
        for turn in schedule.turns():
            _take(turn)
        ending = schedule.finish()

        first = log.examined[0]
        causes = [cause.but(provider=first.candidate.provider) for cause in ending.causes]
        log.examined[0] = first.adding(causes=causes, gaps=ending.gaps)
        fails_already = log.is_faulty
        checked = [seen.case for seen in log.examined]
        for start in ending.probe_starts:
            _enter(probing.try_probes(start, fails_already=fails_already, checked=checked), log)

    log.examined = [_with_sample_name(seen) for seen in log.examined]
    check.metrics.conclude(log)
    pooled_flips.withdraw_too_many(log)
    return log


def _take(turn: Turn) -> None:
    try:
        is_settled = turn.screen() or turn.record()
        if not is_settled:
            turn.find_cause()
    except MetricError:  # the user's own function is wrong, and not this call
        raise
    except InputError as error:
        turn.give_up(error)


def _enter(probed: probing.Probed, log: Logbook) -> None:
    log.examined[0] = log.examined[0].adding(gaps=probed.gaps)
    log.examined += probed.examined
    log.notices += probed.notices
    log.sizes += probed.sizes


def _with_sample_name(seen: Examination) -> Examination:
    """Return a call with the name of its sample's file on its rows and findings."""
    name = seen.case.sample.name
    if not name or seen.case.probe:
        return seen
    causes = []
    for cause in seen.causes:
        causes.append(cause.but(sample_name=name) if cause.finding.sample == seen.case.index else cause)
    outputs = {position: dataclasses.replace(row, sample_name=name) for position, row in seen.outputs.items()}
    return seen.but(causes=tuple(causes), outputs=outputs)
