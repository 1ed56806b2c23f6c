"""A torch candidate carries its own cache or state from step to step."""

import copy

import pytest
import torch
import transformers
from torch import nn

import graphcheck


@pytest.fixture
def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2,
        intermediate_size=48, initializer_range=0.2,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).eval()


PROMPT = {"input_ids": torch.tensor([[3, 9, 27, 17, 51]])}


@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}])
def test_a_model_that_returns_its_cache_runs_in_steps(llama, options):
    report = graphcheck.compare(llama, PROMPT, runtime="torch", **options)
    assert (report.verdict, report.findings, report.gaps) == ("pass", [], [])
    assert {output.step for output in report.outputs} == {None, *range(8)}


def test_a_fault_that_only_the_cache_shows_is_found_at_its_step(llama):
    def from_position_zero(module, args, kwargs):
        return args, {**kwargs, "position_ids": kwargs["position_ids"] - kwargs["position_ids"].min()}

    port = copy.deepcopy(llama)
    port.model.rotary_emb.register_forward_pre_hook(from_position_zero, with_kwargs=True)
    assert graphcheck.compare(llama, PROMPT, against=port, steps=1).verdict == "pass"
    report = graphcheck.compare(llama, PROMPT, against=port)
    assert (report.verdict, report.findings[0].step) == ("mismatch", 1)


def test_a_sample_that_holds_the_cache_runs_in_steps_too(llama):
    with torch.no_grad():
        cache = llama(**PROMPT).past_key_values
    sample = {
        "input_ids": torch.tensor([[5]]),
        "attention_mask": torch.ones(1, 6).long(),
        "past_key_values": cache,
    }
    report = graphcheck.compare(llama, sample, runtime="torch")
    assert (report.verdict, report.findings) == ("pass", [])
    assert {output.step for output in report.outputs} == set(range(8))


def test_an_encoder_and_its_decoder_are_both_checked():
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    sample = {**PROMPT, "decoder_input_ids": torch.tensor([[0]])}
    report = graphcheck.compare(model, sample, against=copy.deepcopy(model), steps=3, probe=False)
    assert (report.verdict, report.findings) == ("pass", [])
    assert {output.step for output in report.outputs} == {None, 0, 1, 2}

    port = copy.deepcopy(model)
    port.encoder.final_layer_norm.weight.data *= 1.05
    (finding,) = graphcheck.compare(model, sample, against=port, steps=3).findings
    assert finding.modules[0] == "encoder.final_layer_norm"


class Cell(nn.Module):
    def __init__(self, leak=0.5):
        super().__init__()
        torch.manual_seed(0)
        self.mix, self.leak = nn.Linear(4, 4), leak

    def forward(self, x, h):
        new = torch.tanh(self.mix(x)) + self.leak * h
        return new * 2, new


@pytest.mark.parametrize(("leak", "steps"), [(0.5, []), (0.4, [1])])
def test_a_state_answers_to_the_names_of_the_export(leak, steps):
    names = {"input_names": ["chunk", "state"], "output_names": ["y", "next"]}
    sample = torch.randn(2, 4), torch.zeros(2, 4)
    report = graphcheck.compare(
        Cell(), sample, against=Cell(leak), state={"next": "state"}, export_options=names
    )
    assert [finding.step for finding in report.findings] == steps
