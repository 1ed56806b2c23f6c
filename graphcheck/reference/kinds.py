"""What the aligner knows about kinds of ops, for torch and ONNX alike."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Iterable

import torch

from graphcheck.graph.ops import kind_of
from graphcheck.precision import PrecisionPolicy, coarsest, of_dtype
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.trace import Op

_SUM = re.compile(
    r"norm|softmax|sum|mean|var|std|prod|avg_?pool|averagepool|reduce|loss|trace|bag|_add$|dist"
)
_SAMPLING = re.compile(r"upsample|resize|grid_?sample|roi_?align|affine_?grid|fft|dft|stft|window")
_FACTORING = re.compile(r"linalg|det$|inverse|solve|cholesky")
# Runtimes approximate these to an absolute accuracy, not a relative one.
_SATURATING = re.compile(r"^(sigmoid|tanh|erfc?|gelu|silu|softplus|mish|[cs]?elu|log_sigmoid.*)$")
_DISCRETE = re.compile(
    r"floor|ceil|round|trunc|^sign|^sgn|frac|remainder|mod$|quantize|^to_copy|^cast|atan2|angle"
)
_COMPUTES_FIRST = re.compile(r"divide|remainder|mod$|atan2|angle|nms|suppression|hist|isclose")
_SLIDING = re.compile(r"frac|remainder|mod$|^to_copy|^cast|atan2|angle")
_JOINING = re.compile(r"^(cat|concat|stack|where|masked_fill|copy|index_put|.*pad(_nd)?|.*scatter(nd)?)$")
_PICKING = re.compile(r"^(index|index_select|gather.*|flip|roll|repeat|tile|slice|split|to_copy|cast)$")
_KEEPING_SMALL = re.compile(r"^(mul|(reduce)?(sum|mean)|a?max|reducemax)$")
_SIZED_NODE = re.compile(
    r"^(Range|Slice|Pad|Tile|Expand|Reshape|Resize|Split|TopK|OneHot|ConstantOfShape"
    r"|NonZero|Compress|Unique|NonMaxSuppression|Loop|If)$"
)
ELEMENTWISE_EPSILONS = 8.0  # exp, log and pow of a vector library are good to a few units in the last place
_DRIFTING_TERMS = 256  # a sum that adds one term after another loses an epsilon for about so many of them
_TIES = ("sort", "topk", "kthvalue", "median", "nanmedian", "mode")


def is_product(step: Step) -> bool:
    """A convolution, matrix product or the like."""
    return Op.PRODUCT in kind_of(step.name)


def runs_experts(step: Step) -> bool:
    """A product that takes each of some groups of rows through another matrix of a stack."""
    return "grouped_mm" in step.name


def policy_of(steps: Iterable[Step]) -> PrecisionPolicy:
    """Return the arithmetic that the reference itself computes these steps in."""
    return coarsest(*map(of_dtype, {value.dtype for step in steps for value in step.outputs}))


def count_products(steps: Iterable[Step]) -> int:
    """Return how deep a span is; the time steps of a recurrent layer do not count."""
    return sum(is_product(step) and not step.inner for step in steps)


def is_recurrent(step: Step) -> bool:
    """A whole recurrent layer; ONNX keeps its gates in another order."""
    return bool(re.search("rnn|lstm|gru", step.name))


def clips(step: Step) -> bool:
    """A ReLU or another op that only limits a range."""
    return step.name in ("relu", "hardtanh", "clamp", "clip")


def saturates(step: Step) -> bool:
    """An op whose error in a correct runtime is a few epsilons of 1, however small the result."""
    return bool(_SATURATING.match(step.name))


def joins(step: Step) -> bool:
    """An op that sets elements of several origins side by side."""
    return bool(_JOINING.match(step.name))


def arranges(step: Step) -> bool:
    """An op each of whose elements is one of its operands' elements, or a fill."""
    return step.moves or joins(step) or bool(_PICKING.match(step.name))


def approximated(step: Step) -> bool:
    """An op that saturates, or only picks, multiplies or averages such results, as a detector's scores do."""
    seen, pending = {step}, [step]
    while pending and not saturates(pending[-1]):
        if arranges(last := pending.pop()) or _KEEPING_SMALL.match(last.name):
            pending += (fresh := {value.step for value in last.inputs if value.step} - seen)
            seen |= fresh
    return bool(pending)


def is_unit(step: Step | None) -> bool:
    """An op whose results lie between 0 and 1, which is then their scale however small they are."""
    return step is not None and step.name in ("softmax", "safe_softmax", "sigmoid")


def is_discrete(step: Step) -> bool:
    """An op that turns a difference of one rounding step into a jump."""
    if any(value.grid for value in step.outputs):
        return not step.moves
    if not any(value.dtype.is_floating_point for value in step.inputs):
        return False
    rounds = step.call is not None and step.call.argument("rounding_mode") is not None
    exact = any(not v.dtype.is_floating_point and not v.dtype.is_complex and v.users for v in step.outputs)
    return rounds or exact or bool(_DISCRETE.search(step.name))


def reads_number(step: Step) -> bool:
    """Python takes a number out of a tensor, as `.item()` and a slice's end do. A truth value is none."""
    return step.name == "local_scalar_dense" and step.inputs[0].dtype != torch.bool


def made_outside(step: Step) -> bool:
    """The step that brings in a tensor made from a list or from numpy."""
    return step.name == "lift_fresh" and step.inputs[0].data is not None


