"""The MODEL `hf:ID@REVISION`, with the real transformers and a hub on loopback."""

import onnx
import pytest
import torch

from graphcheck.errors import InputError
from graphcheck.loading import models, tokenizing
from graphcheck.options import Options

transformers = pytest.importorskip("transformers")

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def publish(folder, kind, words):
    model = getattr(transformers, kind)(transformers.BertConfig(vocab_size=9, **TINY))
    model.save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate([*SPECIAL, *words])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    (folder / "pytorch_model.bin").write_text("another copy, which nobody needs")
    return model


@pytest.mark.parametrize(
    ("spec", "arg", "revision", "subfolder"),
    [
        ("hf:owner/name@refs/pr/1", {}, "refs/pr/1", ""),
        ("hf:owner/name@v2", {"subfolder": "inner"}, "v2", "inner"),
        ("hf:owner/name", {"revision": 2}, "2", ""),
    ],
)
def test_all_comes_from_the_revision_also_when_the_hub_is_gone(mock_hub, spec, arg, revision, subfolder):
    publish(mock_hub.folder(), "BertModel", ["dawn", "rained"])
    meant = publish(mock_hub.folder(revision) / subfolder, "BertForMaskedLM", ["rained", "dawn"])
    for state in ("up", "busy"):
        mock_hub.state, mock_hub.requests = state, []
        subject = models.load(spec, Options(arg=arg))
        torch.testing.assert_close(subject.module.state_dict(), meant.state_dict())
        assert tokenizing.tokenizer_of(subject).convert_tokens_to_ids("rained") == 5
        assert subject.samples[0].kwargs["input_ids"][1, 2] == 5  # "It rained all day."
        assert ["hub's cache" in notice for notice in subject.notices] == ([True] if state == "busy" else [])
        assert not any(name.endswith(".bin") for name in mock_hub.downloads)
    assert len(mock_hub.requests) == 1


def test_a_mirror_that_lists_nothing_still_serves_a_model(mock_hub):
    meant = publish(mock_hub.folder(), "BertModel", ["rained"])
    mock_hub.state = "unlisted"
    transformers.AutoConfig.from_pretrained("owner/name")  # a part of it is cached
    torch.testing.assert_close(
        models.load("hf:owner/name", Options()).module.state_dict(), meant.state_dict()
    )


@pytest.mark.parametrize(
    ("spec", "arg", "state", "message"),
    [
        ("hf:owner/name", {}, "gated", r"gated(.|\n)*licence"),
        ("hf:owner/name@v9", {}, "up", "no such revision"),
        ("hf:owner/other", {}, "up", "no repository"),
        ("hf:owner/name@v2", {"revision": "v3"}, "up", "two revisions"),
        ("hf:owner/name@", {}, "up", "names no revision"),
        ("hf:owner/name", {}, "hanging-up", "not cached, and the hub did not answer"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(mock_hub, spec, arg, state, message):
    (mock_hub.folder() / "config.json").write_text("{}")
    mock_hub.state = state
    with pytest.raises(InputError, match=message):
        models.load(spec, Options(arg=arg))


def test_an_onnx_reference_gets_the_tokenizer_beside_the_hubs_file(mock_hub, save):
    publish(mock_hub.folder("v2"), "BertModel", ["dawn", "rained"])
    publish(mock_hub.folder("v2") / "int4", "BertModel", ["rained", "dawn"])
    text = '<ir_version: 9, opset_import: ["" : 18]> g (int64[1, n] input_ids) => (int64[1, n] y) '
    reference = save(onnx.parser.parse_model(text + "{y = Neg(input_ids)}"))
    subject = models.load(str(reference), Options(onnx="hf:owner/name/int4@v2"))
    assert tokenizing.tokenizer_of(subject).convert_tokens_to_ids("rained") == 5
