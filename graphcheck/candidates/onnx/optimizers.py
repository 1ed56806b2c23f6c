"""Finds which of onnxruntime's graph optimizers spoils a graph.

The idea: if disabling all optimizers cures a fault, bisection finds the shortest start of their list that
does, and its last one is needed. Disabling that one may let a similar fusion do the same harm, so the search
goes on among those before it, until the needed ones are enough.

The invariant: whatever is advised was run, and was seen to work.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.tapped import tapped_of
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.observing import paired
from graphcheck.errors import ProviderError
from graphcheck.explain.explainer import Workaround
from graphcheck.interface.candidate import Observation
from graphcheck.options import OPT_LEVELS
from graphcheck.results import Output
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.metrics import difference

Seen = Examination[OnnxCandidate]

# The names that `disabled_optimizers` takes; onnxruntime passes over those it does not know.
# Those that prepare the way for others come last, so that the one that does the harm is found first.
_OPTIMIZERS = """
    CastChainElimination CastElimination ClipQuantRewrite ConvAddFusion ConvBNFusion ConvMulFusion
    DivMulFusion EliminateDropout EliminateSlice ExpandElimination FuseReluClip GemmSumFusion
    GemmTransposeFusion LabelEncoderFusion MatMul_BatchNormalization_Fusion NoopElimination NotWhereFusion
    Pad_Fusion PreShapeNodeElimination ReluQuantRewrite UnsqueezeElimination AttentionFusion
    BiasDropoutFusion BiasGeluFusion BiasSoftmaxFusion ConvActivationFusion ConvAddActivationFusion
    DoubleQDQPairsRemover DynamicQuantizeMatMulFusion EmbedLayerNormFusion FastGeluFusion
    FuseFp16InitializerToFp32NodeTransformer GatherSliceToSplitFusion GatherToSliceFusion
    GatherToSplitFusion GeluApproximation GeluFusion GeluFusionL1 GeluFusionL2 GemmActivationFusion
    GroupQueryAttentionFusion LayerNormFusion LayerNormFusionL1 LayerNormFusionL2 MatMulActivationFusion
    MatMulAddFusion MatMulIntegerToFloatFusion MatMulNBitsFusion MatMulScaleFusion MatmulTransposeFusion
    NchwcTransformer NhwcTransformer QDQFinalCleanupTransformer QDQPropagationTransformer
    QDQS8ToU8Transformer QDQSelectorActionTransformer QuickGeluFusion ReshapeFusion
    SimplifiedLayerNormFusion SkipLayerNormFusion SliceConcatToSpaceToDepthFusion TransposeOptimizer
    TransposeOptimizer_CPUExecutionProvider WeightBiasQuantization WhereDummyDq
    CommonSubexpressionElimination ConstantSharing EliminateIdentity ConstantFolding
""".split()  # noqa: SIM905
_MOST_NAMED = 4  # a longer list is worse advice than a lower level
_CLEARLY_BETTER = 2  # a cure leaves so many times less error; within a wide budget, passing is not enough


def workaround(seen: Seen) -> Workaround | None:
    """Return the few optimizers to disable, or else the highest level that works; None if none does."""
    lower_level = _highest_working_level(seen)
    if lower_level is None:
        return None
    flag = f"--opt-level {lower_level}"
    harmful = _harmful_optimizers(seen)
    if not harmful:
        return Workaround(flag)
    keyword = f"disabled_optimizers={json.dumps(harmful)}"
    code = f"onnxruntime.InferenceSession(path, {keyword})  # for a file without this change"
    return Workaround(f"pass {keyword} to InferenceSession, or use {flag}", code)


def _highest_working_level(seen: Seen) -> str | None:
    lower_levels = OPT_LEVELS[: OPT_LEVELS.index(seen.candidate.loaded.opt_level)]
    for level in reversed(lower_levels):
        if _works(seen, level):
            return level
    return None


def _harmful_optimizers(seen: Seen) -> list[str]:
    """Return the optimizers without which the deployed level works; nothing unless a few are enough."""
    level = seen.candidate.loaded.opt_level
    if seen.candidate.compiles or not _works(seen, level, _OPTIMIZERS):
        return []
    harmful: list[str] = []
    suspects = len(_OPTIMIZERS)
    while len(harmful) < _MOST_NAMED:
        position = _last_needed(seen, level, harmful, suspects)
        harmful.insert(0, _OPTIMIZERS[position])
        if _works(seen, level, harmful):
            return harmful
        suspects = position
    return []


def _last_needed(seen: Seen, level: str, disabled: list[str], suspects: int) -> int:
    """Return the position of the last optimizer that has to go, besides the `disabled` ones.

    It is known to be enough that the first `suspects` go.
    """
    too_few = 0
    enough = suspects
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if _works(seen, level, [*disabled, *_OPTIMIZERS[:middle]]):
            enough = middle
        else:
            too_few = middle
    return too_few


def _works(seen: Seen, level: str, disabled: Sequence[str] = ()) -> bool:
    """Say whether the outputs are right again or, beside other faults, those of the graph as written."""
    try:
        outputs = seen.candidate.loaded.run_with(seen.candidate.feeds(seen.case).arrays, level, disabled)
    except ProviderError:  # so it is no workaround
        return False
    if seen.refusal:
        return _are_right(seen, outputs)
    if not seen.failing:
        return False

    measured = seen.measured(outputs)
    for position, output in measured.items():
        before = seen.outputs.get(position)
        was_plainly_right = before and before.passed and not before.excuse and before.kind == "value"
        if was_plainly_right and not output.passed:
            return False
    for position in seen.failing:
        if position not in measured:
            return False
        is_cured = _is_cured(before=seen.outputs[position], after=measured[position])
        if not is_cured and not _is_as_written(seen, position, outputs):
            return False
    return True


def _are_right(seen: Seen, outputs: Outputs) -> bool:
    """Say whether the outputs of a graph that ran only at another level are the model's."""
    ran = seen.but(observation=Observation(outputs))
    measured = ran.but(pairing=paired(ran)).measured(outputs)
    fixed = [output for position, output in measured.items() if not seen.case.tape.outputs[position].random]
    return bool(measured) and all(output.passed for output in fixed)


def _is_cured(*, before: Output, after: Output) -> bool:
    return after.passed and after.error < before.error / _CLEARLY_BETTER


def _is_as_written(seen: Seen, position: int, outputs: Outputs) -> bool:
    """Say whether an output is left with only the faults that the graph has before any optimizer runs."""
    if seen.written is None or not seen.written.causes or seen.alignment is seen.written:
        return False
    name = seen.pairs[position]
    written = tapped_of(seen).results().get(name)
    if written is None or written.shape != outputs[name].shape:
        return False
    limit = seen.outputs[position].limit or 0
    return difference(written.read(), outputs[name].read()).error <= limit
