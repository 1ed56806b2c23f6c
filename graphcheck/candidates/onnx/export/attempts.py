"""Runs an exporter, and tries again with what a user would try: another sample, or no gradients."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from graphcheck import collector, progress
from graphcheck.candidates.onnx.export import dynamo, export_options, legacy, untranslated
from graphcheck.candidates.onnx.export.explaining import explain
from graphcheck.candidates.onnx.export.export_options import Keywords
from graphcheck.candidates.onnx.export.exported import Capture, Exported
from graphcheck.errors import ExportError, GraphcheckError, first_line
from graphcheck.loading import dynamic_shapes as dynamic
from graphcheck.loading import guard, trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Sample, Subject

_EXPORTERS = {"dynamo": dynamo.run, "legacy": legacy.run}


@dataclasses.dataclass(frozen=True)
class _ExportAttempt:
    """One way to call the exporter."""

    sample: int = 0  # its position in `known_samples`
    gradients: bool = True  # on at first, as they are in a script that just calls the exporter

    def notices(self) -> list[str]:
        """Return what the user should know if it took this attempt."""
        notices = []
        if not self.gradients:
            notices.append("The export fails unless it is called under torch.no_grad(), so it was.")
        if self.sample:
            notices.append(
                f"Sample {self.sample} was exported: torch.export took sample 0's axis of size 1 for fixed."
            )
        return notices


def export_afresh(subject: Subject, keywords: Keywords, seed: int, path: Path) -> Exported:
    """Export to `path`. If every attempt fails, raise an error that explains the first failure."""
    exporter = export_options.exporter_of(keywords)
    progress.step(f"exporting with {exporter}", runs_exporter=True)
    export_options.check(subject, keywords)
    keywords, axes = export_options.split_axes(subject, keywords)
    failures = []
    for attempt in _attempts(subject, exporter, axes):
        sample = _copy_in_order(subject, subject.known_samples[attempt.sample])
        try:
            with (
                guard.preserved(subject.module, seed),
                torch.set_grad_enabled(attempt.gradients),
                collector.seldom(),
                untranslated.collecting(exporter),
            ):
                exported = _EXPORTERS[exporter](subject, sample, keywords, axes, path)
        except GraphcheckError:
            raise
        except Exception as error:
            failures.append(error)
            continue
        notices = attempt.notices() + _opset_notices(path, keywords)
        captured = _guarded(exported.captured, subject, seed)
        return dataclasses.replace(exported, captured=captured, notices=notices)
    raise explain(failures[0], subject, exporter, seed) from failures[0]


def _attempts(subject: Subject, exporter: str, axes: dynamic.Axes | None) -> list[_ExportAttempt]:
    """Return the attempts that may help with this model, in the order to make them."""
    attempts = [_ExportAttempt()]
    if exporter == "dynamo" and axes:
        # torch.export may take an axis of size 1 for a constant, so a sample without one is second choice.
        position = dynamic.first_with_long_axes(subject, axes)
        if position is not None and position > 0:
            attempts.append(_ExportAttempt(sample=position))
    if subject.program is None and any(weight.requires_grad for weight in subject.module.parameters()):
        attempts.append(_ExportAttempt(gradients=False))
    return attempts


def _copy_in_order(subject: Subject, sample: Sample) -> Sample:
    """Return a copy with its keywords in the order of `forward`, as input_names and dynamic_shapes are."""
    copy = trees.copy_sample(sample)
    by_keyword = trees.arguments(subject.module, copy)[len(copy.args) :]
    return Sample(copy.args, dict(by_keyword))


def _opset_notices(path: Path, keywords: Keywords) -> list[str]:
    """Return a notice if the dynamo exporter kept another opset than it was asked for."""
    import onnx

    asked = keywords.get("opset_version")
    if not keywords["dynamo"] or not asked:
        return []
    imports = onnx.load(path, load_external_data=False).opset_import
    versions = [entry.version for entry in imports if not entry.domain]
    if versions and versions[0] != asked:
        return [f"The exporter could not convert to opset {asked}; the graph has opset {versions[0]}."]
    return []


def _guarded(capture: Capture, subject: Subject, seed: int) -> Capture:
    """Return a `Capture` that is made once, and whose calls change neither the model nor their arguments."""

    @functools.cache
    def captured() -> Callable[..., Any]:
        try:
            with quiet(), guard.preserved(subject.module, seed):
                function = capture()
        except Exception as error:
            raise ExportError(f"Cannot run the captured program: {first_line(error)}") from error

        def call(*args: Any, **kwargs: Any) -> Any:
            sample = trees.copy_sample(Sample(args, kwargs))
            # The program shares the model's buffers, and an output may be one of them.
            with guard.preserved(subject.module, seed):
                return trees.map_tensors(torch.clone, function(*sample.args, **sample.kwargs))

        return call

    return captured
