"""Device layouts: a table of data, and one rule that pads, splits, transposes and merges axes.

A logical array is in torch's order: NCHW, NCDHW, OIHW, or a plain matrix.

A new layout is a row of `_RULES`, which the property test picks up. A short shape widens as in MindSpore: in
NC1HWC0, [a] is [1,a,1,1], [a,b] is [1,a,b,1] and [a,b,c] is [1,a,b,c]. The tests hold pairs of arrays that
vendors' converters confirmed, except for CHWN, DHWCN, NFC and grouped FRACTAL_Z_3D, which have only a round
trip.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphcheck.errors import InputError

__all__ = ["to_device", "to_logical"]

Shape = tuple[int, ...]
_CACHED_BYTES = 1 << 18
_ROWS = 16  # the side of Ascend's cube that does not follow the dtype


class LayoutError(InputError, ValueError):
    """The layout is unknown, or the shape does not fit it."""


@dataclass(frozen=True)
class _Rule:
    """Where each logical axis goes.

    In `device`, `c1` counts the blocks of axis `c` and `c0` runs inside one; `*` merges axes, and
    a term that stands twice is a diagonal. Axis `c` has blocks of C0, and `n` has blocks of 16.
    Axis `b` gathers all leading axes of a matrix, and `g` counts the tiles of a grouped weight.
    """

    logical: str
    device: str
    c0: int | None = None  # where the name fixes it


_RULES = {
    "NHWC": _Rule("nchw", "n h w c"),
    "NDHWC": _Rule("ncdhw", "n d h w c"),
    "NFC": _Rule("ncw", "n w c"),
    "HWCN": _Rule("nchw", "h w c n"),
    "CHWN": _Rule("nchw", "c h w n"),
    "DHWCN": _Rule("ncdhw", "d h w c n"),
    "NC1HWC0": _Rule("nchw", "n c1 h w c0"),
    "NDC1HWC0": _Rule("ncdhw", "n d c1 h w c0"),
    "FRACTAL_NZ": _Rule("bnc", "b c1 n1 n0 c0"),
    "FRACTAL_Z": _Rule("gnchw", "g*c1*h*w n1 n0 c0"),
    "FRACTAL_Z_3D": _Rule("gncdhw", "g*d*c1*h*w n1 n0 c0"),
    "C1HWNCoC0": _Rule("nchw", "c1 h w n c0 c0"),
    "NCHWc8": _Rule("nchw", "n c1 h w c0", 8),
    "NCHWc16": _Rule("nchw", "n c1 h w c0", 16),
    "CHW4": _Rule("nchw", "n c1 h w c0", 4),
    "CHW32": _Rule("nchw", "n c1 h w c0", 32),
    "NC4HW4": _Rule("nchw", "n c1 h w c0", 4),
    "HWC8": _Rule("nchw", "n h w c1*c0", 8),
    "C4NHW4": _Rule("nchw", "c1 n h w c0", 4),
}
NAMES = tuple(_RULES)
HOST = ("NCHW", "NCDHW", "ND")  # names for the logical order itself
_SPELLINGS = {name.upper(): name for name in NAMES + HOST}


def to_device(array: np.ndarray, layout: str, c0: int | None = None, groups: int = 1) -> np.ndarray:
    """Return a logical array in a device's layout, padded with zeros.

    Args:
        array: Values in torch's order.
        layout: A layout's name, in any letter case.
        c0: The channel block. By default the one in the name, else 32 for one-byte dtypes, else 16.
        groups: The convolution's groups, for a weight in FRACTAL_Z.

    Raises:
        ValueError: The layout is unknown, or the array's rank does not fit it.
    """
    array = np.asarray(array)
    if canonical(layout) in HOST:
        return array.copy()
    plan = _plan(array.shape, layout, default_c0(layout, array.dtype) if c0 is None else c0, groups)
    device = np.zeros(plan.device_shape, array.dtype)
    logical = array.reshape(plan.wide)
    if groups > 1:
        logical = np.zeros(plan.tiled, array.dtype)
        for tile, group in plan.diagonal(logical, array.reshape(plan.wide)):
            tile[...] = group
    for device_part, logical_part in plan.parts(device, logical):
        device_part[...] = logical_part
    return device


def to_logical(array: np.ndarray, layout: str, shape: Sequence[int], groups: int = 1) -> np.ndarray:
    """Return a device's array in torch's order, without its padding. C0 is read from the array.

    Raises:
        ValueError: The layout is unknown, or does not turn `shape` into this array's shape.
    """
    array = np.asarray(array)
    logical = recover(array, layout, shape, groups)
    if logical is None:
        raise LayoutError(
            f"A tensor of shape {tuple(shape)} does not have shape {array.shape} in {canonical(layout)}.",
            "give the logical shape in torch's order, such as N,C,H,W.",
        )
    return logical


def recover(array: np.ndarray, layout: str, shape: Sequence[int], groups: int = 1) -> np.ndarray | None:
    """Return the logical array if blocking `shape` gives this array's shape, else None."""
    if canonical(layout) in HOST:
        return array.copy() if array.shape == tuple(shape) else None
    plan = _fitting(array.shape, layout, tuple(shape), groups)
    if plan is None:
        return None
    if not array.size:
        return np.empty(shape, array.dtype)
    logical = np.empty(plan.tiled, array.dtype)
    for device_part, logical_part in plan.parts(array, logical):
        _gather(logical_part, device_part)
    if groups > 1:
        tiled, logical = logical, np.empty(plan.wide, array.dtype)
        for tile, group in plan.diagonal(tiled, logical):
            group[...] = tile
    return logical.reshape(shape)


