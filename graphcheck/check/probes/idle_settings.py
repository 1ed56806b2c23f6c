"""Finds the candidate's bounds and epsilons that are not the model's, and that do nothing on the sample.

ReLU6 is ReLU while no value passes 6, and an epsilon vanishes beside a large variance. So the layers agree,
and the alignment tells which of the model's values each such node works on. `waking.py` takes it from there.

The invariant: a node that neither reads nor makes one of the model's values lies inside an op, and is left
alone. That is where exporters put their own guards.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from graphcheck.align.match.shadow import Shadow
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.capabilities import NodeSetting, SettingKind, ShowsSettings
from graphcheck.reference import kinds
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.trace import Op

_TYPES_RANGE = 1e4  # converters to fp16 clamp at 65,504, or at this to leave room for a sum
_GUARD = 1e-3  # a bound so near a whole number only keeps a logarithm, a root or a quotient finite
_ROUNDING = 2**-7  # of a bound in bf16
_CLEARLY_PAST = 0.1  # of a bound, or of 1 if that is more; far over the rounding of any float
_SHOWING_SHARE = 1e-3  # of a variance; epsilons that are so far apart move a norm far beyond its rounding
_CLAMPS = frozenset(
    {"relu", "hardtanh", "clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum", "max", "min"}
)
_CASTS = ("to_copy", "cast")
_RANGES = {
    **dict.fromkeys(("sigmoid", "hardsigmoid", "softmax", "safe_softmax"), (0, 1)),
    **dict.fromkeys(("tanh", "sin", "cos", "erf"), (-1, 1)),
    **dict.fromkeys(("abs", "exp", "sqrt", "softplus", "linalg_vector_norm"), (0, math.inf)),
}


@dataclass(frozen=True, eq=False)
class IdleSetting:
    """A setting of one of the candidate's nodes, and the model's value that the node works on."""

    setting: NodeSetting
    operand: Value
    models_epsilon: float = 0.0

    def acts_on(self, operand: torch.Tensor) -> bool:
        """Say whether the node would clearly give another result than the model, on such an operand."""
        if not operand.numel():
            return False
        number = self.setting.number
        if self.setting.kind is SettingKind.EPSILON:
            mean_square = float(operand.double().square().mean())  # which no group's variance is far above
            return abs(number - self.models_epsilon) > _SHOWING_SHARE * (mean_square + number)
        return _excess(self.setting, operand) > _CLEARLY_PAST * max(abs(number), 1)


def find(candidate: Runnable, shadow: Shadow) -> list[IdleSetting]:
    """Return the idle settings of a candidate whose tensors agree with the model's in this alignment."""
    if not isinstance(candidate, ShowsSettings):
        return []
    # A grid brings clamps of its own, and lets a quantizer move or drop the model's.
    if any(Op.QUANTIZED in item.kind for item in shadow.catalog.items):
        return []
    found = []
    for setting in candidate.settings():
        is_an_epsilon = setting.kind is SettingKind.EPSILON
        idle = _other_epsilon(setting, shadow) if is_an_epsilon else _added_bound(setting, shadow)
        if idle is None:
            continue
        on_sample = Replay(shadow.given).get(idle.operand)
        if on_sample is not None and not idle.acts_on(on_sample):  # or else the sample has tested it
            found.append(idle)
    return found


def _partners(name: str, shadow: Shadow) -> list[Value]:
    """Return the model's floats that depend on an input, and are paired with the candidate's tensor."""
    catalog = shadow.catalog
    if name not in catalog.position:
        return []
    values = catalog.claims.get(catalog.family[catalog.position[name]], [])
    return [value for value in values if value.dynamic and value.dtype.is_floating_point and value.size]


# Epsilons.


