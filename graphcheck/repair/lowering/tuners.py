"""What the search asks of each way to make a better low-precision file."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from graphcheck.graph.file import Graph
from graphcheck.repair.lowering.trials import Models, ScoredFiles
from graphcheck.results import Change, Finding
from graphcheck.tensors.trace import Op

# Two roundings of one graph differ by about this factor, so a smaller gain may be chance.
NOTICEABLE = 0.95


class Tuner(Protocol):
    """It has a choice of how to round, which `tune` settles and each `retreat` makes more precise."""

    @property
    def state(self) -> str:
        """That choice in a few words, as "3 of 40 nodes in float"."""

    @property
    def is_all_float(self) -> bool:
        """Whether that choice leaves nothing low."""

    @property
    def is_short_of_bytes(self) -> bool:
        """Whether `--max-size` rules out a more precise one."""

    def tune(self) -> None:
        """Find the cheapest choice with which the samples hold the budget, or else the most precise one."""

    def trial(self) -> ScoredFiles:
        """Return how the choice does on the samples."""

    def build(self) -> Models:
        """Return its graphs."""

    def retreat(self, graphs: Sequence[Graph], findings: Sequence[Finding]) -> bool:
        """Give more precision, where the findings on its graphs point. Say whether there was any to give."""

    def changes(self) -> list[Change]:
        """List what it has done."""

    def as_scripted(self) -> Models:
        """Return what onnxruntime's own tool makes of the float graph, with the `code` of those changes."""


def blamed_nodes(graphs: Iterable[Graph], findings: Iterable[Finding]) -> set[str]:
    """Return the nodes that some findings name, with the readers of each grid among them.

    A grid goes only when the nodes that read it return to float.
    """
    blamed: set[str] = set()
    for finding in findings:
        if finding.kind != "budget":  # which is no fault of the nodes that it names
            blamed.update(finding.nodes)

    for graph in graphs:
        on_blamed_grids: set[str] = set()
        for node in graph.nodes:
            if on_blamed_grids.intersection(node.input):
                blamed.add(node.name)
            if node.name in blamed and graph.kind(node) & (Op.QUANTIZES | Op.DEQUANTIZES):
                on_blamed_grids.update(node.output)
    return blamed
