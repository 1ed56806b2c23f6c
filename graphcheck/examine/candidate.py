"""The graph to check: exported or given, with the way to feed it and the precision that it is held to."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphcheck.align import limits, resync
from graphcheck.align.limits import Tolerance
from graphcheck.align.outputs import pair_outputs
from graphcheck.align.shadow import QUANTIZED_OP, Shadow
from graphcheck.errors import InputError, ProviderCrash, ProviderError
from graphcheck.examine.cases import Case, Reference
from graphcheck.graph import feeds, precision
from graphcheck.graph.feeds import Binding
from graphcheck.graph.file import Graph
from graphcheck.graph.target import Target
from graphcheck.options import Options
from graphcheck.runtime.providers import CPU, Provider
from graphcheck.tensors.metrics import difference

if TYPE_CHECKING:
    from graphcheck.export import Exported

_CLEARLY_RIGHT = 0.02
_ALIGNED_WAYS = 6


@dataclass
class Candidate:
    """An ONNX graph, and how it meets the reference."""

    graph: Graph
    label: str
    exported: Exported | None = None
    bindings: list[Binding] = field(default_factory=list)  # the first is used
    notices: list[str] = field(default_factory=list)
    foreign: bool = False  # made elsewhere, perhaps from other weights

    def feeds(self, case: Case) -> dict[str, np.ndarray]:
        return feeds.feed(self.graph, self.bindings[0], case.inputs, case.label)

    def tolerance(self, options: Options, provider: Provider, case: Case) -> Tolerance:
        """Combine what the user accepts, what the graph declares and what the provider documents."""
        # Quantization that the reference performs too is part of the model, and no loss.
        quantizes = any(QUANTIZED_OP.search(step.op) for step in case.tape.steps)
        own = precision.is_quantized(self.graph) and not quantizes
        declared, asked = "int8" if own else precision.float_precision(self.graph), options.precision
        if asked == "auto" or (asked == declared != "fp32"):
            everywhere = provider.precision
        else:
            everywhere, declared = asked, declared if limits.coarsest(declared, asked) == asked else "fp32"
        rough = provider.precision in ("fp16", "bf16")
        return Tolerance(everywhere, declared, options.rtol, options.atol, rough, provider.name != CPU)

    def settle_binding(self, target: Target, case: Case, tolerance: Tolerance) -> None:
        """Where names and shapes leave several ways to feed the graph, keep the one whose values agree."""
        if len(self.bindings) < 2:
            return
        scores: list[tuple[float, Binding]] = []
        for binding in self.bindings:
            scores.append((self._output_error(target, case, binding), binding))
            if scores[-1][0] < 1e-5:
                break
        scores.sort(key=lambda score: score[0])
        best = scores[0][1]
        if scores[0][0] > _CLEARLY_RIGHT:  # a gross fault spoils the outputs of every way, but not its layers
            ways = [binding for error, binding in scores if error < np.inf][:_ALIGNED_WAYS] or self.bindings[
                :1
            ]
            best = max(ways, key=lambda binding: self._agreeing_rows(target, case, binding, tolerance))
        self.bindings = [best]

    def _output_error(self, target: Target, case: Case, binding: Binding) -> float:
        try:
            outputs = target.run(feeds.feed(self.graph, binding, case.inputs, case.label))
        except ProviderCrash:
            raise
        except ProviderError:
            return np.inf
        pairs = [
            (case.tape.results[i], outputs[n].read())
            for i, n in pair_outputs(case.tape, outputs, ordered=False).items()
        ]
        return min(
            10.0, max((difference(a, b).error if a.size == b.size else 10.0 for a, b in pairs), default=10.0)
        )

    def _agreeing_rows(self, target: Target, case: Case, binding: Binding, tolerance: Tolerance) -> int:
        store, _ = target.tap(feeds.feed(self.graph, binding, case.inputs, case.label), case.sizes)
        shadow = Shadow(case.tape, store, tolerance, {})
        resync.align(shadow, patient=False)
        return sum(1 if row.verdict.passed else -4 for row in shadow.rows.values())


def from_export(exported: Exported, scratch: Path) -> Candidate:
    """Wrap a graph that graphcheck exported, whose inputs are known."""
    graph = Graph(exported.path, scratch)
    return Candidate(
        graph, f"{exported.exporter} export", exported, [exported.input_paths], list(exported.notices)
    )


def obtain(reference: Reference, options: Options, cases: list[Case], scratch: Path) -> Candidate:
    """Return the given file, or else export the model."""
    subject = reference.subject
    if options.onnx is None and subject.onnx is None:
        from graphcheck.export import export

        trace = "".join(case.tape.digest() for case in cases[:1]) if options.cache else ""
        return from_export(export(subject, options, scratch / "export", trace=trace), scratch)
    if options.exporter or options.opset:
        raise InputError(
            "--exporter and --opset steer an export, and an ONNX file was given.", "leave them out."
        )
    graph = reference.graph if options.onnx is None else Graph(options.onnx, scratch)
    ways = feeds.bindings(graph, cases[0].inputs)
    return Candidate(
        graph,
        str(graph.path),
        None,
        ways,
        feeds.notices(graph, ways[0], cases[0].inputs),
        options.onnx is not None,
    )
