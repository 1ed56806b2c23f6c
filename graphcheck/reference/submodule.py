"""`--module`: one submodule as the reference, with the inputs that a run of the whole model gives it."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterator
from typing import Any

from graphcheck.errors import InputError, first_line
from graphcheck.loading import failures, trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.reference import record
from graphcheck.results import Gap

_OFFERED = 6


def part_of(subject: Subject, name: str, seed: int) -> Subject:
    """Return the submodule as a subject of its own. Its modules keep their names in the whole."""
    if subject.module is None:
        raise InputError(f"--module needs a torch model, and {subject.name} is ONNX.", "leave it out.")
    modules = dict(subject.module.named_modules(remove_duplicate=False))
    ending = [other for other in modules if other.endswith(f".{name}")]
    if name not in modules and len(ending) != 1:
        close = (
            ending
            or difflib.get_close_matches(name, modules)
            or [n for n in modules if n and n.count(".") < 2]
        )
        raise InputError(f"{subject.name} has no module {name}.", f"try {', '.join(close[:_OFFERED])}.")
    name = name if name in modules else ending[0]

    def calls(sample: Sample) -> list[Sample]:
        found: list[Sample] = []

        def note(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            given = {key: value for key, value in kwargs.items() if value is not None}
            found.append(dataclasses.replace(trees.copy_sample(Sample(args, given)), name=sample.name))

        with modules[name].register_forward_pre_hook(note, with_kwargs=True):
            record.call(subject, sample, seed)
        return found

    def more() -> Iterator[Sample | Gap]:
        for item in subject.more() if subject.more else ():
            try:
                yield (
                    item
                    if isinstance(item, Gap)
                    else next(iter(calls(item)), Gap(item.name or "a sample", f"it does not reach {name}"))
                )
            except Exception as error:
                yield Gap(getattr(item, "name", "") or "a sample", f"the model raised {first_line(error)}")

    found = []
    for sample in subject.samples:
        try:
            found.append(calls(sample))
        except Exception as error:
            raise failures.forward_failed(subject, sample, error) from error
    if not all(found):
        raise InputError(f"{subject.name} does not call {name} on every sample.", "name a module that runs.")
    again = [Gap(f"the later calls of {name}", "only its first call on each sample gives the inputs")]
    return dataclasses.replace(
        subject,
        module=modules[name],
        program=None,
        prefix=name,
        samples=[each[0] for each in found],
        more=more if subject.more else None,
        unlike=[],
        export_options={},
        gaps=[*subject.gaps, *again * any(each[1:] for each in found)],
    )
