"""A check of the outputs alone, for packs of operators, whose caller looks into each failure by itself."""

from __future__ import annotations

from graphcheck.check.call.observing import observe
from graphcheck.check.totals import pooled_flips
from graphcheck.check.totals.logbook import Logbook
from graphcheck.interface import binding
from graphcheck.interface.candidate import Runnable
from graphcheck.options import Options
from graphcheck.reference.model import Reference


def observed(reference: Reference, candidate: Runnable, options: Options) -> Logbook:
    """Return the logbook of a model's one sample, with no finding in it."""
    (case,) = reference.cases
    bound = binding.bind(candidate, case, reference.subject, options)
    log = Logbook([observe(case, bound.candidate, options, shallow=True)])
    pooled_flips.withdraw_too_many(log)
    return log
