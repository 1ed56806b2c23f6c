"""Lists what a lowering changed, and why."""

from __future__ import annotations

from collections.abc import Iterator

from graphcheck.repair import surgery
from graphcheck.repair.lowering import original, work
from graphcheck.repair.lowering.ranking import Unit, nodes_of
from graphcheck.repair.lowering.recipes import OUTPUTS, Lowering, Recipe, RecipeStep
from graphcheck.repair.workshop import Workshop
from graphcheck.report.wording import counted, reason
from graphcheck.results import Change


def changes(shop: Workshop, lowering: Lowering, recipe: Recipe, floats: list[Unit]) -> list[Change]:
    """Return the recipe's steps, what went back to float, and the faults that left with the old nodes."""
    steps, nodes = [*recipe.steps, *_returned(lowering, recipe, floats)], nodes_of(floats)
    if nodes and len(nodes) == len(recipe.roundings):
        steps = [RecipeStep("returned every node to float", "no low file passed", [*filter(None, nodes)])]
    opsets = surgery.opset_of(shop.start.candidate.source.graph.model), surgery.opset_of(recipe.model)
    if opsets[0] != opsets[1]:
        why = "the float graph has that opset, or a scale for each channel needs it"
        steps.append(RecipeStep("raised the opset from {} to {}".format(*opsets), why))
    found = shop.first.comparison.findings
    faults = [f for f in found if f.severity == "error" and f.kind not in ("budget", "precision")]
    mended = [
        Change(f.modules, f.nodes, f"made {f.modules[0] or 'its nodes'} anew", reason(f)) for f in faults
    ]
    return [*(_change(shop, recipe, step) for step in steps), *mended]


def _change(shop: Workshop, recipe: Recipe, step: RecipeStep) -> Change:
    own = shop.job.reference.graph
    modules = original.modules_of(recipe.model, step.nodes, wrapped=own is None) or [""]
    # The user's own graph may name its nodes otherwise, or not at all.
    graph = own or shop.start.candidate.source.graph
    named = {node.name for node in graph.nodes if not graph.is_numbered(node)}
    foreign = step.code and any(repr(name) in step.code for name in {*step.nodes} - named)
    return Change(modules, list(step.nodes), step.what, step.why, None if foreign else step.code)


def _returned(lowering: Lowering, recipe: Recipe, floats: list[Unit]) -> Iterator[RecipeStep]:
    """Describe the nodes that went back to float: the others first, then the products."""
    ops = {OUTPUTS: "the outputs", **{node.name: node.op_type for node in recipe.model.graph}}
    for noun, products in (("node", False), ("product", True)):
        if not (units := [unit for unit in floats if work.is_product(ops[unit.nodes[0]]) == products]):
            continue
        nodes, worst = [*filter(None, nodes_of(units))], max(units, key=lambda unit: unit.effect)
        kinds = ", ".join(dict.fromkeys(ops[name] for name in nodes_of(units)))
        alike = f" and {len(worst.nodes) - 1} like it" * (len(worst.nodes) > 1)
        why = "they cost the outputs most for the work that they save: "
        why += f"{worst.effect:.2g} for {worst.nodes[0] or ops[OUTPUTS]}{alike} alone"
        code = lowering.code(nodes) if nodes else None
        where = "" if products else " between products"
        yield RecipeStep(
            f"left {counted(len(nodes_of(units)), noun)}{where} in float ({kinds})", why, nodes, code
        )