def fits(device: Sequence[int], layout: str, shape: Sequence[int], groups: int = 1) -> bool:
    """Say, without any data, whether `recover` would succeed on an array of shape `device`."""
    if canonical(layout) in HOST:
        return tuple(device) == tuple(shape)
    return _fitting(tuple(device), layout, tuple(shape), groups) is not None


def fitting(device: Shape, shape: Shape) -> list[str]:
    """Return the layouts that could have made an unlabelled array of shape `device` from `shape`."""
    names = [name for name in NAMES if len(device) > 3 and fits(device, name, shape)]
    # With C0 read from the array, several names are one layout.
    return [
        name for name in names if name == next(n for n in names if _RULES[n].device == _RULES[name].device)
    ]


def device_shape(shape: Sequence[int], layout: str, c0: int | None = None, groups: int = 1) -> Shape:
    """Return the shape that `to_device` gives; `c0` defaults to the one in the name, else 16."""
    if canonical(layout) in HOST:
        return tuple(shape)
    return _plan(tuple(shape), layout, c0 or default_c0(layout, np.dtype("f4")), groups).device_shape


@functools.lru_cache(1 << 12)
def padded_shape(device: Shape, layout: str) -> Shape | None:
    """Return the largest logical shape that blocks to `device`; None where axes were merged for good."""
    rule = _RULES[canonical(layout)]
    terms = rule.device.removeprefix("b ").split()
    lead: Shape = ()
    if rule.logical[0] == "b":
        lead, device = tuple(device[: -len(terms)]), device[-len(terms) :]
    if rule.logical[0] == "g" or len(device) != len(terms):
        return None
    sizes = dict(zip(terms, device, strict=True))
    axes = rule.logical.removeprefix("b")
    shape = (*lead, *(math.prod(n for term, n in sizes.items() if term[0] == axis) for axis in axes))
    return shape if fits((*lead, *device), layout, shape) else None


def dirty_padding(array: np.ndarray, layout: str, shape: Sequence[int], groups: int = 1) -> int:
    """Count the padding positions of a device's array that are not zero."""
    return nonzero(array) - nonzero(to_logical(array, layout, shape, groups))


