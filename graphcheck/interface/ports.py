"""What a candidate declares about its inputs, its outputs and its state."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from graphcheck.interface.state_links import StateLinks
from graphcheck.tensors.port import Port


class Origin(enum.Enum):
    """Where a candidate comes from, which says how much about it can be taken for granted."""

    CONVERTED = "converted"  # made here from the model, so it has the model's weights and all its outputs
    FOREIGN = "foreign"  # made elsewhere, perhaps from other weights, or with other inputs and outputs
    REFERENCE = "reference"  # the very file that stands in for the model


@dataclass(frozen=True)
class Interface:
    """Binding, probes and steps read this, and nothing else of a candidate."""

    name: str  # for messages, such as the path of its file
    origin: Origin
    inputs: Sequence[Port]  # with their dynamic axes
    outputs: Sequence[str]  # in order; one may be listed twice
    named_outputs: Sequence[str]  # those whose names somebody chose, and no converter made up
    state: StateLinks = field(default_factory=StateLinks)
    # The model's input for each port, where whoever made the candidate has said so.
    input_paths: Mapping[str, str] | None = None
    # Inputs and outputs that are buffers of one attention window, each with its length.
    windows: Mapping[str, int] = field(default_factory=dict)
    # It takes the model's own arguments, whatever they are. Its `inputs` are those of the first sample.
    takes_any_call: bool = False
    part: str | None = None  # what reports call it among the parts of one model, such as its file's name
    noun: str = "graph"  # what messages call it
    # The model's axes, by path and number, that nobody called dynamic, where its ports cannot tell.
    unpromised_axes: Collection[tuple[str, int]] = ()
    why_fixed: str | None = None  # it was made here with fixed sizes, although the model has dynamic axes
    channels_last: bool = False  # by its format's custom, inputs and outputs may have their channels last
    lacks_unit_axes: bool = False  # its format does not keep an output's axes of size 1
    gives_last_logits: bool = False  # it declares logits for one position, however many tokens it takes

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.inputs]

    def listing(self) -> str:
        """Return two indented lines for an error message: what it takes, and what it gives."""
        return f"\n  It takes: {', '.join(map(str, self.inputs))}\n  It gives: {', '.join(self.outputs)}"
