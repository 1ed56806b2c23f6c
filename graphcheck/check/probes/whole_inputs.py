"""The probes of `--probe` that change whole inputs, and so need no search.

Most change all inputs of one kind (floats, integers or masks) in the same way, and leave the others alone.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator

import torch

from graphcheck.check.probes.contents import is_binary_mask, is_integer_type
from graphcheck.check.probes.probe import Change, Probe, replacing
from graphcheck.reference.tape import Tape, Value

_SCALE = 0.75  # of redrawn floats, so that their extremes change too
_OFFSET = 1000  # its square leaves float32 one digit of a variance of 1
_FLOAT_FACTORS = (8, 32, 128)
_INTEGER_FACTORS = (2, 4, 16, 1024)
_ATTENDS = re.compile("softmax|attention")
_NORMALIZES = re.compile(r"(?<!batch)_norm|^(norm|var|std|mean|cdist|euclidean_dist)")
_TESTS_FOR_NONFINITE = ("isnan", "isinf", "nan_to_num", "nansum")

_Edit = Callable[[torch.Tensor], torch.Tensor]  # it gets a copy, which it may overwrite


def probes(tape: Tape, generator: torch.Generator) -> Iterator[Probe]:
    """Yield those for any model, and some that one kind of op anywhere on the tape asks for."""
    ops = {step.name for step in tape.steps if step.inputs and step.inputs[0].dynamic}
    yield from _ordinary_probes(generator)
    yield from _magnitude_probes(generator)
    yield from _degenerate_probes()
    yield from _pattern_probes(generator)
    yield from _mask_probes(attends=any(_ATTENDS.search(op) for op in ops))
    if any(_NORMALIZES.search(op) for op in ops):
        yield from _norm_probes()
    yield from _expected_nonfinite_probes(tape)


def _ordinary_probes(generator: torch.Generator) -> Iterator[Probe]:
    yield Probe("other values", _of_all_but_masks(functools.partial(_redrawn, generator=generator)))
    yield Probe("padding", _of_masks(_padded))
    yield Probe("duplicates", _of_all_but_masks(_with_duplicates))
    yield _float_probe("zeros", torch.zeros_like)
    yield Probe("integers at zero", _of_integers(torch.zeros_like))
    yield _float_probe("negative values", lambda floats: -floats.abs())
    yield _float_probe("halves and whole numbers", lambda floats: (floats * 4).round() / 2)


def _magnitude_probes(generator: torch.Generator) -> Iterator[Probe]:
    yield _float_probe("values / 1000", lambda floats: floats / 1000)
    for factor in _FLOAT_FACTORS:
        yield _float_probe(f"values x {factor}", functools.partial(torch.mul, other=factor))
    for factor in _INTEGER_FACTORS:
        larger = functools.partial(_larger_integers, factor=factor, generator=generator)
        yield Probe(f"integers x {factor}", _of_integers(larger))
    yield Probe("negative integers", _of_integers(_negated_integers))


def _degenerate_probes() -> Iterator[Probe]:
    yield Probe("values x 100000", _of_floats(lambda floats: floats * 1e5), degenerate=True)
    yield Probe("a fully masked row", _of_masks(_with_last_entry_masked), degenerate=True)
    yield Probe("a NaN", _of_floats(lambda floats: _with_one(floats, torch.nan)), degenerate=True)
    yield Probe("an infinity", _of_floats(lambda floats: _with_one(floats, torch.inf)), degenerate=True)


def _pattern_probes(generator: torch.Generator) -> Iterator[Probe]:
    def noise_like(floats: torch.Tensor) -> torch.Tensor:
        return torch.randn(floats.shape, generator=generator).to(floats)

    def noise_if_zeros(floats: torch.Tensor) -> torch.Tensor:
        return floats if floats.any() else noise_like(floats)

    def with_some_zeros(floats: torch.Tensor) -> torch.Tensor:
        return torch.where(noise_like(floats) > 0, floats, floats * 0)  # a zero keeps the element's sign

    yield _float_probe("noise in place of zeros", noise_if_zeros)
    yield _float_probe("some zeros", with_some_zeros)
    yield _float_probe("a row of zeros", lambda floats: _with_last_row(floats, 0.0))
    yield _float_probe("positive values", torch.abs)
    yield Probe("integers in reverse", _of_integers(_reversed))


def _mask_probes(*, attends: bool) -> Iterator[Probe]:
    # Causal attention to a row that starts with padding is attention to nothing.
    yield Probe("padding in front", _of_masks(lambda mask: _padded(mask).flip(-1)), degenerate=attends)
    # A fused attention may take a mask for a length, as onnxruntime's do.
    with_holes = functools.partial(_keeping_only, positions=slice(0, None, 2))
    yield Probe("a mask with holes", _of_masks(with_holes), degenerate=attends)
    yield Probe("a mask of one position", _of_masks(functools.partial(_keeping_only, positions=slice(1))))


def _norm_probes() -> Iterator[Probe]:
    """Yield the probes for a model that computes a variance or a norm.

    A variance in one pass cancels on an offset, and an epsilon counts only beside a small one.
    """
    yield _float_probe(f"values + {_OFFSET}", lambda floats: floats + _OFFSET)
    yield _float_probe("values / 1000000", lambda floats: floats / 1e6)
    yield _float_probe("values / 10000000000", lambda floats: floats / 1e10)
    yield _float_probe("a constant row", lambda floats: _with_last_row(floats, 1.0))


def _expected_nonfinite_probes(tape: Tape) -> Iterator[Probe]:
    """Yield NaN and infinity for each input in which the model looks for them, and so expects them."""
    for value in filter(_is_tested_for_nonfinite, tape.inputs):
        for special in (torch.nan, torch.inf, -torch.inf):
            change = replacing({value.name: _with_one(value.data.flip(-1), special)})
            yield Probe(f"{special} in {value.name}, which the model tests for", change, in_range=False)


def _is_tested_for_nonfinite(value: Value) -> bool:
    if not (value.dtype.is_floating_point and value.shape and value.size):
        return False
    for step in value.users:
        compares_it_with_itself = step.name in ("eq", "ne") and step.inputs == [value, value]
        if step.name in _TESTS_FOR_NONFINITE or compares_it_with_itself:
            return True
    return False


# Which inputs an edit is for.


def _float_probe(name: str, edit: _Edit) -> Probe:
    """Return a probe that edits the floats, which may take them out of the sample's range."""
    return Probe(name, _of_floats(edit), in_range=False)


