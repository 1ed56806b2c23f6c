"""Applies transformers' own rules for checkpoints to a model that is built already.

transformers stores many models in the layout of an earlier version, and converts as it loads: it renames
tensors, stacks those of experts, and splits fused ones. `from_pretrained` would build a second model for
that, so its rules are run here, for one weight at a time.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from graphcheck.errors import InputError, first_line
from graphcheck.loading.checkpoints import uncompiled


class Conversions:
    """The rules of each transformers model in a module, which may hold none. No name here has `_orig_mod`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._parts: dict[str, _Rules] = {}  # by the prefix of their names
        library = sys.modules.get("transformers.modeling_utils")  # no such model exists without it
        for path, part in module.named_modules() if library else ():
            prefix = uncompiled(f"{path}.").removeprefix(".")
            if library and isinstance(part, library.PreTrainedModel) and self._owner(prefix) is None:
                self._parts[prefix] = _Rules(part)

    def _owner(self, name: str) -> tuple[str, _Rules, str] | None:
        """Return the prefix and the rules of the model that a name lies in, and the name within it."""
        for prefix, rules in self._parts.items():
            if name.startswith(prefix):
                return prefix, rules, name.removeprefix(prefix)
        return None

    def renamed(self, name: str) -> str:
        """Return the name of the weight that a stored tensor becomes, or is a piece of."""
        if owner := self._owner(name):
            prefix, rules, inner = owner
            return prefix + rules.target_of(inner)[0]
        return name

    def converted(self, tensors: Mapping[str, Any]) -> Iterator[tuple[str, Any, bool]]:
        """Yield each weight's name and value, and whether that was computed, and so takes memory."""
        stored: dict[str, dict[str, Any]] = {prefix: {} for prefix in self._parts}
        for name, value in tensors.items():
            if owner := self._owner(name):
                prefix, _, inner = owner
                stored[prefix][inner] = value
            else:
                yield name, value, False
        for prefix, rules in self._parts.items():
            for name, value, is_computed in rules.converted(stored[prefix]):
                yield prefix + name, value, is_computed

    def is_spare(self, name: str) -> bool:
        """Say whether a stored tensor that the model has no place for is no sign of a wrong model."""
        owner = self._owner(name)
        return owner is not None and owner[1].is_spare(owner[2])

    def is_never_saved(self, name: str) -> bool:
        """Say whether the class computes a tensor, such as a table of sinusoids, and never saves it."""
        owner = self._owner(name)
        return owner is not None and owner[2] in (owner[1].model._keys_to_ignore_on_save or ())


class _Rules:
    """The rules of one model, for the names within it."""

    def __init__(self, model: Any) -> None:
        from transformers import core_model_loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self.model = model
        self._library: Any = core_model_loading
        self._own = {uncompiled(name): value for name, value in model.state_dict().items()}
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
        # Earlier versions stored some buffers that the model now computes, and kept them in each layer.
        self._computed = {_ending(name) for name, _ in model.named_buffers() if name not in self._own}

    def target_of(self, name: str) -> tuple[str, str | None]:
        """Return a stored tensor's name in the model, and the pattern of the converter that takes it."""
        base = self.model.base_model_prefix
        # The library would take this prefix off too. Left on, it tells the base model from a head.
        if name.startswith(f"{base}.") and self.model.base_model is self.model:
            base = None
        rename = self._library.rename_source_key
        target, pattern = rename(name, self._renamings, self._converters, base, self._own)
        if target not in self._own and name in self._own:
            return name, None
        return target, pattern

    def converted(self, tensors: Mapping[str, Any]) -> Iterator[tuple[str, Any, bool]]:
        is_converted_already = all(
            name in self._own and getattr(value, "shape", None) == getattr(self._own[name], "shape", None)
            for name, value in tensors.items()
        )
        if is_converted_already:  # as a `state_dict()` is; a rule that keeps a name would act twice
            yield from ((name, value, False) for name, value in tensors.items())
            return

        by_pattern = {pattern: rule for rule in self._converters for pattern in rule.source_patterns}
        pending: dict[str, Any] = {}
        for name in sorted(tensors, key=self._library.dot_natural_key):  # expert 2 comes before expert 10
            target, pattern = self.target_of(name)
            if pattern is None or target not in self._own:
                yield target, tensors[name], False
                continue
            if target not in pending:
                pending[target] = copy.deepcopy(by_pattern[pattern])
            pending[target].add_tensor(target, name, pattern, tensors[name].detach)  # it takes a function

        for target, converter in pending.items():
            try:
                made = converter.convert(target, model=self.model, config=self.model.config)
            except Exception as error:
                raise InputError(
                    f"The stored pieces of {target} do not fit together: {first_line(error)}",
                    "give all of this model's checkpoint.",
                ) from error
            for name in list(made):
                value = made.pop(name)
                yield name, value[0] if isinstance(value, list) else value, True

    def is_spare(self, name: str) -> bool:
        ignored = self.model._keys_to_ignore_on_load_unexpected or ()
        if _ending(name) in self._computed or any(re.search(pattern, name) for pattern in ignored):
            return True
        return self._is_of_another_head(name)

    def _is_of_another_head(self, name: str) -> bool:
        """Say whether a name leads to a module that the model lacks, outside its numbered layers.

        One more layer, or one more tensor in a layer, means that the model is not the checkpoint's.
        """
        steps = name.split(".")[:-1]
        lacks_the_prefix = steps and steps[0] in self.model.base_model._modules
        module = self.model.base_model if lacks_the_prefix else self.model
        for step in steps:
            if step.isdigit():
                return False
            module = module._modules.get(step)
            if module is None:
                return True
        return False


def _ending(name: str) -> str:
    """Return a tensor's own name with that of its module, such as `rotary_emb.inv_freq`."""
    return ".".join(name.split(".")[-2:])
