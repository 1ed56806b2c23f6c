"""Takes every sample, and the probes, through a candidate."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from graphcheck import progress
from graphcheck.align.blame import Cause
from graphcheck.candidates import Candidate
from graphcheck.candidates.dump.candidate import DumpCandidate
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check import dumped, feeding, probes, state
from graphcheck.check.checked import Checked
from graphcheck.check.examination import Examination, observe
from graphcheck.check.examine import calibrated, examine
from graphcheck.options import Options
from graphcheck.reference.model import Reference


def examine_all(
    reference: Reference, candidate: Candidate, options: Options, *, shallow: bool = False
) -> Checked:
    """Return an examination for each sample and probe. A `shallow` one looks at the outputs alone."""
    progress.step(f"running on {candidate.provider}" if candidate.runs else f"reading {candidate.label}")
    with contextlib.closing(candidate):
        if isinstance(candidate, DumpCandidate):
            return Checked([examine(dumped.observe(reference, candidate, options))])
        assert isinstance(candidate, OnnxCandidate)
        first = reference.cases[0]
        # Two inputs that are equal, as empty states are, cannot show which is which.
        telling = max(reference.cases, key=feeding.distinct_inputs)
        fed = feeding.settle(candidate, telling, candidate.tolerance(options, telling), reference.subject)
        observed = [observe(case, fed.candidate, options, shallow=shallow) for case in reference.cases]
        if shallow:
            return Checked(observed)
        candidate.close()  # the taps need the memory
        examined = [_examined(seen, keep=seen is observed[0]) for seen in observed]
        examined += _probed(reference, examined[0], options) if options.probe else ()
    found = state.carried(reference, first) if reference.graph is None else None
    whole = [*fed.causes, *([found] if isinstance(found, Cause) else ())]
    gaps = [*fed.gaps, *([] if found is None or isinstance(found, Cause) else [found])]
    causes = [cause.but(provider=candidate.provider) for cause in whole]
    return Checked([examined[0].adding(causes=causes, gaps=gaps), *examined[1:]])


def _probed(reference: Reference, first: Examination, options: Options) -> Iterator[Examination]:
    low = first.tolerance.policy.lossy
    for case in probes.cases(reference, first.onnx, first.case, low_precision=low):
        progress.step(f"trying {case.label}")
        # The user's budget is for the user's samples.
        seen = calibrated(observe(case, first.onnx, dataclasses.replace(options, max_error=None)))
        yield _examined(seen) if seen.failing or seen.refusal or seen.pairing.misnamed or low else seen


def _examined(seen: Examination, *, keep: bool = False) -> Examination:
    """The taps of a clean run are not looked at again, and many samples would fill the disk."""
    seen = examine(seen)
    if not (keep or seen.causes):
        seen.tapped.discard()
    return seen
