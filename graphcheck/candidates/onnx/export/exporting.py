"""Chooses the exporter and its options, and runs it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from graphcheck import collector, progress
from graphcheck.candidates.onnx.export import cache, cache_key, dynamo, footprint, legacy
from graphcheck.candidates.onnx.export.explaining import explain
from graphcheck.errors import ExportError, GraphcheckError, InputError, first_line
from graphcheck.loading import dynamic_shapes as dynamic
from graphcheck.loading import guard, trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Sample, Subject
from graphcheck.options import Options

# Options that print, write files or take the weights out, and do not change the graph.
_IGNORED = {"f", "verbose", "report", "verify", "profile", "dump_exported_program", "artifacts_dir"}
_IGNORED |= {"export_params", "external_data", "fallback"}
_OLDEST_OPSET = 7


@dataclasses.dataclass(frozen=True)
class Exported:
    """An ONNX file, and what it was made from."""

    path: Path
    exporter: str
    input_paths: dict[str, str]  # ONNX input name -> path in `named_inputs`
    # Makes the captured program or traced module, as a function of the model's own arguments.
    captured: Callable[[], Callable[..., Any]]
    cached: bool = False
    notices: list[str] = dataclasses.field(default_factory=list)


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
    keywords = _keywords(subject, options, optimize)
    exporter = "dynamo" if keywords["dynamo"] else "legacy"
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, f"{exporter}{'' if optimize else '-unoptimized'}.onnx")
    if options.cache and trace and _fits_cache(subject):
        return _through_cache(subject, keywords, options.seed, path, trace)
    return _export(subject, keywords, options.seed, path)


def _fits_cache(subject: Subject) -> bool:
    """One model must not push all the others out."""
    return sum(p.numel() * p.element_size() for p in subject.module.parameters()) < cache.bound() / 4


def _through_cache(subject: Subject, keywords: dict[str, Any], seed: int, path: Path, trace: str) -> Exported:
    key = cache_key.key_of(subject, (keywords, seed, path.name), trace)
    if key is None:
        return _export(subject, keywords, seed, path)
    if facts := cache.fetch(key, path.parent):

        @functools.cache
        def captured() -> Callable[..., Any]:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                return _export(subject, keywords, seed, Path(scratch, path.name)).captured()

        return Exported(path, captured=captured, cached=True, **facts)
    others = set(path.parent.iterdir()) - {path, path.with_name(f"{path.name}.data")}
    with footprint.watching() as watch:
        exported = _export(subject, keywords, seed, path)
    files = sorted(set(path.parent.iterdir()) - others)
    facts = {name: getattr(exported, name) for name in ("exporter", "input_paths", "notices")}
    if (used := watch.footprint(files)) is not None:
        cache.store(key, files, facts, used)
    return exported


def exporter_of(subject: Subject, options: Options) -> str:
    """Return the exporter that `export` will use."""
    return options.exporter or ("dynamo" if subject.export_options.get("dynamo", True) else "legacy")


def _keywords(subject: Subject, options: Options, optimize: bool) -> dict[str, Any]:
    keywords = {name: value for name, value in subject.export_options.items() if name not in _IGNORED}
    keywords["dynamo"] = exporter_of(subject, options) == "dynamo"
    if subject.program is not None and not keywords["dynamo"]:
        raise InputError(f"The legacy exporter cannot take {subject.name}.", "leave --exporter out.")
    if options.opset is not None:
        keywords["opset_version"] = options.opset
    if not optimize:
        keywords["optimize" if keywords["dynamo"] else "do_constant_folding"] = False
    return keywords


def _check_keywords(subject: Subject, keywords: dict[str, Any]) -> None:
    known = inspect.signature(torch.onnx.export).parameters.keys() - {"model", "args", "kwargs"}
    if unknown := sorted(map(str, keywords.keys() - known)):
        raise InputError(
            f"EXPORT_OPTIONS of {subject.name} holds {', '.join(unknown)}, which is no option of the export.",
            "use keywords of torch.onnx.export, such as opset_version or dynamic_shapes.",
        )


def _check_opset(opset: Any) -> None:
    import onnx

    newest = onnx.defs.onnx_opset_version()
    if opset is not None and opset not in range(_OLDEST_OPSET, newest + 1):
        raise InputError(
            f"There is no opset {opset!r} to export to.", f"choose one from {_OLDEST_OPSET} to {newest}."
        )


def _split_axes(subject: Subject, keywords: dict[str, Any]) -> tuple[dict[str, Any], dynamic.Axes | None]:
    """Take out dynamic axes that the exporter would not understand, or derive the missing ones."""
    rest = {k: v for k, v in keywords.items() if k not in ("dynamic_shapes", "dynamic_axes")}
    own = "dynamic_shapes" if keywords["dynamo"] else "dynamic_axes"
    if keywords.get(own):
        return {**rest, own: keywords[own]}, None
    if subject.program is not None:
        return rest, None
    if keywords.get("dynamic_shapes"):
        return rest, dynamic.from_dynamic_shapes(keywords["dynamic_shapes"], subject)
    if keywords.get("dynamic_axes"):
        named = trees.named_inputs(subject, subject.samples[0])
        return rest, dynamic.from_dynamic_axes(keywords, [p for p, v in named if isinstance(v, torch.Tensor)])
    return rest, dynamic.from_samples(subject)


def _export(subject: Subject, keywords: dict[str, Any], seed: int, path: Path) -> Exported:
    exporter, run = ("dynamo", dynamo.run) if keywords["dynamo"] else ("legacy", legacy.run)
    progress.step(f"exporting with {exporter}")
    _check_keywords(subject, keywords)
    _check_opset(keywords.get("opset_version"))
    failures: list[BaseException] = []
    try:
        keywords, axes = _split_axes(subject, keywords)
    except (TypeError, ValueError, AttributeError) as error:
        raise dynamic.unfit(subject, error) from error
    attempts = [(index, True) for index in _samples_to_try(subject, axes if keywords["dynamo"] else None)]
    # Gradients are on at first, as they are in a script that just calls the exporter.
    if subject.program is None and any(p.requires_grad for p in subject.module.parameters()):
        attempts.append((0, False))
    for index, gradients in attempts:
        sample = trees.copy_sample([*subject.samples, *subject.unlike][index])
        # Keywords go in the order of `forward`, which is the order of input_names and dynamic_shapes.
        sample = Sample(sample.args, dict(trees.arguments(subject.module, sample)[len(sample.args) :]))
        try:
            with (
                guard.preserved(subject.module, seed),
                torch.set_grad_enabled(gradients),
                collector.seldom(),
            ):
                input_paths, capture = run(subject, sample, keywords, axes, path)
        except GraphcheckError:
            raise
        except Exception as error:
            failures.append(error)
            continue
        notices = _notices(path, keywords, index, gradients)
        return Exported(path, exporter, input_paths, _guarded(capture, subject, seed), notices=notices)
    raise explain(failures[0], subject, exporter, seed) from failures[0]


def _samples_to_try(subject: Subject, axes: dynamic.Axes | None) -> list[int]:
    """torch.export may take an axis of size 1 for a constant, so a sample without one is second choice."""

    def roomy(sample: Sample) -> bool:
        named = [(axes.get(path, ()), leaf) for path, leaf in trees.named_inputs(subject, sample) if axes]
        return all(leaf.shape[axis] > 1 for dims, leaf in named for axis in dims if axis < leaf.ndim)

    known = [*subject.samples, *subject.unlike]
    return sorted({0, next((index for index, sample in enumerate(known) if roomy(sample)), 0)})


def _notices(path: Path, keywords: dict[str, Any], index: int, gradients: bool) -> list[str]:
    notices = [] if gradients else ["The export fails unless it is called under torch.no_grad(), so it was."]
    if index:
        notices.append(f"Sample {index} was exported: torch.export took sample 0's axis of size 1 for fixed.")
    if keywords["dynamo"] and (asked := keywords.get("opset_version")):
        import onnx

        imports = onnx.load(path, load_external_data=False).opset_import
        if (got := next((entry.version for entry in imports if not entry.domain), asked)) != asked:
            notices.append(f"The exporter could not convert to opset {asked}; the graph has opset {got}.")
    return notices


def _guarded(
    capture: Callable[[], Callable[..., Any]], subject: Subject, seed: int
) -> Callable[[], Callable[..., Any]]:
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
