"""A file that is given as something that it is not is named as what it is."""

import warnings

import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch

from graphcheck.errors import InputError
from graphcheck.graph.file import Graph
from graphcheck.loading import filling, models
from graphcheck.options import Options

RELU = '<ir_version: 9, opset_import: ["" : 18]> g (float[1, 3] x) => (float[1, 3] y) {y = Relu(x)}'


def linear():
    return torch.nn.Sequential(torch.nn.Linear(3, 2)).eval()


def save_ort(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(onnx.parser.parse_model(RELU).SerializeToString(), options)


def save_torchscript(path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(linear(), torch.ones(1, 3)).save(path)


def save_old_checkpoint(path):
    torch.save(linear().state_dict(), path, _use_new_zipfile_serialization=False)


FILES = {
    "m.ort": (save_ort, r"ORT format(.|\n)*\.onnx file that it was converted from"),
    "scripted.pt": (save_torchscript, r"TorchScript(.|\n)*torch\.jit\.load"),
    "state.bin": (lambda path: torch.save(linear().state_dict(), path), "add --weights"),
    "old.pth": (save_old_checkpoint, "add --weights"),
    "m.safetensors": (lambda path: safetensors.torch.save_file(linear().state_dict(), path), "add --weights"),
    "pointer.pt": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs"),
    "page.pt": (lambda path: path.write_text("\n<!DOCTYPE html><html></html>"), "web page"),
    "m.gguf": (lambda path: path.write_bytes(b"GGUF\3\0\0\0"), "GGUF"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_look_alike_is_named_as_a_model_and_as_a_graph_under_any_name(tmp_path, name):
    save, message = FILES[name]
    save(path := tmp_path / name)
    for suffix in (path.suffix, ".onnx", ".pt2"):
        path = path.rename(path.with_suffix(suffix))
        with pytest.raises(InputError, match=message):
            models.load(str(path), Options())
        with pytest.raises(InputError, match=message):
            Graph(path, tmp_path)


@pytest.mark.parametrize("option", ["onnx", "against"])
def test_compare_names_an_ort_file(check, tmp_path, option):
    save_ort(tmp_path / "m.ort")
    with pytest.raises(InputError, match="ORT format"):
        check(torch.nn.ReLU(), torch.ones(1, 3), **{option: str(tmp_path / "m.ort")})


@pytest.mark.parametrize("name", ["m.ort", "scripted.pt", "pointer.pt", "page.pt", "m.gguf"])
def test_a_look_alike_is_named_as_weights(tmp_path, name):
    save, message = FILES[name]
    save(tmp_path / name)
    with pytest.raises(InputError, match=message):
        filling.fill(linear(), tmp_path / name, [])


@pytest.mark.parametrize("name", ["state.bin", "old.pth", "m.safetensors"])
def test_weights_that_are_cut_short_are_still_called_so(tmp_path, name):
    FILES[name][0](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="truncated"):
        filling.fill(linear(), path, [])


def test_the_advice_for_torchscript_works(check, tmp_path):
    save_torchscript(tmp_path / "scripted.pt")
    with pytest.raises(InputError) as refusal:
        models.load(str(tmp_path / "scripted.pt"), Options())
    call = refusal.value.next_step.partition("returns ")[2].partition(", and add")[0]
    (tmp_path / "model.py").write_text(f"import torch\ndef get_model(): return {call}")
    with warnings.catch_warnings(action="ignore"):
        report = check(str(tmp_path / "model.py"), torch.randn(4, 3), exporter="legacy")
    assert report.verdict == "pass"


def test_a_transformers_folder_is_told_its_spelling(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="as hf:"):
        models.load(str(tmp_path), Options())
