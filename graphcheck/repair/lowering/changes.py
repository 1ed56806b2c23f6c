"""Lists what a lowering changed, and why."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphcheck.graph.names import module_of
from graphcheck.repair import surgery
from graphcheck.repair.lowering.float_graph import WRAPPER
from graphcheck.repair.lowering.products import is_product
from graphcheck.repair.lowering.ranking import NodeGroup, nodes_of
from graphcheck.repair.lowering.recipes import OUTPUTS, Lowering, Recipe, RecipeStep
from graphcheck.repair.workshop import Workshop
from graphcheck.report.wording import counted, culprits, reason
from graphcheck.results import Change


def list_changes(shop: Workshop, lowering: Lowering, recipe: Recipe, floats: list[NodeGroup]) -> list[Change]:
    """Return the recipe's steps, what went back to float, and the faults that left with the old nodes."""
    steps = _steps_of(lowering, recipe, floats)
    opset_before = surgery.opset_of(shop.first_sample.candidate.source.graph.model)
    opset_after = surgery.opset_of(recipe.model)
    if opset_after != opset_before:
        why = "the float graph has that opset, or a scale for each channel needs it"
        steps.append(RecipeStep(f"raised the opset from {opset_before} to {opset_after}", why))

    return [*(_change_of_step(step, recipe, shop) for step in steps), *of_mended_faults(shop)]


def nodes_in_code(shop: Workshop, lowering: Lowering, recipe: Recipe, floats: list[NodeGroup]) -> list[str]:
    """Return the nodes that the lines of those changes leave in float."""
    nodes: list[str] = []
    for step in _steps_of(lowering, recipe, floats):
        if _code_works(step, shop):
            nodes += step.nodes_in_code
    return nodes


def of_mended_faults(shop: Workshop) -> list[Change]:
    """Return a change for each layer of the first file that was wrong, and not only rounded."""
    changes = []
    for finding in shop.first.comparison.findings:
        if finding.severity == "error" and finding.kind not in ("budget", "precision"):
            what = f"converted {culprits(finding)[0]} again"
            changes.append(Change(finding.modules, finding.nodes, what, reason(finding)))
    return changes


def _steps_of(lowering: Lowering, recipe: Recipe, floats: list[NodeGroup]) -> list[RecipeStep]:
    if recipe.is_all_float(nodes_of(floats)):
        return [
            RecipeStep(
                "returned every node to float", "no file in low precision passed", _real_nodes_of(floats)
            )
        ]
    return [*recipe.steps, *_steps_back_to_float(lowering, recipe, floats)]


def _real_nodes_of(groups: Sequence[NodeGroup]) -> list[str]:
    return [name for name in nodes_of(groups) if name != OUTPUTS]


def _steps_back_to_float(lowering: Lowering, recipe: Recipe, floats: list[NodeGroup]) -> list[RecipeStep]:
    """Return a step for the nodes between products that went back to float, and then one for the products."""
    ops = {OUTPUTS: "the outputs"} | {node.name: node.op_type for node in recipe.model.graph}
    products = [group for group in floats if is_product(ops[group.nodes[0]])]
    others = [group for group in floats if not is_product(ops[group.nodes[0]])]

    steps = []
    if others:
        subject = f"{counted(len(nodes_of(others)), 'node')} other than MatMul and Conv"
        steps.append(_step_back_to_float(subject, others, ops, lowering))
    if products:
        subject = counted(len(nodes_of(products)), "layer")
        steps.append(_step_back_to_float(subject, products, ops, lowering))
    return steps


def _step_back_to_float(
    subject: str, groups: Sequence[NodeGroup], ops: Mapping[str, str], lowering: Lowering
) -> RecipeStep:
    distinct_ops = dict.fromkeys(ops[name] for name in nodes_of(groups))
    what = f"left {subject} in float ({', '.join(distinct_ops)})"

    worst = max(groups, key=lambda group: group.effect)
    culprit = ops[OUTPUTS] if worst.nodes[0] == OUTPUTS else worst.nodes[0]
    if len(worst.nodes) > 1:
        culprit += f" and {len(worst.nodes) - 1} like it"
    why = f"they add the most error for the work that they save: {worst.effect:.2g} from {culprit} alone"

    nodes = _real_nodes_of(groups)
    code = lowering.code_for_floats(nodes) if nodes else None
    return RecipeStep(what, why, nodes, code, nodes_in_code=nodes)


def _change_of_step(step: RecipeStep, recipe: Recipe, shop: Workshop) -> Change:
    """Return a step with its modules, and with its code only if that would work on the user's own graph."""
    modules = _modules_of(step.nodes, recipe.model, was_exported=shop.job.reference.graph is None)
    code = step.code if _code_works(step, shop) else None
    return Change(modules or [""], list(step.nodes), step.what, step.why, code)


def _code_works(step: RecipeStep, shop: Workshop) -> bool:
    """Say whether the user's own graph has the nodes that a step's code names. It may name them otherwise."""
    users_graph = shop.job.reference.graph or shop.first_sample.candidate.source.graph
    users_names = {node.name for node in users_graph.nodes if not users_graph.is_numbered(node)}
    return users_names.issuperset(step.nodes_in_code)


def _modules_of(names: Sequence[str], model: ir.Model, *, was_exported: bool) -> list[str]:
    """Name the modules of some nodes, as far as their exporter noted them; a node is otherwise its own."""
    nodes = {node.name: node for node in model.graph}
    modules = []
    for name in names:
        module = module_of(ir.to_proto(nodes[name])) if name in nodes else None
        if not module:
            modules.append(name)
        elif was_exported:
            modules.append(module.removeprefix(f"{WRAPPER}."))
        else:
            modules.append(module)
    return list(dict.fromkeys(modules))
