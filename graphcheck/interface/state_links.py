"""Which outputs of a graph feed which inputs of its next call, by the usual names of a KV cache."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from graphcheck.graph.file import Graph

_NAME = re.compile(r"(?:^|\.)(past|present|cache(?=\.))(?:_key_values?)?(?:$|[._](.*))")
_SYNONYMS = {"self": "decoder", "cross": "encoder", "keys": "key", "values": "value"}


def slots(names: Iterable[str], tense: str | None = None) -> dict[str, str]:
    """Return the slot of the cache that each name stands for, so that `present.0.key` meets `past_key_0`."""
    found = {}
    for name in names:
        if (match := _NAME.search(name.lower())) and tense in (None, match[1]):
            words = re.split(r"[._]", match[2] or "")
            found[name] = " ".join(sorted(_SYNONYMS.get(word, word) for word in words))
    return found


@dataclass(frozen=True)
class Carried:
    """The inputs and outputs of one graph that hold what is carried, each with its slot."""

    takes: dict[str, str]
    gives: dict[str, str]

    @classmethod
    def by_convention(cls, graph: Graph) -> Carried:
        return cls(slots((port.name for port in graph.inputs), "past"), slots(graph.outputs, "present"))

    @property
    def loops(self) -> bool:
        """Whether the graph can feed itself."""
        return not set(self.takes.values()).isdisjoint(self.gives.values())


def windows(graph: Graph) -> dict[str, int]:
    """Return the inputs and outputs that are buffers of one attention window, each with its length.

    onnxruntime fills such a buffer from its start, and keeps the latest positions in order.
    """
    found: dict[str, int] = {}
    for node in graph.every_node():
        settings = {each.name: each.i for each in node.attribute}
        if node.op_type == "GroupQueryAttention" and settings.get("sliding_window_cache"):
            found |= dict.fromkeys(
                (*node.input[3:5], *node.output[1:3]), settings.get("local_window_size", 0)
            )
    return found
