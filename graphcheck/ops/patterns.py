"""What users write: a case, a pattern that draws cases, and tensors to draw."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from hypothesis import strategies as st

_SPECIAL = (0.0, -0.0, 1.0, -1.0, 1e-6, 100.0, -100.0, math.inf, -math.inf, math.nan)
_SEEDS = 16  # few, because the shrinker pays an export for each one that it tries


@dataclass(frozen=True)
class Case:
    """One call to check.

    Attributes:
        function: Any function of tensors, or a module.
        args: Its arguments. Tensors become the graph's inputs, and `torch.nn.Parameter`s its weights.
        kwargs: Its keyword arguments, likewise.
        fused: The op types that must remain after onnxruntime's optimizations, in order. A mapping gives
            them by configuration, such as "cpu" or "cpu/float32".
        kernel: Who must run every node: "PROVIDER", or "PROVIDER/DTYPE/LAYOUT", in which "any" is allowed.
    """

    function: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    fused: Sequence[str] | Mapping[str, Sequence[str]] | None = None
    kernel: str | None = None


class Configuration(NamedTuple):
    """One cell of the matrix that a pattern runs on."""

    provider: str
    dtype: str
    variant: str
    threads: int | None


@dataclass(frozen=True)
class Pattern:
    """A function that draws cases, with its settings. `pattern` makes one."""

    function: Callable[..., Case | Sequence[Case]]
    name: str
    only: Sequence[str] = ()
    where: Callable[[Case, Configuration], bool] | None = None
    examples: int | None = None
    minimum: int | None = None
    rtol: float | None = None
    atol: float | None = None


def pattern(
    function: Callable[..., Any] | None = None,
    /,
    *,
    only: str | Sequence[str] = (),
    where: Callable[[Case, Configuration], bool] | None = None,
    examples: int | None = None,
    minimum: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Any:
    """Declare a pattern: a function that takes Hypothesis's `draw` and returns a `Case`.

    A function without parameters returns a fixed case, or a list of them.

    Args:
        function: The decorated function; its name is the pattern's.
        only: The configurations to run on, as "PROVIDER/DTYPE/VARIANT". Parts may be globs or left off.
        where: Says whether a case is valid in a configuration. Those that are not are counted.
        examples: How many cases the `dev` profile draws, in place of 100.
        minimum: How many must really be compared in each configuration, on average, in place of 25.
        rtol: A fixed relative limit in place of calibrated ones.
        atol: A fixed absolute limit, likewise.
    """

    def declare(function: Callable[..., Any]) -> Pattern:
        enabled = [only] if isinstance(only, str) else list(only)
        return Pattern(function, function.__name__, enabled, where, examples, minimum, rtol, atol)

    return declare if function is None else declare(function)


def tensors(
    shape: Sequence[int], dtype: torch.dtype = torch.float32, *, special: bool = False
) -> st.SearchStrategy[torch.Tensor]:
    """Return a strategy for tensors of ordinary numbers, or of halves, which bring ties and zeros.

    With `special`, some also hold infinities, NaN, negative zero and large values.
    """
    fills = ["normal", "halves", *(["special"] if special and dtype.is_floating_point else [])]
    make = functools.partial(_tensor, tuple(shape), dtype)
    return st.builds(make, st.sampled_from(fills), st.integers(0, _SEEDS - 1))


def _tensor(shape: tuple[int, ...], dtype: torch.dtype, fill: str, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator)
    if dtype == torch.bool:
        return values > 0
    if not (dtype.is_floating_point or dtype.is_complex):
        values = (values * 4).round()
        return (values if dtype.is_signed else values.abs()).to(dtype)
    if fill == "halves":
        values = (values * 3).round() / 2
    if fill == "special":
        picked = torch.tensor(_SPECIAL)[torch.randint(len(_SPECIAL), shape, generator=generator)]
        values = torch.where(torch.rand(shape, generator=generator) < 0.5, picked, values)
    return values.to(dtype)
