"""What a model file, a module or a caller of the API may define beside the model."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from graphcheck.errors import InputError

_FUNCTIONS = ("get_inputs", "preprocess", "to_onnx_inputs")


@dataclass(frozen=True)
class Hooks:
    """The user's functions and tables, checked."""

    origin: str = ""  # the file or module
    get_inputs: Callable[[], Any] | None = None
    preprocess: Callable[[Any], Any] | None = None
    to_onnx_inputs: Callable[..., Any] | None = None
    state: dict[str, str] = field(default_factory=dict)
    export_options: dict[str, Any] = field(default_factory=dict)

    def over(self, others: Hooks) -> Hooks:
        """Return `others`, with whatever is defined here in place of theirs."""
        return replace(
            others, **{k: v for k, v in vars(self).items() if k != "origin" and v not in (None, {})}
        )


def read(names: Mapping[str, Any], origin: str) -> Hooks:
    """Take the hooks from a namespace that spells them as a model file does."""
    # `import preprocess` defines no hook.
    functions = {name: None if inspect.ismodule(names.get(name)) else names.get(name) for name in _FUNCTIONS}
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise InputError(f"{name} of {origin} is a {type(function).__name__}.", "make it a function.")
    options = names.get("EXPORT_OPTIONS") or {}
    if not isinstance(options, Mapping):
        raise InputError(
            f"EXPORT_OPTIONS of {origin} is a {type(options).__name__}.",
            "make it a dict of keywords for torch.onnx.export.",
        )
    return Hooks(origin, **functions, state=_state(names.get("STATE"), origin), export_options=dict(options))


def _state(state: Any, origin: str) -> dict[str, str]:
    if state is None:
        return {}
    advice = 'map the name of each output to that of the input which it feeds: {"h_out": "h_in"}.'
    if not isinstance(state, Mapping):
        raise InputError(f"STATE of {origin} is a {type(state).__name__}.", advice)
    for pair in state.items():
        if not all(isinstance(name, str) and name for name in pair):
            raise InputError(f"STATE of {origin} holds {pair[0]!r}: {pair[1]!r}.", advice)
    if twice := [name for name, count in collections.Counter(state.values()).items() if count > 1]:
        raise InputError(f"STATE of {origin} feeds the input {twice[0]} from several outputs.", advice)
    return dict(state)
