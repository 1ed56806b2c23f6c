"""A graph, exported or given, on a provider, with one way to feed it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphcheck.candidates import Asked, Given, Outputs
from graphcheck.candidates.onnx import taps
from graphcheck.candidates.onnx.loaded import LoadedGraph
from graphcheck.errors import InputError
from graphcheck.graph import arithmetic
from graphcheck.graph.file import Graph
from graphcheck.interface import converting, matching
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.precision import FP16, FP32, POLICIES, Tolerance, coarsest
from graphcheck.runtime.client import Worker
from graphcheck.runtime.providers import CPU

if TYPE_CHECKING:
    from graphcheck.candidates.onnx.export import Exported


@dataclass(frozen=True, eq=False)
class Source:
    """A graph, and where it came from."""

    graph: Graph
    exported: Exported | None = None
    foreign: bool = False  # made elsewhere, perhaps from other weights

    @classmethod
    def of_export(cls, exported: Exported, scratch: Path) -> Source:
        return cls(Graph(exported.path, scratch), exported)

    @classmethod
    def obtain(
        cls,
        subject: Subject,
        own: Graph | None,
        options: Options,
        digest: str,
        scratch: Path,
        path: Path | None = None,
    ) -> Source:
        """Return the file at `path`, the reference's `own`, or else an export; `digest` is its tape's."""
        graph = own if path is None else Graph(path, scratch)
        if graph is None:
            from graphcheck.candidates.onnx.export import export

            return cls.of_export(export(subject, options, scratch / "export", trace=digest), scratch)
        if options.exporter or options.opset:
            raise InputError(
                "--exporter and --opset steer an export, and a file was given.", "leave them out."
            )
        return cls(graph, foreign=graph is not own)

    def on(self, worker: Worker, options: Options, scratch: Path) -> OnnxCandidate:
        rounds = (
            options.round_fp16 and worker.provider.name == CPU and arithmetic.float_policy(self.graph) is FP16
        )
        target = LoadedGraph(self.graph, worker, scratch, options.opt_level, options.threads, rounds=rounds)
        return OnnxCandidate(self, target, self.exported.input_paths if self.exported else {})


@dataclass(frozen=True)
class OnnxCandidate:
    """It runs as deployed for its outputs, and tapped for its trace."""

    source: Source
    target: LoadedGraph
    way: matching.Way
    # Outputs that only the graph itself reads again, each with the model's that it should be.
    cache: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    # The model's Python numbers that the graph has no input for, each with its value in the first sample.
    frozen: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    runs = True

    @property
    def label(self) -> str:
        exported = self.source.exported
        return f"{exported.exporter} export" if exported else str(self.source.graph.path)

    @property
    def provider(self) -> str:
        return self.target.worker.name

    @property
    def notices(self) -> list[str]:
        exported, placement = self.source.exported, self.target.placement
        unfed = (port.name for port in self.source.graph.inputs if port.name not in self.way)
        said = [f"The file's input {name} got its usual default." for name in unfed]
        said += self.way.notices if isinstance(self.way, converting.Converted) else ()
        if self.target.rounds:
            said.append(
                "Each fp16 result was rounded, as on a GPU; the CPU provider alone keeps them in float32."
            )
        if elsewhere := sum(count for name, count in placement.items() if name != self.provider):
            said += [
                f"{self.provider} left {elsewhere} of {sum(placement.values())} nodes to another provider."
            ]
        return [*(exported.notices if exported else ()), *self.target.worker.notices, *said]

    @property
    def chosen_names(self) -> list[str]:
        """The outputs that somebody named; the dynamo exporter calls the others after their ops."""
        graph = self.source.graph
        return [n for n in graph.outputs if n not in graph.producer or graph.producer[n].name != f"node_{n}"]

    @property
    def read_inputs(self) -> set[str]:
        """The paths of the model's inputs that reach the graph."""
        return self.way.read if isinstance(self.way, converting.Converted) else set(self.way.values())

    def fed(self, way: matching.Way) -> OnnxCandidate:
        return dataclasses.replace(self, way=way)

    def feeds(self, sample: Given) -> dict[str, np.ndarray]:
        way, inputs = self.way, sample.inputs
        if isinstance(self.way, converting.Converted):
            way, inputs = {name: name for name in way}, self.way.convert(sample)
        return matching.feed(self.source.graph, way, inputs, sample.label)

    def tolerance(self, options: Options, sample: Asked) -> Tolerance:
        """Combine what the user accepts, what the graph declares and what the provider documents."""
        graph, provider = self.source.graph, self.target.worker.provider
        declared = (not sample.quantizes and arithmetic.quantized_policy(graph)) or arithmetic.float_policy(
            graph
        )
        everywhere = documented = POLICIES[provider.precision]
        if (asked := POLICIES.get(options.precision)) and not (asked is declared and asked.lossy):
            everywhere, declared = asked, declared if coarsest(declared, asked) is asked else FP32
        given = options.rtol, options.atol, options.max_error
        return Tolerance(everywhere, declared, *given, bool(documented.dtype), provider.name != CPU)

    def outputs(self, sample: Given) -> Outputs:
        return self.target.run(self.feeds(sample))

    def repeat(self, sample: Asked, count: int) -> Iterator[Outputs]:
        """Run it again and again, for its random draws; each result lasts until the next."""
        given = self.feeds(sample)
        for _ in range(count):
            yield (outputs := self.target.run(given))
            taps.discard(outputs)

    def trace(self, sample: Asked) -> taps.Tapped:
        trace = self.target.tap(self.feeds(sample), sample.sizes)
        if isinstance(self.way, converting.Converted):
            converting.with_origins(trace, self.way, sample.inputs)
        return trace

    def close(self) -> None:
        self.target.close()
