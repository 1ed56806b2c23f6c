"""A reproducer of a whole call, where `compare` cannot cut one out: random draws, no node, no result."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from graphcheck import disk, reproducer
from graphcheck.candidates.onnx.export import export
from graphcheck.ops.model import Result
from graphcheck.ops.onnx.trial import feeds_of
from graphcheck.ops.pack import Ready, subject_of
from graphcheck.options import Options
from graphcheck.precision import POLICIES
from graphcheck.runtime import providers
from graphcheck.runtime.client import Workers
from graphcheck.tensors import distributions
from graphcheck.tensors.convert import to_numpy
from graphcheck.tensors.metrics import as_real


def write(member: Ready, failure: Result, options: Options, workers: Workers) -> Path:
    """Write the graph, its data and the script into `options.repro`, and return the script."""
    provider = providers.named_by(options, options.ep[0])
    subject = subject_of([member])
    with disk.scratch_folder() as folder:
        exported = export(subject, options, folder)
        model = onnx.load(exported.path)
    position = len(member.expected) - 1 if failure.output is None else failure.output
    expected = to_numpy(member.expected[position])
    judge = None
    if law := member.call.rule and getattr(member.call.rule.violation, "law", None):
        coarse = POLICIES[provider.precision].lossy or expected.dtype == np.float16
        judge = _by_law(law, float(np.finfo(np.float16 if coarse else np.float32).eps))
    example = reproducer.Example(
        as_real(expected) if expected.dtype.kind == "c" else expected,
        failure.limit or 0.0,
        model,
        feeds_of(subject, exported),
        opt_level=options.opt_level,
        output=None if judge else position,
        worker=workers.get(provider),
        dynamo=exported.exporter == "dynamo",
    )
    return reproducer.write(Path(str(options.repro), "whole"), example, str(member.call), judge=judge)


def _by_law(law: distributions.Law, epsilon: float) -> reproducer.Judge:
    written = repr(law).replace("inf", "math.inf")
    return reproducer.Judge(f"violation({written}, expected, run(), run(), {epsilon!r})", (distributions,))
