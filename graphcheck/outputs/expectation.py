"""What the reference's run on one sample says of each output: its values, its parts and its noise.

The tape is run again in other arithmetics only when a strategy asks, and each such replay once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from graphcheck.align.match import limits
from graphcheck.outputs import offsets, parts
from graphcheck.outputs.parts import Part, PartOrigin
from graphcheck.outputs.rounding import Lineage, Rounding
from graphcheck.precision import Tolerance
from graphcheck.reference import kinds, noise, sampling
from graphcheck.reference.model import Case
from graphcheck.reference.replay import Given, Replay, ReplayMode
from graphcheck.reference.tape import Step, Value, span
from graphcheck.tensors.metrics import difference
from graphcheck.verdict.excuses import OVER_NOISE, TIGHT

FEW = 16  # elements: their norm is itself a matter of chance, and so is that of their noise
_OVER_SHAKEN = 4  # a step is shaken by its usual error, and its worst is a few times that
_SEEDS_FOR_FEW = range(2, 10, 2)  # that all of these shakes happen to cancel is then unlikely enough
_SEEDS_FOR_TERMS = range(0, 32, 2)  # each replays only the last product; their mean is good to a fifth
_TERM_SHAKE = 2.0**-7  # small enough for what follows the product to be linear, and one step of bf16
_GATED = ("silu", "mish")  # each multiplies its operand by a sigmoid or the like


def _gate_factor(source: Step | None, rms: float) -> float:
    """Return how many times a step magnifies the error of the sigmoid in it, in results of this size.

    A small SiLU is about x exp(x) for an x far below 0, and x multiplies that error too. So it is no more
    than the logarithm of the result says, nor than the operand reaches.
    """
    operand = source.inputs[0].glimpse if source and source.name in _GATED else None
    if operand is None:
        return 1.0
    return max(1.0, min(-math.log(rms), -float(operand.min(initial=0))))


class Noise(NamedTuple):
    """How far one other arithmetic moved a part, and the limit that follows."""

    moved: float
    limit: float


class Expectation:
    """Outputs are known by their position among the reference's."""

    def __init__(self, case: Case, tolerance: Tolerance, given: Given | None = None) -> None:
        """The reference goes on from the `given` values: the candidate's, at near ties or accepted layers."""
        self.case = case
        self.tolerance = tolerance
        self.given = given or {}
        self._replays: dict[object, list[np.ndarray | None]] = {}
        self._parts: dict[tuple[int, bool], list[Part]] = {}
        self._roundings: dict[int, Rounding] = {}
        self._offsets: dict[int, np.ndarray | None] = {}

    def value(self, position: int) -> Value:
        return self.case.tape.outputs[position]

    def can_replay(self, position: int) -> bool:
        """Say whether the tape runs from the given values as far as an output."""
        return not self.given or self._plain[position] is not None

    def array(self, position: int) -> np.ndarray:
        """Return the reference's output."""
        if not self.given:
            return sampling.plain_array(self.case.tape.results[position])
        array = self._plain[position]
        assert array is not None, "ask can_replay first"
        return array

    def shape(self, position: int) -> tuple[int, ...]:
        return self.array(position).shape

    def counted(self, position: int) -> np.ndarray:
        """Return False at the positions that the model treats as padding, which nobody reads."""
        return self.case.counted(position, self.shape(position), self.case.inputs)

    def parts(self, position: int, *, padded: bool = False) -> list[Part]:
        """Return the parts that are judged apart. With `padded`, they include the padding."""
        if (position, padded) not in self._parts:
            expected = self.array(position)
            counted = np.ones(expected.shape, bool) if padded else self.counted(position)
            tight = not self.tolerance.policy.lossy
            found = parts.parts_of(self._origins(position), expected, counted, tight=tight)
            self._parts[position, padded] = found
        return self._parts[position, padded]

    def _origins(self, position: int) -> list[PartOrigin]:
        return list(parts.origins_of(self.value(position), self.shape(position), self.given))

    def steps_before(self, position: int) -> list[Step]:
        """Return the steps that compute something on the way to an output."""
        return self._lineage.steps_before(position)

    @functools.cached_property
    def _lineage(self) -> Lineage:
        return Lineage(self.case.tape.outputs)

    def rounding(self, position: int) -> Rounding:
        if position not in self._roundings:
            self._roundings[position] = Rounding.of(self.steps_before(position), self.tolerance)
        return self._roundings[position]

    def floor(self, position: int, part: Part | None = None, rms: float = 0.0) -> float:
        """Return the limit that needs no second run: the noisiest step's, and a little for the depth."""
        rounding = self.rounding(position)
        own = rounding.own_floor(part.source if part else None, rms, self.tolerance)
        if part and rms:
            own = max(own, self.accuracy(part) * _gate_factor(part.source, rms) / rms)
        return own + rounding.depth

    def accuracy(self, part: Part) -> float:
        """Return the absolute error of the sigmoid or the like that makes a part; 0 if none does."""
        if part.source and kinds.approximated(part.source):
            return limits.approximation(self.tolerance.policy, self.tolerance)
        return 0.0

    def is_smooth(self, position: int) -> bool:
        """Say whether a replay's noise is free of jumps, or low precision dwarfs them anyway."""
        return self.tolerance.policy.lossy or not any(map(kinds.is_discrete, self.steps_before(position)))

    def offset(self, position: int) -> np.ndarray | None:
        """Return the constant that the model adds to an output last; None where that is not known."""
        if position not in self._offsets:
            self._offsets[position] = offsets.offset_of(self.value(position))
        offset = self._offsets[position]
        return offset if offset is not None and offset.shape == self.shape(position) else None

    def terms(self, position: int, part: Part) -> float:
        """Return how large the terms of a part's last product are, relative to the part; 0 without one."""
        products = [step for step in self.steps_before(position) if kinds.is_product(step)]
        operands = [value for step in products[-1:] for value in step.inputs if value.dynamic]
        if not operands:
            return 0.0
        given = dict(self.given)
        for value, tensor in zip(operands, Replay(self.given).get_all(operands), strict=True):
            given[value] = lambda tensor=tensor: tensor  # type: ignore[misc]

        # Shaking each term by a share of itself moves the sum by that share of a typical sum of them.
        moves = []
        for seed in _SEEDS_FOR_TERMS:
            shaken = noise.Shaken(lambda step: 0.0 if step else _TERM_SHAKE, seed, rounded=True)
            tensor = Replay(given, shaken).get(self.value(position))
            moves.append(0.0 if tensor is None else self._moved(position, part, sampling.plain(tensor)))
        return math.sqrt(np.square(moves).mean()) / _TERM_SHAKE

    def noises(self, position: int, part: Part, size: int, *, flipping: bool = False) -> Iterator[Noise]:
        """Yield how far other arithmetics move a part of so many elements; each costs a replay.

        Unless `flipping`, a replay keeps the reference's choices, as a flip would pass for bad conditioning.
        """
        policy = self.tolerance.policy
        like_a_runtime = noise.Lossy(policy) if policy.lossy else noise.Shaken(noise.typical_rounding)
        arithmetics: dict[object, ReplayMode] = {"like a runtime": like_a_runtime, "float64": noise.Wide()}
        if size < FEW:
            arithmetics |= {seed: noise.Shaken(noise.typical_rounding, seed) for seed in _SEEDS_FOR_FEW}

        choices = {} if flipping or policy.lossy else self._choices
        for name, arithmetic in arithmetics.items():
            moved = self._moved(
                position, part, self._replayed((name, bool(choices)), arithmetic, choices)[position]
            )
            # Where the tape misses something, such as a write through numpy, a plain replay moves it too.
            if moved > TIGHT and self._moved(position, part, self._plain[position]) > TIGHT:
                moved = 0.0
            yield Noise(moved, moved * (OVER_NOISE if name == "float64" else _OVER_SHAKEN))

    @functools.cached_property
    def _choices(self) -> dict[Value, Any]:
        """The results of the steps that choose or round, as the reference has them."""
        steps = filter(kinds.takes_whole_steps, span(self.case.tape.outputs, self.given)[0])
        values = [value for step in steps for value in step.outputs[-1:] if value not in self.given]
        return dict(zip(values, Replay(self.given).get_all(values), strict=True))

    @property
    def _plain(self) -> list[np.ndarray | None]:
        return self._replayed("plain", ReplayMode(), {})

    def _replayed(
        self, key: object, arithmetic: ReplayMode, held: dict[Value, Any]
    ) -> list[np.ndarray | None]:
        if key not in self._replays:
            replay = Replay(self.given, arithmetic)
            replay.held.update(held)
            tensors = replay.get_all(self.case.tape.outputs)
            self._replays[key] = [None if tensor is None else sampling.plain(tensor) for tensor in tensors]
        return self._replays[key]

    def _moved(self, position: int, part: Part, again: np.ndarray | None) -> float:
        expected = self.array(position)
        if again is None or again.shape != expected.shape:
            return 0.0
        found = difference(expected.ravel()[part.where], again.ravel()[part.where])
        return max(found.l2, found.peak)
