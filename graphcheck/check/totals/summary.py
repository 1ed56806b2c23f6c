"""Gathers examinations into the one result that reports show."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import torch

from graphcheck.align.alignment import layer_of
from graphcheck.align.blame import Cause, picture_of
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call import acceptance
from graphcheck.check.call.examination import Examination
from graphcheck.check.totals.checked import Checked
from graphcheck.interface.carrying import OWN
from graphcheck.loading.subject import Subject
from graphcheck.options import Options, is_skipped
from graphcheck.precision import PrecisionPolicy, coarsest
from graphcheck.reference import kinds
from graphcheck.results import Binding, Comparison, Coverage, Finding, Layer, Picture
from graphcheck.tensors.trace import Op
from graphcheck.verdict import nothing_compared, verdict
from graphcheck.versions import environment

_LOW_COVERAGE = 0.5  # folding leaves up to a third of a healthy network's results without a partner
_MOST_NOTICES = 8  # of samples, which tend to repeat each other
_NOTHING_COMPARED = (
    "No output was really compared: each is empty or all NaN on both sides, or is left out.\n"
    "Next: give a sample on which the model returns numbers, such as a picture with something to detect."
)


def summarize(subject: Subject, checked: Checked, causes: Sequence[Cause], options: Options) -> Comparison:
    """Summarize one candidate. The verdict comes from all its evidence alone; `causes` only explain it."""
    examined, evidence = checked.examined, checked.evidence
    first, samples = examined[0], [seen for seen in examined if seen.case.probe is None]
    candidate, files, shown = first.candidate, _by_file(samples), shown_of(examined)
    graph = candidate if isinstance(candidate, OnnxCandidate) else None
    exported, placement = graph and graph.source.exported, collections.Counter[str]()
    for seen in shown if graph else ():
        placement.update(seen.onnx.target.placement)
    layers, findings = _table(shown, causes, options, candidate.provider if len(placement) == 1 else None)
    covered = [seen.alignment.coverage for seen in shown if seen.alignment]
    coverage = Coverage(sum(each.aligned for each in covered), sum(each.total for each in covered))
    notices = [*subject.notices, *(notice for seen in shown for notice in seen.candidate.notices)]
    notices += _about(subject, files[-1][0], coverage, options)
    notices += [notice for seen in samples for notice in seen.notices][:_MOST_NOTICES]
    notices += checked.notices
    # The rows of steps are all among the checked ones, but for those of a cache that is wrong.
    own = ((seen, p, o) for seen in samples for p, o in seen.reported.items())
    outputs = [
        dataclasses.replace(o, step=seen.case.step, file=seen.case.file)
        for seen, p, o in own
        if seen.case.step is None or (not o.passed and p in seen.cached)
    ] + checked.outputs
    budgets = [seen.tolerance.budget for seen in shown]
    budgets += [seen.gauge.budget(position) for seen in shown for position in seen.outputs]
    outputs.sort(key=lambda output: (output.sample, output.step or 0))
    decided = verdict(evidence, strict=options.strict)
    return Comparison(
        decided,
        coarsest(*map(_precision, shown)).name,
        findings,
        layers,
        [dataclasses.replace(output, provider=candidate.provider) for output in outputs],
        coverage,
        dict(placement),
        environment(
            graph.target.worker.version if graph else None, bool(exported and exported.exporter == "dynamo")
        ),
        subject.name,
        candidate.label if options.onnx is None or not candidate.runs else str(options.onnx),
        list(dict.fromkeys(notices)),
        cached=bool(exported and exported.cached),
        gaps=list(dict.fromkeys(gap for each in evidence for gap in each.gaps)),
        bindings=[binding for each in files for binding in _bindings(each[0])],
        budget=max(budgets, key=lambda budget: budget or 0.0),
        metrics=checked.metrics,
        error=_NOTHING_COMPARED if decided == "error" and nothing_compared(evidence) else None,
        probes=len(examined) - len(samples),
        sizes=checked.sizes,
        frozen={path: value.item() for path, value in graph.frozen.items()} if graph else {},
    )


def shown_of(examined: Sequence[Examination]) -> list[Examination]:
    """Return the sample of each file whose layers a report lists: the first with a fault, or the first."""
    files = _by_file([seen for seen in examined if seen.case.probe is None])
    return [next((seen for seen in each if seen.causes), each[0]) for each in files]


def _by_file(samples: Sequence[Examination]) -> list[list[Examination]]:
    names = dict.fromkeys(seen.case.file for seen in samples)
    return [[seen for seen in samples if seen.case.file == name] for name in names]


def _table(
    shown: list[Examination], causes: Sequence[Cause], options: Options, provider: str | None
) -> tuple[list[Layer], list[Finding]]:
    """Return each file's layers on one sample, with each finding's own row, from its own, in its place."""
    table, files = [], {seen.case.file: number for number, seen in enumerate(shown)}
    for case, alignment in ((seen.case, seen.alignment) for seen in shown if seen.alignment):
        for row in alignment.rows:
            layer = layer_of(alignment.shadow, row, pictures=options.pictures)
            layer = dataclasses.replace(layer, sample=case.index, step=case.step, file=case.file)
            table.append(((files[case.file], row.value.index), layer))
    own = [
        ((files.get(c.finding.file, 0), c.row.value.index if c.row else c.position), _row(c, options))
        for c in causes
    ]
    taken = {(place, layer.value) for place, layer in own}
    table = sorted([*own, *(e for e in table if (e[0], e[1].value) not in taken)], key=lambda entry: entry[0])
    positions = {id(layer): position for position, (_, layer) in enumerate(table)}
    findings = [
        dataclasses.replace(c.finding, layer=positions[id(e[1])]) for c, e in zip(causes, own, strict=True)
    ]
    return [_completed(layer, provider) for _, layer in table], findings


def _completed(layer: Layer, provider: str | None) -> Layer:
    """The inherited error is estimated from a few elements, which may miss those that make the own one."""
    inherited = None if layer.inherited is None else max(layer.inherited, layer.error)
    return dataclasses.replace(layer, inherited=inherited, provider=layer.provider or provider)


def _row(cause: Cause, options: Options) -> Layer:
    finding = cause.finding
    layer = Layer(
        [],
        next(iter(finding.nodes), finding.kind),
        finding.error,
        finding.limit,
        None,
        finding.op,
        finding.source,
    )
    if cause.shadow and cause.row:
        layer = layer_of(cause.shadow, cause.row, pictures=options.pictures)
    if cause.row and cause.row.operand:
        op, source = finding.op or layer.op, finding.source or layer.source
        drawn = _of_operand(cause) if options.pictures else None
        layer = dataclasses.replace(layer, op=op, source=source, picture=drawn)
    if cause.value:  # a row of an output's budget keeps its own error, which is within its limit
        layer = dataclasses.replace(layer, error=finding.error, limit=finding.limit)
    # The other layers that a metric's finding names have rows of their own.
    named = finding.modules[:1] if finding.kind == "budget" else finding.modules
    modules, nodes = [*dict.fromkeys([*named, *layer.modules])], layer.nodes or finding.nodes
    return dataclasses.replace(
        layer,
        modules=modules,
        nodes=nodes,
        sample=finding.sample,
        probe=finding.probe,
        step=finding.step,
        file=finding.file,
    )


def _of_operand(cause: Cause) -> Picture | None:
    """Where a step is right and its operand is not, the finding's error and hint are of the operand."""
    arrays = cause.arrays()
    if not (cause.value and arrays and arrays[0].shape == arrays[1].shape):
        return None
    drawn = picture_of(cause.value, *arrays)
    return drawn and dataclasses.replace(drawn, of_operand=True)


