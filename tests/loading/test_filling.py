"""`--weights` loads what the model's own library loads, and leaves no weight unfilled in silence."""

import collections
import copy
import json
import pathlib
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn

from graphcheck.errors import InputError
from graphcheck.loading import filling, models
from graphcheck.options import Options

transformers = pytest.importorskip("transformers")
torchvision = pytest.importorskip("torchvision")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TEXT = {**SMALL, "vocab_size": 20, "num_key_value_heads": 2}
VISION = {**SMALL, "image_size": 16, "patch_size": 8}
CONFIGS = {
    "ViTForImageClassification": VISION,
    "MixtralForCausalLM": {**TEXT, "num_local_experts": 12},  # as text, expert 10 sorts before expert 2
    "LlamaForCausalLM": {**TEXT, "tie_word_embeddings": True},
    "LlavaForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION},
    "GPT2LMHeadModel": {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 20, "n_positions": 8},
    "BertForPreTraining": TEXT,
}


def built(kind, like=None, **changes):
    """Return a model in which no two weights are alike, as biases and norms otherwise are."""
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(**copy.deepcopy(CONFIGS[like or kind]) | changes))
    for weight in model.parameters():
        weight.data.normal_()
    return model


def assert_fills(model, spec, source):
    filling.fill(model, spec, notices := [])
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    return notices


def stored(model, folder):
    """Return the tensors that `save_pretrained` writes."""
    model.save_pretrained(folder / "stored")
    return safetensors.torch.load_file(folder / "stored/model.safetensors")


@pytest.fixture
def file_of(tmp_path):
    def file_of(content):
        torch.save(content, tmp_path / "weights.pt")
        return tmp_path / "weights.pt"

    return file_of


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_transformers_model_takes_its_own_files(tmp_path, file_of, kind):
    source = built(kind)
    source.save_pretrained(tmp_path / "sharded", max_shard_size="2KB")
    wrapped = {"state_dict": {f"net.{name}": value for name, value in stored(source, tmp_path).items()}}
    for spec in ("stored/model.safetensors", "stored", "sharded", "sharded/model.safetensors.index.json"):
        assert not assert_fills(built(kind), tmp_path / spec, source)
    assert not assert_fills(built(kind), file_of(source.state_dict()), source)
    assert not assert_fills(built(kind), file_of(wrapped), source)
    outer = nn.ModuleDict({"net": built(kind)})
    assert not assert_fills(outer, file_of(wrapped), nn.ModuleDict({"net": source}))


def test_a_hubs_model_takes_other_weights_in_shards(tmp_path):
    built("MixtralForCausalLM").save_pretrained(tmp_path / "base")
    built("MixtralForCausalLM").bfloat16().save_pretrained(tmp_path / "tuned", max_shard_size="2KB")
    found = models.load(f"hf:{tmp_path / 'base'}", Options(weights=tmp_path / "tuned")).module
    meant = transformers.MixtralForCausalLM.from_pretrained(tmp_path / "tuned", dtype=torch.float32)
    ids = torch.arange(8)[None]
    torch.testing.assert_close(found(ids).logits, meant(ids).logits, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "without", "message"),
    [
        ("ViTForImageClassification", "query.bias", "1 missing, such as .*bias"),
        ("MixtralForCausalLM", "experts.3.", "2 of another shape"),
        ("MixtralForCausalLM", "experts.3.w1", "pieces of .*gate_up_proj"),
        ("MixtralForCausalLM", ".w3.", "gate_up_proj"),
        ("MixtralForCausalLM", ".w2.", "1 missing, such as .*down_proj"),
        ("LlamaForCausalLM", "embed_tokens", "2 missing"),
    ],
)
def test_a_converted_checkpoint_that_lacks_something_is_refused(tmp_path, file_of, kind, without, message):
    tensors = {name: value for name, value in stored(built(kind), tmp_path).items() if without not in name}
    with pytest.raises(InputError, match=message):
        filling.fill(built(kind), file_of(tensors), [])


def test_a_base_models_file_fills_a_model_with_a_tied_head_unless_it_has_more_layers(tmp_path, file_of):
    source = built("GPT2LMHeadModel")
    assert_fills(built("GPT2LMHeadModel"), file_of(source.transformer.state_dict()), source)
    deeper = built("GPT2LMHeadModel", n_layer=2)
    for state in (deeper.state_dict(), deeper.transformer.state_dict()):
        with pytest.raises(InputError, match=r"unknown, such as .*h\.1\."):
            filling.fill(source, file_of(state), [])


def test_other_heads_and_old_names_are_taken_as_transformers_takes_them(tmp_path, file_of):
    tensors = stored(built("BertForPreTraining"), tmp_path)
    tensors = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): value for name, value in tensors.items()}
    tensors["bert.embeddings.position_ids"] = torch.arange(512)[None]
    for kind, notice in (("BertForMaskedLM", "no use for"), ("BertModel", "under bert")):
        meant = getattr(transformers, kind).from_pretrained(tmp_path / "stored")
        assert notice in assert_fills(built(kind, like="BertForPreTraining"), file_of(tensors), meant)[0]


