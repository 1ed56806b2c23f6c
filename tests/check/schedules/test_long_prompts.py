"""Faults that only a long text shows, and what a report says where it did not get that far."""

import deployments
import generation_faults as faults
import onnx
import pytest
import transformers

from graphcheck import pipeline
from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.reference import reach

SWITCH, CONTEXT = 32, 128


def rotary(long_factor):
    factors = {"short_factor": [1.0] * 8, "long_factor": [long_factor] * 8}
    return {
        "rope_type": "longrope",
        "type": "longrope",  # which genai reads
        "rope_theta": 10000.0,
        "original_max_position_embeddings": SWITCH,
        **factors,
    }


@pytest.fixture
def compare(workers):
    def compare(source, folder, **options):
        # A tiny model can afford a long probe, which would find these faults too. A real one cannot.
        options = Options(onnx=folder, steps=2, probe=False, **options)
        return pipeline.compare(models.load(f"hf:{source}", options), options, workers=workers)

    return compare


def advice(report):
    return [notice for notice in report.notices if "--prompt-length" in notice]


def test_a_lost_window_shows_at_the_length_that_the_report_names(compare, tmp_path):
    source = deployments.llama(
        tmp_path / "model", "Mistral", sliding_window=SWITCH, max_position_embeddings=CONTEXT
    )
    folder = deployments.by_genai(source, tmp_path / "onnx", "int4")
    file = faults.File.load(folder / "model.onnx", SWITCH - 1)
    faults.GENAI["window: in every layer, after the prompt"](file, 0)  # here that is the right one
    onnx.save(file.model, folder / "model.onnx")
    healthy = compare(source, folder, prompt_length=40)
    assert (healthy.verdict, advice(healthy)) == ("pass", [])

    file.prompt = CONTEXT
    truth = faults.GENAI["window: ends after the prompt"](file, 1)
    onnx.save(file.model, folder / "model.onnx")
    short = compare(source, folder)
    assert short.verdict == "pass"
    assert advice(short)[0].startswith("The model's sliding window acts past 32 tokens")
    assert advice(short)[0].endswith("--prompt-length 40.")
    assert truth.met_by(compare(source, folder, prompt_length=40))


def test_wrong_long_factors_show_from_the_step_that_passes_the_switch(compare, tmp_path):
    def phi(name, long_factor):
        settings = {
            "max_position_embeddings": CONTEXT,
            "original_max_position_embeddings": SWITCH,
            "pad_token_id": 0,
        }
        source = deployments.llama(tmp_path / name, "Phi3", rope_parameters=rotary(long_factor), **settings)
        return source, deployments.by_genai(source, tmp_path / f"{name}-onnx", "fp32")

    (source, right), (_, wrong) = phi("right", 4.0), phi("wrong", 2.0)
    assert compare(source, right, prompt_length=SWITCH).verdict == "pass"
    short = compare(source, wrong)
    assert (short.verdict, "rotary scaling acts past 32" in advice(short)[0]) == ("pass", True)
    assert [finding.step for finding in compare(source, wrong, prompt_length=40).findings] == [0]
    assert [finding.step for finding in compare(source, wrong, prompt_length=SWITCH).findings] == [1]


@pytest.mark.parametrize(
    ("kind", "settings", "longest", "expected"),
    [
        pytest.param("Mistral", {}, 4096, [4096], id="at-the-window"),
        pytest.param("Mistral", {}, 4097, [], id="past-the-window"),
        pytest.param("Mistral", {"max_position_embeddings": 4096}, 9, [], id="as-long-as-the-context"),
        pytest.param("Qwen2", {"sliding_window": 64}, 9, [], id="turned-off"),
        pytest.param("Gemma3", {}, 9, [4096], id="of-the-language-model"),
        pytest.param("Llama4Text", {}, 9, [8192], id="chunks"),
        pytest.param("GptOss", {}, 200, [], id="yarn-scales-every-position"),
    ],
)
def test_a_configuration_says_what_a_text_has_not_reached(kind, settings, longest, expected):
    config = getattr(transformers, f"{kind}Config")(**settings)
    assert [threshold.length for threshold in reach.unreached(config, longest)] == expected
