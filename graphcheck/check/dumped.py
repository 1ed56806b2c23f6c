"""Observes a dump: which run of the model it holds, and which of its tensors are the outputs."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterator

import numpy as np

from graphcheck import layouts
from graphcheck.align import blame, resync, strays
from graphcheck.align.alignment import Alignment, align
from graphcheck.align.blame import Cause
from graphcheck.align.shadow import Shadow
from graphcheck.candidates.dump import inputs
from graphcheck.candidates.dump.candidate import DumpCandidate
from graphcheck.check import dumped_share
from graphcheck.check.examination import Examination, begin
from graphcheck.check.examine import calibrated
from graphcheck.check.pairing import Pairing
from graphcheck.dumps.dump import Dump
from graphcheck.errors import InputError
from graphcheck.options import Options
from graphcheck.precision import POLICIES, Tolerance
from graphcheck.reference import kinds, sampling
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.tensors.trace import Trace, Traced

_GIVE_UP = 64  # results in a row without a partner: more than any block of a network holds
_NEARLY_ALL = 0.9  # of a dump's results; no other input will do better


def observe(reference: Reference, candidate: DumpCandidate, options: Options) -> Examination:
    """Align a dump with the model, on the dump's own inputs where it holds them, and judge its outputs."""
    dump, tolerance = candidate.dump, candidate.tolerance(options)
    case, trace, notices = _best_case(reference, candidate, tolerance)
    lossy = POLICIES[dump.precision].lossy
    alignment = align(case.tape, trace, tolerance, {}, lossy=lossy)
    aligned = dumped_share.aligned(alignment.shadow, dump)
    # No later layer can confirm a fault in the last one; that it is the model's output has to.
    if ends := _unpaired_outputs(alignment.shadow, dump, aligned):
        again = align(case.tape, trace, tolerance, ends, lossy=lossy)
        if len(again.causes) > len(alignment.causes):
            alignment, aligned = again, dumped_share.aligned(again.shadow, dump)
    if not alignment.causes and (stray := strays.first_stray(alignment.shadow)):
        alignment = dataclasses.replace(alignment, causes=(stray,))
    causes, said = _check_share(alignment, dump, aligned)
    _note_padding(alignment.shadow, dump)
    outputs = dict(_outputs(alignment.shadow))
    seen = begin(case, candidate, options).adding(
        causes=causes, notices=notices + said, gaps=candidate.gaps(options)
    )
    pairing, deployed = (
        Pairing({p: t.name for p, t in outputs.items()}),
        {t.name: t for t in outputs.values()},
    )
    seen = seen.but(deployed=deployed, pairing=pairing, written=alignment, alignment=alignment)
    return calibrated(seen.but(outputs=seen.judged(deployed, calibrate=False)))


def _cases(reference: Reference, dump: Dump) -> Iterator[tuple[Case, list[str]]]:
    """Yield each run that the dump may be of, with what the user should be told about it."""
    for sample, kept in inputs.variants(reference.subject, dump):
        try:
            case = reference.run(sample, 0)
        except InputError:  # that tensor was no input; the run that is chosen says what it ran on
            continue
        lacking = f", and on the sample's {', '.join(kept)}, which the dump lacks" if kept else ""
        yield case, [f"The model ran on the dump's own inputs{lacking}."]
    for index, sample in enumerate(reference.subject.samples):
        yield (
            reference.run(sample, index),
            [f"No input was found in the dump, so the model ran on sample {index}."],
        )


def _best_case(
    reference: Reference, candidate: DumpCandidate, tolerance: Tolerance
) -> tuple[Case, Trace, list[str]]:
    scored, seen, total = [], set(), len(dumped_share.counted(candidate.dump))
    for case, notices in _cases(reference, candidate.dump):
        if (mark := tuple((array.shape, hash(array.tobytes())) for array in case.inputs.values())) in seen:
            continue
        seen.add(mark)
        trace = candidate.trace(case)
        shadow = Shadow(case.tape, trace, tolerance, {})
        for _, missed in shadow.sweep(0):
            if missed > _GIVE_UP:
                break
        scored.append((_agreeing(shadow), case, trace, notices))
        if scored[-1][0] >= _NEARLY_ALL * total:
            break
    most = max(item[0] for item in scored)
    tied = [item[1:] for item in scored if item[0] == most]

    def merit(item: tuple[Case, Trace, list[str]]) -> int:
        """A sweep stops at the first fault, which may come before the inputs matter."""
        alignment = align(item[0].tape, item[1], tolerance, {})
        return max(_agreeing(alignment.shadow) - len(alignment.causes), 0)

    return max(tied, key=merit) if len(tied) > 1 else tied[0]