def sized_by_values(step: Step) -> bool:
    """An op whose result's shape may depend on its operands' elements."""
    if step.call is None:  # an ONNX node takes its sizes as tensors
        return bool(_SIZED_NODE.match(step.op))
    return torch.Tag.dynamic_output_shape in getattr(step.call.op, "tags", ()) or "nms" in step.name


def size_operands(step: Step) -> range:
    """Return the positions of the operands whose elements say how large a result to allocate."""
    if step.name in ("range", "constantofshape", "repeat_interleave", "bincount"):
        return range(len(step.inputs))
    grows = step.name in ("expand", "tile", "pad", "resize", "onehot")
    return range(1, len(step.inputs)) if grows else range(0)


def takes_whole_steps(step: Step) -> bool:
    """A discrete op whose result stays as it is between jumps, unlike a remainder or a float cast."""
    if not is_discrete(step) or not step.outputs:
        return False
    return not step.outputs[-1].dtype.is_floating_point or not _SLIDING.search(step.name)


def quantizes(step: Step) -> bool:
    """An op that rounds to a grid, where a healthy runtime may land on the next step."""
    return "quantize" in step.name or any(value.grid for value in step.outputs)


def step_of_grid(value: Value) -> float | None:
    """Return the step between the numbers that a value can hold, if the model itself rounded it to a grid."""
    if value.grid:
        return value.grid[0]
    step = value.step
    while step is not None and step.moves and step.inputs:
        step = step.inputs[0].step
    if step is None or not step.name.startswith(("dequantize_per_tensor", "fake_quantize_per_tensor")):
        return None
    if step.call is None or not value.dtype.is_floating_point:
        return None
    scale = step.call.argument("scale")
    if isinstance(scale, float):
        return scale
    stored = step.inputs[1].data if len(step.inputs) > 1 else None
    return None if stored is None else float(stored)


def chooses_exactly(step: Step) -> bool:
    """A discrete op that computes nothing before it chooses, so that equal operands leave it no near tie."""
    scales = step.call is not None and (step.call.argument("rounding_mode") or step.call.argument("decimals"))
    return not (scales or quantizes(step) or _COMPUTES_FIRST.search(step.name))


def leaves_ties_open(step: Step) -> bool:
    """An op for which torch does not say which of two equal elements it picks."""
    return step.name in _TIES and step.call is not None and not step.call.argument("stable")


def selection_axis(step: Step) -> int | None:
    """Return the axis along which an op picks elements by their size, and gives their indices last."""
    if (
        step.name not in (*_TIES, "argmax", "argmin", "max", "min")
        or step.outputs[-1].dtype.is_floating_point
    ):
        return None
    before = step.inputs[0].shape
    after = (*step.outputs[-1].shape, 0)  # the 0 stands for a last axis that the op removed
    shortened = next((axis for axis, size in enumerate(before) if size != after[axis]), None)
    return step.call.argument("dim") if step.call else shortened


def reduction_length(step: Step) -> int:
    """Return how many terms add up to one element of the result."""
    if not step.inputs or not step.outputs or step.moves:
        return 1
    name, first, result = step.name, step.inputs[0], step.outputs[0]
    if is_product(step):
        if "conv" in name and len(step.inputs) > 1 and step.inputs[1].shape:
            weight = step.inputs[1]
            return weight.size // max(min(weight.shape[0], *result.shape[1:2] or (1,)), 1)
        lengths = [size for value in step.inputs for size in value.shape[-2:]] or [1]
        if is_recurrent(step):
            return max(lengths) * max(first.shape[:1] or (1,))
        left = [value for value in step.inputs if len(value.shape) > 1][-2:]
        return left[0].shape[-1] if len(left) == 2 and name.endswith("mm") else max(lengths)
    if not _SUM.search(name):
        return 1
    if "batch" in name and not (step.call and step.call.argument("training")):
        return 1
    if "group" in name and len(step.outputs) > 1:
        return first.size // max(step.outputs[1].size, 1)
    if re.search("group|instance|batch", name):
        return first.size // max(math.prod(first.shape[: 1 if "group" in name else 2]), 1)
    if result.size < first.size:
        return first.size // max(result.size, 1)
    if "layer_norm" in name and len(step.outputs) > 1:
        return first.size // max(step.outputs[1].size, 1)
    axis = step.call.argument("dim") if step.call else None
    return first.shape[axis] if isinstance(axis, int) and first.shape else max(first.shape, default=1)


def rounding_steps(step: Step) -> float:
    """Return how many epsilons a correct runtime may differ by, on well-conditioned inputs."""
    if step not in _ROUNDING_STEPS:  # each of a cache's hundred outputs asks it of every step
        _ROUNDING_STEPS[step] = _rounding_steps(step)
    return _ROUNDING_STEPS[step]


_ROUNDING_STEPS: weakref.WeakKeyDictionary[Step, float] = weakref.WeakKeyDictionary()


def _rounding_steps(step: Step) -> float:
    if step.moves:
        return 0.0
    length = reduction_length(step)
    if _SAMPLING.search(step.name) or _FACTORING.search(step.name):
        # Coordinates and angles are computed in float32, so their error grows with the axis.
        sizes = [size for value in (*step.inputs[:1], *step.outputs[:1]) for size in value.shape[-2:]]
        return 2 * (ELEMENTWISE_EPSILONS + max(sizes, default=1))
    if is_product(step):
        return ELEMENTWISE_EPSILONS + math.sqrt(length) / 2
    # A runtime may add one term after another, where torch adds in pairs; a long sum then drifts.
    return ELEMENTWISE_EPSILONS + (math.sqrt(length) + length / _DRIFTING_TERMS if length > 1 else 0.0)
