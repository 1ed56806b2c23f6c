"""Models with a cache, in the folders that people deploy, judged by plain onnxruntime and torch."""

import logging
import shutil

import deployments
import onnx
import pytest
import repair_steps
import torch
import transformers
from onnxruntime import quantization

from graphcheck.errors import InputError
from graphcheck.repair.destinations import destination_of
from graphcheck.repair.request import FixRequest

STEPS = 3
WORDS = deployments.WORDS.split()
PROMPTS = [" ".join(WORDS[start : start + 6]) for start in range(8)]
FEATURES = list(torch.randn(6, 1, 8, 20, generator=torch.Generator().manual_seed(0)))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "prompts.txt").write_text("\n".join(PROMPTS[:4]))
    deployments.llama(folder / "model", tie_word_embeddings=True, num_hidden_layers=1)
    deployments.by_genai(folder / "model", folder / "int4", "int4")
    return folder


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """Some channels of each `fc1` are far larger than the others, which ruins a grid for the whole weight."""
    folder = tmp_path_factory.mktemp("whisper")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        deployments.whisper(folder / "model")
    )
    with torch.no_grad():
        for layer in (*model.model.encoder.layers, *model.model.decoder.layers):
            layer.fc1.weight[:12] *= 300
            layer.fc2.weight[:, :12] /= 300
    model.save_pretrained(folder / "model")
    deployments.merged(deployments.by_optimum(folder / "model", folder / "separate"), folder / "merged")
    return folder, model.eval()


def quantized(source, target):
    target.mkdir()
    logging.disable(logging.WARNING)
    options = {"weight_type": quantization.QuantType.QUInt8, "extra_options": {"EnableSubgraph": True}}
    for file in source.glob("*.onnx"):
        quantization.quantize_dynamic(file, target / file.name, ["MatMul", "Gather"], **options)
    logging.disable(logging.NOTSET)
    return target


def speech(model, features):
    start = torch.tensor([[model.config.decoder_start_token_id]])
    return [{"input_features": each, "decoder_input_ids": start} for each in features]


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("layout", "budget"), [("merged", 0.02), ("separate", 0.1)])
def test_an_encoder_and_its_decoder_are_repaired_together(fix, whisper, tmp_path, layout, budget):
    folder, model = whisper
    given = quantized(folder / layout, tmp_path / "given")
    (given / "config.json").write_text("{}")
    report = fix(
        model, speech(model, FEATURES[:4]), given, to=tmp_path / "fixed", steps=STEPS, max_error=budget
    )

    judge = repair_steps.StepJudge(model, [{"input_features": each} for each in FEATURES[4:]], STEPS)
    assert (
        report.verdict == "pass"
        and judge.errors(tmp_path / "fixed").mean() < budget < judge.errors(given).min()
    )
    assert not [attempt for attempt in report.repair.tried if "does not run" in attempt.outcome]
    assert names_in(tmp_path / "fixed") == {*names_in(given), ".graphcheck-fix"}
    assert report.repair.after.bytes == repair_steps.size(tmp_path / "fixed") < 1.5 * repair_steps.size(given)


def test_an_int4_folder_with_a_tied_table_loses_a_third_less(fix, llama, tmp_path):
    import onnxruntime_genai

    model = transformers.AutoModelForCausalLM.from_pretrained(llama / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama / "model")
    sources = [{"input_ids": tokenizer(prompt, return_tensors="pt").input_ids} for prompt in PROMPTS]
    seen, unseen = (repair_steps.StepJudge(model, part, STEPS) for part in (sources[:4], sources[4:]))
    given, fixed = llama / "int4", tmp_path / "fixed"
    budget = 2 / 3 * seen.errors(given).mean()
    most = 1.5 * repair_steps.size(given)

    options = {"inputs": llama / "prompts.txt", "steps": STEPS, "max_error": budget, "max_size": most / 1e6}
    report = fix(f"hf:{llama / 'model'}", None, given, to=fixed, **options)
    assert report.verdict == "pass" and repair_steps.size(fixed) <= most
    assert unseen.errors(fixed).mean() < 2 / 3 * unseen.errors(given).mean()
    onnxruntime_genai.Model(str(fixed))