def _of_floats(edit: _Edit) -> Change:
    return _only_where(lambda tensor: tensor.is_floating_point() and not is_binary_mask(tensor), edit)


def _of_integers(edit: _Edit) -> Change:
    return _only_where(lambda tensor: is_integer_type(tensor.dtype) and not is_binary_mask(tensor), edit)


def _of_masks(edit: _Edit) -> Change:
    return _only_where(lambda tensor: tensor.dim() > 0 and is_binary_mask(tensor), edit)


def _of_all_but_masks(edit: _Edit) -> Change:
    return _only_where(lambda tensor: not is_binary_mask(tensor), edit)


def _only_where(applies: Callable[[torch.Tensor], bool], edit: _Edit) -> Change:
    return lambda _path, tensor: edit(tensor) if applies(tensor) else tensor


# The edits.


def _redrawn(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return a tensor drawn anew from its own elements."""
    picks = torch.randint(tensor.numel(), tensor.shape, generator=generator)
    drawn = tensor.flatten()[picks.to(tensor.device)]
    return drawn * _SCALE if tensor.is_floating_point() else drawn


def _with_duplicates(tensor: torch.Tensor) -> torch.Tensor:
    """Repeat every second entry along each axis, which makes ties and repeated indices."""
    for axis, size in enumerate(tensor.shape):
        each_even_twice = torch.arange(size, device=tensor.device) // 2 * 2
        tensor = tensor.index_select(axis, each_even_twice)
    return tensor


def _larger_integers(integers: torch.Tensor, factor: int, generator: torch.Generator) -> torch.Tensor:
    """Return random integers from the upper half of a range that is so many times the sample's."""
    top = min((int(integers.max()) + 1) * factor, torch.iinfo(integers.dtype).max)
    # On a GPU an index out of range poisons the process, so there integers stay within what was seen.
    if not integers.is_cpu or top <= 1:
        return integers
    return torch.randint(top // 2, top, integers.shape, generator=generator)


def _negated_integers(integers: torch.Tensor) -> torch.Tensor:
    return -integers if integers.is_cpu and integers.is_signed() else integers


def _reversed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flip(-1) if tensor.dim() else tensor


def _with_one(tensor: torch.Tensor, special: float) -> torch.Tensor:
    """Put a special value at one place, which is neither an end nor the middle."""
    flat = tensor.reshape(-1)
    flat[len(flat) * 3 // 10] = special
    return flat.view(tensor.shape)


def _with_last_row(tensor: torch.Tensor, fill: float) -> torch.Tensor:
    _last_row(tensor)[...] = fill
    return tensor


def _with_last_entry_masked(mask: torch.Tensor) -> torch.Tensor:
    """Set all of the batch's last entry to 0."""
    return torch.cat([mask[:-1], torch.zeros_like(mask[-1:])])


def _padded(mask: torch.Tensor) -> torch.Tensor:
    """Mask the last third of the last row; where 1 marks padding, as in nn.Transformer, that sets it."""
    length = mask.shape[-1]
    row = _last_row(mask)
    row[length - length // 3 :] = row[0] == 0
    return mask


def _keeping_only(mask: torch.Tensor, positions: slice) -> torch.Tensor:
    """Keep only these positions of the last row, whichever of 0 and 1 stands for that."""
    row = _last_row(mask)
    kept = row[0].clone()
    row[:] = kept == 0
    row[positions] = kept
    return mask


def _last_row(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the last row along the last axis."""
    return tensor[(-1,) * (tensor.dim() - 1)]
