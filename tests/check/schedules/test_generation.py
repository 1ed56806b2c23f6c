"""Models that generate, in the folders that people deploy."""

import shutil

import deployments
import generation_faults as faults
import onnx
import pytest

from graphcheck import pipeline
from graphcheck.candidates.onnx.candidate import Source
from graphcheck.errors import InputError
from graphcheck.loading import models
from graphcheck.options import Options

TOKENS = len(deployments.PROMPT.split())


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployments")
    (folder / "prompt.txt").write_text(deployments.PROMPT)
    llama, whisper = deployments.llama(folder / "llama"), deployments.whisper(folder / "whisper")
    for precision in ("fp32", "int4"):
        deployments.by_genai(llama, folder / precision, precision)
    deployments.merged(deployments.by_optimum(whisper, folder / "separate"), folder / "merged")
    return folder


@pytest.fixture
def compare(made, workers):
    def compare(model, path, **options):
        given = {} if model == "whisper" else {"inputs": made / "prompt.txt"}
        options = Options(**{"onnx": made / path, "steps": 6, "strict": True} | given | options)
        return pipeline.compare(models.load(f"hf:{made / model}", options), options, workers=workers)

    return compare


@pytest.fixture
def planted(made, tmp_path):
    def planted(source, name, plant, prompt):
        file = faults.File.load(made / source / name, prompt)
        truth = plant(file, 1)
        file.drop_unread()
        onnx.save(file.model, shutil.copytree(made / source, tmp_path / source) / name)
        return tmp_path / source, truth

    return planted


@pytest.mark.parametrize(
    ("model", "path", "precision"),
    [
        ("llama", "fp32", "fp32"),
        ("llama", "int4/model.onnx", "int4"),
        ("whisper", "separate", "fp32"),
        ("whisper", "merged", "fp32"),
    ],
)
def test_a_healthy_deployment_passes_with_its_layers_aligned(compare, model, path, precision):
    report = compare(model, path)
    assert (report.verdict, report.precision, report.findings, report.gaps) == ("pass", precision, [], [])
    assert report.coverage.aligned >= 0.9 * report.coverage.total
    assert [output.step for output in report.outputs if output.name == "logits"] == [*range(6)]


@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize("fault", faults.GENAI)
def test_a_fault_in_a_genai_model_is_one_finding_at_its_first_step(compare, planted, fault, precision):
    folder, truth = planted(precision, "model.onnx", faults.GENAI[fault], TOKENS)
    report = compare("llama", folder)
    assert truth.met_by(report), [(f.modules, f.step, f.detail) for f in report.findings]
    assert (report.findings[0].step, report.findings[0].file) == (truth.step, "model.onnx")


@pytest.mark.parametrize("fault", faults.WHISPER)
def test_a_fault_in_a_merged_decoder_is_one_finding_at_its_first_step(compare, planted, fault):
    folder, truth = planted("merged", "decoder_model_merged.onnx", faults.WHISPER[fault], 6)
    report = compare("whisper", folder)
    assert truth.met_by(report), [(f.modules, f.step, f.detail) for f in report.findings]
    assert (report.findings[0].step, report.findings[0].file) == (truth.step, "decoder_model_merged.onnx")


def test_bindings_say_what_met_what(compare):
    bound = {(b.file, b.role, b.graph): b.model for b in compare("whisper", "separate", steps=2).bindings}
    assert bound["encoder_model.onnx", "input", "input_features"] == "input_features"
    assert bound["decoder_model.onnx", "input", "input_ids"] == "decoder_input_ids"
    assert bound["decoder_with_past_model.onnx", "output", "logits"] == "logits"


def test_one_file_of_a_folder_is_checked_with_module(compare):
    with pytest.raises(InputError, match=r"(?s)input_features.*--module"):
        compare("whisper", "merged/encoder_model.onnx", steps=None)
    report = compare("whisper", "merged/encoder_model.onnx", module="model.encoder", steps=None)
    assert report.verdict == "pass"
    assert any("model.encoder.layers.1.fc2" in layer.modules for layer in report.layers)


def test_a_decoder_alone_gets_the_models_own_encoding(compare):
    assert compare("whisper", "separate/decoder_with_past_model.onnx").verdict == "pass"
    assert compare("whisper", "merged/decoder_model_merged.onnx").verdict == "pass"


def test_steps_past_the_models_context_are_a_gap(compare):
    report = compare("whisper", "merged", steps=20, strict=False)
    assert (report.verdict, [gap.what for gap in report.gaps]) == (
        "pass",
        ["step 7 of sample 0 and later ones"],
    )


def test_steps_past_a_graphs_table_of_positions_are_a_gap(compare):
    report = compare("llama", "fp32", steps=60, strict=False)
    assert (report.verdict, [gap.why for gap in report.gaps]) == (
        "pass",
        ["the model's context ends after 64 tokens"],
    )


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_a_cache_in_a_buffer_of_one_window_passes(compare, made, precision):
    source = deployments.llama(made / "gemma", "Gemma2", sliding_window=TOKENS + 2, head_dim=16)
    folder = deployments.by_genai(source, made / f"gemma-{precision}", precision)
    assert Source.of_file(folder / "model.onnx", folder).interface.windows
    assert compare("gemma", folder).verdict == "pass"


def test_probes_keep_a_mask_as_long_as_its_tokens(compare):
    assert compare("llama", "fp32", steps=2, probe=True, strict=False).verdict == "pass"


def test_a_sliding_window_is_followed_past_its_length(compare, made):
    source = deployments.llama(made / "mistral", "Mistral", sliding_window=TOKENS + 1)
    folder = deployments.by_genai(source, made / "windowed", "fp32")
    file = faults.File.load(folder / "model.onnx", TOKENS)
    faults.GENAI["window: in every layer, after the prompt"](file, 0)  # here that is the right one
    onnx.save(file.model, folder / "model.onnx")
    assert compare("mistral", folder).verdict == "pass"
    truth = faults.GENAI["window: ends after the prompt"](file, 1)
    onnx.save(file.model, folder / "model.onnx")
    assert truth.met_by(compare("mistral", folder))
