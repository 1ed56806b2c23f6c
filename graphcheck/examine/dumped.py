"""Examines a device's dump: a candidate with no graph, which may lack layers."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphcheck import layouts
from graphcheck.align import blame, resync, sampling
from graphcheck.align.alignment import Alignment, align
from graphcheck.align.blame import Cause
from graphcheck.align.limits import Tolerance
from graphcheck.align.replay import Replay
from graphcheck.align.shadow import Shadow
from graphcheck.align.tape import Value, span
from graphcheck.dumps.dump import Dump
from graphcheck.errors import InputError
from graphcheck.examine import dumped_inputs, dumped_share, dumped_strays
from graphcheck.examine.cases import Case, Reference
from graphcheck.options import Options
from graphcheck.results import Output
from graphcheck.tensors.metrics import difference
from graphcheck.tensors.store import Store, Stored

_GIVE_UP = 64  # results in a row without a partner


@dataclass
class Examined:
    """A dump against the reference."""

    case: Case
    alignment: Alignment
    tolerance: Tolerance
    outputs: list[Output]
    notices: list[str]


def examine(reference: Reference, dump: Dump, options: Options) -> Examined:
    """Align a dump with the model, on the dump's own inputs where it holds them."""
    precision = dump.precision if options.precision == "auto" else options.precision
    tolerance = Tolerance(precision, "fp32", options.rtol, options.atol)
    case, store, notices = _best_case(reference, dump, tolerance)
    lossy = dump.precision != "fp32"
    alignment = align(case.tape, store, tolerance, {}, lossy=lossy)
    aligned = dumped_share.aligned(alignment.shadow, dump)
    # No later layer can confirm a fault in the last one; that it is the model's output has to.
    if ends := _unpaired_outputs(alignment.shadow, dump, aligned):
        again = align(case.tape, store, tolerance, ends, lossy=lossy)
        if len(again.causes) > len(alignment.causes):
            alignment, aligned = again, dumped_share.aligned(again.shadow, dump)
    if not alignment.causes and (stray := dumped_strays.first_stray(alignment.shadow)):
        alignment.causes = [stray]
    notices += _check_share(alignment, dump, aligned)
    _note_padding(alignment.shadow, dump)
    for cause in alignment.causes:
        cause.update(sample=case.index)
    return Examined(
        case, alignment, tolerance, _outputs(alignment.shadow, case), [*notices, *alignment.notices]
    )


def _cases(reference: Reference, dump: Dump) -> Iterator[tuple[Case, list[str]]]:
    """Yield each run that the dump may be of, with what the user should be told about it."""
    for sample, kept in dumped_inputs.variants(reference.subject, dump):
        try:
            case = reference.run(sample, 0)
        except InputError:
            continue
        lacking = f", and on the sample's {', '.join(kept)}, which the dump lacks" if kept else ""
        yield case, [f"The model ran on the dump's own inputs{lacking}."]
    for index, sample in enumerate(reference.subject.samples):
        yield (
            reference.run(sample, index),
            [f"No input was found in the dump, so the model ran on sample {index}."],
        )


def _best_case(reference: Reference, dump: Dump, tolerance: Tolerance) -> tuple[Case, Store, list[str]]:
    scored, seen, total = [], set(), len(dumped_share.counted(dump))
    for case, notices in _cases(reference, dump):
        if (inputs := tuple((array.shape, hash(array.tobytes())) for array in case.inputs.values())) in seen:
            continue
        seen.add(inputs)
        store = _labelled(dump, case)
        shadow = Shadow(case.tape, store, tolerance, {})
        for _, missed in shadow.sweep(0):
            if missed > _GIVE_UP:
                break
        scored.append((_agreeing(shadow), case, store, notices))
        if scored[-1][0] >= 0.9 * total:
            break
    most = max(item[0] for item in scored)
    tied = [item[1:] for item in scored if item[0] == most]

    def merit(item: tuple[Case, Store, list[str]]) -> int:
        """A sweep stops at the first fault, which may come before the inputs matter."""
        alignment = align(item[0].tape, item[1], tolerance, {})
        return max(_agreeing(alignment.shadow) - len(alignment.causes), 0)

    return max(tied, key=merit) if len(tied) > 1 else tied[0]


def _agreeing(shadow: Shadow) -> int:
    """Count the computed results that agree. A mask is no evidence: it agrees with any other of zeros."""
    rows = (row for value, row in shadow.rows.items() if value.step is not None and value.dynamic)
    glimpses = (row.value.glimpse for row in rows if row.verdict.passed)
    return sum(glimpse is None or glimpse.size < 3 or len(np.unique(glimpse)) > 2 for glimpse in glimpses)