def test_a_wrong_weight_in_one_file_of_a_float_folder_is_put_back(fix, whisper, tmp_path):
    folder, model = whisper
    given = shutil.copytree(folder / "separate", tmp_path / "given")
    file = onnx.load(given / "encoder_model.onnx")
    (product,) = (node for node in file.graph.node if node.name == "/layers.1/fc2/MatMul")
    weight = next(tensor for tensor in file.graph.initializer if tensor.name == product.input[1])
    weight.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name))
    onnx.save(file, given / "encoder_model.onnx")

    fixed = tmp_path / "fixed"
    report = fix(model, speech(model, FEATURES[:1]), given, to=fixed, steps=STEPS)
    assert [change.modules[0] for change in report.changes] == ["model.encoder.layers.1.fc2"]
    assert repair_steps.StepJudge(model, [{"input_features": FEATURES[1]}], STEPS).errors(fixed).max() < 1e-4
    assert (fixed / "decoder_model.onnx").read_bytes() == (given / "decoder_model.onnx").read_bytes()


def test_a_file_that_forgets_its_positions_gets_a_next_step(fix, tmp_path):
    class Forgetful(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, ids, key, value):
            cache = deployments._cache_of([key, value])
            positions = torch.ones_like(ids).cumsum(1) - 1
            length = ids.shape[1]
            ahead = torch.arange(length + key.shape[2]) > torch.arange(length)[:, None] + key.shape[2]
            mask = ahead[None, None] * -1e9
            logits = self.model(ids, cache, attention_mask=mask, position_ids=positions).logits
            return logits, cache.layers[0].keys, cache.layers[0].values

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, n_positions=16)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    takes = ["input_ids", "past_key_values.0.key", "past_key_values.0.value"]
    axes = {"input_ids": {1: "length"}, takes[1]: {2: "past"}, takes[2]: {2: "past"}}
    names = {"input_names": takes, "output_names": ["logits", "present.0.key", "present.0.value"]}
    ids, past = torch.tensor([[3, 4, 5]]), torch.zeros(1, 2, 2, 8)
    given = tmp_path / "given.onnx"
    with pytest.warns(Warning):
        torch.onnx.export(
            Forgetful(model).eval(), (ids, past, past), given, dynamo=False, dynamic_axes=axes, **names
        )

    report = fix(model, [{"input_ids": ids}], given, steps=STEPS)
    assert report.verdict == "mismatch" and "position_ids among its inputs" in report.repair.advice[0]


# Writing a folder.


@pytest.fixture
def published(tmp_path, llama):
    """A repository's folder: the graph under onnx/, beside another precision, and its tokenizer above."""
    root = tmp_path / "published"
    (root / "onnx").mkdir(parents=True)
    (root / "1_Pooling").mkdir()
    graph = onnx.load(llama / "int4" / "model.onnx")
    onnx.save(graph, root / "onnx" / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for name in ("tokenizer.json", "1_Pooling/config.json", "model.safetensors", "onnx/model_fp16.onnx"):
        (root / name).write_text(name)
    return root


def folder_at(out, published):
    return destination_of(FixRequest(out), published, [published / "onnx" / "model.onnx"])


def write(out, published):
    return folder_at(out, published).write([published / "onnx" / "model.onnx"])


def test_a_folder_gets_the_side_files_and_no_unchecked_weights(published, tmp_path):
    out = tmp_path / "new" / "fixed"
    for _ in range(2):
        size = write(out, published)
    kept = {"tokenizer.json", "1_Pooling/config.json", "onnx/model.onnx", "onnx/model.onnx_data"}
    assert names_in(out) == {*kept, ".graphcheck-fix"} and [*out.parent.iterdir()] == [out]
    destination = folder_at(out, published)
    assert size <= destination.size([published / "onnx" / "model.onnx"])
    assert "model.safetensors" in destination.remarks[0] and "model_fp16.onnx" in destination.remarks[0]


@pytest.mark.parametrize("name", ["tokenizer.json", "notes.txt", "onnx/notes.txt", ".graphcheck-fix"])
def test_a_folder_with_anything_of_somebody_elses_is_not_replaced(published, tmp_path, name):
    write(out := tmp_path / "fixed", published)
    (out / name).write_text("mine")
    with pytest.raises(InputError, match="not as fix wrote it"):
        write(out, published)
    assert (out / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "said"), [(".", "an input"), ("onnx", "an input"), ("tokenizer.json", "no folder")]
)
def test_the_given_folder_is_not_replaced(published, name, said):
    with pytest.raises(InputError, match=said):
        write(published / name, published)


def test_a_full_disk_leaves_the_earlier_result(published, tmp_path, monkeypatch):
    write(out := tmp_path / "fixed", published)
    before = names_in(tmp_path)

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(InputError, match="No space left"):
        write(out, published)
    assert names_in(tmp_path) == before


def test_several_files_are_not_written_as_one(whisper, fix):
    folder, model = whisper
    with pytest.raises(InputError, match="name a folder"):
        fix(model, speech(model, FEATURES[:1]), folder / "merged")
