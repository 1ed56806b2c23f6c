"""Runs a model and a file step by step, with transformers and onnxruntime alone."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers

STEPS = 8
_ROUNDING = 1e-5  # another kernel, as for a window that is not yet full, may sum in another order
_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int8)": np.int8,
    "tensor(uint8)": np.uint8,
}


@dataclass(frozen=True)
class Text:
    """The tokens that each step reads, and the model's logits for them."""

    tokens: list[np.ndarray]
    logits: list[np.ndarray]


def text_of(source: Path) -> Text:
    """Return the model's own text. Each step reads all of it again, so no cache of the model plays a part."""
    architecture = transformers.AutoConfig.from_pretrained(source).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(source, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    whole = new = tokenizer((source / "prompt.txt").read_text(), return_tensors="pt").input_ids
    text = Text([], [])
    for _ in range(STEPS):
        with torch.no_grad():
            logits = model(input_ids=whole, use_cache=False).logits
        text.tokens.append(new.numpy())
        text.logits.append(logits[:, -new.shape[1] :].numpy())
        new = logits[:, -1:].argmax(-1)
        whole = torch.cat([whole, new], 1)
    return text


def outputs_of(path: Path, text: Text) -> list[dict[str, np.ndarray]]:
    """Return a file's outputs at each step of a text, with its own state fed back."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, settings)
    ports = {port.name: port for port in session.get_inputs()}
    state = _empty_state(session, path)
    steps, length = [], 0
    for ids in text.tokens:
        positions = np.arange(length, length + ids.shape[1])
        length += ids.shape[1]
        feeds = {"input_ids": ids, "attention_mask": np.ones((1, length), np.int64), **state}
        if "position_ids" in ports:
            rows = (3, 1, 1) if len(ports["position_ids"].shape) == 3 else (1, 1)
            feeds["position_ids"] = np.tile(positions, rows)
        outputs = dict(
            zip((port.name for port in session.get_outputs()), session.run(None, feeds), strict=True)
        )
        state = {name: outputs[name.replace("_key_values", "").replace("past", "present")] for name in state}
        steps.append(outputs)
    return steps


def _empty_state(session: onnxruntime.InferenceSession, path: Path) -> dict[str, np.ndarray]:
    windows = {}
    for node in onnx.load(path, load_external_data=False).graph.node:
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        if settings.get("sliding_window_cache"):  # such a cache is a buffer of one window
            windows |= dict.fromkeys(node.input[3:5], settings["local_window_size"])
    head_size = json.loads((path.parent / "genai_config.json").read_text())["model"]["decoder"]["head_size"]

    state = {}
    for port in session.get_inputs():
        if port.name.startswith("past"):
            named = {"batch_size": 1, "kv_cache_dim": head_size}
            sizes = [
                axis if isinstance(axis, int) else named.get(axis, windows.get(port.name, 0))
                for axis in port.shape
            ]
            state[port.name] = np.zeros(sizes, _TYPES[port.type])
    return state


def distance(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the relative L2 distance; infinity for another shape or for NaN."""
    if expected.shape != actual.shape:
        return np.inf
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    return float(
        np.nan_to_num(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1), nan=np.inf)
    )


def loss_of(path: Path, text: Text) -> list[float]:
    """Return how far each step's logits are from the model's, at the positions that the file gives."""
    losses = []
    for expected, outputs in zip(text.logits, outputs_of(path, text), strict=True):
        losses.append(distance(expected[:, -outputs["logits"].shape[1] :], outputs["logits"]))
    return losses


def change_of(correct: Path, faulty: Path, text: Text) -> tuple[float, int | None]:
    """Return the most that a fault moves the logits at a step, and the first step that shows it."""
    changes, first = [], None
    for step, (before, after) in enumerate(
        zip(outputs_of(correct, text), outputs_of(faulty, text), strict=True)
    ):
        changes.append(distance(before["logits"], after["logits"]))
        specified = [name for name in before if not name.endswith(("key", "value"))]  # a window's end is not
        if first is None and any(distance(before[name], after[name]) > _ROUNDING for name in specified):
            first = step
    return max(changes), first
