"""A graph on a provider: run as deployed, or tapped in the way that stays true to that run."""

from __future__ import annotations

import collections
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from graphcheck.candidates.onnx import rounding, saturation, taps
from graphcheck.candidates.onnx.tapped import Tapped, trace_of
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.graph import arithmetic, stored, unrolling
from graphcheck.graph.file import Graph
from graphcheck.interface.assignments import Inputs
from graphcheck.runtime.client import Session, TensorFile, Worker
from graphcheck.runtime.providers import CPU
from graphcheck.runtime.tensor_files import flatten
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.trace import Stored

_MOST_SPARSE_RUNS = 48  # each compiles the graph again; this halves the taps five times


class LoadedGraph:
    """What is being checked."""

    def __init__(
        self,
        graph: Graph,
        worker: Worker,
        scratch: Path,
        opt_level: str = "all",
        threads: int | None = None,
        *,
        rounds: bool = False,
    ) -> None:
        """A target that `rounds` runs an fp16 graph on the CPU as a GPU would, without optimization."""
        self.rounds = rounds
        self.graph, self.worker, self.scratch = graph, worker, scratch
        self.opt_level, self.threads = opt_level, threads
        self.placement: dict[str, int] = {}
        self.unloaded: Inputs | None = None  # the inputs for which the provider would not load it
        self._session: tuple[dict[str, int], Session] | None = None

    def open(self, feeds: Inputs | None = None) -> Session:
        """Load the user's own file as it would be deployed, unless it is loaded already."""
        sizes = self._sizes(feeds or {})
        if self._session is None or self._session[0] != sizes or not self._session[1].alive:
            self.close()
            self.worker.check()
            self.unloaded = feeds
            session = self._load(sizes)
            self.unloaded = None
            own = (placed.provider for placed in session.placement if not rounding.is_copy(placed.node))
            self.placement = self.placement or dict(collections.Counter(own))
            self._session = (sizes, session)
        return self._session[1]

    def _load(self, sizes: dict[str, int]) -> Session:
        if self.rounds:
            return self.worker.open(
                self._rounded, data_dir=self.graph.data_dir, opt_level="none", threads=self.threads
            )
        return self.worker.open(
            self.graph.path, opt_level=self.opt_level, threads=self.threads, fixed_dims=sizes
        )

    @functools.cached_property
    def _rounded(self) -> Path:
        model = onnx.ModelProto()
        model.CopyFrom(self.graph.model)
        del model.graph.node[:]
        model.graph.node.extend(self.graph.nodes)  # which are in order
        rounding.round_each_result(model.graph)
        path = Path(tempfile.mkdtemp(dir=self.scratch), self.graph.path.name)
        onnx.save_model(model, path)
        return path

    @property
    def optimizes(self) -> bool:
        """Whether onnxruntime's own optimizer makes the deployed graph, which can be saved and tapped."""
        return self.opt_level != "none" and not (self.rounds or self.worker.provider.compiles)

    def close(self) -> None:
        if self._session is not None:
            self._session[1].close()
            self._session = None

    def _sizes(self, feeds: Inputs) -> dict[str, int]:
        if not self.worker.provider.static_shapes:
            return {}
        ports = [port for port in self.graph.inputs if port.name in feeds and port.shape]
        axes = (pair for p in ports for pair in zip(p.shape or (), feeds[p.name].shape, strict=False))
        return {axis: size for axis, size in axes if isinstance(axis, str)}

    def run(self, feeds: Inputs) -> dict[str, TensorFile]:
        """Return the outputs of the untapped graph."""
        return flatten(self.open(feeds).run(feeds, self.scratch))

    def run_with(self, feeds: Inputs, opt_level: str, disabled: Iterable[str] = ()) -> Outputs:
        """The same with other optimizations."""
        settings: dict[str, Any] = {"threads": self.threads, "fixed_dims": self._sizes(feeds)}
        with self.worker.open(
            self.graph.path, opt_level=opt_level, disabled_optimizers=disabled, **settings
        ) as session:
            return flatten(session.run(feeds, self.scratch))

    def run_unsaturated(self, feeds: Inputs) -> Outputs:
        """The same as on a CPU whose int8 products are exact."""
        graph = saturation.with_unsigned_weights(self._optimized if self.optimizes else self.graph)
        return flatten(self._tapping(graph, feeds).run(graph.outputs))

    def tap(self, feeds: Inputs, sizes: Collection[int] = ()) -> Tapped:
        """Tap the graph as it is written."""
        try:
            graph = self._unrolled(self.graph, feeds)
            exact = saturation.with_unsigned_weights(graph) if self.saturates else graph
            tapping = self._tapping(exact, feeds).tap_all(sizes)
        except ProviderError:
            if not self.worker.provider.compiles:
                raise
            return self.tap_sparingly(feeds, lambda _: True)
        return self._trace(tapping)

    def tap_optimized(self, feeds: Inputs, sizes: Collection[int] = ()) -> Tapped:
        """Tap the graph that onnxruntime's optimizer makes of it; a tap on the original stops a fusion."""
        return self._trace(self._tapping(self._unrolled(self._optimized, feeds), feeds).tap_all(sizes))

    def tap_sparingly(self, feeds: Inputs, faithful: Callable[[Outputs], bool]) -> Tapped:
        """For a compiler: tap few values at a time, and keep those of runs whose outputs stay `faithful`."""
        tapping = self._tapping(self.graph, feeds)
        outputs = [name for name in self.graph.outputs if name in self.graph.producer]
        names = [name for name in tapping.worth_tapping() if name not in outputs]
        groups = collections.deque([[], names[: len(names) // 2], names[len(names) // 2 :]])
        for _ in range(_MOST_SPARSE_RUNS):
            if not groups:
                break
            group = groups.popleft()
            try:
                values = tapping.run([*group, *outputs])
            except ProviderError:  # its halves are tried next, and what stays untapped lowers the coverage
                values = {}
            if values and (not group or faithful(tapping.outputs(values))):
                tapping.values = values | tapping.values
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        return self._trace(tapping)

    def _trace(self, tapping: taps.Tapping) -> Tapped:
        return dataclasses.replace(trace_of(tapping, lambda: self._block), stored=self._stored)

    def _unrolled(self, graph: Graph, feeds: Inputs) -> Graph:
        def evaluate(asking: Graph, names: list[str]) -> dict[str, np.ndarray]:
            return {name: value.read() for name, value in self._tapping(asking, feeds).run(names).items()}

        try:
            return unrolling.unrolled(graph, evaluate)
        except ProviderCrash:
            raise
        except ProviderError:  # tapping names a node that refuses the sample, and a note any other branch
            return graph

    @functools.cached_property
    def _stored(self) -> list[Stored]:
        return [] if arithmetic.rounds_to_integers(self.graph) else stored.weights_of(self.graph)

    def _tapping(self, graph: Graph, feeds: Inputs) -> taps.Tapping:
        # A compiler needs the constant folding of the deployed level before it takes most nodes.
        level = self.opt_level if self.worker.provider.compiles else "none"
        return taps.Tapping(graph, feeds, self.worker, self.scratch, level, self.threads, self.rounds)

    @functools.cached_property
    def saturates(self) -> bool:
        """Whether this graph's int8 weights meet a CPU whose products with them saturate."""
        return saturation.has_signed_weights(self.graph) and self.cpu_saturates

    @functools.cached_property
    def cpu_saturates(self) -> bool:
        return self.worker.name == CPU and saturation.saturates(self.worker, self.scratch)

    @functools.cached_property
    def _optimized(self) -> Graph:
        return self._optimize(self.graph.path, self.opt_level)

    def _optimize(self, path: Path, opt_level: str) -> Graph:
        saved = Path(tempfile.mkdtemp(dir=self.scratch), "optimized.onnx")
        self.worker.open(path, opt_level=opt_level, save_optimized=saved, require_nodes=False).close()
        return Graph(saved, self.scratch)

    @functools.cached_property
    def _block(self) -> int:
        """The NCHWc block of this CPU: what the optimizer pads one output channel to."""
        image, kernel = np.ones((1, 1, 4, 4), np.float32), np.ones((1, 1, 3, 3), np.float32)
        path = saturation.one_node("Conv", image, kernel, self.scratch)
        return max(tensor.dims[0] for tensor in self._optimize(path, "all").weights.values())
