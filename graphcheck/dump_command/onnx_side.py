"""Writes every value of the ONNX graph as a provider computes it, with its torch module."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck import layouts, progress
from graphcheck.align import blame
from graphcheck.align.alignment import align
from graphcheck.align.match.shadow import Shadow
from graphcheck.candidates.onnx.candidate import Source
from graphcheck.dump_command.torch_side import Wanted
from graphcheck.dumps import scopes
from graphcheck.dumps.checks import DTYPES
from graphcheck.dumps.writer import Writer
from graphcheck.errors import ProviderError
from graphcheck.interface import pairing, settling
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.preflight import start_workers
from graphcheck.reference.model import Reference
from graphcheck.runtime.client import Workers
from graphcheck.tensors.trace import Traced


def write(
    subject: Subject, options: Options, writer: Writer, wanted: Wanted | None, optimized: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return the manifest's header, and notices. The graph is tapped as written, or as `optimized`."""
    with (
        Workers() as workers,
        tempfile.TemporaryDirectory(prefix="graphcheck-", ignore_cleanup_errors=True) as folder,
    ):
        (worker,) = start_workers(options, workers)
        reference = Reference(subject, options.seed, Path(folder))
        case = reference.run(subject.samples[0], 0)
        worker.check()
        source = Source.obtain(
            subject, reference.graph, options, case.tape.digest() * options.cache, Path(folder)
        )
        progress.step(f"dumping the onnx side on {worker.name}")
        with contextlib.closing(
            source.on(worker, dataclasses.replace(options, round_fp16=False), Path(folder))
        ) as unfed:
            tolerance, target = unfed.tolerance(options, case), unfed.target
            candidate = settling.settle(unfed, case, tolerance, subject).candidate
            feeds = candidate.feeds(case)
            target.open(feeds)  # refuses a provider that takes no node
            target.close()
            tap = target.tap_optimized if optimized and not worker.provider.compiles else target.tap
            trace = tap(feeds, case.sizes)
            if trace.failed:
                raise ProviderError(
                    f"{worker.name} failed in node {trace.failed}.", "run `graphcheck compare`."
                )
            outputs = pairing.pair(case.tape, trace.results(), ordered=source.exported is not None).names
            shadow = align(case.tape, trace, tolerance, outputs).shadow
            places = _places(shadow) if subject.module is not None else {}
            shapes = {row.partner.index: row.partner.shape for row in shadow.rows.values()}
            for index, item in enumerate(trace.tensors):
                place = places.get(index) or {"modules": list(scopes.from_onnx(item.node)), "source": None}
                varies = item.name in trace.tapping.graph.varying or item.name in trace.outputs
                kept = varies and item.role in ("input", "result") and item.dtype.name in DTYPES
                if kept and (wanted is None or wanted(item.name, item.op, place["modules"])):
                    _add(writer, item, _logical(item, shapes.get(index)), place, whole=wanted is None)
        header = {
            "graph": candidate.label,
            "provider": worker.name,
            "precision": tolerance.policy.name if tolerance.policy.lossy else None,
            "outputs": [record["name"] for record in writer.records if record["name"] in trace.outputs],
            "environment": {"onnxruntime": worker.version},
        }
        return header, candidate.notices


def _add(writer: Writer, item: Traced, array: np.ndarray, place: dict[str, Any], whole: bool) -> None:
    made = {"node": item.node, "op": item.op, "module": next(iter(place["modules"]), None), **place}
    made |= {"provider": item.provider, "parents": item.parents if whole else None}
    writer.add(item.name, array, item.role, **(made if item.role == "result" else {}))


def _logical(item: Traced, shape: layouts.Shape | None) -> np.ndarray:
    """Undo onnxruntime's blocking; a tensor with no partner keeps its padded channels."""
    if item.layout is None:
        return item.read()
    return layouts.to_logical(
        item.read(), item.layout, shape or layouts.padded_shape(item.shape, item.layout) or ()
    )


def _places(shadow: Shadow) -> dict[int, dict[str, Any]]:
    """Give each value the modules and the source line of the aligned span that it lies in."""
    places: dict[int, dict[str, Any]] = {}
    for row in sorted(shadow.rows.values(), key=lambda row: row.value.index):
        if steps := blame.busy_steps(shadow, row.value):
            place = {"modules": blame.modules_of(steps), "source": steps[-1].site.source}
            for index in shadow.catalog.span(row.partner.index)[0]:
                places.setdefault(index, place)
    return places
