"""What a report tells the user about how its check was made."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import torch

from graphcheck.check.call import acceptance
from graphcheck.check.call.examination import Examination
from graphcheck.loading.subject import Subject
from graphcheck.options import Options, is_skipped
from graphcheck.reference import reach
from graphcheck.results import Coverage
from graphcheck.tensors.trace import Op

_LOW_COVERAGE = 0.3  # where a product, its norm and its activation are one node, a third have a partner


def about_the_method(subject: Subject, seen: Examination, coverage: Coverage) -> Iterator[str]:
    """Yield what was compared in an unusual way, or hardly at all."""
    if seen.case.gaps:
        yield "Low coverage: only outputs were compared."
    modules = () if subject.module is None else subject.module.modules()
    if any(isinstance(module, torch.nn.MultiheadAttention) for module in modules):
        yield "torch's attention fast path was off; with it, padded positions differ from any export."
    if any(value.random for value in seen.case.tape.outputs):
        yield "The model draws random numbers: they were compared by distribution, later layers exactly."

    tensors = seen.written.shadow.catalog.items if seen.written else []
    branches = list(dict.fromkeys(tensor.node for tensor in tensors if Op.BRANCHES in tensor.kind))
    if branches:
        yield (
            f"{len(branches)} If or Loop nodes, such as {branches[0]}, were not unrolled, "
            "and are one layer each."
        )
    if coverage.aligned + coverage.incomparable < _LOW_COVERAGE * coverage.total:
        yield (
            f"Low coverage: only {coverage.aligned} of {coverage.total} operations could be checked alone. "
            "A fault among the others is placed less exactly, or missed if no output shows it."
        )


def about_the_reach(subject: Subject, longest_with_steps: int) -> Iterator[str]:
    """Yield each window or scaling of the model's that acts only on longer texts than were checked."""
    longest = longest_with_steps
    if not longest and subject.more is None:  # the lengths of a stream are not kept
        texts = [sample.kwargs.get("input_ids") for sample in subject.samples]
        longest = max((ids.shape[-1] for ids in texts if isinstance(ids, torch.Tensor)), default=0)
    if not longest:
        return
    for threshold in reach.unreached(getattr(subject.module, "config", None), longest):
        yield (
            f"The model's {threshold.what} acts past {threshold.length} tokens, and the longest text had "
            f"{longest}. To check it, add --prompt-length {threshold.enough}."
        )


def about_unused_patterns(
    calls: Sequence[Examination], left_out: Collection[str], options: Options
) -> Iterator[str]:
    """Yield each of the user's patterns that names nothing in any file's call, as a misspelled one does."""
    tapes = [seen.case.tape for seen in calls]
    outputs = [value.name for tape in tapes for value in tape.outputs]
    outputs += [name for tape in tapes for name in tape.unread]
    inputs = [*left_out, *(path for seen in calls for path in seen.case.inputs)]
    steps = [step for tape in tapes for step in tape.steps]
    for pattern in options.skip_output:
        if not any(is_skipped(name, [pattern]) for name in outputs):
            yield f"--skip-output {pattern} names none of the model's outputs."
    for pattern in options.skip_input:
        if not any(is_skipped(path, [pattern]) for path in inputs):
            yield f"--skip-input {pattern} names none of the model's inputs."
    for pattern in options.accept:
        if not any(acceptance.pattern_names(pattern, step.site.module, step.op) for step in steps):
            yield f"--accept {pattern} names none of the model's modules or ops."
