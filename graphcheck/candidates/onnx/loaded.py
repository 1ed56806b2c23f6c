"""A graph on a provider: run as deployed, or tapped in the way that stays true to that run.

A tap stops a fusion, and so hides that fusion's bug. So besides the graph as it is written, there are two
ways to see the deployed one: onnxruntime's optimizer saves its result, which is tapped in turn, and a
compiler's graph is tapped a few values at a time.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from graphcheck import disk
from graphcheck.candidates.onnx import rounding, saturation
from graphcheck.candidates.onnx.deployed import DeployedRun, SessionOpener
from graphcheck.candidates.onnx.tapped import Tapped, tap_all, trace_of
from graphcheck.candidates.onnx.taps import Tapping
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.graph import arithmetic, stored, unrolling
from graphcheck.graph.file import Graph, size_in_bytes
from graphcheck.interface.assignments import Inputs
from graphcheck.runtime import head_start, tensor_files
from graphcheck.runtime.client import Session, TensorFile, Worker
from graphcheck.runtime.providers import CPU
from graphcheck.runtime.shelf import Shelf
from graphcheck.runtime.tensor_files import flatten
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.trace import Op, Stored

_MOST_SPARSE_RUNS = 48  # each compiles the graph again; this halves the taps five times
_COPIED_SHARE = 1 / 8  # of the disk's budget: an optimized graph with more weights gets no copy of them


class _OpenSession(NamedTuple):
    """The deployed graph in a worker."""

    session: Session
    fixed_dims: dict[str, int]  # the sizes that its dynamic axes were fixed at

    def serves(self, fixed_dims: dict[str, int]) -> bool:
        return self.fixed_dims == fixed_dims and self.session.alive


class LoadedGraph:
    """One graph in one worker. It is loaded when it first runs.

    Attributes:
        rounds: An fp16 graph runs on the CPU as a GPU would run it, and without optimization.
        placement: How many of the deployed graph's nodes each provider took.
        unloaded: The inputs for which the provider would not load it.
    """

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
        self.graph = graph
        self.worker = worker
        self.scratch = scratch
        self.shelf = Shelf.of(scratch)
        self.opt_level = opt_level
        self.threads = threads
        self.rounds = rounds
        self.placement: dict[str, int] = {}
        self.unloaded: Inputs | None = None
        self._open: _OpenSession | None = None

    # As deployed.

    def run(self, feeds: Inputs) -> dict[str, TensorFile]:
        """Return the outputs of the untapped graph, in a file that is the caller's to delete."""
        return flatten(self.open(feeds).run(feeds, self.scratch))

    def shelved_outputs(self, feeds: Inputs) -> Outputs:
        """Return the same on the shelf, which may drop them and run the graph again."""
        self.open(feeds)  # and it stays open
        return self._shelved(functools.partial(self._borrowed, feeds), feeds)

    def _shelved(self, opener: SessionOpener, feeds: Inputs) -> Outputs:
        return DeployedRun(self.shelf, opener, feeds).outputs(repeatable=self._is_repeatable)

    @functools.cached_property
    def _is_repeatable(self) -> bool:
        """Whether a run can be made again, for the same outputs and without compiling."""
        draws = any(Op.DRAWS in self.graph.kind(node) for node in self.graph.nodes)
        return not draws and not self.worker.provider.compiles

    @contextlib.contextmanager
    def _borrowed(self, feeds: Inputs) -> Iterator[Session]:
        """Yield the deployed session, and leave it closed if it was."""
        was_open = self._open is not None
        try:
            yield self.open(feeds)
        finally:
            if not was_open:
                self.close()

    def open(self, feeds: Inputs | None = None) -> Session:
        """Return a session of the user's own file as it would be deployed, loading it if need be."""
        fixed_dims = self._fixed_dims(feeds or {})
        if self._open is not None and self._open.serves(fixed_dims):
            return self._open.session

        self.close()
        self.worker.check()
        self.unloaded = feeds  # which stays if the loading raises
        session = self._load(fixed_dims)
        self.unloaded = None
        if not self.placement:
            self.placement = _nodes_by_provider(session)
        self._open = _OpenSession(session, fixed_dims)
        return session

    def close(self) -> None:
        """Free the session. A further run loads the graph again."""
        if self._open is not None:
            self._open.session.close()
            self._open = None

    def _fixed_dims(self, feeds: Inputs) -> dict[str, int]:
        """Return the size of each dynamic axis, for a provider that takes only static shapes."""
        if not self.worker.provider.static_shapes:
            return {}
        sizes = {}
        for port in self.graph.inputs:
            if port.name not in feeds or not port.shape:
                continue
            for axis, size in zip(port.shape, feeds[port.name].shape, strict=False):
                if isinstance(axis, str):
                    sizes[axis] = size
        return sizes

    def _load(self, fixed_dims: dict[str, int]) -> Session:
        path = self._rounded_file if self.rounds else self.graph.path
        session = head_start.claim(self.worker, head_start.Loading(path, self.opt_level, self.threads))
        if session is not None:
            return session
        if self.rounds:
            return self.worker.open(
                path, data_dir=self.graph.data_dir, opt_level="none", threads=self.threads
            )
        return self.worker.open(path, opt_level=self.opt_level, threads=self.threads, fixed_dims=fixed_dims)

    @functools.cached_property
    def _rounded_file(self) -> Path:
        """A copy of the graph in which each fp16 result is rounded."""
        model = onnx.ModelProto()
        model.CopyFrom(self.graph.model)
        del model.graph.node[:]
        model.graph.node.extend(self.graph.nodes)  # which are in order
        # Buffers are shared by their declared shapes. With the copies, a wrong one may matter that did not.
        del model.graph.value_info[:]
        rounding.round_each_result(model.graph)
        path = Path(tempfile.mkdtemp(dir=self.scratch), self.graph.path.name)
        onnx.save_model(model, path)
        return path

    # Untapped, in other ways.

    def run_with(self, feeds: Inputs, opt_level: str, disabled: Iterable[str] = ()) -> Outputs:
        """Return the outputs at another level of optimization, and without the `disabled` optimizers."""
        opener = functools.partial(
            self.worker.open,
            self.graph.path,
            opt_level=opt_level,
            disabled_optimizers=list(disabled),
            threads=self.threads,
            fixed_dims=self._fixed_dims(feeds),
        )
        return self._shelved(opener, feeds)

    def run_unsaturated(self, feeds: Inputs) -> Outputs:
        """Return the outputs as they would be on a CPU whose int8 products are exact."""
        deployed = self._optimized if self.optimizes else self.graph
        exact = saturation.with_unsigned_weights(deployed)
        return flatten(self._tapping(exact, feeds).run(exact.outputs))

    @functools.cached_property
    def cpu_saturates(self) -> bool:
        """Whether it runs on a CPU whose products with int8 weights saturate."""
        return self.worker.name == CPU and saturation.saturates(self.worker, self.scratch)

    @functools.cached_property
    def _saturates(self) -> bool:
        """Whether the graph has such weights, and meets such a CPU."""
        return saturation.has_signed_weights(self.graph) and self.cpu_saturates

    # Tapped.

    def tap(self, feeds: Inputs, sizes: Collection[int] = ()) -> Tapped:
        """Return the trace of the graph as it is written."""
        try:
            graph = self._unrolled(self.graph, feeds)
            if self._saturates:
                graph = saturation.with_unsigned_weights(graph)
            return self._tap_all(graph, feeds, sizes)
        except ProviderError:
            if not self.worker.provider.compiles:
                raise
            return self.tap_sparingly(feeds, lambda outputs: True)  # it may take a few taps at a time

    def tap_optimized(self, feeds: Inputs, sizes: Collection[int] = ()) -> Tapped:
        """Return the trace of the graph that onnxruntime's optimizer makes of it."""
        return self._tap_all(self._unrolled(self._optimized, feeds), feeds, sizes)

    def tap_sparingly(self, feeds: Inputs, is_faithful: Callable[[Outputs], bool]) -> Tapped:
        """Return a compiler's trace, from the runs whose outputs stay faithful to the deployed ones.

        A group of taps that changes the outputs, or that the compiler refuses, is tried again in halves. What
        stays untapped lowers the coverage.
        """
        tapping = self._tapping(self.graph, feeds)
        outputs = [name for name in self.graph.outputs if name in self.graph.producer]
        inner = [name for name in tapping.worth_tapping() if name not in outputs]
        no_taps: list[str] = []  # that run comes first, so the outputs that are kept are the deployed ones
        groups = collections.deque([no_taps, *_halves(inner)])
        for _ in range(_MOST_SPARSE_RUNS):
            if not groups:
                break
            group = groups.popleft()
            try:
                values = tapping.run([*group, *outputs])
            except ProviderError:
                values = {}
            if values and (not group or is_faithful(tapping.outputs(values))):
                tapping.values = values | tapping.values
                continue
            tensor_files.discard(values)
            if len(group) > 1:
                groups.extend(_halves(group))
        return self._with_stored_weights(trace_of(tapping, lambda: self._channel_block))

    def _tapping(self, graph: Graph, feeds: Inputs) -> Tapping:
        # A compiler needs the constant folding of the deployed level before it takes most nodes.
        opt_level = self.opt_level if self.worker.provider.compiles else "none"
        return Tapping(graph, feeds, self.worker, self.scratch, opt_level, self.threads, rounds=self.rounds)

    def _tap_all(self, graph: Graph, feeds: Inputs, sizes: Collection[int]) -> Tapped:
        trace = tap_all(self._tapping(graph, feeds), lambda: self._channel_block, sizes)
        return self._with_stored_weights(trace)

    def _with_stored_weights(self, trace: Tapped) -> Tapped:
        return dataclasses.replace(trace, stored=self._weights_in_few_bits)

    def _unrolled(self, graph: Graph, feeds: Inputs) -> Graph:
        """Return a graph with the branches and the turns of loops that these inputs take, if they run."""

        def evaluate(partly_unrolled: Graph, names: list[str]) -> dict[str, np.ndarray]:
            values = self._tapping(partly_unrolled, feeds).run(names)
            arrays = {name: value.read(mapping=False) for name, value in values.items()}
            tensor_files.discard(values)
            return arrays

        try:
            return unrolling.unrolled(graph, evaluate)
        except ProviderCrash:
            raise
        except ProviderError:  # tapping names a node that refuses the sample, and a note any other branch
            return graph

    @functools.cached_property
    def _weights_in_few_bits(self) -> list[Stored]:
        """The weights that are judged by themselves; none where the results are quantized too."""
        if arithmetic.rounds_to_integers(self.graph):
            return []
        return stored.weights_of(self.graph)

    # onnxruntime's optimizer.

    @property
    def optimizes(self) -> bool:
        """Whether onnxruntime's own optimizer makes the deployed graph, which can be saved and tapped."""
        return self.opt_level != "none" and not (self.rounds or self.worker.provider.compiles)

    @functools.cached_property
    def _optimized(self) -> Graph:
        graph = self.graph
        has_external_data = graph.data_dir == graph.path.parent
        weight_bytes = sum(map(size_in_bytes, graph.weights.values()))
        if has_external_data and weight_bytes > _COPIED_SHARE * self.shelf.budget:
            try:
                return self._optimize(graph.path, self.opt_level, copies_weights=False)
            except ProviderCrash:
                raise
            except ProviderError:  # it changes more weights than one file can hold, so they need their own
                disk.require(weight_bytes)
        return self._optimize(graph.path, self.opt_level)

    @functools.cached_property
    def _channel_block(self) -> int:
        """The NCHWc block of this CPU: what the optimizer pads one output channel to."""
        image = np.ones((1, 1, 4, 4), np.float32)
        kernel = np.ones((1, 1, 3, 3), np.float32)
        path = saturation.write_one_node("Conv", image, kernel, self.scratch)
        return max(weight.dims[0] for weight in self._optimize(path, "all").weights.values())

    def _optimize(self, path: Path, opt_level: str, *, copies_weights: bool = True) -> Graph:
        saved = Path(tempfile.mkdtemp(dir=self.scratch), "optimized.onnx")
        self.worker.open(
            path,
            opt_level=opt_level,
            save_optimized=saved,
            copies_weights=copies_weights,
            require_nodes=False,
        ).close()
        return Graph(saved, self.scratch, data_dir=None if copies_weights else path.parent)


def _nodes_by_provider(session: Session) -> dict[str, int]:
    """Count the nodes that each provider took, less those that only round."""
    providers = [placed.provider for placed in session.placement if not rounding.is_copy(placed.node)]
    return dict(collections.Counter(providers))


def _halves(names: list[str]) -> list[list[str]]:
    middle = len(names) // 2
    return [names[:middle], names[middle:]]
