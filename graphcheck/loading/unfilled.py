"""What becomes of a pretrained model whose checkpoint lacks weights, and which got made-up ones instead.

No file can agree with made-up weights, so no output that depends on them is ever held against one.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NoReturn

import torch

from graphcheck.errors import InputError
from graphcheck.loading import failures, guard, hub_files, trees
from graphcheck.loading.pretrained import same_values
from graphcheck.loading.subject import Subject, Unfilled
from graphcheck.options import Options, is_skipped
from graphcheck.results import Gap

_NAMES_SHOWN = 4
_GIVE_WEIGHTS = (
    "give all of the trained weights with --weights FILE, "
    "or write a model file that builds the class which this checkpoint is for."
)


def settle(subject: Subject, unfilled: Unfilled, options: Options) -> None:
    """Refuse the model, or take away the side outputs that depend on made-up weights, and say so."""
    if unfilled.computed:
        subject.notices.append(
            f"The checkpoint lacks {_listed(unfilled.computed)}; the model's class gave its own values."
        )
    if not unfilled.weights:
        return
    lacking = _listed(f"{key} ({why})" if why else key for key, why in unfilled.weights.items())
    lacks = f"The checkpoint of {subject.name} lacks {lacking}"
    file_given = options.onnx is not None or options.dump is not None
    if unfilled.on_purpose and not file_given:
        subject.notices.append(f"{lacks}, so random values were exported and checked in their place.")
        return

    outputs, tainted = _trial(subject, unfilled.weights, options)
    if not tainted:
        subject.notices.append(f"{lacks}; no output depends on that.")
        return
    skipped = {name for name in tainted if is_skipped(name, options.skip_output)}
    is_main = outputs[0] in tainted and outputs[0] not in skipped
    if is_main or options.module or tainted == outputs:
        raise InputError(f"{lacks}, so {_listed(tainted)} would come from made-up weights.", _GIVE_WEIGHTS)
    unchecked = [name for name in tainted if name not in skipped]
    if unchecked and _file_may_hold(unchecked, len(outputs) - len(skipped), options):
        raise InputError(
            f"{lacks}, so the file's {_listed(unchecked)} cannot be checked.",
            f"give all of the trained weights with --weights FILE, or add --skip-output {unchecked[0]}.",
        )
    subject.module.register_forward_hook(functools.partial(_without, tainted))
    subject.notices.append(f"{lacks}, so the model was checked without {_listed(tainted)}.")
    if file_given:
        subject.gaps = [*subject.gaps, *(Gap(name, "the checkpoint lacks its weights") for name in unchecked)]


def _trial(subject: Subject, weights: Collection[str], options: Options) -> tuple[list[str], list[str]]:
    """Return the names of all outputs, and of those that change when these weights are spoiled.

    A module with such weights that the first sample does not reach, such as an expert, refuses any later one.
    """
    model = subject.module
    owners = {key.rpartition(".")[0] for key in weights}
    reached: set[str] = set()
    with contextlib.ExitStack() as stack:
        for owner in owners:
            note = functools.partial(_note_call, reached, owner)
            stack.enter_context(model.get_submodule(owner).register_forward_pre_hook(note))
        try:
            plain = _outputs(subject, options)
        except Exception as error:
            raise failures.forward_failed(subject, subject.samples[0], error) from error

    with _spoiled(model, weights, options.module):
        try:
            spoiled = _outputs(subject, options)
        except Exception:  # the spoiled values reached a check or an index, so any output may depend on them
            spoiled = {}
    for owner in owners - reached:
        model.get_submodule(owner).register_forward_pre_hook(functools.partial(_refuse_call, owner))
    tainted = [name for name in plain if name not in spoiled or not same_values(plain[name], spoiled[name])]
    return list(plain), tainted


def _outputs(subject: Subject, options: Options) -> dict[str, torch.Tensor]:
    """Run the first sample, and return the outputs that will be compared: the model's, or `--module`'s."""
    found: dict[str, torch.Tensor] = {}

    def keep(module: Any, inputs: Any, result: Any) -> None:
        for name, leaf in trees.leaves(result):
            if isinstance(leaf, torch.Tensor):
                found.setdefault(name or "the output", leaf.clone())

    sample = trees.copy_sample(subject.samples[0])
    with guard.preserved(subject.module, options.seed), contextlib.ExitStack() as stack:
        for name, module in subject.module.named_modules():
            is_compared = f".{name}".endswith(f".{options.module}") if options.module else not name
            if is_compared:
                stack.enter_context(module.register_forward_hook(keep))
        subject.module(*sample.args, **sample.kwargs)
    return found


@contextlib.contextmanager
def _spoiled(model: torch.nn.Module, weights: Collection[str], part: str | None) -> Iterator[None]:
    """Fill these weights with NaN for the block. Those outside a `part` only make its inputs, and stay."""
    state = model.state_dict()
    kept = {key: state[key].clone() for key in weights if not part or f".{part}." in f".{key}"}
    try:
        for key in kept:
            state[key].fill_(math.nan if state[key].is_floating_point() else 1)
        yield
    finally:
        for key, values in kept.items():
            state[key].copy_(values)


def _note_call(reached: set[str], owner: str, module: Any, inputs: Any) -> None:
    reached.add(owner)


def _refuse_call(owner: str, module: Any, inputs: Any) -> NoReturn:
    raise InputError(f"This input reaches {owner}, whose weights the checkpoint lacks.", _GIVE_WEIGHTS)


def _without(names: Collection[str], module: Any, inputs: Any, result: Any) -> Any:
    """A forward hook that leaves these outputs out."""
    kept = trees.map_named(lambda name, leaf: None if name in names else leaf, result)
    if isinstance(kept, dict):  # a ModelOutput holds no None, and leaves one out only when it is made
        return type(kept)(**{key: value for key, value in kept.items() if value is not None})
    return kept


def _file_may_hold(names: list[str], output_count: int, options: Options) -> bool:
    """Say whether `--onnx` has an output of one of these names, or as many outputs as the model."""
    if options.onnx is None:
        return False
    from graphcheck.loading import onnx_inputs

    path = hub_files.local(options.onnx)
    for file in sorted(path.rglob("*.onnx")) if path.is_dir() else [path]:
        held = {value.name for value in onnx_inputs.read_model(file).graph.output}
        if not held.isdisjoint(names) or len(held) >= output_count:
            return True
    return False


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    shown = ", ".join(every[:_NAMES_SHOWN])
    return f"{shown} and {len(every) - _NAMES_SHOWN} more" if len(every) > _NAMES_SHOWN else shown
