"""Checks the calls of one group: runs their references, packs them, and confirms each kind of mismatch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from graphcheck.errors import GraphcheckError, first_line
from graphcheck.ops import known, model, pack
from graphcheck.ops.bench import Bench
from graphcheck.ops.call import Builder, OpCall
from graphcheck.ops.model import Group, Result, Target
from graphcheck.ops.pack import Ready
from graphcheck.ops.suites import variants


class Checker:
    """Checks the calls of one group."""

    def __init__(self, group: Group, bench: Bench, entries: Sequence[known.KnownFailure]) -> None:
        self._group = group
        self._bench = bench
        self._entries = entries

    def built(self, builder: Builder) -> OpCall:
        """Return a case's call in the form that the runtime takes."""
        call = builder()
        return variants.traced(call) if call.uses_autograd and not self._bench.runs_autograd else call

    def check(self, builders: Mapping[int, Builder], targets: Sequence[Target]) -> list[Result]:
        """Return a result for each case on each target."""
        results: list[Result] = []
        runnable: dict[tuple[Target, ...], list[Ready]] = defaultdict(list)
        for index, builder in builders.items():
            settled, member = self._prepare(index, builder, targets)
            results += settled
            if member and (rest := tuple(t for t in targets if all(r.target != t for r in settled))):
                runnable[rest].append(member)
        for rest, members in runnable.items():
            for packed in pack.packs(members):
                results += self._confirmed(packed, list(self._run(packed, rest)))
        return sorted(results, key=lambda result: result.index)

    def _prepare(
        self, index: int, builder: Builder, targets: Sequence[Target]
    ) -> tuple[list[Result], Ready | None]:
        """Run the reference, and settle the targets on which the case will not run."""
        settled: dict[Target, Result] = {}
        text, needs_reference = f"case {index}", False
        try:
            call = self.built(builder)
            text = str(call)
            for target in targets:
                if not call.valid_on(target):
                    settled[target] = Result(index, target, model.INVALID, text)
                elif (at := known.skipping(self._entries, self._group, target, text)) is not None:
                    entry = self._entries[at]
                    settled[target] = Result(
                        index, target, model.IGNORED, text, reason=entry.reason, known=at
                    )
                    needs_reference |= entry.skip == "provider"
                else:
                    needs_reference = True
            member = pack.prepare(index, call, self._bench.options.seed) if needs_reference else None
        except Exception as error:
            reason = (
                error.cause if isinstance(error, GraphcheckError) else f"torch raised {first_line(error)}"
            )
            return [
                Result(index, target, model.REFERENCE_FAILED, text, reason=reason) for target in targets
            ], None
        return list(settled.values()), member

    def _confirmed(self, members: Sequence[Ready], results: list[Result]) -> Iterator[Result]:
        """Rerun the smallest mismatch of each kind alone. If the pack was to blame, rerun them all."""
        by_index = {member.index: member for member in members}
        suspects: dict[tuple[Target, str | None], list[Result]] = defaultdict(list)
        for result in results:
            if result.verdict == model.MISMATCH and len(members) > 1:
                suspects[result.target, result.kind].append(result)
            else:
                yield result
        for (target, _), alike in suspects.items():
            alike.sort(key=lambda result: result.size)
            trusted = False
            for position, result in enumerate(alike):
                if not trusted:
                    (result,) = self._run([by_index[result.index]], [target])
                    trusted = not position and result.verdict == model.MISMATCH
                yield result

    def _run(self, members: Sequence[Ready], targets: Sequence[Target]) -> Iterator[Result]:
        """Yield one result for each call on each target. An accepted failure hides no other of its call."""
        for verdicts in self._bench.check(members, targets):
            marked = [known.accepted(self._entries, self._group, result) for result in verdicts]
            unaccepted = [result for result in marked if result.known is None]
            yield (unaccepted or marked)[0]
