"""Finds the lowering that keeps most work low and holds the budget."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from graphcheck import progress
from graphcheck.candidates.onnx import saturation
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.errors import ProviderError
from graphcheck.graph import arithmetic
from graphcheck.graph.file import Graph
from graphcheck.precision import FP16, FP32
from graphcheck.repair import writing
from graphcheck.repair.lowering import (
    describing,
    dynamic,
    fp16,
    int8,
    observing,
    original,
    ranking,
    static,
    work,
)
from graphcheck.repair.lowering.ranking import Unit, nodes_of
from graphcheck.repair.lowering.recipes import WIDER, Lowering, Recipe
from graphcheck.repair.lowering.scoring import Score, Scorer
from graphcheck.repair.proof import Flaw, Proof
from graphcheck.repair.surgery import Unfit
from graphcheck.repair.workshop import OutOfTime, Repaired, Workshop, discard, quietly, worst_error
from graphcheck.report.wording import counted
from graphcheck.results import Figures, Repair
from graphcheck.runtime import providers
from graphcheck.tensors.trace import Op

_PROOF = "the proof"
_ENOUGH_SAMPLES = 16  # with fewer, a new input is the worst of all more than once in sixteen
_RANKED_SAMPLES = 4  # each costs a run for every unit
_NOTICEABLE = 0.95  # two roundings of one graph differ by about this, so a smaller gain may be chance
_EACH_RETREAT = 0.8  # of the squared error stays, which lowers the error by a tenth


class LoweringSearch:
    """Its attempts are judged on some of the samples, and its result on all."""

    def __init__(self, shop: Workshop) -> None:
        self._shop, self._given = shop, shop.start.candidate
        self._cpu = shop.job.workers.get(providers.resolve("cpu"))
        self._after: tuple[Figures, list[str]] | None = None

    @classmethod
    def of(cls, shop: Workshop) -> LoweringSearch | None:
        """Return a search if the file is in int8 or fp16, and the reference is not."""
        start, own = shop.start, shop.job.reference.graph
        graph, declared = start.candidate.source.graph, start.tolerance.declared
        lowered = own and (arithmetic.is_quantized(own) or arithmetic.float_policy(own).lossy)
        if not start.candidate.source.foreign or lowered or start.case.step is not None:
            return None
        return (
            cls(shop)
            if declared is FP16 or (declared.grid and arithmetic.rounds_to_integers(graph))
            else None
        )

    @functools.cached_property
    def _scorer(self) -> Scorer:
        progress.step("reading the samples")
        return Scorer(self._shop)

    @functools.cached_property
    def _before(self) -> tuple[list[Score], Figures]:
        scores = self._scorer.scores(self._given, self._scorer.searched, self._scorer.held_out)
        return scores, self._figures(self._given, scores)[0]

    def accepted(self, repaired: Repaired | None) -> Repaired | None:
        """Take the figures of a file whose bugs were repaired."""
        if repaired is None:
            return None
        candidate = self._shop.opened(repaired.path, self._given)
        scores = self._scorer.scores(candidate, self._scorer.searched, self._scorer.held_out)
        self._after = self._figures(candidate, scores)
        return repaired

    def report(self) -> Repair:
        if not self._shop.tried:
            return Repair(None)
        after, in_float = self._after or (None, [])
        return Repair(
            None, before=self._before[1], after=after, in_float=in_float, held_out=len(self._scorer.held_out)
        )

    def run(self, proof: Proof) -> Repaired | None:
        shop, scorer = self._shop, self._scorer
        if (count := len(scorer.searched) + len(scorer.held_out)) < _ENOUGH_SAMPLES:
            said = f"With {counted(count, 'sample')}, other inputs may well exceed the budget."
            shop.advice.append(f"{said} Give a few dozen real ones with --inputs.")
        try:
            lowering, seen = self._lowering(proof)
            recipe, score, kept = self._improved(lowering)
            units = functools.cache(functools.partial(self._ranked, recipe, seen))
            floats = [] if score.has_room else self._fewest(recipe, units, passes=score.passed)
            recipe = self._widened(lowering, recipe, kept, floats)
            while not isinstance(result := self._proved(lowering, recipe, floats, proof), Repaired):
                if not (floats := _more(floats, result, units())):
                    return None
            return result
        except (Unfit, ProviderError) as refusal:
            shop.note("lowering the float graph anew", refusal.cause)
            return None

    def _lowering(self, proof: Proof) -> tuple[Lowering, observing.ObservedRanges]:
        shop, given = self._shop, self._given
        probes = [case for case in proof.probes if not case.degenerate]
        graph, half = given.source.graph, shop.start.tolerance.declared is FP16
        opset = 0 if half or dynamic.is_dynamic(graph) else static.LEAST_OPSET
        cases = [*(sample.case for sample in self._scorer.searched), *probes]
        sound = filter(self._is_sound, original.graphs(shop, cases, opset))
        if (model := next(sound, None)) is None:
            raise Unfit("there is no right float graph. Repair one with fix, and give that file as MODEL")
        shop.go_on(f"calibrating on {counted(len(self._scorer.searched), 'sample')}")
        feeds = [given.feeds(sample.case).arrays for sample in self._scorer.searched]
        seen = observing.observe(model, feeds, [given.feeds(probe).arrays for probe in probes], shop.go_on)
        if half:
            return fp16.Half(model, graph, seen), seen
        saturates = saturation.saturates(self._cpu, shop.job.scratch)
        weights = int8.Weights.like(graph, saturates=saturates, on_cpu=given.provider == providers.CPU)
        if dynamic.is_dynamic(graph):
            return dynamic.Dynamic(model, graph, weights, seen, shop.job.scratch), seen
        return static.Static(
            model, graph, weights, seen, lambda m: observing.tensors(m, feeds, shop.go_on)
        ), seen

    def _is_sound(self, model: ir.Model) -> bool:
        """An export may have a bug of its own, which no budget should hide."""
        if self._shop.job.reference.graph:
            return True
        with self._shop.trying(
            original.dressed(model.clone(), self._given.source.graph), self._given
        ) as plain:
            (score,) = self._scorer.scores(plain, self._scorer.searched)
        narrow = any(port.dtype == FP16.dtype for port in plain.source.graph.inputs)
        if not (sound := score.worst <= (FP16 if narrow else FP32).gate):
            self._shop.note("a float export", "it differs from the model", score.worst)
        return sound

    def _score(self, what: str, recipe: Recipe, floats: Collection[str]) -> Score:
        shop = self._shop
        shop.go_on(f"attempt {len(shop.tried) + 1}: {what}")
        with shop.trying(self._built(recipe, floats), self._given) as candidate:
            (score,) = self._scorer.scores(candidate, self._scorer.searched)
        shop.note(
            what,
            "it holds on the samples of the search" if score.passed else "it is over the budget",
            score.worst,
        )
        return score

    def _improved(self, lowering: Lowering) -> tuple[Recipe, Score, list[str]]:
        """Keep each improvement that helps, until the budget holds well with nothing returned to float."""
        best = lowering.recipe(())
        assert best
        kept, score, least = list[str](), self._score("lowered anew", best, ()), None
        for improvement in lowering.improvements:
            if score.has_room or (least and least.has_room):
                break
            self._shop.go_on(f"quantizing with {improvement}")
            if not (recipe := lowering.recipe([*kept, improvement])):
                continue
            # One ruined tensor between two products would hide what an improvement does to the products.
            least = least or self._score("only products low", best, _between(best))
            own = self._score(f"{improvement}, only products low", recipe, _between(recipe))
            if own.typical < _NOTICEABLE * least.typical:
                best, least, kept = recipe, own, [*kept, improvement]
                score = self._score(", ".join(kept), best, ()) if own.passed else own
        return best, score, kept

    def _widened(self, lowering: Lowering, recipe: Recipe, kept: list[str], floats: list[Unit]) -> Recipe:
        """Samples that were held out may fail by being clipped, and for that float is no cure."""
        scorer, nodes = self._scorer, nodes_of(floats)

        def scores(of: Recipe) -> list[Score]:
            with self._shop.trying(self._built(of, nodes), self._given) as candidate:
                return scorer.scores(candidate, scorer.searched, scorer.held_out)

        searched, held_out = scores(recipe)
        if (
            held_out.has_room
            or held_out.worst <= searched.worst
            or not (wider := lowering.recipe([*kept, WIDER]))
        ):
            return recipe
        worst = max(score.worst for score in scores(wider))
        self._shop.note(WIDER, "better" if worst < held_out.worst else "no better", worst)
        return wider if worst < held_out.worst else recipe

    def _built(self, recipe: Recipe, floats: Collection[str]) -> ir.Model:
        return original.dressed(recipe.build(floats), self._given.source.graph)

    def _ranked(self, recipe: Recipe, seen: observing.ObservedRanges) -> list[Unit]:
        self._shop.go_on(f"measuring what each of {len(recipe.roundings)} nodes does to the outputs")
        samples = self._scorer.searched
        chosen = samples[:: -(-len(samples) // _RANKED_SAMPLES)]
        return ranking.ranked(
            recipe, [self._given.feeds(s.case).arrays for s in chosen], seen.work, self._shop.go_on
        )

    def _fewest(self, recipe: Recipe, units: Callable[[], list[Unit]], *, passes: bool) -> list[Unit]:
        """Return the shortest start of the ranking that holds; when time is up, the shortest so far."""
        held, products = [list[Unit]()] * passes, {*recipe.roundings} - {*_between(recipe)}

        def holds(count: int) -> bool:
            """Room for unseen inputs is worth any node but a product."""
            nodes = nodes_of(units()[:count])
            score = self._score(f"{len(nodes)} of {len(recipe.roundings)} nodes in float", recipe, nodes)
            held.extend([units()[:count]] * score.passed)
            return score.has_room or (score.passed and bool(products & {*nodes_of(units()[: count + 1])}))

        try:
            return units()[: bisect.bisect_left(range(len(units())), True, key=holds)]
        except OutOfTime:
            if not held:
                raise
            self._shop.advice.append("Time was up before the search was done; --time-limit gives it longer.")
            return min(held, key=len)

    def _proved(
        self, lowering: Lowering, recipe: Recipe, floats: list[Unit], proof: Proof
    ) -> Repaired | set[str]:
        """Return the repair, or else the nodes that the proof blames."""
        shop, scorer, nodes = self._shop, self._scorer, nodes_of(floats)
        what = f"{_PROOF}, with {len(nodes)} of {len(recipe.roundings)} nodes in float"
        progress.step(what)
        candidate = shop.candidate(self._built(recipe, nodes), self._given)
        scores = scorer.scores(candidate, scorer.searched, scorer.held_out)
        if not all(score.passed for score in scores):
            where = " on a sample that was held out" * scores[0].passed
            shop.note(what, f"it is over the budget{where}", max(score.worst for score in scores))
            return self._retreat(candidate, set())
        result = shop.diagnose(candidate)
        if refused := next((seen for seen in result.examined if seen.refusal), None):
            discard(candidate)  # and no node in float would change that
            raise Unfit(f"the float graph does not run on {refused.case.label} either")
        if isinstance(proved := proof.concluded(result), Flaw):
            shop.note(what, proved.said, worst_error(result.comparison))
            blamed = {
                node for finding in proved.findings if finding.kind != "budget" for node in finding.nodes
            }
            return self._retreat(candidate, _with_readers(candidate.source.graph, blamed))
        self._after = self._figures(candidate, scores)
        refusals = [each.outcome for each in shop.tried if each.what.startswith(_PROOF)]
        if nodes and len(nodes) == len(recipe.roundings):
            shop.advice.append("Nothing is left in low precision. A wider budget would keep some of it.")
        elif refusals:
            shop.advice.append(f"With less in float, the proof failed: {refusals[-1]}.")
        changes = describing.changes(shop, lowering, recipe, floats)
        return Repaired(candidate.source.graph.path, proved, changes)

    def _retreat(self, candidate: OnnxCandidate, blamed: set[str]) -> set[str]:
        discard(candidate)
        self._shop.go_on()
        return blamed

    def _figures(self, candidate: OnnxCandidate, scores: Sequence[Score]) -> tuple[Figures, list[str]]:
        with quietly():
            products = work.products_of(candidate, self._shop.start.case, self._cpu)
        errors = scores[0].worst, scores[1].worst if self._scorer.held_out else None
        size = writing.size_of(candidate.source.graph.path)
        figures = Figures(*errors, work.low_share(products), size, self._scorer.seconds(candidate))
        return figures, [product.node for product in products if not product.low]


def _between(recipe: Recipe) -> list[str]:
    products = {node.name for node in recipe.model.graph if work.is_product(node.op_type)}
    return [name for name in recipe.roundings if name not in products]


def _with_readers(graph: Graph, names: set[str]) -> set[str]:
    """A grid goes when the nodes that read it return to float."""
    found, rounded = set(names), set[str]()
    for node in graph.nodes:
        found.update([node.name] * bool(rounded.intersection(node.input)))
        if node.name in found and graph.kind(node) & (Op.QUANTIZES | Op.DEQUANTIZES):
            rounded.update(node.output)
    return found


def _more(floats: list[Unit], blamed: set[str], units: list[Unit]) -> list[Unit]:
    """Add the units that a finding names, or else enough of the next ones to tell. Empty once all are."""
    rest = [unit for unit in units if unit not in floats]
    if named := [unit for unit in rest if blamed.intersection(unit.nodes)]:
        return [*floats, *named]
    spent = list(itertools.accumulate(unit.effect**2 for unit in rest))
    count = (
        bisect.bisect_left(spent, (1 - _EACH_RETREAT) * spent[-1]) + 1 if rest and spent[-1] else len(rest)
    )
    return [*floats, *rest[:count]] if rest else []
