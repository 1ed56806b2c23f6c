"""Takes one architecture through all steps, and has `compare` check each of its files.

Exporters, quantizers and onnxruntime raise errors of every class. Each is recorded in the outcome, as the
reason why an architecture or a file does not count.
"""

from __future__ import annotations

import gc
import importlib
import random
import shutil
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import plain
import torch

import graphcheck
from architectures import building, defects, drawing, exporting, gains, isolation, lowering
from architectures.exporting import Export
from architectures.outcomes import INT8_KINDS, File, Finding, Outcome, Settings
from architectures.running import in_brief

# What every child would import on first use.
_LAZY_IMPORTS = (
    "graphcheck.pipeline",
    "graphcheck.candidates.onnx.kind",
    "graphcheck.report.terminal",
    "transformers.modeling_utils",
    "transformers.generation.utils",
)


def warm_up() -> None:
    """Do once, before any fork, the imports that each child would repeat."""
    for name in _LAZY_IMPORTS:
        importlib.import_module(name)
    drawing.transformers_types()
    plain.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),), dynamo=True)
    gc.freeze()  # or a child's collector touches, and so copies, every page


def run(case: str, settings: Settings, folder: Path, seconds: float) -> Outcome:
    """Return what became of a case in a child, which has `seconds` for each step.

    The folder is made anew. It stays only if the outcome is doubtful, with the float32 file, the child's
    log, and each misjudged file with its report.
    """
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    outcome = Outcome(case, settings)
    try:
        for progress in isolation.in_child(_steps(outcome, folder), seconds, folder / "log.txt"):
            outcome = progress
    except isolation.Stopped as reason:
        outcome.stopped = str(reason)

    if not outcome.is_doubtful:
        shutil.rmtree(folder)
        return outcome
    for name in outcome.files.keys() - outcome.misjudged.keys():
        (folder / f"{name}.onnx").unlink()
        (folder / f"{name}.txt").unlink()
    return outcome


def _steps(outcome: Outcome, folder: Path) -> Iterator[Outcome]:
    """Fill in the outcome, and yield it before each step and at the end."""
    settings = outcome.settings
    try:
        model, sample = building.build(outcome.case, settings.seed, settings.max_parameters)
    except Exception as error:
        outcome.stopped = in_brief(error)
        yield outcome
        return

    exporters = drawing.exporters_for(outcome.case, settings.seed)
    if settings.exporter:
        exporters = [settings.exporter]
    for exporter in exporters:
        outcome.step = "export"
        yield outcome
        try:
            export = exporting.export(model, sample, exporter, folder / "float32.onnx")
        except Exception as error:
            outcome.not_exported[exporter] = in_brief(error)
            continue
        outcome.exporter = exporter
        yield from _steps_of_files(outcome, export, folder)
        break
    yield outcome


def _steps_of_files(outcome: Outcome, export: Export, folder: Path) -> Iterator[Outcome]:
    settings = outcome.settings
    for name in settings.kinds:
        path = folder / f"{name}.onnx"
        outcome.step = f"make {name}"
        yield outcome
        try:
            if name == "gain":
                file = _with_gain(export, path, random.Random(f"{settings.seed} {outcome.case} gain"))
            else:
                lowering.lower(name, export.path, path, export.feeds)
                file = File(name, export.distance_to(path))
        except Exception as error:
            outcome.not_made[name] = in_brief(error)
            path.unlink(missing_ok=True)
            continue

        outcome.files[name] = file  # before the check, so that it counts even if that never ends
        outcome.step = f"check {name}"
        yield outcome
        _check(file, export, path, settings.probes)
        if file.layer_findings:
            file.defect = defects.defect_of(export.path, path, file.kind, export.feeds)


def _with_gain(export: Export, path: Path, dice: random.Random) -> File:
    """Write and return a file that has a gain, in a random kind of int8."""
    gain = gains.plant(export, path, dice)
    kind = dice.choice(INT8_KINDS)
    lowering.lower(kind, path, path, export.feeds)
    return File(kind, export.distance_to(path), gain)


def _check(file: File, export: Export, path: Path, probes: bool) -> None:
    """Record what `compare` says of a file, and write its report beside it."""
    options = {} if probes else {"probe": False}
    started = time.monotonic()
    try:
        report = graphcheck.compare(export.model, export.sample, onnx=str(path), **options)
        text = str(report)
    except Exception as error:
        file.error = in_brief(error)
        text = traceback.format_exc()
    else:
        file.verdict = report.verdict
        file.error = report.error
        file.findings = [_recorded(finding) for finding in report.findings]
    file.seconds = round(time.monotonic() - started, 1)
    path.with_suffix(".txt").write_text(text, encoding="utf-8")


def _recorded(finding: graphcheck.Finding) -> Finding:
    text = f"{finding.kind} {finding.severity} at {finding.modules}, {finding.op}"
    text += f": {finding.error:.2g}, limit {finding.limit:.2g}"
    if finding.probe:
        text += f", on the probe {finding.probe}"
    return Finding(finding.kind, finding.modules, text)
