"""Decoders that take embeddings, alone and in the folders of vision-language models."""

import functools
import json
import shutil

import deployments
import numpy as np
import onnx
import pytest
import transformers
import vision_folders as vision

from graphcheck import pipeline
from graphcheck.errors import InputError
from graphcheck.loading import models
from graphcheck.options import Options

FILES = {
    "web": ["onnx/vision_encoder.onnx", "onnx/embed_tokens.onnx", "onnx/decoder_model_merged.onnx"],
    "genai": ["vision.onnx", "embedding.onnx", "model.onnx"],
}
MODULES = [  # of LLaVA, one in each of those files
    "model.vision_tower.encoder.layers.1.mlp.fc1",
    "model.language_model.embed_tokens",
    "model.language_model.layers.1.mlp.down_proj",
]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def made(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "llama":
            deployments.llama(folder / "model")
        else:
            vision.deployed(vision.saved(family, folder / "model"), folder)
        return folder

    return made


@pytest.fixture
def compare(made, workers):
    def compare(family, path, **options):
        options = Options(**{"onnx": made(family) / path, "steps": 2, "probe": False} | options)
        return pipeline.compare(
            models.load(f"hf:{made(family) / 'model'}", options), options, workers=workers
        )

    return compare


@pytest.fixture
def copy(made, tmp_path):
    return lambda family, layout: shutil.copytree(made(family) / layout, tmp_path / layout)


def places(report):
    return [(finding.file, finding.modules[0], finding.step) for finding in report.findings]


@pytest.mark.parametrize(
    ("family", "layout", "probe"),
    [
        ("llava", "genai", None),
        ("paligemma", "web", False),
        ("qwen2_5_vl", "genai", False),
    ],
)
def test_a_healthy_folder_passes_on_a_made_up_picture_with_each_file_compared(compare, family, layout, probe):
    report = compare(family, layout, probe=probe, strict=True)
    assert (report.verdict, report.findings) == ("pass", [])
    compared = [(output.name, output.step) for output in report.outputs]
    assert compared == [
        ("image_features", 0),
        *((n, step) for step in (0, 1) for n in ("inputs_embeds", "logits")),
    ]


@pytest.mark.parametrize(("layout", "which"), [("web", 0), ("web", 1), ("genai", 1), ("genai", 2)])
def test_a_fault_in_any_file_is_one_finding_there(compare, made, copy, layout, which):
    folder, file = copy("llava", layout), FILES[layout][which]
    model = transformers.AutoModelForImageTextToText.from_pretrained(made("llava") / "model")
    vision.with_weight_scaled(folder / file, model.get_submodule(MODULES[which]).weight)
    report = compare("llava", folder)
    assert (report.verdict, places(report)) == ("mismatch", [(file.removeprefix("onnx/"), MODULES[which], 0)])


def test_features_that_are_merged_wrongly_are_a_fault_of_the_embeddings(compare, copy):
    folder = copy("llava", "genai")
    vision.with_input_changed(folder / "embedding.onnx", "image_features", "Mul", np.float32(0))
    assert [finding.file for finding in compare("llava", folder).findings] == ["embedding.onnx"]


def test_rows_and_columns_in_turn_show_with_a_picture(compare, copy):
    folder = copy("qwen2_5_vl", "genai")
    vision.with_input_changed(folder / "model.onnx", "position_ids", "Gather", [0, 2, 1], axis=0)
    report = compare("qwen2_5_vl", folder)
    assert (report.verdict, [finding.file for finding in report.findings]) == ("mismatch", ["model.onnx"])


@pytest.mark.parametrize(
    ("family", "name"), [("gemma3", "token_type_ids"), ("qwen3_vl", "deepstack_visual_embeds")]
)
def test_what_a_decoder_drops_of_a_picture_is_one_finding_unless_it_is_meant(compare, family, name):
    (finding,) = compare(family, "genai").findings
    assert (finding.kind, finding.file) == ("interface", "model.onnx")
    assert f"--skip-input {name}" in finding.detail
    report = compare(family, "genai", skip_input=[name])
    assert report.verdict == "pass"
    assert [notice.split(":")[0] for notice in report.notices if name in notice] == [
        "Left out by --skip-input"
    ]


def test_a_coarser_vision_encoder_is_no_fault_of_the_files_after_it(compare, copy):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    folder = copy("llava", "genai")
    file = folder / "vision.onnx"
    quantize_dynamic(file, file, op_types_to_quantize=["MatMul"], weight_type=QuantType.QUInt8)
    report = compare("llava", folder)
    assert (report.verdict, report.precision, report.findings) == ("pass", "int8", [])
    assert not any(output.excuse for output in report.outputs)


def test_files_of_one_name_are_told_apart_by_their_folders(compare, copy):
    folder = copy("llava", "genai")
    config = json.loads((folder / "genai_config.json").read_text())
    for role in ("vision", "embedding"):
        (folder / role).mkdir()
        (folder / f"{role}.onnx").rename(folder / role / "model.onnx")
        config["model"][role]["filename"] = f"{role}/model.onnx"
    (folder / "genai_config.json").write_text(json.dumps(config))
    vision.with_input_changed(folder / "vision/model.onnx", "pixel_values", "Neg")
    assert [finding.file for finding in compare("llava", folder).findings] == ["vision/model.onnx"]


def test_rows_with_and_without_pictures_follow_each_other(compare, tmp_path):
    vision.picture(40, 70).save(tmp_path / "a.png")
    (tmp_path / "asked.csv").write_text("image,question\n,the ferry left\na.png,what is it ?\n")
    report = compare(
        "idefics3", "genai", inputs=tmp_path / "asked.csv", chat=True, metric=["text"], strict=True
    )
    assert (report.verdict, report.metrics[0].value) == ("pass", 1)
    assert [output.sample_name for output in report.outputs if output.name == "image_features"] == [
        "asked.csv:3"
    ]


def test_a_vision_encoder_that_no_sample_reaches_is_a_gap(compare, tmp_path):
    (tmp_path / "texts.txt").write_text("the ferry left")
    report = compare("llava", "web", inputs=tmp_path / "texts.txt")
    assert (report.verdict, [gap.what for gap in report.gaps]) == ("pass", ["vision_encoder.onnx"])


def test_a_decoder_of_tokens_leaves_the_other_files_unchecked_and_says_so(compare, made, tmp_path):
    folder = deployments.by_genai(made("llama") / "model", tmp_path / "tokens", "fp32")
    (folder / "genai_config.json").unlink()
    shutil.copy(made("llava") / "web/onnx/embed_tokens.onnx", folder)
    assert "The folder's other files were not checked: embed_tokens.onnx." in compare("llama", folder).notices


@pytest.mark.parametrize(
    ("option", "outputs", "unchecked"),
    [
        ("exclude_embeds", {"logits"}, "got the model's own"),
        ("exclude_lm_head", {"hidden_states"}, "ends before the model's head"),
        ("include_hidden_states", {"logits", "hidden_states"}, None),
    ],
)
def test_a_decoder_without_an_end_is_checked_for_what_it_has(
    compare, made, tmp_path, option, outputs, unchecked
):
    folder = deployments.by_genai(made("llama") / "model", tmp_path / option, "fp32", f"{option}=true")
    report = compare("llama", folder, strict=True)
    assert (report.verdict, {output.name for output in report.outputs}) == ("pass", outputs)
    said = [notice for notice in report.notices if "not checked" in notice]
    assert [unchecked in notice for notice in said] == ([True] if unchecked else [])

    model = transformers.AutoModelForCausalLM.from_pretrained(made("llama") / "model")
    onnx.save(onnx.load(folder / "model.onnx"), folder / "model.onnx")
    vision.with_weight_scaled(folder / "model.onnx", model.model.layers[2].mlp.down_proj.weight)
    assert places(compare("llama", folder)) == [("model.onnx", "model.layers.2.mlp.down_proj", 0)]


def test_a_vision_encoder_alone_or_of_another_model_is_refused(compare, made):
    with pytest.raises(InputError, match="give their folder"):
        compare("llava", "genai/vision.onnx")
    with pytest.raises(InputError, match="has no tokens for pictures"):
        compare("llama", made("llava") / "web")
