"""Runs one exported pack on one target, and gives each of its calls a verdict."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphcheck import pipeline
from graphcheck.candidates import registry
from graphcheck.candidates.onnx.export import Exported
from graphcheck.candidates.onnx.kind import OnnxKind
from graphcheck.errors import ProviderError
from graphcheck.loading import trees
from graphcheck.loading.subject import Subject
from graphcheck.ops import judge, model
from graphcheck.ops.judge import PackOutputs, Problem, Verdicts
from graphcheck.ops.model import Target
from graphcheck.ops.onnx import graphs, health
from graphcheck.ops.pack import Ready, output_spans
from graphcheck.options import Options
from graphcheck.precision import POLICIES
from graphcheck.results import Output
from graphcheck.runtime import providers
from graphcheck.runtime.client import Session, Workers
from graphcheck.tensors.convert import to_numpy
from graphcheck.tensors.metrics import as_real


def feeds_of(subject: Subject, exported: Exported) -> dict[str, np.ndarray]:
    """Return the graph's inputs by name."""
    leaves = dict(trees.named_inputs(subject, subject.samples[0]))
    arrays = {name: to_numpy(leaves[path]) for name, path in exported.input_paths.items()}
    return {name: as_real(array) if array.dtype.kind == "c" else array for name, array in arrays.items()}


class Trial:
    """One pack on one target."""

    def __init__(
        self, members: Sequence[Ready], subject: Subject, exported: Exported, options: Options, target: Target
    ) -> None:
        self._members, self._subject, self._exported, self._target = members, subject, exported, target
        self._options = judge.options_for(options, members[0], target)
        self._provider = providers.named_by(options, target.provider)
        self._spans = output_spans(members)
        self._optimized_path = exported.path.with_name("optimized.onnx")

    @functools.cached_property
    def _nodes(self) -> list[list[ir.Node]]:
        """Each call's nodes in the export."""
        return graphs.nodes_by_call(self._exported.path, self._spans)

    @functools.cached_property
    def _feeds(self) -> dict[str, np.ndarray]:
        return feeds_of(self._subject, self._exported)

    @functools.cached_property
    def _optimized(self) -> list[list[ir.Node]]:
        return graphs.nodes_by_call(self._optimized_path, self._spans)

    def verdicts(self, workers: Workers) -> list[Verdicts]:
        """Return those of each call."""
        worker = workers.get(self._provider)
        self._provider_name = worker.name
        with self._open(workers, self._exported.path) as session:
            run = functools.partial(self._outputs, workers, session)
            first = run()
            undone = [self._undone(at, session) for at in range(len(self._members))]
            measured = [] if all(undone) else self._compared(workers)
            precision = POLICIES.get(self._options.precision) or POLICIES[self._provider.precision]
            outputs = PackOutputs(measured, first, functools.cache(run), precision)
            return [self._verdicts(at, outputs, reason) for at, reason in enumerate(undone)]

    def culprits(self, workers: Workers) -> dict[int, ProviderError]:
        """Return the calls on whose part of the graph the provider fails. This takes no further export."""
        found = {}
        for at, part in enumerate(graphs.cut_apart(self._exported.path, self._spans)):
            try:
                with self._open(workers, part) as session:
                    self._outputs(workers, session)
            except ProviderError as error:
                found[at] = error
        return found

    def otherwise_alone(self, workers: Workers, positions: Sequence[int]) -> list[int]:
        """Return the calls that do not fall back when the provider gets only their part of the graph."""
        parts = graphs.cut_apart(self._exported.path, [self._spans[at] for at in positions])
        found = []
        for at, part in zip(positions, parts, strict=True):
            try:
                with self._open(workers, part) as session:
                    if not self._undone(at, session):
                        found.append(at)
            except ProviderError:  # a refusal or crash that falling back hid; the call's next run reports it
                found.append(at)
        return found

    def _open(self, workers: Workers, path: Path) -> Session:
        asserting = any(m.call.kernel or m.call.fused_on(self._target) is not None for m in self._members)
        try:
            return workers.get(self._provider).open(
                path,
                opt_level=self._options.opt_level,
                save_optimized=self._optimized_path if asserting and not self._provider.compiles else None,
                threads=self._target.threads,
                require_nodes=False,
            )
        except ProviderError as error:
            tidy = type(error)(error.cause.replace(f"Load model from {path} failed:", ""))
            raise health.of_loading(tidy, workers, self._provider) from error

    def _outputs(self, workers: Workers, session: Session) -> list[Any]:
        feeds = {name: self._feeds[name] for name in session.inputs}
        try:
            found = session.run(feeds, Path(self._exported.path).parent)
        except ProviderError as error:
            raise health.of_running(error, workers, self._provider) from None
        return [found[name] for name in session.outputs]

    def _compared(self, workers: Workers) -> list[Output]:
        kind = registry.kind_for(self._options, workers)
        assert isinstance(kind, OnnxKind)
        kind.exported = self._exported
        comparison = pipeline.compare(self._subject, self._options, kind=kind, depth="outputs")
        return judge.all_outputs(comparison, self._members)

    def _undone(self, at: int, session: Session) -> tuple[str, str] | None:
        """Return the verdict and reason of a call that the provider did not really run."""
        if self._provider.name == providers.CPU:
            return None
        if not (work := graphs.work_of(self._nodes[at])):
            return model.FOLDED, "the export holds no node for the provider to run"
        placed = {node: session.provider_of(node.name or "") for node in work}
        if missed := [node for node in work if placed[node] not in (None, self._provider_name)]:
            kinds = ", ".join(sorted({node.op_type for node in missed}))
            return model.FELL_BACK, f"{kinds} ran on {placed[missed[0]]}"
        return None

    def _verdicts(self, at: int, outputs: PackOutputs, undone: tuple[str, str] | None) -> Verdicts:
        member = self._members[at]
        result = functools.partial(judge.result_of, member, self._target)
        if undone and member.call.kernel:
            return [result(model.MISMATCH, kind="kernel", reason=undone[1])]
        if undone:
            return [result(undone[0], reason=undone[1])]
        problems = [*judge.value_problems(member, outputs, self._spans[at]), *self._graph_problems(at)]
        return judge.verdicts_of(member, self._target, problems)

    def _graph_problems(self, at: int) -> Iterator[Problem]:
        call = self._members[at].call
        hidden = f"{self._provider.short} compiles its graph, which hides it"
        if (fused := call.fused_on(self._target)) is not None:
            problem = hidden if self._provider.compiles else graphs.fusion_problem(self._optimized[at], fused)
            if problem:
                yield {"kind": "fusion", "reason": problem}
        if call.kernel:
            provider, dtype, layout = [*call.kernel.lower().split("/"), graphs.ANY, graphs.ANY][:3]
            if providers.resolve(provider).name.lower() != self._provider.name.lower():
                yield {"kind": "kernel", "reason": f"it ran on {self._provider.short}, not {provider}"}
            elif (dtype, layout) != (graphs.ANY, graphs.ANY):
                compiled = self._provider.compiles
                if (
                    problem := hidden
                    if compiled
                    else graphs.kernel_problem(self._optimized[at], dtype, layout)
                ):
                    yield {"kind": "kernel", "reason": problem}