def _agreeing(shadow: Shadow) -> int:
    """Count the computed results that agree. A mask is no evidence: it agrees with any other of zeros."""
    rows = (row for value, row in shadow.rows.items() if value.step is not None and value.dynamic)
    glimpses = (row.value.glimpse for row in rows if row.verdict.passed)
    return sum(glimpse is None or glimpse.size < 3 or len(np.unique(glimpse)) > 2 for glimpse in glimpses)


def _source(shadow: Shadow, output: Value) -> Value:
    """Follow an output back through views, to a paired value if there is one."""
    while output not in shadow.rows and output.step is not None and output.step.moves and output.step.inputs:
        output = output.step.inputs[0]
    return output


def _unpaired_outputs(shadow: Shadow, dump: Dump, aligned: set[str]) -> dict[int, str]:
    """Pair the model's outputs with the dump's last results, if one of each has found no partner."""
    catalog, names = shadow.catalog, [entry.name for entry in dump.results if entry.load]
    last = max((i for i, name in enumerate(names) if name in aligned), default=-1)
    spare = [name for name in dump.outputs or names[last + 1 :][::-1] if name in catalog.position]
    spare = [name for name in spare if name not in aligned]
    pairs, news = {}, False
    for position, output in enumerate(shadow.tape.outputs):
        if row := shadow.rows.get(_source(shadow, output)):
            if row.partner.order is None and _source(shadow, output).shape == output.shape:
                pairs[position] = catalog.items[row.partner.index].name
        elif name := next((n for n in spare if _may_be(shadow, n, output, n in dump.outputs)), None):
            spare.remove(name)
            pairs[position], news = name, True
    return pairs if news else {}


def _may_be(shadow: Shadow, name: str, output: Value, marked: bool) -> bool:
    """So may a tensor that fits nothing else, if one layer was left to run and only one axis differs."""
    catalog, steps = shadow.catalog, shadow.span(output)
    index = catalog.position[name]
    if marked or catalog.fits(index, output.shape):
        return True
    shape, others = catalog.items[index].shape, (v for step in steps for v in (*step.inputs, *step.outputs))
    resized = len(shape) == len(output.shape) and sum(map(operator.ne, shape, output.shape)) == 1
    last = resized and kinds.count_products(steps) <= 1
    return last and not any(catalog.fits(index, value.shape) for value in others if value.dynamic)


def _check_share(alignment: Alignment, dump: Dump, aligned: set[str]) -> tuple[tuple[Cause, ...], list[str]]:
    """Nothing that was not compared passes: at least half of a dump's results must align."""
    shadow, results = alignment.shadow, dumped_share.counted(dump)
    explained = aligned | dump.steps_towards(aligned)
    alone = [entry.name for entry in results if entry.name not in explained]
    agreeing, share = _agreeing(shadow), f"{len(results) - len(alone)} of the dump's {len(results)} results"
    if len(alignment.causes) > 2 and not resync.sound_products(shadow):
        agreeing, alone = 0, [entry.name for entry in results]  # only what has no weights agrees
    if (2 * len(alone) <= len(results) and agreeing) or (alignment.causes and (agreeing or not alone)):
        return alignment.causes, [f"{share} aligned; the first that did not is {name}." for name in alone[:1]]
    unpaired = shadow.span(*(value for value in shadow.tape.outputs if value not in shadow.rows))
    steps = [step for step in unpaired if not step.moves and step.outputs[0].dynamic]
    detail = (
        f"only {share} align; the first that does not is {alone[0]}"
        if agreeing
        else f"no layer of {dump.path} agrees, so it is of another model, other weights or other inputs"
    )
    return (Cause(blame.finding_at(steps[: blame.MOST_MODULES], "value", math.inf, 0.0, detail)),), []


def _note_padding(shadow: Shadow, dump: Dump) -> None:
    """Where a file has lost its shape, only its partner tells what is padding."""
    entries = {entry.name: entry for entry in dump.entries}
    for row in shadow.rows.values():
        item = shadow.catalog.items[row.partner.index]
        if item.layout and layouts.fits(item.shape, item.layout, row.partner.shape):
            dump.unblock(entries[item.name], item.layout, row.partner.shape)


def _outputs(shadow: Shadow) -> Iterator[tuple[int, Traced]]:
    """Yield the outputs that the dump holds, as the model's last views arrange them."""
    for position, value in enumerate(shadow.tape.outputs):
        source = _source(shadow, value)
        if source in shadow.rows and (tensor := Replay(shadow.given).get(value)) is not None:
            array, name = sampling.plain(tensor), shadow.catalog.items[shadow.rows[source].partner.index].name
            shared = any(_source(shadow, other) is source for other in shadow.tape.outputs[:position])
            yield (
                position,
                Traced(f"{name} as {value.name}" if shared else name, array.shape, array.dtype, array.view),
            )
