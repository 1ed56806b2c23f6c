"""What a probe is: a named change of the first sample."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch

from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value

# Gets an input's path and a copy of its tensor, which it may overwrite, and returns the new tensor.
Change = Callable[[str, torch.Tensor], torch.Tensor]
# Other tensors for some of a tape's inputs.
TapeInputs = dict[Value, torch.Tensor]


class Axis(NamedTuple):
    """One axis of one of the model's inputs."""

    path: str
    number: int


@dataclass(frozen=True)
class Probe:
    """A change of the first sample, input by input."""

    name: str
    change: Change
    _: KW_ONLY
    degenerate: bool = False  # healthy runtimes differ on such inputs, so a finding is only a warning
    in_range: bool = True  # low precision may rightly clip or overflow on values that are not
    resizes: bool = False  # so it also changes the inputs whose values are fixed
    changes_numbers: bool = False  # Python's own, which it gets as tensors without an axis


def replacing(tensors: Mapping[str, torch.Tensor]) -> Change:
    """Return the change that puts these tensors in place of the inputs with their paths."""
    return lambda path, tensor: tensors.get(path, tensor)


def replacing_on_tape(inputs: TapeInputs) -> Change:
    """Return the change that puts these tensors in place of a tape's inputs."""
    return replacing({value.name: tensor for value, tensor in inputs.items()})


def replay_on(inputs: TapeInputs) -> Replay:
    """Return a replay of the tape from these inputs. It reads copies, as a step may write to its operand."""
    return Replay({value: tensor.clone for value, tensor in inputs.items()})
