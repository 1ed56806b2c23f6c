"""Compares two dumps sample by sample, where both hold several."""

from __future__ import annotations

import dataclasses
import os

from graphcheck.dumps.diff.report import diff
from graphcheck.dumps.dump import Dump
from graphcheck.dumps.find import open_dump
from graphcheck.dumps.qnn import graph
from graphcheck.errors import InputError
from graphcheck.options import Options
from graphcheck.results import Comparison, Gap


def diff_all(left: Dump, right: Dump, options: Options) -> Comparison:
    """Return the comparison of the first sample that has a finding, or else of the first of all."""
    if options.onnx is not None and left.arranged and right.arranged:
        raise InputError(
            "--onnx gives shapes to a dump of bare files, and both have theirs.", "leave it out."
        )
    if left.samples and right.samples and left.sample != right.sample:
        raise InputError(
            f"{left.path} and {right.path} are the first samples, and not the same.",
            "give one Result folder of each dump.",
        )
    first = _diff(left, right, options)
    runs = [{os.path.basename(run.path): run.path for run in dump.samples} for dump in (left, right)]
    gaps = [
        Gap(f"{alone[0]} and on, {len(alone)} in all" if alone[1:] else alone[0], "the other dump lacks it")
        for ours, theirs in (runs, runs[::-1])
        if (alone := [path for name, path in ours.items() if name not in theirs])
    ]
    shared = [name for name in runs[0] if name in runs[1]]
    for name in shared if first.verdict == "pass" else ():
        try:
            found = _diff(open_dump(runs[0][name]), open_dump(runs[1][name]), options)
        except InputError as error:
            gaps.append(Gap(name, error.clause))
            continue
        if found.verdict != "pass":
            first = found
            break
        gaps += found.gaps
    gaps = list(dict.fromkeys([*first.gaps, *gaps]))
    counted = [
        f"{1 + len(shared)} samples are in both dumps; they were compared up to the first that differs."
    ]
    verdict = "mismatch" if options.strict and gaps else first.verdict
    return dataclasses.replace(
        first, verdict=verdict, gaps=gaps, notices=first.notices + counted * bool(shared)
    )


def _diff(left: Dump, right: Dump, options: Options) -> Comparison:
    if options.onnx is not None:
        left, right = (d if d.arranged else graph.described(d, options.onnx) for d in (left, right))
    return diff(left, right, dataclasses.replace(options, strict=False))
