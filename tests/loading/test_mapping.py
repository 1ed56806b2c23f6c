"""A large checkpoint's weights stay in its files, and the model is still the float32 one."""

import sys
from pathlib import Path

import large_llama
import numpy as np
import pytest
import torch
import transformers

import graphcheck
from graphcheck.loading import mapping, models
from graphcheck.options import Options
from graphcheck.reference import record
from graphcheck.reference.replay import Replay
from graphcheck.tensors.deferred import Deferred, ordinary

TEXT = {"vocab_size": 300, "hidden_size": 264, "num_hidden_layers": 1, "intermediate_size": 256}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
FAMILIES = {
    "Gemma3ForCausalLM": TEXT | HEADS,  # tied, with a scale that bf16 would round
    "MixtralForCausalLM": TEXT | HEADS | {"num_local_experts": 3},  # whose experts are joined on loading
    "GPT2LMHeadModel": {"vocab_size": 300, "n_embd": 256, "n_layer": 1, "n_head": 2},
    "RwkvForCausalLM": TEXT | {"num_hidden_layers": 2, "rescale_every": 1},  # which writes to its weights
}


@pytest.fixture(autouse=True)
def _every_model_is_large(monkeypatch):
    monkeypatch.setattr(mapping, "MOST_WIDENED_BYTES", 0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    large_llama.write(large_llama.config_of("tiny"), folder)
    return f"hf:{folder / 'checkpoint'}", folder / "int4" / "model.onnx"


def saved(family, folder, dtype=torch.bfloat16):
    kind = getattr(transformers, family)
    model = kind(kind.config_class(**FAMILIES[family]))
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.02)
    model.to(dtype).save_pretrained(folder)
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


def lies_in(module, folder):
    """Say whether all pieces of the deferred weights are in a mapping of one of the folder's files."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    ranges = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    sources = [weight.shared.source for weight in module.parameters() if isinstance(weight, Deferred)]
    pieces = [piece for source in sources for piece in source.parts(0, source.size)]
    assert len(pieces) > len(sources) > 0
    return all(any(piece.data_ptr() in mapped for mapped in ranges) for piece in pieces)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_result_is_that_of_the_float32_model(family, tmp_path):
    plain = saved(family, tmp_path)
    subject = models.load(f"hf:{tmp_path}", Options())
    sample = subject.samples[0]
    assert all(
        weight.numel() < 2**16 or isinstance(weight, Deferred) for weight in subject.module.parameters()
    )
    before = ordinary(subject.module.state_dict())

    tape = record.record(subject, sample)
    with torch.no_grad():
        expected = plain(**sample.kwargs).logits
    torch.testing.assert_close(torch.from_numpy(tape.results[0]), expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(Replay().get(tape.outputs[0]), expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(ordinary(subject.module.state_dict()), before, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_weights_lie_in_the_checkpoints_file(dtype, tmp_path):
    saved("MixtralForCausalLM", tmp_path, dtype)
    module = models.load(f"hf:{tmp_path}", Options()).module
    assert lies_in(module, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_other_weights_lie_in_their_own_file(tmp_path):
    saved("MixtralForCausalLM", tmp_path / "base")
    tuned = saved("MixtralForCausalLM", tmp_path / "tuned")
    module = models.load(f"hf:{tmp_path / 'base'}", Options(weights=tmp_path / "tuned")).module
    assert lies_in(module, tmp_path / "tuned")
    torch.testing.assert_close(ordinary(module.state_dict()), tuned.state_dict(), rtol=0, atol=0)


def test_a_small_model_gets_ordinary_weights_that_stay_tied(tmp_path, monkeypatch):
    monkeypatch.undo()
    saved("Gemma3ForCausalLM", tmp_path)
    module = models.load(f"hf:{tmp_path}", Options()).module
    assert {type(weight) for weight in module.parameters()} == {torch.nn.Parameter}
    assert module.lm_head.weight is module.model.embed_tokens.weight


@pytest.mark.parametrize("fault", [None, "scales", "activation"])
def test_an_int4_file_is_checked_without_a_whole_copy_of_any_weight(llama, fault, monkeypatch):
    spec, path = llama
    culprits = []
    if fault:
        path, culprit = large_llama.with_fault(path, fault, layer=1)
        culprits = [culprit]
    config = large_llama.config_of("tiny")
    copied, whole = [], Deferred.ordinary
    monkeypatch.setattr(Deferred, "ordinary", lambda tensor: copied.append(tensor.shape) or whole(tensor))
    monkeypatch.setattr("graphcheck.align.match.few_bits.measuring._CHUNK", 1 << 15)

    report = graphcheck.compare(spec, onnx=path, steps=3)
    assert [finding.modules[0] for finding in report.findings] == culprits
    assert report.verdict == ("mismatch" if fault else "pass")
    assert 0 < max(shape.numel() for shape in copied) < config.hidden_size**2
    expected, actual = report.tensors("model.layers.0.mlp.up_proj")
    assert np.linalg.norm(actual - expected) < 0.3 * np.linalg.norm(expected)


def test_the_costliest_layers_of_a_large_model_are_found_only_for_a_finding(llama, monkeypatch):
    monkeypatch.setattr("graphcheck.explain.harm._MOST_WORK_UNASKED", 0)
    spec, path = llama
    unasked = graphcheck.compare(spec, onnx=path, steps=1, probe=False)
    assert not unasked.costs
    assert any("--max-error" in notice for notice in unasked.notices)
    assert graphcheck.compare(spec, onnx=path, steps=1, probe=False, max_error=0.01).costs


@pytest.mark.parametrize("options", [{"exporter": "legacy"}, {"runtime": "torch", "precision": "bf16"}])
def test_a_conversion_gets_ordinary_weights(options, tmp_path):
    saved("GPT2LMHeadModel", tmp_path)
    report = graphcheck.compare(f"hf:{tmp_path}", probe=False, **options)
    assert report.verdict == "pass"
    assert report.coverage.aligned > 5