def _labelled(dump: Dump, case: Case) -> Store:
    """Give a layout to arrays that name none, where only blocking fits them to the model's tensors."""
    store = dump.store()
    if dump.names_layouts:
        return store
    shapes = {value.shape for value in case.tape.values if value.dynamic and len(value.shape) > 1}
    strange = {item.shape for item in store.tensors if not item.layout and len(item.shape) > 3} - shapes
    options = {
        device: {name for shape in shapes for name in layouts.fitting(device, shape) if layouts.pads(name)}
        for device in strange
    }
    # One device writes few layouts, so the one that explains most shapes is the likeliest.
    votes = collections.Counter(name for names in options.values() for name in names)

    def label(item: Stored) -> Stored:
        names = sorted(
            options.get(item.shape, ()), key=lambda name: (-votes[name], layouts.NAMES.index(name))
        )
        return dataclasses.replace(item, layout=names[0]) if names and not item.layout else item

    return Store([label(item) for item in store.tensors], store.outputs)


def _source(shadow: Shadow, output: Value) -> Value:
    """Follow an output back through views, to a paired value if there is one."""
    while output not in shadow.rows and output.step is not None and output.step.moves and output.step.inputs:
        output = output.step.inputs[0]
    return output


def _unpaired_outputs(shadow: Shadow, dump: Dump, aligned: set[str]) -> dict[int, str]:
    """Pair the model's outputs with the dump's last results, if one of each has found no partner."""
    candidates, names = shadow.candidates, [entry.name for entry in dump.results if entry.load]
    last = max((i for i, name in enumerate(names) if name in aligned), default=-1)
    spare = [name for name in dump.outputs or names[last + 1 :][::-1] if name in candidates.position]
    spare = [name for name in spare if name not in aligned]
    pairs, news = {}, False
    for position, output in enumerate(shadow.tape.outputs):
        if row := shadow.rows.get(_source(shadow, output)):
            if row.partner.order is None and _source(shadow, output).shape == output.shape:
                pairs[position] = candidates.items[row.partner.index].name
        elif name := next((n for n in spare if candidates.fits(candidates.position[n], output.shape)), None):
            spare.remove(name)
            pairs[position], news = name, True
    return pairs if news else {}


def _check_share(alignment: Alignment, dump: Dump, aligned: set[str]) -> list[str]:
    """Nothing that was not compared passes: at least half of a dump's results must align."""
    shadow, results = alignment.shadow, dumped_share.counted(dump)
    explained = aligned | dump.steps_towards(aligned)
    alone = [entry.name for entry in results if entry.name not in explained]
    agreeing, share = _agreeing(shadow), f"{len(results) - len(alone)} of the dump's {len(results)} results"
    if len(alignment.causes) > 2 and not resync.sound_products(shadow):
        agreeing, alone = 0, [entry.name for entry in results]  # only what has no weights agrees
    if (2 * len(alone) <= len(results) and agreeing) or (alignment.causes and (agreeing or not alone)):
        return [f"{share} aligned; the first that did not is {alone[0]}."] if alone else []
    unpaired = span([value for value in shadow.tape.outputs if value not in shadow.rows], shadow.given)[0]
    steps = [step for step in unpaired if not step.moves and step.outputs[0].dynamic]
    detail = (
        f"only {share} align; the first that does not is {alone[0]}"
        if agreeing
        else f"no layer of {dump.path} agrees, so it is of another model, other weights or other inputs"
    )
    alignment.causes = [Cause(blame.finding_at(steps[:3], "value", math.inf, 0.0, detail))]
    return []


def _note_padding(shadow: Shadow, dump: Dump) -> None:
    """Where a file has lost its shape, only its partner tells what is padding."""
    entries = {entry.name: entry for entry in dump.entries}
    for row in shadow.rows.values():
        item = shadow.candidates.items[row.partner.index]
        if item.layout and layouts.fits(item.shape, item.layout, row.partner.shape):
            dump.unblock(entries[item.name], item.layout, row.partner.shape)


def _outputs(shadow: Shadow, case: Case) -> list[Output]:
    """Report the outputs that the dump holds; their error is inherited, so they carry no limit."""
    outputs = []
    for value, expected in zip(case.tape.outputs, case.tape.results, strict=True):
        if _source(shadow, value) in shadow.rows:
            tensor = Replay(shadow.given).get(value)
            if tensor is not None and (actual := sampling.plain(tensor)).shape == expected.shape:
                outputs.append(Output(value.name, case.index, difference(expected, actual).error, None))
    return outputs
