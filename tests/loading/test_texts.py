"""A model's folder as a Windows editor leaves it."""

import codecs
import shutil

import onnx
import pytest
import torch

from graphcheck.errors import InputError
from graphcheck.loading import models
from graphcheck.options import Options

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TOKENS = [[3, 0, 6, 4]]  # of "a b"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A sharded model, whose vocabulary starts with a word."""
    folder = tmp_path_factory.mktemp("clean")
    model = transformers.BertModel(transformers.BertConfig(**SMALL, vocab_size=7, max_position_embeddings=9))
    model.save_pretrained(folder, max_shard_size=1000)
    (folder / "vocab.txt").write_text("a\n[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nb\n")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    return folder


def marked(clean, folder):
    shutil.copytree(clean, folder)
    for path in [*folder.glob("*.json"), folder / "vocab.txt"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    return folder


@pytest.mark.parametrize("subfolder", ["", "inner"])
def test_byte_order_marks_change_neither_the_model_nor_its_tokens(clean, tmp_path, subfolder):
    folder = marked(clean, tmp_path / "model" / subfolder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    options = Options(arg={"subfolder": subfolder} if subfolder else {})
    subject = models.from_objects(f"hf:{tmp_path / 'model'}", ["a b"], options)
    meant = transformers.BertModel.from_pretrained(clean)
    torch.testing.assert_close(subject.module.state_dict(), meant.state_dict(), rtol=0, atol=0)
    assert subject.samples[0].kwargs["input_ids"].tolist() == TOKENS
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_an_edit_of_a_marked_file_is_seen(clean, tmp_path):
    config = marked(clean, tmp_path / "model") / "config.json"
    assert models.load(f"hf:{config.parent}", Options()).module.config.hidden_act == "gelu"
    config.write_bytes(config.read_bytes().replace(b"gelu", b"relu"))
    assert models.load(f"hf:{config.parent}", Options()).module.config.hidden_act == "relu"


def test_a_marked_tokenizer_beside_an_onnx_file_is_read(clean, tmp_path):
    graph = marked(clean, tmp_path / "model") / "m.onnx"
    text = (
        '<ir_version: 9, opset_import: ["" : 18]> g (int64[b, n] input_ids) => (y) {y = Identity(input_ids)}'
    )
    onnx.save(onnx.parser.parse_model(text), graph)
    assert models.from_objects(graph, ["a b"], Options()).samples[0].kwargs["input_ids"].tolist() == TOKENS


def test_a_marked_folder_of_timm_is_read(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    config = tmp_path / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes())
    assert models.load(f"timm:local-dir:{tmp_path}", Options()).module.fc.weight.equal(model.fc.weight)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{}".encode("utf-16"), "config.json is not UTF-8"),
        (b'{"a": 1,}', "valid JSON"),
        (b"{}", "config.json"),
    ],
)
def test_a_bad_configuration_is_not_blamed_on_the_network(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=message) as refusal:
        models.load(f"hf:{tmp_path}", Options())
    assert "network" not in str(refusal.value)
