"""Feeds the decoder of a transformers model, whose file asks for what the model works out by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from graphcheck.errors import InputError
from graphcheck.interface import assignments, carrying, state_links
from graphcheck.interface.assignments import Inputs
from graphcheck.interface.feeding import OWN, Call, Feeding
from graphcheck.interface.ports import Interface
from graphcheck.interface.state_links import ENCODED
from graphcheck.tensors.port import Port

_ROTARY_AXES = 3  # time, height and width


class _Text:
    """The text that one call of a decoder reads."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.ids_path = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
        self.mask_path = self.ids_path.replace("input_ids", "attention_mask")
        self.encoded_path = next((path for path in inputs if path.startswith("encoder_outputs.")), "")

    @property
    def ids(self) -> np.ndarray:
        """The tokens; for a call with embeddings in their place, zeros of their shape."""
        if self.ids_path not in self.inputs and "inputs_embeds" in self.inputs:
            return np.zeros(self.inputs["inputs_embeds"].shape[:2], np.int64)
        return self.inputs[self.ids_path]

    @functools.cached_property
    def past(self) -> int:
        """How many tokens the cache holds."""
        if self.mask_path in self.inputs:
            return self.inputs[self.mask_path].shape[1] - self.ids.shape[1]
        lengths = [0]
        for path, slot in state_links.slots(self.inputs).items():
            grows = "encoder" not in slot and not state_links.has_fixed_size(slot)
            if grows and self.inputs[path].ndim > 1:
                lengths.append(self.inputs[path].shape[-2])
        return max(lengths)

    @property
    def positions(self) -> np.ndarray:
        return np.arange(self.ids.shape[1]) + self.past


# What generation gives to these ports, where the model's own call has nothing for them.
_MADE_BY_GENERATION: dict[str, Callable[[_Text], np.ndarray]] = {
    "attention_mask": lambda text: np.ones((len(text.ids), text.past + text.ids.shape[1]), np.int64),
    "encoder_attention_mask": lambda text: np.ones(text.inputs[text.encoded_path].shape[:2], np.int64),
    "position_ids": lambda text: np.broadcast_to(text.positions, text.ids.shape),
    "cache_position": lambda text: text.positions,
    "token_type_ids": lambda text: np.zeros_like(text.ids),
    "use_cache_branch": lambda text: np.array([bool(state_links.slots(text.inputs))]),
    "num_logits_to_keep": lambda text: np.array(text.ids.shape[1]),
}


def feeding_of(interface: Interface, prompt: Inputs, cache: Inputs) -> Feeding:
    """Return the feeding of a decoder, given the model's inputs for a `prompt` and the `cache` it returns."""
    cache_ports = interface.state.takes
    path_of = _paths(interface, prompt, cache)
    _require_known_ports(interface, path_of, prompt)
    _refuse_a_quantized_cache(interface, path_of, cache)

    def convert(call: Call) -> Inputs:
        text = _Text(call.inputs)
        arrays = {}
        for name in interface.input_names:
            if path_of.get(name) in call.inputs:
                arrays[name] = call.inputs[path_of[name]]
            elif name in _MADE_BY_GENERATION:
                arrays[name] = _MADE_BY_GENERATION[name](text)
        for port in interface.inputs:
            if port.name == "position_ids":
                arrays[port.name] = _for_each_axis(arrays[port.name], port)
            is_missing = port.name not in arrays
            if is_missing or (port.name in cache_ports and not assignments.fits(port, arrays[port.name])):
                like = cache.get(path_of[port.name])
                arrays[port.name] = carrying.empty_state(port, interface, arrays, like)
        return carrying.in_buffers(arrays, interface.windows)

    paths = {}
    for name in interface.input_names:
        is_the_models = name in cache_ports or path_of.get(name) in prompt
        paths[name] = path_of[name] if is_the_models else OWN
    notices = []
    if interface.gives_last_logits:
        notices.append("The file gives the logits of the last position only, so only those were compared.")
    return Feeding(paths, convert, notices)


def _for_each_axis(positions: np.ndarray, port: Port) -> np.ndarray:
    """Return a text's positions for a port that may want them for time, height and width, which are equal."""
    if positions.ndim != 2 or len(port.shape or ()) != 3:
        return positions
    axes = port.shape[0] if port.shape and isinstance(port.shape[0], int) else _ROTARY_AXES
    return np.broadcast_to(positions, (axes, *positions.shape))


def _paths(interface: Interface, prompt: Inputs, cache: Inputs) -> dict[str, str]:
    """Return the model's input for each name that a decoder's port may have."""
    text = _Text(prompt)
    path_of = {path: path for path in prompt}
    path_of["input_ids"] = text.ids_path
    path_of["attention_mask"] = text.mask_path
    if text.encoded_path:
        path_of[ENCODED] = text.encoded_path
        path_of["encoder_attention_mask"] = "attention_mask"
    path_in_slot = state_links.by_slot(cache)
    for name, slot in interface.state.takes.items():
        path_of[name] = path_in_slot.get(slot, OWN)
    return path_of


def _refuse_a_quantized_cache(interface: Interface, path_of: dict[str, str], cache: Inputs) -> None:
    """Raise for a cache of codes. Taken for keys and values, they would fail every attention."""
    for port in interface.inputs:
        ours = cache.get(path_of.get(port.name, OWN))
        if (
            ours is not None
            and ours.dtype.kind == "f"
            and port.dtype is not None
            and port.dtype.itemsize == 1
        ):
            raise InputError(
                f"{interface.name} keeps its cache quantized, as {port}, which graphcheck cannot follow.",
                "check the same file built with a cache of floats.",
            )


def _require_known_ports(interface: Interface, path_of: dict[str, str], prompt: Inputs) -> None:
    cache_ports = interface.state.takes
    other_ports = [port for port in interface.inputs if port.name not in cache_ports]
    for port in other_ports:
        if path_of.get(port.name) in prompt or port.name in _MADE_BY_GENERATION:
            continue
        takes = ", ".join(map(str, other_ports))
        if cache_ports:
            takes += ", and a cache"
        raise InputError(
            f"Nothing says what the input {port.name} of {interface.name} is.\n"
            f"  The file takes: {takes}\n  The model gets: {assignments.listing(prompt)}",
            "name the submodule that the file holds with --module, or write a model file with "
            "to_onnx_inputs and STATE.",
        )
