"""Gets a lowering ready: finds a right float graph, calibrates it, and chooses the given file's kind."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphcheck.candidates.onnx import saturation
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.precision import FP16, FP32
from graphcheck.reference.model import Case
from graphcheck.repair.lowering.calibration import Calibration, calibrate, float_tensors
from graphcheck.repair.lowering.declarations import declared_like
from graphcheck.repair.lowering.float_graph import float_graphs
from graphcheck.repair.lowering.fp16 import Fp16Lowering
from graphcheck.repair.lowering.int8 import dynamic, static
from graphcheck.repair.lowering.int8.weights import WeightFormat
from graphcheck.repair.lowering.recipes import Lowering
from graphcheck.repair.lowering.scoring import Scorer
from graphcheck.repair.surgery import Unfit
from graphcheck.repair.workshop import Workshop
from graphcheck.report.wording import counted
from graphcheck.runtime import providers


class PreparedLowering(NamedTuple):
    """A lowering of the float graph, with what the samples showed of that graph."""

    lowering: Lowering
    calibration: Calibration


def prepare(shop: Workshop, given: OnnxCandidate, scorer: Scorer, probes: Sequence[Case]) -> PreparedLowering:
    """Return the lowering that makes files of the given one's kind, or raise `Unfit`."""
    graph = given.source.graph
    is_fp16 = shop.first_sample.tolerance.declared is FP16
    is_static = not is_fp16 and not dynamic.is_dynamic(graph)

    samples = [sample.case for sample in scorer.searched]
    least_opset = static.LEAST_OPSET if is_static else 0
    model = _right_float_graph(shop, given, scorer, [*samples, *probes], least_opset)

    shop.check_time(f"calibrating on {counted(len(samples), 'sample')}")
    sample_feeds = [given.feeds(sample).arrays for sample in samples]
    probe_feeds = [given.feeds(probe).arrays for probe in probes]
    calibration = calibrate(model, sample_feeds, probe_feeds, shop.check_time)
    if is_fp16:
        return PreparedLowering(Fp16Lowering(model, graph, calibration), calibration)

    weights = WeightFormat.like(
        graph,
        cpu_saturates=saturation.saturates(shop.cpu_worker(), shop.job.scratch),
        runs_on_cpu=given.provider == providers.CPU,
    )
    lowering: Lowering
    if is_static:
        tensors_of = functools.partial(float_tensors, runs=sample_feeds, check_time=shop.check_time)
        lowering = static.StaticLowering(model, graph, weights, calibration, tensors_of)
    else:
        lowering = dynamic.DynamicLowering(model, graph, weights, calibration, shop.job.scratch)
    return PreparedLowering(lowering, calibration)


def _right_float_graph(
    shop: Workshop, given: OnnxCandidate, scorer: Scorer, cases: Sequence[Case], least_opset: int
) -> ir.Model:
    for model in float_graphs(shop, cases, least_opset):
        is_the_reference = shop.job.reference.graph is not None
        if is_the_reference or _agrees_with_the_model(model, shop, given, scorer):
            return model
    raise Unfit("there is no right float graph. Repair one with fix, and give that file as MODEL")


def _agrees_with_the_model(export: ir.Model, shop: Workshop, given: OnnxCandidate, scorer: Scorer) -> bool:
    """Say whether a float export is right. It may have a bug of its own, which no budget should hide."""
    with shop.trying(declared_like(export.clone(), given.source.graph), given) as candidate:
        score = scorer.score_searched(candidate)

    has_fp16_inputs = any(port.dtype == FP16.dtype for port in candidate.source.graph.inputs)
    limit = FP16.gate if has_fp16_inputs else FP32.gate
    if score.worst <= limit:
        return True
    shop.note("a float export", "it differs from the model", score.worst)
    return False
