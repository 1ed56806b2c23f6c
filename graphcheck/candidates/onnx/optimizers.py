"""Finds which of onnxruntime's graph optimizers spoils a graph."""

from __future__ import annotations

import json
from collections.abc import Sequence

from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.tapped import tapped_of
from graphcheck.check.call.examination import Examination
from graphcheck.errors import ProviderError
from graphcheck.explain.explainer import Workaround
from graphcheck.options import OPT_LEVELS
from graphcheck.results import Output
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.metrics import difference

# The names that `disabled_optimizers` takes; onnxruntime passes over those it does not know.
# Those that prepare the way for others come last, so that the one that does the harm is found first.
NAMES = """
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


def workaround(seen: Examination[OnnxCandidate]) -> Workaround | None:
    """Name the one optimizer to disable, or else the highest level that works."""
    level = seen.candidate.loaded.opt_level
    levels = [lower for lower in OPT_LEVELS[: OPT_LEVELS.index(level)][::-1] if _works(seen, lower)][:1]
    if not levels:
        return None
    advice = f"--opt-level {levels[0]}"
    if seen.candidate.loaded.worker.provider.compiles or not _works(seen, level, NAMES):
        return Workaround(advice)
    # Disabling one fusion may let a similar one do the same harm, so go on until the set is enough.
    needed: list[str] = []
    high = len(NAMES)
    while len(needed) < _MOST_NAMED:
        low = 0
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if _works(seen, level, [*needed, *NAMES[:middle]]) else (middle, high)
        needed, high = [NAMES[low], *needed], low
        if _works(seen, level, needed):
            keyword = f"disabled_optimizers={json.dumps(needed)}"
            code = f"onnxruntime.InferenceSession(path, {keyword})  # for a file without this change"
            return Workaround(f"pass {keyword} to InferenceSession, or use {advice}", code)
    return Workaround(advice)


def _works(seen: Examination[OnnxCandidate], level: str, disabled: Sequence[str] = ()) -> bool:
    """Say whether the outputs are right again or, beside other faults, those of the graph as written."""
    try:
        outputs = seen.candidate.loaded.run_with(seen.candidate.feeds(seen.case).arrays, level, disabled)
    except ProviderError:  # so it is no workaround
        return False
    if seen.refusal:
        return True
    judged = seen.measured(outputs)
    return bool(seen.failing) and all(
        position in judged
        and (_is_right(seen.outputs[position], judged[position]) or _as_written(seen, position, outputs))
        for position in seen.failing
    )


def _is_right(before: Output, after: Output) -> bool:
    """Within a wide budget, passing is not enough."""
    return after.passed and after.error < before.error / 2


def _as_written(seen: Examination[OnnxCandidate], position: int, outputs: Outputs) -> bool:
    if seen.written is None or not seen.written.causes or seen.alignment is seen.written:
        return False
    name = seen.pairs[position]
    written, limit = tapped_of(seen).results().get(name), seen.outputs[position].limit or 0
    if written is None or written.shape != outputs[name].shape:
        return False
    return difference(written.read(), outputs[name].read()).error <= limit