def test_two_values_for_one_tied_weight_are_noticed(file_of):
    untied = built("LlamaForCausalLM", tie_word_embeddings=False)
    filling.fill(built("LlamaForCausalLM"), file_of(untied.state_dict()), notices := [])
    assert "ties model.embed_tokens.weight to lm_head.weight" in notices[0]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (
            {"weight_map": {"weight": "a.safetensors", "bias": "c.safetensors"}},
            "c.safetensors, which is missing",
        ),
        ({"weight_map": {"weight": "a.safetensors", "bias": "b.safetensors"}}, "as another shard does"),
        ({"weight_map": {"weight": "../a.safetensors"}}, "outside its folder"),
        ({"hidden_size": 8}, "no index of shards"),
        (None, "no one index"),
    ],
)
def test_shards_that_make_no_checkpoint_are_refused(tmp_path, index, message):
    for name in "ab":
        safetensors.torch.save_file(nn.Linear(2, 2).state_dict(), tmp_path / f"{name}.safetensors")
    if index:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8-sig")
    with pytest.raises(InputError, match=message):
        filling.fill(nn.Linear(2, 2), tmp_path, [])


@pytest.mark.parametrize("given", [".", "model-00002-of-00002.safetensors"])
def test_numbered_shards_need_no_index(tmp_path, given):
    source = nn.Linear(2, 2)
    for number, (name, tensor) in enumerate(source.state_dict().items(), 1):
        safetensors.torch.save_file({name: tensor}, tmp_path / f"model-0000{number}-of-00002.safetensors")
    assert_fills(nn.Linear(2, 2), tmp_path / given, source)
    (tmp_path / "model-00001-of-00002.safetensors").unlink()
    with pytest.raises(InputError, match=r"00001-of-00002\.safetensors is missing"):
        filling.fill(nn.Linear(2, 2), tmp_path / given, [])


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("bias", [True, False])
def test_the_old_weight_norm_fills_the_new_one(file_of, prefix, bias):
    with warnings.catch_warnings(action="ignore"):
        old = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2, bias)))
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2, bias)))
    state = old.state_dict(prefix=prefix)
    filling.fill(new, file_of(state), [])
    torch.testing.assert_close(new(torch.eye(3)), old(torch.eye(3)))
    del state[f"{prefix}0.weight_g"]
    with pytest.raises(InputError, match="2 missing"):
        filling.fill(new, file_of(state), [])


def test_torchvisions_vit_takes_the_names_of_its_published_weights(file_of):
    source, model = (torchvision.models.VisionTransformer(16, 8, 1, 2, 8, 8) for _ in range(2))
    old = {
        name.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): value
        for name, value in source.state_dict().items()
    }
    assert_fills(model, file_of(old), source)


@pytest.mark.filterwarnings("ignore:A new version of MNASNet")
@pytest.mark.parametrize("form", ["plain", "lightning", "compiled", "no-versions", "first-version"])
def test_mnasnet_gets_its_version(file_of, form):
    source, model = (torchvision.models.MNASNet(0.05, num_classes=2) for _ in range(2))
    if form == "first-version":  # which has another stem, and for which the class rebuilds its own
        nothing = collections.OrderedDict()
        nothing._metadata = {"": {"version": 1}}
        source.load_state_dict(nothing, strict=False)
    content = source.state_dict()
    if form in ("lightning", "first-version"):  # for its path, this file is not read by torch
        content = {"state_dict": nn.ModuleDict({"net": source}).state_dict(), "root": pathlib.Path("a")}
    if form == "compiled":
        content = nn.ModuleDict({"_orig_mod": source}).state_dict()
    assert_fills(model, file_of(dict(content) if form == "no-versions" else content), source)


def hides_what_is_missing(model):
    model.register_load_state_dict_post_hook(lambda _, result: result.missing_keys.clear())


def keeps_what_is_missing(model):
    def hook(module, state, *_):
        state.setdefault("bias", module.bias.clone())

    model.register_load_state_dict_pre_hook(hook)


def reports_nothing(model):
    def load_state_dict(state, strict):
        nn.Module.load_state_dict(model, state, strict=False)

    model.load_state_dict = load_state_dict


@pytest.mark.parametrize("lenient", [hides_what_is_missing, keeps_what_is_missing, reports_nothing])
def test_a_lenient_model_hides_no_missing_weight(file_of, lenient):
    source, model = nn.Linear(3, 2), nn.Linear(3, 2)
    lenient(model)
    assert_fills(model, file_of(source.state_dict()), source)
    with pytest.raises(InputError, match="1 missing, such as bias"):
        filling.fill(model, file_of({"weight": source.weight}), [])


def test_a_compiled_part_is_filled_from_a_plain_file(file_of):
    source, inner = nn.Sequential(nn.Linear(3, 2)), nn.Linear(3, 2)
    filling.fill(nn.Sequential(nn.ModuleDict({"_orig_mod": inner})), file_of(source.state_dict()), [])
    torch.testing.assert_close(inner.weight, source[0].weight)
