"""Writes the reproducer of a finding: a folder whose script shows it without graphcheck."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from graphcheck import reproducer
from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.explain import torch_code
from graphcheck.explain.explainer import Explainer
from graphcheck.results import Finding

_NOT_IN_ONE_RUN = ("distribution", "interface", "state")  # kinds of finding
_LONGEST_NAME = 60  # of the module, in a folder's name; its end tells most


def write(folder: Path, cause: Cause, seen: Examination, explainer: Explainer) -> Path | None:
    """Write a reproducer and return its script; None where no single run can show the fault."""
    finding = cause.finding
    if finding.kind in _NOT_IN_ONE_RUN or cause.supplied:
        return None
    example = explainer.example(cause, seen)
    if example is None:
        return None
    in_torch = torch_code.function_body(example.value, example.given)
    home = folder / _folder_name(finding)
    return reproducer.write(home, example, _title(finding), in_torch=in_torch)


def _folder_name(finding: Finding) -> str:
    """Return a name that is safe in any file system, and the same for this finding in every run."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", finding.modules[0])[-_LONGEST_NAME:].strip("_") or "model"
    identity = repr((finding.modules, finding.source, finding.op, finding.provider))
    return f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"


def _title(finding: Finding) -> str:
    title = f"{finding.op or 'An op'} in {finding.modules[0] or 'the model'} ({finding.source or 'no line'})"
    if finding.stage:
        title += f"; stage: {finding.stage}"
    if finding.hint:
        title += f"; hint: {finding.hint}"
    return title
