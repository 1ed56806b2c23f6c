"""How a run grows with one group of axes, as the tapes of two sizes show.

The steps of the sample's tape are paired with those of a *twin*, a run at another size. A length that is
larger in the larger run *follows* the input's, and is taken to do so in a straight line. A number that is the
same in both is a *landmark*, such as a window, a threshold or the length of a table. Behaviour may change
where a following length meets a landmark, and the straight line gives the input's size for that.

The invariant: everything is foreseen from those two tapes, and the model is not run again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphcheck.check.probes import constants
from graphcheck.check.probes.allowance import STEP_WORK, arithmetic_of
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.interface.capabilities import Use
from graphcheck.reference.tape import Step, Tape

MOST_GROWN_BYTES = 1 << 30  # of a probe's activations
LONGEST = 1 << 17  # of an axis; a larger number means "to the end", or is no size
BLOCKS = (16, 64, 256, 1024, 4096)  # kernels work in blocks, and exporters in tables, of such lengths

_RESHAPES = ("view", "unsafe_view", "expand")  # their arguments are only the shape of their result
_READS_A_TABLE = ("slice", "embedding", "index", "index_select", "gather")


class LandmarkOffset(NamedTuple):
    """A length near a landmark: so many times it, and so much more."""

    times: int
    plus: int


PAST_AND_AT = (LandmarkOffset(times=1, plus=1), LandmarkOffset(times=1, plus=0))
BEFORE_AND_DOUBLE = (
    LandmarkOffset(times=1, plus=-1),
    LandmarkOffset(times=2, plus=0),
    LandmarkOffset(times=2, plus=1),
)


class _InBothRuns(NamedTuple):
    """One length, or one count of elements."""

    on_sample: int
    on_twin: int


class _Follower(NamedTuple):
    """A length inside the model that follows the input's."""

    length: int  # on the sample
    slope: float  # how much it grows when the input does by 1


class _Meeting(NamedTuple):
    """A landmark, and a length that may reach it."""

    landmark: float
    follower: _Follower


class Growth:
    """The runner's first sample, whose axes have `size`, beside a twin whose axes have `twin_size`."""

    def __init__(self, runner: ProbeRunner, twin: Tape, *, size: int, twin_size: int) -> None:
        self._runner = runner
        self._size = size
        self._twin_size = twin_size
        steps = runner.first.tape.by_turn()
        twin_steps = twin.by_turn()
        self._step_pairs = [(step, twin_steps[turn]) for turn, step in steps.items() if turn in twin_steps]
        self._step_count = len(steps)
        self._steps_per_position = (len(twin_steps) - len(steps)) / (twin_size - size)  # those of a loop

    def work_at(self, size: int) -> float:
        """Return the foreseen cost of a run at a size; it is infinite where the activations would not fit."""
        step_count = self._step_count + self._steps_per_position * max(size - self._size, 0)
        work = STEP_WORK * step_count
        activation_bytes = 0.0
        for step, twin in self._step_pairs:
            arithmetic = arithmetic_of(step)
            twin_arithmetic = arithmetic_of(twin)
            if not arithmetic or not twin_arithmetic:
                continue
            # A step grows with a whole power of the size, as attention does with its square.
            power = round(math.log(twin_arithmetic / arithmetic) / math.log(self._twin_size / self._size))
            factor = (size / self._size) ** power
            work += arithmetic * factor
            activation_bytes += factor * sum(value.size * value.dtype.itemsize for value in step.outputs)
        return work if activation_bytes < MOST_GROWN_BYTES else math.inf

    def sizes_by_landmarks(self, offsets: Sequence[LandmarkOffset]) -> Iterator[int]:
        """Yield the input's sizes that bring a length in the model to each offset from each landmark."""
        for landmark, follower in self._meetings:
            may_be_a_length = 1 < landmark <= LONGEST and landmark % 1 == 0
            if not may_be_a_length:
                continue
            for offset in offsets:
                wanted_length = offset.times * landmark + offset.plus
                yield self._size + math.ceil((wanted_length - follower.length) / follower.slope)

    @functools.cached_property
    def _meetings(self) -> list[_Meeting]:
        """Each landmark with each length that may reach it, the likeliest to matter first."""
        the_input = _Follower(self._size, slope=1.0)
        meetings = []
        module_followers: dict[str, list[_Follower]] = {"": []}  # as of the first step in which one shows
        fixed_lengths = []
        for step, twin in self._step_pairs:
            lengths = _lengths_of(step, twin)
            followers = self._followers_among(lengths)
            if not followers:
                continue
            meetings += _each_with_each(_landmarks_of(step, twin), followers)
            fixed_lengths += [length.on_sample for length in lengths if length.on_sample == length.on_twin]
            if not module_followers.get(step.site.module):
                element_counts = self._followers_among(_operand_sizes_of(step, twin))
                module_followers[step.site.module] = followers + element_counts

        for module in self._runner.first.tape.calls():  # one that only chooses among others has no own step
            module_followers.setdefault(module, [])
        model = self._runner.reference.subject.module
        for module, followers in module_followers.items():
            meetings += _each_with_each(constants.of_module(model, module), [the_input, *followers])

        candidate_sizes = [abs(size) for size in constants.of_candidate(self._runner.candidate, Use.SIZE)]
        meetings += _each_with_each(candidate_sizes, [the_input])
        meetings += _each_with_each(fixed_lengths, [the_input])  # equal lengths let a wrong axis broadcast
        return list(dict.fromkeys(meetings))

    def _followers_among(self, lengths: list[_InBothRuns]) -> list[_Follower]:
        followers = []
        for length in lengths:
            slope = (length.on_twin - length.on_sample) / (self._twin_size - self._size)
            if slope > 0:
                followers.append(_Follower(length.on_sample, slope))
        return list(dict.fromkeys(followers))


def _lengths_of(step: Step, twin: Step) -> list[_InBothRuns]:
    """Return the length of each axis of a step's operands and results."""
    lengths: list[_InBothRuns] = []
    for value, twin_value in zip((*step.inputs, *step.outputs), (*twin.inputs, *twin.outputs), strict=False):
        lengths += map(_InBothRuns, value.shape, twin_value.shape)
    return lengths


def _operand_sizes_of(step: Step, twin: Step) -> list[_InBothRuns]:
    """Return how many elements each operand of a step has."""
    operands = zip(step.inputs, twin.inputs, strict=False)
    return [_InBothRuns(value.size, twin_value.size) for value, twin_value in operands]


def _landmarks_of(step: Step, twin: Step) -> list[float]:
    """Return the arguments of a step that stay as they are, and the lengths of a table that it reads."""
    if step.name in _RESHAPES:
        return []
    arguments = zip(constants.of_call(step), constants.of_call(twin), strict=False)
    landmarks = [abs(number) for number, twin_number in arguments if number == twin_number]
    # Positions are cut from a table, or looked up in one.
    if step.name in _READS_A_TABLE and step.inputs and not step.inputs[0].dynamic:
        landmarks += step.inputs[0].shape
    return landmarks


def _each_with_each(landmarks: Sequence[float], followers: list[_Follower]) -> list[_Meeting]:
    return [_Meeting(landmark, follower) for landmark in landmarks for follower in followers]
