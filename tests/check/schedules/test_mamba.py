"""A Mamba hybrid of transformers, exported with the names that transformers.js gives its states."""

import copy
import shutil
import warnings

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import helper, numpy_helper

import graphcheck

PROMPT = torch.tensor([[5, 17, 3, 40, 9, 22]])
PAST = ["past_conv.0", "past_ssm.0", "past_key_values.1.key", "past_key_values.1.value"]
PRESENT = ["present_conv.0", "present_ssm.0", "present.1.key", "present.1.value"]


class Decoder(torch.nn.Module):
    """One call with flat states. Without any, it takes the prompt."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.after_the_prompt = model(PROMPT, use_cache=True).past_key_values

    def forward(self, input_ids, position_ids, *past):
        cache = None
        if past:
            cache = copy.copy(self.after_the_prompt)
            mamba, attention = cache.layers = list(map(copy.copy, cache.layers))
            mamba.conv_states, mamba.recurrent_states = {0: past[0].clone()}, {0: past[1].clone()}
            mamba.cumulative_length_linear = mamba.cumulative_length_linear.clone()
            attention.keys, attention.values = past[2:]
        output = self.model(input_ids, position_ids=position_ids, past_key_values=cache, use_cache=True)
        mamba, attention = output.past_key_values.layers
        return (
            output.logits,
            mamba.conv_states[0],
            mamba.recurrent_states[0],
            attention.keys,
            attention.values,
        )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bamba")
    torch.manual_seed(0)
    config = transformers.BambaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2, attn_layer_indices=[1],
        num_attention_heads=2, num_key_value_heads=2, mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8,
        mamba_chunk_size=8, initializer_range=0.2, num_logits_to_keep=None,
    )  # fmt: skip
    model = transformers.BambaForCausalLM(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    decoder = Decoder(model).eval()
    positions = torch.arange(PROMPT.shape[1] + 1)[None]
    _, *states = decoder(PROMPT, positions[:, :-1])
    calls = {
        "decoder_model.onnx": (PROMPT, positions[:, :-1]),
        "decoder_with_past_model.onnx": (PROMPT[:, :1], positions[:, -1:], *states),
    }
    (folder / "onnx").mkdir()
    for name, inputs in calls.items():
        names = ["input_ids", "position_ids", *PAST][: len(inputs)]
        axes = [{2: torch.export.Dim.DYNAMIC} if "key_values" in name else None for name in names]
        shapes = (None, None, tuple(axes[2:])) if axes[2:] else None
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                decoder, inputs, folder / "onnx" / name, input_names=names, output_names=["logits", *PRESENT],
                dynamic_shapes=shapes, external_data=False, verbose=False,
            )  # fmt: skip
    return folder


def compare(folder, files):
    return graphcheck.compare(f"hf:{folder}", {"input_ids": PROMPT}, onnx=files, steps=3)


def test_a_correct_folder_passes_with_each_state_paired(folder):
    report = compare(folder, folder / "onnx")
    assert (report.verdict, report.findings, report.gaps) == ("pass", [], [])
    paired = {binding.graph: binding.model for binding in report.bindings}
    assert paired["present_ssm.0"].endswith("0.recurrent_states.0")
    assert paired["present_conv.0"].endswith("0.conv_states.0")


@pytest.mark.parametrize("state", ["past_conv.0", "past_ssm.0"])
def test_a_state_that_is_read_too_small_is_one_finding_at_the_first_step(folder, tmp_path, state):
    files = shutil.copytree(folder / "onnx", tmp_path / "onnx")
    model = onnx.load(files / "decoder_with_past_model.onnx")
    for node in model.graph.node:
        node.input[:] = ["damped" if name == state else name for name in node.input]
    model.graph.initializer.append(numpy_helper.from_array(np.float32(0.9), "factor"))
    model.graph.node.insert(0, helper.make_node("Mul", [state, "factor"], ["damped"]))
    onnx.save(model, files / "decoder_with_past_model.onnx")

    report = compare(folder, files)
    (finding,) = report.findings
    assert (report.verdict, finding.step) == ("mismatch", 1)
    assert finding.modules[0].startswith("model.layers.0.mamba")


def test_a_file_that_counts_its_own_positions_passes(folder, tmp_path):
    files = shutil.copytree(folder / "onnx", tmp_path / "onnx")
    model = onnx.load(files / "decoder_with_past_model.onnx")
    (port,) = [port for port in model.graph.input if port.name == "position_ids"]
    model.graph.input.remove(port)
    model.graph.initializer.append(numpy_helper.from_array(np.array([0]), "batch_axis"))
    counting = [
        helper.make_node("Shape", ["past_key_values.1.key"], ["cached_tokens"], start=2, end=3),
        helper.make_node("Unsqueeze", ["cached_tokens", "batch_axis"], ["position_ids"]),
    ]
    for node in reversed(counting):
        model.graph.node.insert(0, node)
    onnx.save(model, files / "decoder_with_past_model.onnx")

    report = compare(folder, files)
    assert (report.verdict, report.findings, report.gaps) == ("pass", [], [])
