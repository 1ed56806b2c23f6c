"""Says what to do next where no repair passed, and no search knew a remedy of its own."""

from __future__ import annotations

from graphcheck.loading import trees
from graphcheck.repair.workshop import Workshop
from graphcheck.report import wording
from graphcheck.results import Comparison, Finding

_FROM_THE_MODEL = "Check that the file was made from this model and these weights, and export it again."
_FOR_A_STAGE = {
    "capture": "Change that code so that it takes the same path while it is exported, and export again.",
    "translation": "Write that op in another way, or export with another --exporter or --opset.",
    "onnx-optimizer": "Export with optimize=False, and check that file with compare.",
    "runtime-optimizer": "Deploy at a lower level of optimization, and check that with compare --opt-level.",
    "kernel": "Deploy on another provider, or another version of it, and check that with compare --ep.",
    "inputs": "Let to_onnx_inputs compute what the model does.",
}
_FOR_POSITIONS = (
    "The file has no input position_ids, and goes wrong only after the prompt, so it may not know how far "
    "the text has come. Export it again with position_ids among its inputs, and feed that at each step."
)


def after_failure(shop: Workshop, comparison: Comparison) -> list[str]:
    """Return at least one thing that the user can do about the first file, whose report this is."""
    if comparison.verdict == "error":
        return ["Nothing could be compared, so no repair can be checked. The lines 'not checked' say why."]
    errors = [finding for finding in comparison.findings if finding.severity == "error"]
    faults = [finding for finding in errors if finding.kind != "budget"]
    if faults:
        return _for_a_fault(faults[0], shop)
    if errors:
        return [
            "No layer is wrong, but their rounding adds up. Allow more with --max-error or a --metric"
            " bound, or convert the model again with the layers that cost most left in float."
        ]
    return ["Run compare with --probe, which shows where the file fails; the attempts above say on what."]


def _for_a_fault(finding: Finding, shop: Workshop) -> list[str]:
    place = wording.culprits(finding)[0] if any(finding.modules[:1]) else wording.MODEL_IN_WORDS
    if finding.source:
        place += f" ({finding.source})"
    remedy = finding.workaround or _FOR_A_STAGE.get(finding.stage or "", _FROM_THE_MODEL)
    steps = [
        f"No change of the file mends {place}. {wording.sentence(remedy.rstrip('.'))}.",
        "compare --repro DIR writes a script that shows the fault. If the deviation is meant, name its module"
        " with --accept.",
    ]
    if finding.step and _lacks_positions(shop):
        steps.insert(0, _FOR_POSITIONS)
    return steps


def _lacks_positions(shop: Workshop) -> bool:
    """Say whether the model can be told its tokens' positions, and the file that takes the steps cannot."""
    module = shop.job.reference.subject.module
    ports = shop.first.files.step.interface.input_names
    if module is None or {"position_ids", "cache_position"}.intersection(ports):
        return False
    return any(parameter.name == "position_ids" for parameter in trees.parameters(module))
