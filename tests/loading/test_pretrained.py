"""A hub's model is the true float32 one, and no file is held against weights that were made up."""

import json

import pytest
import safetensors.torch
import torch

import graphcheck
from graphcheck.errors import InputError
from graphcheck.loading import models
from graphcheck.options import Options

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TEXT = {**SMALL, "vocab_size": 50}
GEMMA = {**TEXT, "num_key_value_heads": 1, "head_dim": 8}
VISION = {**SMALL, "image_size": 16, "patch_size": 8}


def built(kind, **config):
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    return kind(kind.config_class(**config)).eval()


def saved(model, folder, without=(), **config):
    """Save a model without the tensors whose names hold these words, and with these changes to its config."""
    model.save_pretrained(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for word in without:
        assert any(word in name for name in tensors)
        tensors = {name: tensor.clone() for name, tensor in tensors.items() if word not in name}
    safetensors.torch.save_file(tensors, folder / "other.safetensors", {"format": "pt"})
    (folder / "other.safetensors").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return f"hf:{folder}"


def saved_narrow(model, folder, dtype):
    """Round the model's weights to a dtype, and save them in it. Its computed buffers stay exact."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    spec = saved(model, folder)
    model.float()

    def stamped(config):
        config = {key: stamped(value) if isinstance(value, dict) else value for key, value in config.items()}
        return config | {"dtype": str(dtype).removeprefix("torch.")} if "model_type" in config else config

    (folder / "config.json").write_text(json.dumps(stamped(json.loads((folder / "config.json").read_text()))))
    return spec


class Picked(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, input_ids):
        outputs = self.model(input_ids, attention_mask=torch.ones_like(input_ids))
        return tuple(outputs[name] for name in self.names)


IDS = torch.tensor([[5, 9, 17, 33, 4]])


def exported(model, path, *names, named=True):
    keywords = {"input_names": ["input_ids"], "output_names": list(names) if named else None}
    torch.onnx.export(Picked(model, names).eval(), (IDS,), path, dynamo=False, **keywords)
    return path


COMPOSITE = {
    "text_config": GEMMA,
    "vision_config": VISION,
    "mm_tokens_per_image": 4,
}


@pytest.mark.parametrize(
    ("kind", "config", "dtype"),
    [
        ("Gemma3ForCausalLM", GEMMA, torch.bfloat16),
        ("Gemma3ForCausalLM", GEMMA, torch.float16),
        ("Gemma3ForConditionalGeneration", COMPOSITE, torch.bfloat16),
        ("XGLMForCausalLM", {"d_model": 16, "num_layers": 1, "ffn_dim": 8, "vocab_size": 50}, torch.float16),
        ("T5Gemma2Model", {"encoder": COMPOSITE, "decoder": GEMMA}, torch.bfloat16),
    ],
)
def test_a_narrow_checkpoint_gives_the_float32_model(tmp_path, kind, config, dtype):
    if not hasattr(transformers, kind):
        pytest.skip(f"this transformers has no {kind}")
    model = built(kind, **config)
    loaded = models.from_objects(saved_narrow(model, tmp_path, dtype), IDS, Options()).module
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(model.named_buffers()), rtol=0, atol=0)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    parts = [part for part in loaded.modules() if isinstance(part, transformers.PreTrainedModel)]
    assert {part.config.dtype for part in parts} == {torch.float32}


def test_a_correct_export_of_a_bf16_gemma_passes_and_one_with_its_rounded_scale_fails(tmp_path):
    model = built("Gemma3ForCausalLM", **GEMMA, use_cache=False)
    spec = saved_narrow(model, tmp_path, torch.bfloat16)
    right = graphcheck.compare(spec, IDS, onnx=exported(model, tmp_path / "right.onnx", "logits"))
    embedding = model.model.embed_tokens
    embedding.embed_scale = embedding.embed_scale.bfloat16().float()
    wrong = graphcheck.compare(spec, IDS, onnx=exported(model, tmp_path / "wrong.onnx", "logits"))
    assert (right.verdict, wrong.verdict) == ("pass", "mismatch")


def test_narrow_weights_from_a_file_leave_the_model_in_float32(tmp_path):
    model = built("Gemma3ForCausalLM", **GEMMA)
    spec = saved_narrow(model, tmp_path, torch.bfloat16)
    loaded = models.load(spec, Options(weights=tmp_path / "model.safetensors")).module
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("keyword", ["dtype", "torch_dtype"])
def test_a_dtype_that_was_asked_for_is_kept_and_the_inputs_follow_it(tmp_path, keyword):
    spec = saved(built("ResNetModel", hidden_sizes=[8], depths=[1]), tmp_path)
    subject = models.load(spec, Options(arg={keyword: "bfloat16"}))
    assert subject.module(**subject.samples[0].kwargs)[0].dtype == torch.bfloat16


def test_the_config_comes_from_the_same_subfolder_as_the_weights(tmp_path):
    saved(built("BertModel", **TEXT), tmp_path)
    saved(built("BertForMaskedLM", **TEXT), tmp_path / "inner")
    subject = models.load(f"hf:{tmp_path}", Options(arg={"subfolder": "inner"}))
    assert type(subject.module).__name__ == "BertForMaskedLM"


@pytest.mark.parametrize(
    ("kind", "without", "config", "named"),
    [
        ("BertModel", ["query.weight"], {}, "encoder.layer.0.attention.self.query.weight"),
        ("BertModel", ["embeddings.LayerNorm"], {}, "embeddings.LayerNorm.weight"),
        ("BertModel", [], {"num_hidden_layers": 2}, r"encoder.layer.1.* and 12 more"),
        (
            "BertModel",
            [],
            {"vocab_size": 60},
            r"word_embeddings.weight \(stored as \[50, 24\], not \[60, 24\]",
        ),
        ("BertModel", [], {"architectures": ["BertForSequenceClassification"]}, "classifier.weight"),
        ("BertForMaskedLM", ["word_embeddings"], {}, "word_embeddings.weight"),
        ("LlamaModel", [], {"architectures": ["LlamaForCausalLM"]}, "lm_head.weight, so logits"),
    ],
)
def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path, kind, without, config, named):
    with pytest.raises(InputError, match=f"lacks .*{named}(.|\n)*--weights"):
        models.load(saved(built(kind, **TEXT), tmp_path, without, **config), Options())


def test_running_statistics_count_as_weights_and_a_counter_does_not(tmp_path):
    model = built("ResNetModel", hidden_sizes=[8], depths=[1])
    assert models.load(saved(model, tmp_path, ["num_batches_tracked"]), Options()).module
    with pytest.raises(InputError, match="running_var"):
        models.load(saved(model, tmp_path, ["running_var"]), Options())


AUDIO = {**SMALL, "conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}


@pytest.mark.parametrize(
    ("kind", "config", "without", "changes", "notice"),
    [
        pytest.param("BertForMaskedLM", TEXT, [], {}, None, id="tied"),
        pytest.param("BertForPreTraining", TEXT, [], {"architectures": ["BertModel"]}, None, id="extra"),
        pytest.param("Wav2Vec2Model", AUDIO, ["masked_spec_embed"], {}, "no output depends", id="unused"),
        pytest.param(
            "BertForMaskedLM", TEXT, [], {"architectures": None}, "without pooler_output", id="pooler"
        ),
    ],
)
def test_a_harmless_difference_is_accepted(tmp_path, kind, config, without, changes, notice):
    subject = models.load(saved(built(kind, **config), tmp_path, without, **changes), Options())
    said = [each for each in subject.notices if "lacks" in each]
    assert [notice in each for each in said] == ([True] if notice else [])
    assert all(weight.isfinite().all() for weight in subject.module.parameters())
    assert subject.gaps == []


@pytest.fixture
def poolerless(tmp_path):
    model = built("BertModel", **TEXT)
    return model, saved(model, tmp_path, ["pooler"])


def test_a_missing_pooler_that_the_file_leaves_out_is_a_gap(tmp_path, poolerless):
    model, spec = poolerless
    path = exported(model, tmp_path / "m.onnx", "last_hidden_state")
    report = graphcheck.compare(spec, IDS, onnx=path)
    assert report.verdict == "pass" and not report.findings
    assert [(gap.what, gap.why) for gap in report.gaps] == [
        ("pooler_output", "the checkpoint lacks its weights")
    ]
    assert (
        graphcheck.compare(spec, IDS, onnx=path, strict=True, skip_output="pooler_output").verdict == "pass"
    )

    model.encoder.layer[0].output.dense.weight.data *= 1.5
    broken = exported(model, tmp_path / "broken.onnx", "last_hidden_state")
    assert graphcheck.compare(spec, IDS, onnx=broken).verdict == "mismatch"


@pytest.mark.parametrize("named", [True, False])
def test_a_missing_pooler_that_the_file_holds_is_refused_unless_it_is_skipped(tmp_path, poolerless, named):
    model, spec = poolerless
    path = exported(model, tmp_path / "m.onnx", "last_hidden_state", "pooler_output", named=named)
    with pytest.raises(InputError, match=r"pooler\.dense\.weight(.|\n)*--skip-output pooler_output"):
        graphcheck.compare(spec, IDS, onnx=path)
    report = graphcheck.compare(spec, IDS, onnx=path, skip_output="pooler_output")
    assert report.verdict == "pass" and not report.findings


@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
def test_an_export_has_no_output_from_made_up_weights(poolerless, exporter):
    report = graphcheck.compare(poolerless[1], IDS, exporter=exporter, strict=True)
    assert report.verdict == "pass" and [output.name for output in report.outputs] == ["last_hidden_state"]


def test_weights_from_a_file_fill_what_the_checkpoint_lacks(tmp_path):
    spec = saved(built("BertModel", **TEXT), tmp_path, architectures=["BertForSequenceClassification"])
    trained = built("BertForSequenceClassification", **TEXT, num_labels=5)
    torch.save(trained.state_dict(), tmp_path / "w.pt")
    subject = models.load(spec, Options(weights=tmp_path / "w.pt", arg={"num_labels": 5}))
    torch.testing.assert_close(subject.module(IDS).logits, trained(IDS).logits)


def test_a_part_is_refused_only_for_its_own_weights(tmp_path):
    spec = saved(built("BertForSequenceClassification", **TEXT), tmp_path, ["classifier"])
    assert models.load(spec, Options(module="encoder")).module
    with pytest.raises(InputError, match=r"classifier\.weight"):
        models.load(spec, Options(module="classifier"))


def test_weights_that_only_another_input_reaches_refuse_that_input(tmp_path):
    model = built("Gemma3ForConditionalGeneration", **COMPOSITE, image_token_index=49)
    subject = models.from_objects(saved(model, tmp_path, ["patch_embedding"]), IDS, Options())
    torch.testing.assert_close(subject.module(IDS).logits, model(IDS).logits, rtol=1e-5, atol=1e-7)
    with pytest.raises(InputError, match="patch_embedding, whose weights the checkpoint lacks"):
        subject.module(torch.full((1, 4), 49), pixel_values=torch.ones(1, 3, 16, 16))


def test_timm_widens_narrow_weights_exactly_and_its_new_head_is_never_held_against_a_file(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet").bfloat16()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    spec, new_head = f"timm:local-dir:{tmp_path}", {"num_classes": 5}
    subject = models.load(spec, Options(onnx="m.onnx"))
    torch.testing.assert_close(subject.module.state_dict(), model.float().state_dict(), rtol=0, atol=0)
    assert not subject.notices and not models.load(spec, Options(arg={"in_chans": 1})).notices

    assert "random values" in models.load(spec, Options(arg=new_head)).notices[0]
    with pytest.raises(InputError, match=r"lacks fc\.weight, fc\.bias"):
        models.load(spec, Options(arg=new_head, onnx="m.onnx"))