def _other_epsilon(setting: NodeSetting, shadow: Shadow) -> IdleSetting | None:
    """Return a norm's epsilon if the model's norm at that place has another."""
    if shadow.tolerance.policy.lossy:  # a converter may raise it to what 16 bits hold
        return None
    steps = [step for value in _partners(setting.result, shadow) for step in shadow.span(value)]
    steps += [step for value in _partners(setting.operand, shadow) for step in value.users]
    epsilons = {step: step.call.argument("eps") for step in steps if step.call and "norm" in step.name}
    epsilons = {step: epsilon for step, epsilon in epsilons.items() if isinstance(epsilon, float)}
    if not epsilons or any(math.isclose(setting.number, own, rel_tol=_ROUNDING) for own in epsilons.values()):
        return None
    norm, epsilon = next(iter(epsilons.items()))
    return IdleSetting(setting, norm.inputs[0], epsilon)


# Bounds.


def _added_bound(setting: NodeSetting, shadow: Shadow) -> IdleSetting | None:
    """Return a bound if the model does not keep its values within it at that place."""
    if _is_a_guard(setting.number):
        return None
    before, after = _partners(setting.operand, shadow), _partners(setting.result, shadow)
    if not after and (not before or _splits_by_sign(setting, shadow)):
        return None
    for value in (*before, *after):
        if _comes_within(setting, value) or _is_clamped_next(setting, value):
            return None
    return IdleSetting(setting, (before or after)[0])


def _is_a_guard(bound: float) -> bool:
    return not abs(bound) < _TYPES_RANGE or 0 < abs(bound - round(bound)) <= _GUARD


def _splits_by_sign(setting: NodeSetting, shadow: Shadow) -> bool:
    """Say whether a node takes one sign of an operand that others read too, as a spelled-out ELU does."""
    catalog = shadow.catalog
    return setting.number == 0 and len(catalog.children[catalog.position[setting.operand]]) > 1


def _comes_within(setting: NodeSetting, value: Value) -> bool:
    """Say whether the steps that make a value keep it within a bound."""
    step = value.step
    while step is not None:
        if step.name in _RANGES:
            return _excess(setting, torch.tensor(_RANGES[step.name])) <= 0
        if _holds_to(setting, step):
            return True
        operands = _varying_operands(step)
        keeps_a_range = _only_hands_on(step) or "max_pool" in step.name
        step = operands[0].step if keeps_a_range and len(operands) == 1 else None
    return False


def _is_clamped_next(setting: NodeSetting, value: Value) -> bool:
    """Say whether the model clamps a value to a bound before it computes with it."""
    pending = list(value.users)
    while pending:
        step = pending.pop()
        if _holds_to(setting, step) or kinds.quantizes(step):
            return True
        if _only_hands_on(step):
            pending += [user for result in step.outputs for user in result.users]
    return False


def _only_hands_on(step: Step) -> bool:
    return step.moves or step.name in _CLAMPS or step.name in _CASTS


def _varying_operands(step: Step) -> list[Value]:
    return [value for value in step.inputs if value.dynamic]


def _holds_to(setting: NodeSetting, step: Step) -> bool:
    """Say whether a step is a clamp that lets nothing past a bound. It is tried, however it was spelled."""
    operands = _varying_operands(step)
    if step.name not in _CLAMPS or len(operands) != 1 or not operands[0].dtype.is_floating_point:
        return False
    (operand,) = operands
    far = math.inf if setting.kind is SettingKind.UPPER_BOUND else -math.inf
    given = {operand: lambda: torch.full(operand.shape, far, dtype=operand.dtype, device=operand.device)}
    result = Replay(given).get(step.outputs[0])
    if result is None or not result.numel():
        return False
    return _excess(setting, result) <= _ROUNDING * abs(setting.number)


def _excess(setting: NodeSetting, tensor: torch.Tensor) -> float:
    """Return how far a tensor goes past a bound."""
    if setting.kind is SettingKind.UPPER_BOUND:
        return float(tensor.max()) - setting.number
    return setting.number - float(tensor.min())
