"""Takes every sample, and the probes, through a candidate."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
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
from graphcheck.check.measures import Measures
from graphcheck.check.streaming import Item, Stream, fitting, released
from graphcheck.errors import InputError
from graphcheck.options import Options
from graphcheck.reference.model import SHORT_LIST, Case, Reference
from graphcheck.results import Gap


def examine_all(
    reference: Reference, candidate: Candidate, options: Options, *, shallow: bool = False
) -> Checked:
    """Check each sample and probe. A `shallow` check looks at the outputs alone."""
    progress.step(f"running on {candidate.provider}" if candidate.runs else f"reading {candidate.label}")
    measures = Measures(options)
    with contextlib.closing(candidate):
        if isinstance(candidate, DumpCandidate):
            observed = dumped.observe_all(reference, candidate, options)
            for seen in observed:
                measures.add_examined(seen)
            checked = Checked([examine(measures.lenient(seen)) for seen in observed])
        else:
            assert isinstance(candidate, OnnxCandidate)
            checked = _on_graph(reference, candidate, options, measures, shallow)
    checked = dataclasses.replace(checked, examined=[*map(named, checked.examined)])
    return measures.concluded(checked)


def _on_graph(
    reference: Reference, candidate: OnnxCandidate, options: Options, measures: Measures, shallow: bool
) -> Checked:
    others = reference.others()
    ahead = [*itertools.islice(others, None if shallow else SHORT_LIST)]
    short = shallow or len(reference.cases) + len(ahead) <= SHORT_LIST
    telling = _telling(reference, ahead)
    fed = feeding.settle(candidate, telling, candidate.tolerance(options, telling), reference.subject)
    observed = [observe(case, fed.candidate, options, shallow=shallow) for case in reference.cases]
    gaps = [*reference.subject.gaps]
    for item in ahead if short else ():
        if isinstance(case := item if isinstance(item, Gap) else fitting(reference, observed[0], *item), Gap):
            gaps.append(case)
        else:
            observed.append(observe(case, fed.candidate, options, shallow=shallow))
    if shallow:
        return Checked([observed[0].adding(gaps=gaps), *observed[1:]])
    for seen in observed:
        measures.add_examined(seen)
    measures.require_fit()
    candidate.close()  # the taps need the memory
    kept = {0, *measures.worst}
    checked = Checked([_examined(measures.lenient(seen), keep=seen.case.index in kept) for seen in observed])
    if not short:
        checked = Stream(reference, checked.examined, options, measures).through(_drained(ahead, others))
    first, *rest = checked.examined
    notices = [*checked.notices]
    rest += probed(reference, first, options, notices) if options.probe else ()
    found = state.carried(reference, first.case) if reference.graph is None else None
    whole = [*fed.causes, *([found] if isinstance(found, Cause) else ())]
    gaps += [*fed.gaps, *([] if found is None or isinstance(found, Cause) else [found])]
    causes = [cause.but(provider=candidate.provider) for cause in whole]
    examined = [first.adding(causes=causes, gaps=gaps), *rest]
    return dataclasses.replace(checked, examined=examined, notices=notices)


def _drained(ahead: list[Item], others: Iterator[Item]) -> Iterator[Item]:
    while ahead:
        yield ahead.pop(0)
    yield from others


def _telling(reference: Reference, ahead: list[Item]) -> Case:
    """Two inputs that are equal, as empty states are, cannot show which is which."""
    best = max(reference.cases, key=feeding.distinct_inputs)
    for index, sample in (item for item in ahead if not isinstance(item, Gap)):
        if feeding.distinct_inputs(best) >= len(best.inputs):
            break
        other = dataclasses.replace(best, inputs=reference.inputs(sample))
        alike = [array.shape for array in other.inputs.values()] == [a.shape for a in best.inputs.values()]
        if alike and feeding.distinct_inputs(other) > feeding.distinct_inputs(best):
            with contextlib.suppress(InputError):  # it is named as a gap when its turn comes
                best = reference.run(sample, index)
    return best


def named(seen: Examination) -> Examination:
    """Reports call a sample by its file's name."""
    if not (name := seen.case.sample.name) or seen.case.probe:
        return seen
    causes = (c.but(sample_name=name) if c.finding.sample == seen.case.index else c for c in seen.causes)
    outputs = {p: dataclasses.replace(output, sample_name=name) for p, output in seen.outputs.items()}
    return seen.but(causes=tuple(causes), outputs=outputs)


def probed(
    reference: Reference, first: Examination, options: Options, notices: list[str]
) -> Iterator[Examination]:
    low = first.tolerance.policy.lossy
    for case in probes.cases(reference, first.onnx, first.case, low_precision=low, notices=notices):
        progress.step(f"trying {case.label}")
        # The user's budget is for the user's samples.
        seen = calibrated(observe(case, first.onnx, dataclasses.replace(options, max_error=None)))
        yield _examined(seen) if seen.failing or seen.refusal or seen.pairing.misnamed or low else seen


def _examined(seen: Examination, *, keep: bool = False) -> Examination:
    """The taps of a clean run are not looked at again, and many samples would fill the disk."""
    seen = examine(seen)
    return seen if keep or seen.causes else released(seen)
