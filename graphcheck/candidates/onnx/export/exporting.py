"""Exports a model, or takes its export from the cache."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphcheck import disk
from graphcheck.candidates.onnx.export import cache, cache_key, export_options, footprint
from graphcheck.candidates.onnx.export.attempts import export_afresh
from graphcheck.candidates.onnx.export.exported import Capture, Exported
from graphcheck.loading import mapping
from graphcheck.loading.subject import Subject
from graphcheck.options import Options

_LARGEST_SHARE = 1 / 4  # of the cache, for one model's weights: it must not push all the others out


def export(
    subject: Subject, options: Options, folder: Path, *, optimize: bool = True, trace: str = ""
) -> Exported:
    """Export the first sample into `folder`.

    Args:
        subject: The model.
        options: Of these, the exporter, opset, seed and cache count.
        folder: Where the file goes; made if missing.
        optimize: False turns off the exporter's optimizer or constant folding.
        trace: A digest of the eager run's ops. Without one, the cache is not used.
    """
    mapping.widen(subject.module)
    keywords = export_options.keywords_for(subject, options, optimize=optimize)
    exporter = export_options.exporter_of(keywords)
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, f"{exporter}.onnx" if optimize else f"{exporter}-unoptimized.onnx")

    key = None
    if options.cache and trace and _fits_cache(subject):
        key = cache_key.key_of(subject, (keywords, options.seed, path.name), trace)
    export_to = functools.partial(export_afresh, subject, keywords, options.seed)
    if key is None:
        return export_to(path)
    facts = cache.fetch(key, path.parent)
    if facts:
        return Exported(path, captured=_capture_by_exporting(export_to, path.name), cached=True, **facts)
    return _export_and_store(export_to, path, key)


def _fits_cache(subject: Subject) -> bool:
    weight_bytes = sum(weight.numel() * weight.element_size() for weight in subject.module.parameters())
    return weight_bytes < _LARGEST_SHARE * cache.bound()


def _capture_by_exporting(export_to: Callable[[Path], Exported], file_name: str) -> Capture:
    """Return a `Capture` that exports again when it is first called. The cache holds only the files."""

    @functools.cache
    def captured() -> Callable[..., Any]:
        with disk.scratch_folder() as scratch:
            return export_to(scratch / file_name).captured()

    return captured


def _export_and_store(export_to: Callable[[Path], Exported], path: Path, key: str) -> Exported:
    """Export to `path`, and keep the files in the cache if all that the export used can be checked later."""
    folder = path.parent
    overwritten = {path, path.with_name(f"{path.name}.data")}
    unrelated = set(folder.iterdir()) - overwritten
    with footprint.watching() as watch:
        exported = export_to(path)
    files = sorted(set(folder.iterdir()) - unrelated)
    used = watch.footprint(files)
    if used is not None:
        facts = {
            "exporter": exported.exporter,
            "input_paths": exported.input_paths,
            "notices": exported.notices,
        }
        cache.store(key, files, facts, used)
    return exported
