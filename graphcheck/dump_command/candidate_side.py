"""Writes every value that a candidate computes, with the model's module that it belongs to."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import numpy as np

from graphcheck import disk, layouts, progress
from graphcheck.align import blame
from graphcheck.align.alignment import align
from graphcheck.align.match.shadow import Shadow
from graphcheck.candidates import registry
from graphcheck.candidates.kind import Setting
from graphcheck.dump_command.torch_side import Wanted
from graphcheck.dumps import scopes
from graphcheck.dumps.checks import DTYPES
from graphcheck.dumps.writer import Writer
from graphcheck.errors import InputError, ProviderError
from graphcheck.interface import binding, pairing
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.capabilities import Optimizes
from graphcheck.interface.ports import Origin
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.reference.model import Case, Reference
from graphcheck.runtime import in_process
from graphcheck.runtime.client import Workers
from graphcheck.tensors.trace import Trace, Traced


def write(
    subject: Subject, options: Options, writer: Writer, wanted: Wanted | None, optimized: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return the manifest's header, and notices. The candidate is tapped as written, or as `optimized`."""
    options = dataclasses.replace(options, round_fp16=False)  # a dump holds what the runtime itself computes
    first_alone = dataclasses.replace(
        subject, samples=subject.samples[:1], unlike=[*subject.samples[1:], *subject.unlike]
    )
    with (
        Workers() as workers,
        in_process.with_custom_ops(options),
        disk.scratch_folder() as folder,
        contextlib.closing(registry.kind_for(options, workers)) as kind,
    ):
        reference = Reference(first_alone, options.seed, folder)
        case = reference.cases[0]
        (deployment,) = kind.open(Setting(reference, options, workers, folder)).values()
        if deployment.name and len(deployment.parts) > 1:
            raise InputError(f"{deployment.name} holds a model in several files.", "name one with --onnx.")

        with contextlib.closing(deployment.step) as unbound:
            progress.step(f"dumping {unbound.label} on {unbound.provider}")
            candidate = binding.bind(unbound, case, subject, options).candidate
            trace = _trace(candidate, case, optimized=optimized)
            tolerance = candidate.arithmetic.tolerance(options, model_quantizes=case.quantizes)
            outputs = pairing.pair(
                case.tape, trace.results(), ordered=candidate.interface.origin is Origin.CONVERTED
            )
            shadow = align(case.tape, trace, tolerance, outputs.names).shadow
            _write_tensors(shadow, writer, wanted, has_modules=subject.module is not None)
            description = candidate.describe()

        header = {
            "graph": candidate.label,
            "provider": candidate.provider,
            "precision": tolerance.policy.name if tolerance.policy.lossy else None,
            "outputs": [record["name"] for record in writer.records if record["name"] in trace.outputs],
            "environment": {description.runtime.name: description.runtime.version}
            if description.runtime
            else {},
        }
        return header, list(description.notices)


def _trace(candidate: Runnable, case: Case, *, optimized: bool) -> Trace:
    refusal = candidate.observe(case).refusal  # as of a provider that takes no node
    if refusal and not refusal.is_conclusive:
        raise refusal.error
    candidate.close()  # the taps need the memory

    trace: Trace | None
    if optimized and isinstance(candidate, Optimizes) and not candidate.compiles:
        trace = candidate.trace_as_deployed(case, lambda _: True)
    else:
        trace = candidate.tap(candidate.feeds(case), case.sizes)
    if trace is None:
        raise ProviderError(f"{candidate.label} shows only its outputs.", "run `graphcheck compare`.")
    if trace.failed:
        raise ProviderError(
            f"{candidate.provider} failed in node {trace.failed}.", "run `graphcheck compare`."
        )
    return trace


def _write_tensors(shadow: Shadow, writer: Writer, wanted: Wanted | None, *, has_modules: bool) -> None:
    trace = shadow.catalog.trace
    places = _places(shadow) if has_modules else {}
    shapes = {row.partner.index: row.partner.shape for row in shadow.rows.values()}
    for index, tensor in enumerate(trace.tensors):
        if not trace.varies(tensor) or tensor.dtype.name not in DTYPES:
            continue
        place = places.get(index) or {"modules": list(scopes.from_onnx(tensor.node)), "source": None}
        if wanted and not wanted(tensor.name, tensor.op, place["modules"]):
            continue
        described = {}
        if tensor.role == "result":
            described = {
                "node": tensor.node,
                "op": tensor.op,
                "module": next(iter(place["modules"]), None),
                **place,
            }
            described["provider"] = tensor.provider
            described["parents"] = None if wanted else tensor.parents  # a part of a graph would mislead
        writer.add(tensor.name, _logical(tensor, shapes.get(index)), tensor.role, **described)


def _logical(tensor: Traced, shape: layouts.Shape | None) -> np.ndarray:
    """Return a tensor without its runtime's blocking; one with no partner keeps its padded channels."""
    if tensor.layout is None:
        return tensor.read()
    shape = shape or layouts.padded_shape(tensor.shape, tensor.layout) or ()
    return layouts.to_logical(tensor.read(), tensor.layout, shape)


def _places(shadow: Shadow) -> dict[int, dict[str, Any]]:
    """Return for each tensor the modules and the source line of the aligned span that it lies in."""
    places: dict[int, dict[str, Any]] = {}
    for row in sorted(shadow.rows.values(), key=lambda row: row.value.index):
        steps = blame.busy_steps(shadow, row.value)
        if steps:
            place = {"modules": blame.modules_of(steps), "source": steps[-1].site.source}
            for index in shadow.catalog.span(row.partner.index)[0]:
                places.setdefault(index, place)
    return places
