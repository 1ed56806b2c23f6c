"""Gets a lowering ready: finds a right float graph, calibrates it, and chooses the given file's kind."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphcheck.candidates.onnx import saturation
from graphcheck.precision import FP16, FP32
from graphcheck.reference.model import Case
from graphcheck.repair.lowering.calibration import Calibration, calibrate, float_tensors
from graphcheck.repair.lowering.declarations import declared_like
from graphcheck.repair.lowering.float_graph import float_graphs
from graphcheck.repair.lowering.fp16 import Fp16Lowering
from graphcheck.repair.lowering.int8 import dynamic, static
from graphcheck.repair.lowering.int8.weights import WeightFormat
from graphcheck.repair.lowering.originals import Originals
from graphcheck.repair.lowering.recipes import Lowering
from graphcheck.repair.lowering.scoring import Score
from graphcheck.repair.lowering.trials import Trials
from graphcheck.repair.lowering.unrounding import unrounded
from graphcheck.repair.surgery import Unfit
from graphcheck.report.wording import counted
from graphcheck.runtime import providers


class PreparedLowering(NamedTuple):
    """A lowering of the float graph, with what the samples showed of that graph."""

    lowering: Lowering
    calibration: Calibration


def prepare(trials: Trials, probes: Sequence[Case], *, from_the_file: bool) -> PreparedLowering:
    """Return the lowering that makes files of the given one's kind, or raise `Unfit`.

    Its float graph is the reference's or, `from_the_file`, the given one without its rounding.
    """
    shop = trials.shop
    given = shop.first_sample.candidate
    graph = given.source.graph
    is_fp16 = shop.first_sample.tolerance.declared is FP16
    is_static = not is_fp16 and not dynamic.is_dynamic(graph)

    samples = [sample.case for sample in trials.scorer.searched if sample.case]
    least_opset = static.LEAST_OPSET if is_static else 0
    if from_the_file:
        model = _unrounded_graph(trials, least_opset)
    else:
        model = _right_float_graph(trials, [*samples, *probes], least_opset)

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


def _right_float_graph(trials: Trials, cases: Sequence[Case], least_opset: int) -> ir.Model:
    shop = trials.shop
    has_fp16_inputs = any(port.dtype == FP16.dtype for port in trials.given.step.source.graph.inputs)
    limit = FP16.gate if has_fp16_inputs else FP32.gate
    for model in float_graphs(shop, cases, least_opset):
        if shop.job.reference.graph is not None:
            return model
        # An export may have a bug of its own, which no budget should hide.
        score = _score_of(model, trials)
        if score.worst <= limit:
            return model
        shop.note("a float export", "it differs from the model", score.worst)
    raise Unfit("there is no right float graph. Repair one with fix, and give that file as MODEL")


def _unrounded_graph(trials: Trials, least_opset: int) -> ir.Model:
    """Return the given graph in float, which has the fused operators that no export would."""
    model = unrounded(trials.given.step.source.graph, Originals(trials.shop.job.reference), least_opset)
    score = _score_of(model, trials)
    if not score.has_room:
        raise Unfit(f"without its rounding, the file still errs by {score.worst:.2g}")
    return model


def _score_of(float_model: ir.Model, trials: Trials) -> Score:
    declared = declared_like(float_model.clone(), trials.given.step.source.graph)
    with trials.trying({0: declared}) as files:
        return trials.scorer.on_all(files).searched
