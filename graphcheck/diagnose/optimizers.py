"""Finds which of onnxruntime's graph optimizers spoils a graph."""

from __future__ import annotations

from collections.abc import Sequence

from graphcheck.errors import ProviderError
from graphcheck.examine.examination import Examination
from graphcheck.options import OPT_LEVELS
from graphcheck.tensors.metrics import difference

# The names that `disabled_optimizers` takes; onnxruntime passes over those it does not know.
# Those that prepare the way for others come last, so that the one that does the harm is found first.
NAMES = """
    CastChainElimination CastElimination ClipQuantRewrite ConvAddFusion ConvBNFusion ConvMulFusion DivMulFusion
    EliminateDropout EliminateSlice ExpandElimination FuseReluClip GemmSumFusion GemmTransposeFusion
    LabelEncoderFusion MatMul_BatchNormalization_Fusion NoopElimination NotWhereFusion Pad_Fusion
    PreShapeNodeElimination ReluQuantRewrite UnsqueezeElimination AttentionFusion BiasDropoutFusion BiasGeluFusion
    BiasSoftmaxFusion ConvActivationFusion ConvAddActivationFusion DoubleQDQPairsRemover DynamicQuantizeMatMulFusion
    EmbedLayerNormFusion FastGeluFusion FuseFp16InitializerToFp32NodeTransformer GatherSliceToSplitFusion
    GatherToSliceFusion GatherToSplitFusion GeluApproximation GeluFusion GeluFusionL1 GeluFusionL2
    GemmActivationFusion GroupQueryAttentionFusion LayerNormFusion LayerNormFusionL1 LayerNormFusionL2
    MatMulActivationFusion MatMulAddFusion MatMulIntegerToFloatFusion MatMulNBitsFusion MatMulScaleFusion
    MatmulTransposeFusion NchwcTransformer NhwcTransformer QDQFinalCleanupTransformer QDQPropagationTransformer
    QDQS8ToU8Transformer QDQSelectorActionTransformer QuickGeluFusion ReshapeFusion SimplifiedLayerNormFusion
    SkipLayerNormFusion SliceConcatToSpaceToDepthFusion TransposeOptimizer TransposeOptimizer_CPUExecutionProvider
    WeightBiasQuantization WhereDummyDq CommonSubexpressionElimination ConstantSharing EliminateIdentity
    ConstantFolding
""".split()  # noqa: SIM905


def workaround(seen: Examination) -> str | None:
    """Name the one optimizer to disable, or else the highest level that works."""
    level = seen.target.opt_level
    levels = [lower for lower in OPT_LEVELS[: OPT_LEVELS.index(level)][::-1] if _works(seen, lower)][:1]
    if not levels:
        return None
    advice = f"--opt-level {levels[0]}"
    if seen.target.worker.provider.compiles or not _works(seen, level, NAMES):
        return advice
    low, high = 0, len(NAMES)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if _works(seen, level, NAMES[:middle]) else (middle, high)
    if not _works(seen, level, NAMES[low:high]):
        return advice
    return f'pass disabled_optimizers=["{NAMES[low]}"] to InferenceSession, or use {advice}'


def _works(seen: Examination, level: str, disabled: Sequence[str] = ()) -> bool:
    """Say whether the outputs are right again or, beside other faults, those of the graph as written."""
    try:
        outputs = seen.target.run_with(seen.feeds, level, disabled)
    except ProviderError:
        return False
    if seen.refusal:
        return True
    judged, written = seen.judged(outputs), seen.written[1].outputs() if seen.written else {}
    for position in seen.failing:
        before, name = seen.outputs[position], seen.pairs.get(position, "")
        after = judged.get(position)
        right = (
            after is not None and after.passed and (after.limit is not None or after.error < before.error / 2)
        )
        restored = (
            name in written
            and any(
                cause.finding.stage != "runtime-optimizer"
                for cause in seen.causes[:0] or seen.written[0].causes
            )  # type: ignore[index]
            and not seen.target.worker.provider.compiles
            and written[name].shape == outputs[name].shape
            and difference(written[name].read(), outputs[name].read()).error <= (before.limit or 0)
        )
        if not (right or restored):
            return False
    return bool(seen.failing)