def _bindings(seen: Examination) -> Iterator[Binding]:
    for port in seen.onnx.source.graph.inputs if seen.candidate.runs else ():
        path = seen.onnx.way.get(port.name)
        yield Binding("input", None if path == OWN else path, port.name, seen.case.file)
    for position, name in seen.pairs.items():
        yield Binding("output", seen.case.tape.outputs[position].name, name, seen.case.file)


def _precision(seen: Examination) -> PrecisionPolicy:
    """A model whose own products are in half precision is reported so."""
    steps = [*filter(kinds.is_product, seen.case.tape.steps)] or seen.case.tape.steps
    low = [step for step in steps if kinds.policy_of([step]).lossy]
    return coarsest(seen.tolerance.policy, kinds.policy_of(low * (2 * len(low) > len(steps))))


def _about(subject: Subject, seen: Examination, coverage: Coverage, options: Options) -> Iterator[str]:
    modules, tape = subject.module.modules() if subject.module is not None else (), seen.case.tape
    if seen.case.gaps:
        yield "Low coverage: only outputs were compared."
    if any(isinstance(module, torch.nn.MultiheadAttention) for module in modules):
        yield "torch's attention fast path was off; with it, padded positions differ from any export."
    if any(value.random for value in tape.outputs):
        yield "The model draws random numbers: they were compared by distribution, later layers exactly."
    items = seen.written.shadow.catalog.items if seen.written else ()
    if whole := [*dict.fromkeys(item.node for item in items if Op.BRANCHES in item.kind)]:
        yield f"{len(whole)} If or Loop nodes, such as {whole[0]}, were not unrolled, and are one layer each."
    if coverage.aligned < _LOW_COVERAGE * coverage.total:
        yield (
            f"Low coverage: only {coverage.aligned} of {coverage.total} results found a partner. "
            "A fault among the others is placed less exactly, or missed if no output shows it."
        )
    for pattern in options.skip_output:
        if not any(is_skipped(n, [pattern]) for n in (*(v.name for v in tape.outputs), *tape.unread)):
            yield f"--skip-output {pattern} names none of the model's outputs."
    for pattern in options.skip_input:
        if not any(is_skipped(path, [pattern]) for path in seen.case.inputs):
            yield f"--skip-input {pattern} names none of the model's inputs."
    for pattern in options.accept:
        if not any(acceptance.names(pattern, step.site.module, step.op) for step in tape.steps):
            yield f"--accept {pattern} names none of the model's modules or ops."
