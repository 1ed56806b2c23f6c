"""`text` and `wer`: each side follows its own tokens, as transformers' `generate` would have it."""

import json

import deployments
import pytest
import torch
import transformers
from torch import nn

from graphcheck import pipeline
from graphcheck.errors import InputError
from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.report import wording

PROMPTS = ["the ferry left the harbour at dawn", "it rained all day", "by noon"]
STEPS = 10


def nudged(model, weight):
    """Change the head by enough to flip some tokens."""
    torch.manual_seed(1)
    weight.data += 0.4 * weight.std() * torch.randn_like(weight)
    return model


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A Llama with words for all its tokens, and the files of it and of one with another head."""
    folder = tmp_path_factory.mktemp("texts")
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    source = deployments.llama(folder / "llama", vocab_size=18, num_hidden_layers=1)
    other = deployments.llama(folder / "other", vocab_size=18, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    nudged(model, model.lm_head.weight).save_pretrained(other)
    deployments.by_genai(source, folder / "right", "fp32")
    deployments.by_genai(other, folder / "wrong", "fp32")
    return folder


@pytest.fixture
def compare(workers):
    def compare(model, given=None, **options):
        options = Options(**{"probe": False, "cache": False, "steps": STEPS} | options)
        subject = models.from_objects(model, given, options)
        return pipeline.compare(subject, options, workers=workers, depth="layers")

    return compare


def generated(folder, **settings):
    """Return the tokens and the text that transformers makes of each prompt."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = []
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        new = model.generate(ids, do_sample=False, max_new_tokens=STEPS, **settings)[0, ids.shape[1] :]
        texts.append((new.tolist(), tokenizer.decode(new, skip_special_tokens=True).strip()))
    return texts


def by_sample(metric):
    return sorted(metric.worst, key=lambda scored: scored.sample)


@pytest.mark.parametrize("form", ["hf", "onnx", "torch"])
def test_each_side_has_the_text_that_generate_gives_it(compare, made, form):
    model = made / "right/model.onnx" if form == "onnx" else f"hf:{made / 'llama'}"
    candidate = {"against": f"hf:{made / 'other'}"} if form == "torch" else {"onnx": made / "wrong"}
    report = compare(model, inputs=made / "prompts.txt", metric=["text>=0.99"], **candidate)
    (metric,) = report.metrics
    ours, theirs = generated(made / "llama"), generated(made / "other")
    assert ours != theirs
    assert [(s.expected, s.actual) for s in by_sample(metric)] == [
        (own[1], other[1]) for own, other in zip(ours, theirs, strict=True)
    ]
    assert (report.verdict, metric.passed) == ("mismatch", False)
    assert any(text == f'"{metric.worst[0].actual}"' for _, text in wording.both_texts(metric))
    assert json.dumps(report.to_dict()["metrics"][0]["worst"][0]["actual"])


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 3.0, "suppress_tokens": [5, 6]}])
def test_a_text_stops_at_its_end_and_follows_the_generation_config(compare, made, settings):
    end = generated(made / "llama", **settings)[0][0][2]
    model = transformers.AutoModelForCausalLM.from_pretrained(made / "llama")
    model.generation_config.update(eos_token_id=[end], **settings)
    report = compare(model, PROMPTS, onnx=made / "right", metric=["wer<=0", "text>=1"])
    truth = generated(made / "llama", eos_token_id=[end], **settings)
    assert len(truth[0][0]) <= 3
    assert [scored.actual for scored in by_sample(report.metrics[1])] == [text for _, text in truth]
    assert (report.verdict, [metric.value for metric in report.metrics]) == ("pass", [0, 1])


def test_a_decoder_gets_the_encoding_of_its_own_encoder(compare, tmp_path):
    source = deployments.whisper(tmp_path / "whisper")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    other = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    other.model.encoder.layer_norm.weight.data *= -1
    other.save_pretrained(tmp_path / "other")
    folder = deployments.by_optimum(tmp_path / "other", tmp_path / "files")
    features, start = torch.randn(1, 8, 20), torch.tensor([[1]])

    def transcript(side):
        generate = transformers.GenerationMixin.generate
        tokens = generate(side, features, decoder_input_ids=start, max_new_tokens=STEPS)[0, 1:]
        return " ".join(str(token) for token in tokens.tolist() if token != 1)

    given = {"input_features": features, "decoder_input_ids": start}
    (scored,) = compare(model, given, onnx=folder, metric=["wer"]).metrics[0].worst
    assert (scored.expected, scored.actual) == (transcript(model), transcript(other))
    assert scored.value > 0


class Bigram(nn.Module):
    """Counts on by `stride`, with no cache."""

    def __init__(self, stride):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.eye(20).roll(stride, 1))

    def forward(self, tokens):
        return self.table(tokens)


def test_a_file_without_a_cache_reads_the_whole_text_again(compare, exported, save):
    ids = torch.tensor([[0, 1], [5, 6]])
    graph = exported(Bigram(2), ids, input_names=["tokens"], dynamic_axes={"tokens": {1: "length"}})
    (scored,) = compare(Bigram(1), ids, onnx=save(graph), steps=3, metric=["text"]).metrics[0].worst
    assert (scored.expected, scored.actual) == ("2 3 4", "3 5 7")


def test_a_file_of_one_length_cannot_generate(compare, exported, save):
    ids = torch.tensor([[0, 1]])
    with pytest.raises(InputError, match="no text gets past token 1"):
        compare(Bigram(1), ids, onnx=save(exported(Bigram(1), ids)), metric=["text>=1"])


def test_a_model_that_generates_nothing_is_refused(compare, exported, save):
    model, x = nn.Linear(3, 8), torch.randn(2, 3)
    with pytest.raises(InputError, match=r"(?s)wer fits no output.*top1"):
        compare(model, x, onnx=save(exported(model, x)), steps=None, metric=["wer<=0.1"])
