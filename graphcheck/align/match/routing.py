"""Judges a span in which a router sends each token to a few experts.

Both sides choose from the same scores, since those are adopted. They can part only at a tie, where the last
chosen score and the next are equal at the candidate's precision. That token's result is then another by any
amount, so it is held to the result of each choice that the tie leaves open.

The invariant: the limit is measured with every token on its route. A replay in which noise turns a choice
would widen the limit for all tokens, and let a wrong expert pass.
"""

from __future__ import annotations

import copy
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from graphcheck.align.match.span import SHAKE, Span
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Given, Replay
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.metrics import as_real

_MOST_CHOICES = 6  # for one token, each of which costs a replay: any two of four tied experts


class Rerouted(NamedTuple):
    """A span's result, with each token that has a tie routed as the candidate seems to have."""

    result: np.ndarray
    share: float  # of the router's choices, which came out otherwise


def is_routed(span: Span) -> bool:
    """Say whether a span runs experts."""
    return any(map(kinds.runs_experts, span.steps))


def inside_experts(steps: list[Step]) -> set[Value]:
    """Return the results that a module of experts keeps to itself, which no fused node shows either."""
    modules = {step.site.module for step in steps if kinds.runs_experts(step) and step.site.module}

    def is_inside(step: Step) -> bool:
        return step.site.module in modules or step.site.module.rpartition(".")[0] in modules

    handed_on: set[Value] = set()
    inner: set[Value] = set()
    for step in reversed(steps):
        for value in step.outputs if is_inside(step) else ():
            leaves = any(
                not is_inside(reader) or (reader.moves and not handed_on.isdisjoint(reader.outputs))
                for reader in value.users
            )
            (handed_on if leaves else inner).add(value)
    return inner


def with_routes_held(span: Span) -> Span:
    """Return the span with its indices and counts given, so that no other arithmetic changes them."""
    integers = []
    for step in span.steps:
        for value in step.outputs:
            if value.dynamic and value.dtype in (torch.int32, torch.int64) and value not in span.given:
                integers.append(value)
    held = copy.copy(span)
    held.given = dict(span.given)
    for value, tensor in zip(integers, Replay(span.given).get_all(integers), strict=True):
        held.given[value] = functools.partial(_same, tensor)
    return held


def nearest_at_ties(span: Span, expected: np.ndarray, actual: np.ndarray) -> Rerouted | None:
    """Return the result that is nearest to `actual` among those that ties allow; None without a tie."""
    routers = [step for step in span.steps if picks_best_scores(step) and step.outputs[1] not in span.given]
    if not routers:
        return None
    router = routers[-1]  # earlier ones choose among groups of experts
    scores, chosen = Replay(span.given).get_all([router.inputs[0], router.outputs[1]])
    if scores is None or chosen is None:
        return None
    count = chosen.shape[-1]
    by_token = scores.reshape(-1, scores.shape[-1])
    choices = _open_choices(as_real(sampling.plain(by_token)), count, max(span.policy.epsilon, SHAKE))
    if not choices or expected.size % len(by_token):
        return None

    nearest = expected.reshape(len(by_token), -1).copy()
    theirs = as_real(actual).reshape(nearest.shape)
    own_experts = chosen.reshape(-1, count)
    strangers: dict[int, int] = {}  # by token: the experts that the reference did not choose
    for turn in range(max(map(len, choices.values()))):
        experts = own_experts.clone()
        for token, options in choices.items():
            experts[token] = torch.tensor(options[turn % len(options)])
        result = _routed_to(experts.reshape(chosen.shape), scores, router, span)
        if result is None or result.size != expected.size:
            continue
        result = result.reshape(nearest.shape)
        for token in choices:
            if np.linalg.norm(result[token] - theirs[token]) < np.linalg.norm(nearest[token] - theirs[token]):
                nearest[token] = result[token]
                strangers[token] = len(set(experts[token].tolist()) - set(own_experts[token].tolist()))
    return Rerouted(nearest.reshape(expected.shape), sum(strangers.values()) / chosen.numel())


def picks_best_scores(step: Step) -> bool:
    """Say whether a step picks the largest few scores of each token, as a router does."""
    if step.name != "topk" or step.call is None:
        return False
    along_last_axis = step.call.argument("dim") in (None, -1, len(step.inputs[0].shape) - 1)
    return along_last_axis and step.call.argument("largest", True)


def _open_choices(scores: np.ndarray, count: int, epsilon: float) -> dict[int, list[list[int]]]:
    """Return the sets of experts that each token with a tie may be sent to, the best scores first."""
    ranked = np.argsort(-scores, axis=1, kind="stable")
    ordered = np.take_along_axis(scores, ranked, axis=1)
    last_chosen = ordered[:, count - 1 : count]
    is_tied = np.abs(ordered - last_chosen) <= epsilon * np.abs(last_chosen)

    choices = {}
    for token in np.flatnonzero(is_tied[:, count:].any(axis=1)).tolist():
        tied = ranked[token, is_tied[token]].tolist()
        certain = [expert for expert in ranked[token, :count].tolist() if expert not in tied]
        subsets = itertools.islice(itertools.combinations(tied, count - len(certain)), _MOST_CHOICES)
        choices[token] = [[*certain, *subset] for subset in subsets]
    return choices


def _routed_to(experts: torch.Tensor, scores: torch.Tensor, router: Step, span: Span) -> np.ndarray | None:
    """Return a span's result where its router has chosen these experts."""
    best_scores, indices = router.outputs
    given: Given = {
        **span.given,
        best_scores: functools.partial(scores.gather, -1, experts),
        indices: functools.partial(_same, experts),
    }
    tensor = Replay(given).get(span.value)
    return None if tensor is None else sampling.plain(tensor)


def _same(tensor: Any) -> Any:
    return tensor