def nonzero(array: np.ndarray) -> int:
    """Count the elements that are not zero."""
    if array.dtype == np.float16:  # numpy compares these one at a time; a mask of the bits is far quicker
        return int(np.count_nonzero(array.view(np.uint16) & 0x7FFF))
    return int(np.count_nonzero(array != 0))


def pads(layout: str) -> bool:
    """Say whether a layout has blocks, and so loses the logical shape."""
    return "c0" in _RULES[canonical(layout)].device


def canonical(layout: str) -> str:
    """Return a layout's name as the table spells it."""
    if layout.upper() not in _SPELLINGS:
        raise LayoutError(f"There is no layout {layout!r}.", f"choose one of {', '.join(NAMES)}.")
    return _SPELLINGS[layout.upper()]


def default_c0(layout: str, dtype: np.dtype) -> int:
    """Return the channel block that the layout's name fixes, or that Ascend uses for this dtype."""
    return _RULES[canonical(layout)].c0 or (32 if dtype.itemsize == 1 else 16)


def rank(layout: str) -> int | None:
    """Return the rank of the logical arrays that a layout is made for; None where any will do."""
    axes = _RULES[canonical(layout)].logical
    return None if axes[0] == "b" else len(axes.removeprefix("g"))


def _gather(target: np.ndarray, source: np.ndarray) -> None:
    """Copy a few rows at a time: each of a block's channels reads them again, so they should stay cached."""
    if source.ndim != 5 or source[0, 0].nbytes <= 2 * _CACHED_BYTES:
        target[...] = source
        return
    rows = max(_CACHED_BYTES // source[0, 0, :, 0].nbytes, 1)
    for n, block, row in itertools.product(*map(range, source.shape[:2]), range(0, source.shape[3], rows)):
        target[n, block, :, row : row + rows] = source[n, block, :, row : row + rows]


class _Plan:
    """A rule applied to one shape."""

    def __init__(self, rule: _Rule, wide: Shape, c0: int, groups: int) -> None:
        self.rule, self.groups = rule, groups
        self.wide = self.tiled = wide  # `tiled` has one size for each of the rule's logical axes
        lead: Shape = ()
        if rule.logical[0] == "b":
            lead = wide[:-2]
            self.wide = self.tiled = (math.prod(lead), *wide[-2:])
        elif rule.logical[0] == "g":
            n, c, *kernel = wide
            rows, merged = n // groups, 1
            if groups > 1 and n and c:  # as many groups share a tile as it takes to fill whole blocks
                merged = min(groups, math.lcm(math.lcm(c, c0) // c, math.lcm(rows, _ROWS) // rows))
            self.merged, self.tiled = merged, (-(-groups // merged), merged * rows, merged * c, *kernel)
            self.wide = wide if groups > 1 else self.tiled
        self.terms = re.split("[ *]", rule.device)
        self.blocks = {axis: size for axis, size in (("c", c0), ("n", _ROWS)) if f"{axis}0" in self.terms}
        self.sizes = dict(zip(rule.logical, self.tiled, strict=True))
        for axis, block in self.blocks.items():
            self.sizes |= {f"{axis}1": -(-self.sizes[axis] // block), f"{axis}0": block}
        axes = rule.device.removeprefix("b ").split()
        self.device_shape = (*lead, *(math.prod(self.sizes[t] for t in axis.split("*")) for axis in axes))

    def parts(self, device: np.ndarray, logical: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield pairs of equally shaped views that cover every logical element, and no padding."""
        split = [t for a in self.rule.logical for t in ((f"{a}1", f"{a}0") if a in self.blocks else (a,))]
        device = device.reshape([self.sizes[term] for term in self.terms])
        device = np.einsum(device, [split.index(term) for term in self.terms], list(range(len(split))))
        for pieces in itertools.product(*map(self._pieces, self.rule.logical)):
            part = device[tuple(index for indices, _ in pieces for index in indices)]
            if part.size:
                yield part, logical[tuple(span for _, span in pieces)].reshape(part.shape)

    def _pieces(self, axis: str) -> list[tuple[tuple[slice, ...], slice]]:
        """Cut an axis into its whole blocks and its last, partial one: as device and as logical slices."""
        if axis not in self.blocks:
            return [((slice(None),), slice(None))]
        whole, rest = divmod(self.sizes[axis], self.blocks[axis])
        edge = whole * self.blocks[axis]
        return [
            ((slice(whole), slice(None)), slice(edge)),
            ((slice(whole, whole + 1), slice(rest)), slice(edge, None)),
        ]

    def diagonal(self, tiled: np.ndarray, weight: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each place on the tiles' diagonal, with the groups of the weight that belong there."""
        rows, columns = len(weight) // self.groups, weight.shape[1]
        grouped = weight.reshape(self.groups, rows, *weight.shape[1:])
        for k in range(self.merged):
            members = grouped[k :: self.merged]
            yield tiled[: len(members), k * rows : (k + 1) * rows, k * columns : (k + 1) * columns], members


def _widenings(shape: Shape, layout: str) -> list[Shape]:
    """List the full-rank shapes that a shape may stand for; the first is MindSpore's choice."""
    wanted, ones = rank(layout), (1,) * 5
    if wanted is None:
        return [(*ones[: max(2 - len(shape), 0)], *shape)]
    if len(shape) == wanted:
        return [shape]
    if len(shape) > wanted or canonical(layout) not in ("NC1HWC0", "FRACTAL_Z"):
        return []
    trailing, inner = (*shape, *ones)[:4], (*shape[:2], 1, *shape[2:], *ones)[:4]  # [N,C] and [N,C,L]
    return [(1, *shape, *ones)[:4], trailing, inner] if canonical(layout) == "NC1HWC0" else [trailing]


def _plan(shape: Shape, layout: str, c0: int, groups: int) -> _Plan:
    name = canonical(layout)
    rule, widenings = _RULES[name], _widenings(shape, name)
    if not widenings:
        raise LayoutError(f"{name} is for tensors of rank {rank(name)}, and this one has shape {shape}.")
    if c0 < 1 or rule.c0 not in (None, c0):
        raise LayoutError(f"C0 cannot be {c0} in {name}.", "leave c0 out.")
    if not _takes_groups(rule, widenings[0], groups):
        raise LayoutError(f"A tensor of shape {shape} cannot have {groups} groups in {name}.")
    return _Plan(rule, widenings[0], c0, groups)


def _takes_groups(rule: _Rule, shape: Shape, groups: int) -> bool:
    return groups == 1 or (groups > 1 and rule.logical[0] == "g" and shape[0] % groups == 0)


@functools.lru_cache(1 << 14)
def _fitting(device: Shape, layout: str, shape: Shape, groups: int) -> _Plan | None:
    rule = _RULES[canonical(layout)]
    c0 = rule.c0 or max(device[-1] if device else 1, 1)
    widenings = _widenings(shape, layout)
    if rule.logical[0] == "b" and len(shape) > 1 and (batch := math.prod(device[:-4])):
        # Torch multiplies [B*T, K] where a device keeps [B, T, K], or the other way round.
        rows, rest = divmod(math.prod(shape[:-1]), batch)
        if not rest and (len(shape) == 2 or len(device) == 4 or rows == shape[-2]):
            widenings.append((*device[:-4], rows, shape[-1]))
    for wide in widenings:
        if min(*wide, *shape) < 0 or not _takes_groups(rule, wide, groups):
            continue
        plan = _Plan(rule, wide, c0, groups)
        if plan.device_shape == device:
            return plan
        # onnxruntime reports a blocked tensor as [N, C1*C0, H, W].
        if canonical(layout).startswith("NCHWc") and device == (wide[0], plan.sizes["c1"] * c0, *wide[2:]):
            return plan
    return None
