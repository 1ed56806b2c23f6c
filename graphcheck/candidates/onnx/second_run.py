"""Checks a graph on the CPU too, in an arithmetic that shows what the first run would hide."""

from __future__ import annotations

import dataclasses

from graphcheck.candidates.kind import SecondRun, Setting
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.interface.deployment import Deployment
from graphcheck.precision import FP16
from graphcheck.runtime import providers


def needed(setting: Setting, deployment: Deployment[OnnxCandidate], *, passes: bool) -> SecondRun | None:
    """Return the second run of a graph whose first one `passes` or not; None if that one showed all."""
    candidate = deployment.step
    is_the_reference = candidate.source.graph is setting.reference.graph
    if candidate.arithmetic.computed.lossy and not is_the_reference:
        what = "in float32, where a small fault would show"
        options = dataclasses.replace(setting.options, precision="auto", metric=(), round_fp16=False)
        repeats_the_first = False
    elif passes and setting.options.round_fp16 and candidate.arithmetic.floats is FP16:
        # An fp16 file must pass both with real rounding and with the CPU provider's fusions.
        was_rounded = candidate.loaded.rounds
        what = "as the CPU provider optimizes it" if was_rounded else "with each fp16 result rounded"
        options = dataclasses.replace(setting.options, round_fp16=not was_rounded)
        repeats_the_first = True
    else:
        return None

    def on_the_cpu() -> Deployment[OnnxCandidate]:
        cpu = setting.workers.get(providers.plain_cpu(setting.options))
        return deployment.map(lambda part: part.source.on(cpu, options, setting.scratch))

    return SecondRun(what, options, on_the_cpu, repeats_the_first)
