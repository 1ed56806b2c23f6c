"""What runs inside a job's own process."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import os
from typing import Any

from graphcheck import disk
from graphcheck.errors import GraphcheckError
from graphcheck.files import command_line
from graphcheck.loading import reading, sources
from graphcheck.options import ONNXRUNTIME, Options
from graphcheck.report import next_command
from graphcheck.results import Comparison
from graphcheck.runtime.providers import CPU
from graphcheck.zoo import shipping
from graphcheck.zoo.plan import PATH_OPTIONS

HUB_MODULES = ("torchvision", "timm", "transformers.modeling_utils", "transformers.modeling_layers")
HUB_PACKAGES = frozenset(name.partition(".")[0] for name in HUB_MODULES)

_for_ever = contextlib.ExitStack()


def warm_up() -> None:
    """Do once what each export would repeat: the exporter's late imports, and its tables."""
    from graphcheck.candidates.onnx.export import patches, warm

    _for_ever.enter_context(patches.exporter_tables_kept())
    with contextlib.suppress(GraphcheckError):  # a model that needs the exporter will say so
        warm.export_once()


def warm_up_with_hubs() -> None:
    """The same, for a zoo whose models come from torchvision, timm or transformers."""
    for name in HUB_MODULES:
        with contextlib.suppress(Exception):  # a model that needs it will say so
            importlib.import_module(name)
    warm_up()


def check(payload: dict[str, Any]) -> dict[str, Any]:
    """Compare one model; return its summary, its page if asked for, and the files that it used."""
    model, options = payload["model"], dict(payload["options"])
    if "ep" in options:  # JSON has made a list of it
        options["ep"] = tuple(options["ep"])
    parcel, folder = payload.get("parcel"), payload.get("folder")
    with reading.watching() as reads:
        if parcel and parcel["root"]:
            comparison = _compare_shipped(model, options, folder, parcel)
        else:
            comparison = _compare(model, options, folder)
    if comparison.environment:
        comparison.environment.update(_hub_versions())
    comparison = _with_next(comparison, model, options, folder)
    page = None
    if options.get("pictures"):
        from graphcheck.report import html

        page = html.render(comparison)
    read = ({} if parcel else reading.digests(sources.loaded())) | reads.digests()
    return {"summary": summarize(comparison), "page": page, "read": read, "written": sorted(reads.written)}


def _with_next(comparison: Comparison, model: str, options: dict[str, Any], folder: str | None) -> Comparison:
    """Add the command to try next, with the paths of the machine that planned the job."""
    if comparison.runtime is None or comparison.runtime.name != ONNXRUNTIME:
        return comparison
    options = dict(options)
    if "against" in options:  # on another machine, `Options` cannot see that it names a folder of ONNX files
        options["onnx"] = options.pop("against")
    comparison = next_command.with_next(comparison, model, Options(**options))
    if comparison.next and folder:
        return dataclasses.replace(comparison, next=f"{command_line(['cd', folder])} && {comparison.next}")
    return comparison


def _hub_versions() -> dict[str, str]:
    """A comparison lists those that are imported, which in a zoo depends on the other models of the run."""
    versions = {}
    for name in HUB_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _compare(model: str, options: dict[str, Any], folder: str | None) -> Comparison:
    from graphcheck import pipeline

    try:
        with contextlib.chdir(folder) if folder else contextlib.nullcontext():
            return pipeline.check(model, Options(**options))
    except GraphcheckError as error:
        return Comparison("error", model=model, error=str(error))


def _compare_shipped(
    model: str, options: dict[str, Any], folder: str | None, parcel: dict[str, Any]
) -> Comparison:
    with disk.scratch_folder() as scratch, contextlib.chdir(scratch):
        shipping.unpack(parcel, scratch)
        there, here = parcel["root"], os.path.join(scratch, "")

        def moved(path: str) -> str:
            return here + path.removeprefix(there) if path.startswith(there) else path

        paths = {key: moved(options[key]) for key in PATH_OPTIONS if key in options}
        options = {**options, "custom_ops": tuple(map(moved, options.get("custom_ops", ())))}
        # The files have new paths each time, so the cache could never hit.
        comparison = _compare(
            moved(model), {**options, **paths, "cache": False}, folder and moved(os.path.join(folder, ""))
        )
    return dataclasses.replace(
        comparison,
        model=model,
        against=comparison.against.replace(here, there),
        error=comparison.error and comparison.error.replace(here, there),
        notices=[notice.replace(here, there) for notice in comparison.notices],
    )


def summarize(comparison: Comparison) -> dict[str, Any]:
    """Return a report without its layers, but with the two things that a baseline wants of them."""
    report = dataclasses.replace(comparison, layers=[]).to_dict()
    summary = {k: v for k, v in report.items() if k not in ("format", "layers", "sweep", "model", "against")}
    # A finding has an error of its own on record, which would hide any other layer's.
    sound = [layer for layer in comparison.layers if layer.error <= layer.limit]
    worst = max(sound, key=lambda layer: layer.error, default=None)
    summary["worst_layer"] = worst and {"modules": worst.modules[-3:], "error": worst.error}
    fallen = (
        layer for layer in comparison.layers if layer.provider == CPU and set(comparison.providers) != {CPU}
    )
    summary["on_cpu"] = list(dict.fromkeys(layer.modules[-1] for layer in fallen if layer.modules))
    return summary
