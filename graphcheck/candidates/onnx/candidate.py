"""A graph, exported or given, on a provider. It runs as deployed for outputs, and tapped for a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphcheck.candidates.onnx import declared, saturation, settings
from graphcheck.candidates.onnx.loaded import LoadedGraph
from graphcheck.candidates.onnx.tapped import Tapped
from graphcheck.errors import KernelCrash, ProviderCrash, ProviderError
from graphcheck.graph import arithmetic
from graphcheck.graph.file import Graph
from graphcheck.interface.candidate import Description, Observation, Refusal, Runnable
from graphcheck.interface.capabilities import NodeSetting, Use
from graphcheck.interface.feeding import Feeding, Feeds
from graphcheck.interface.ports import Interface, Origin
from graphcheck.options import Options
from graphcheck.precision import FP16, POLICIES, Arithmetic, PrecisionPolicy
from graphcheck.reference.model import Case
from graphcheck.results import RuntimeVersion
from graphcheck.runtime.client import Worker
from graphcheck.runtime.providers import CPU
from graphcheck.tensors.lazy import Outputs
from graphcheck.versions import of_onnx

if TYPE_CHECKING:
    from graphcheck.candidates.onnx.export import Exported


@dataclass(frozen=True, eq=False)
class Source:
    """A graph, and where it came from."""

    graph: Graph
    origin: Origin = Origin.REFERENCE
    exported: Exported | None = None
    part: str | None = None  # what reports call it, where its file's name would not do

    @classmethod
    def of_export(cls, exported: Exported, scratch: Path) -> Source:
        return cls(Graph(exported.path, scratch), Origin.CONVERTED, exported)

    @classmethod
    def of_file(cls, path: Path, scratch: Path, part: str | None = None) -> Source:
        return cls(Graph(path, scratch), Origin.FOREIGN, part=part)

    @property
    def foreign(self) -> bool:
        return self.origin is Origin.FOREIGN

    @functools.cached_property
    def interface(self) -> Interface:
        input_paths = self.exported.input_paths if self.exported else None
        interface = declared.interface_of(self.graph, self.origin, input_paths)
        return replace(interface, part=self.part) if self.part else interface

    @functools.cached_property
    def floats(self) -> PrecisionPolicy:
        return arithmetic.float_policy(self.graph)

    @functools.cached_property
    def quantized(self) -> PrecisionPolicy | None:
        return arithmetic.quantized_policy(self.graph)

    def on(self, worker: Worker, options: Options, scratch: Path) -> OnnxCandidate:
        """Return the graph on a provider. An export is fed as its exporter said; no other is bound yet."""
        rounds = options.round_fp16 and worker.provider.name == CPU and self.floats is FP16
        loaded = LoadedGraph(self.graph, worker, scratch, options.opt_level, options.threads, rounds=rounds)
        return OnnxCandidate(source=self, loaded=loaded, feeding=Feeding(self.interface.input_paths or {}))


@dataclass(frozen=True, kw_only=True)
class OnnxCandidate(Runnable):
    """It has every capability: `Optimizes`, `Saturates`, `ShowsConstants` and `ShowsSettings`."""

    source: Source
    loaded: LoadedGraph

    @property
    def label(self) -> str:
        exported = self.source.exported
        return f"{exported.exporter} export" if exported else str(self.source.graph.given)

    @property
    def provider(self) -> str:
        return self.loaded.worker.name

    @property
    def interface(self) -> Interface:
        return self.source.interface

    @property
    def compiles(self) -> bool:
        return self.loaded.worker.provider.compiles

    @property
    def arithmetic(self) -> Arithmetic:
        provider = self.loaded.worker.provider
        documented = POLICIES[provider.precision]
        return Arithmetic(
            floats=self.source.floats,
            quantized=self.source.quantized,
            computed=documented,
            rough=bool(documented.dtype),
            fast_convolutions=provider.name != CPU,
        )

    def run(self, feeds: Feeds) -> Observation:
        try:
            outputs = self.loaded.shelved_outputs(feeds.arrays)
        except ProviderError as error:
            if isinstance(error, ProviderCrash) and not isinstance(error, KernelCrash):
                raise
            is_loaded_on_the_cpu = self.loaded.worker.provider.name == CPU and self.loaded.unloaded is None
            return Observation(refusal=Refusal(error, is_conclusive=is_loaded_on_the_cpu))
        return Observation(outputs, discard=functools.partial(self.loaded.shelf.discard, outputs))

    def tap(self, feeds: Feeds, sizes: Sequence[int]) -> Tapped:
        return self.loaded.tap(feeds.arrays, sizes)

    def describe(self) -> Description:
        exported = self.source.exported
        version = self.loaded.worker.version
        return Description(
            runtime=RuntimeVersion("onnxruntime", version),
            versions=of_onnx(version, dynamo=bool(exported and exported.exporter == "dynamo")),
            placement=self.loaded.placement,
            notices=self._notices(),
            cached=bool(exported and exported.cached),
        )

    def _notices(self) -> list[str]:
        notices = list(self.source.exported.notices) if self.source.exported else []
        notices += self.loaded.worker.notices
        notices += self.notices_of_defaults
        notices += self.feeding.notices
        if self.loaded.rounds:
            notices.append(
                "Each fp16 result was rounded, as on a GPU; the CPU provider alone keeps them in float32."
            )
        nodes = sum(self.loaded.placement.values())
        elsewhere = nodes - self.loaded.placement.get(self.provider, 0)
        if elsewhere:
            notices.append(f"{self.provider} left {elsewhere} of {nodes} nodes to another provider.")
        return notices

    def close(self) -> None:
        self.loaded.close()

    # The capabilities.

    def trace_as_deployed(self, case: Case, is_faithful: Callable[[Outputs], bool]) -> Tapped:
        arrays = self.feeds(case).arrays
        if self.loaded.optimizes:
            return self.loaded.tap_optimized(arrays, case.sizes)
        return self.loaded.tap_sparingly(arrays, is_faithful)

    def cpu_saturates(self) -> bool:
        return self.loaded.cpu_saturates

    def has_signed_weights(self) -> bool:
        return saturation.has_signed_weights(self.source.graph)

    def outputs_unsaturated(self, case: Case) -> Outputs:
        return self.loaded.run_unsaturated(self.feeds(case).arrays)

    def constants(self, use: Use) -> list[float]:
        return declared.constants_of(self.source.graph, use)

    def settings(self) -> list[NodeSetting]:
        return list(settings.settings_of(self.source.graph))
