"""Which outputs of a candidate feed which inputs of its next call.

Each part of the state has a slot: a name that its input and its output share.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

ENCODED = "encoder_hidden_states"  # the slot of an encoder's result, which each step of its decoder reads

_CACHE_NAME = re.compile(r"(?:^|\.)(past|present|cache(?=\.))(?:_key_values?)?(?:$|[._](.*))")
_SYNONYMS = {"self": "decoder", "cross": "encoder", "keys": "key", "values": "value", "ssm": "recurrent"}
# States of a fixed size, which hybrids keep beside their keys and values.
_CONV, _RECURRENT = "conv", "recurrent"
# transformers numbers the states of one layer, as in `conv_states.0`. A file leaves the first one's out.
_STATE_AND_NUMBER = re.compile(r"(?:(?<=conv)|(?<=ssm)|(?<=recurrent))_states?(?:\.0$)?")


@dataclass(frozen=True)
class StateLinks:
    """The inputs and the outputs that hold state, each with its slot."""

    takes: Mapping[str, str] = field(default_factory=dict)
    gives: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def by_convention(cls, inputs: Iterable[str], outputs: Iterable[str]) -> StateLinks:
        """Return the links that the usual names of a KV cache show."""
        return cls(slots(inputs, tense="past"), slots(outputs, tense="present"))

    @property
    def loops(self) -> bool:
        """Whether the candidate can feed itself."""
        return not set(self.takes.values()).isdisjoint(self.gives.values())


def slots(names: Iterable[str], tense: str | None = None) -> dict[str, str]:
    """Return the slot of each name that is a cache's, so that `present.0.key` meets `past_key_0`.

    Likewise `cache.2.conv_states.0` meets `past.2.conv` and `past_conv.2`.
    """
    slot_of = {}
    for name in names:
        match = _CACHE_NAME.search(name.lower())
        if match and tense in (None, match[1]):
            words = re.split(r"[._]", _without_state_number(match[2] or ""))
            slot_of[name] = " ".join(sorted(_SYNONYMS.get(word, word) for word in words))
    return slot_of


def _without_state_number(name: str) -> str:
    """Return a state's name without "states", and without the 0 that follows it beside a layer's number."""
    shorter = _STATE_AND_NUMBER.sub("", name)
    lost_its_layer = name.endswith(".0") and not re.search(r"\d", shorter)
    return f"{shorter}.0" if lost_its_layer else shorter


def has_fixed_size(slot: str) -> bool:
    """Say whether a slot holds a convolution's last inputs or a recurrent state, which do not grow."""
    return not {_CONV, _RECURRENT}.isdisjoint(slot.split())


def holds_last_inputs(slot: str) -> bool:
    """Say whether a slot is a convolution's. Its last axis has the latest inputs, the newest last."""
    return _CONV in slot.split()


def by_slot(names: Iterable[str]) -> dict[str, str]:
    """Return the name that each slot of a cache has among `names`."""
    return {slot: name for name, slot in slots(names).items()}
