"""Gathers examinations into the one result that reports show."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from graphcheck.align.alignment import layer_of
from graphcheck.align.blame import Cause
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check import pairing
from graphcheck.check.checked import Checked
from graphcheck.check.examination import Examination
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.precision import coarsest
from graphcheck.reference import kinds
from graphcheck.results import Binding, Comparison, Coverage, Finding, Layer
from graphcheck.verdict import verdict
from graphcheck.versions import environment

_LOW_COVERAGE = 0.5  # folding leaves up to a third of a healthy network's results without a partner
_MOST_NOTICES = 8  # of samples, which tend to repeat each other


def summarize(subject: Subject, checked: Checked, causes: Sequence[Cause], options: Options) -> Comparison:
    """Summarize one candidate. The verdict comes from all its evidence alone; `causes` only explain it."""
    examined, evidence = checked.examined, checked.evidence
    first, samples = examined[0], [seen for seen in examined if seen.case.probe is None]
    candidate, shown = first.candidate, next((seen for seen in samples if seen.causes), first)
    graph = candidate if isinstance(candidate, OnnxCandidate) else None
    exported, placement = graph and graph.source.exported, graph.target.placement if graph else {}
    layers, findings = _table(shown, causes, options, candidate.provider if len(placement) == 1 else None)
    coverage = shown.alignment.coverage if shown.alignment else Coverage()
    notices = [*subject.notices, *candidate.notices, *_about(subject, first, coverage, options)]
    notices += [notice for seen in samples for notice in seen.notices][:_MOST_NOTICES]
    notices += checked.notices
    outputs = [*(o for seen in samples for o in seen.outputs.values()), *checked.outputs]
    outputs.sort(key=lambda output: (output.sample, output.step or 0))
    notices += [f"{len(examined) - len(samples)} probes ran."] * (len(examined) > len(samples))
    return Comparison(
        verdict(evidence, strict=options.strict),
        _precision(first),
        findings,
        layers,
        [dataclasses.replace(output, provider=candidate.provider) for output in outputs],
        coverage,
        placement,
        environment(
            graph.target.worker.version if graph else None, bool(exported and exported.exporter == "dynamo")
        ),
        subject.name,
        candidate.label,
        list(dict.fromkeys(notices)),
        cached=bool(exported and exported.cached),
        gaps=list(dict.fromkeys(gap for each in evidence for gap in each.gaps)),
        bindings=list(_bindings(first, graph)),
        budget=shown.tolerance.budget,
        metrics=checked.metrics,
    )


def _table(
    shown: Examination, causes: Sequence[Cause], options: Options, provider: str | None
) -> tuple[list[Layer], list[Finding]]:
    """Return the layers of one sample, with each finding's own row, from its own sample, in its place."""
    shadow, rows = (shown.alignment.shadow, shown.alignment.rows) if shown.alignment else (None, [])
    layers = [layer_of(shadow, row, pictures=options.pictures) for row in rows if shadow]
    table = [
        (row.value.index, dataclasses.replace(layer, sample=shown.case.index))
        for row, layer in zip(rows, layers, strict=True)
    ]
    own = [(cause.row.value.index if cause.row else cause.position, _row(cause, options)) for cause in causes]
    taken = {(place, layer.value) for place, layer in own}
    table = sorted([*own, *(e for e in table if (e[0], e[1].value) not in taken)], key=lambda entry: entry[0])
    positions = {id(layer): position for position, (_, layer) in enumerate(table)}
    findings = [
        dataclasses.replace(c.finding, layer=positions[id(e[1])]) for c, e in zip(causes, own, strict=True)
    ]
    return [dataclasses.replace(layer, provider=layer.provider or provider) for _, layer in table], findings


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
    if cause.value:  # a row of an output's budget keeps its own error, which is within its limit
        layer = dataclasses.replace(layer, error=finding.error, limit=finding.limit)
    modules, nodes = [*dict.fromkeys([*finding.modules, *layer.modules])], layer.nodes or finding.nodes
    return dataclasses.replace(
        layer, modules=modules, nodes=nodes, sample=finding.sample, probe=finding.probe
    )


def _bindings(seen: Examination, graph: OnnxCandidate | None) -> Iterator[Binding]:
    if graph:
        yield from (Binding("input", graph.way.get(p.name), p.name) for p in graph.source.graph.inputs)
    for position, name in seen.pairs.items():
        yield Binding("output", seen.case.tape.outputs[position].name, name)


def _precision(seen: Examination) -> str:
    """A model whose own products are in half precision is reported so."""
    steps = [*filter(kinds.is_product, seen.case.tape.steps)] or seen.case.tape.steps
    low = [step for step in steps if kinds.policy_of([step]).lossy]
    return coarsest(seen.tolerance.policy, kinds.policy_of(low * (2 * len(low) > len(steps)))).name


def _about(subject: Subject, seen: Examination, coverage: Coverage, options: Options) -> Iterator[str]:
    modules, tape = subject.module.modules() if subject.module is not None else (), seen.case.tape
    if seen.case.gaps:
        yield "Low coverage: only outputs were compared."
    if any(isinstance(module, torch.nn.MultiheadAttention) for module in modules):
        yield "torch's attention fast path was off; with it, padded positions differ from any export."
    if any(value.random for value in tape.outputs):
        yield "The model draws random numbers: they were compared by distribution, later layers exactly."
    if coverage.aligned < _LOW_COVERAGE * coverage.total:
        yield (
            f"Low coverage: only {coverage.aligned} of {coverage.total} results found a partner. "
            "A fault among the others is placed less exactly, or missed if no output shows it."
        )
    for pattern in options.skip_output:
        if not any(pairing.is_skipped(n, [pattern]) for n in (*(v.name for v in tape.outputs), *tape.unread)):
            yield f"--skip-output {pattern} names none of the model's outputs."
