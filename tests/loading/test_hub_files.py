"""`--onnx hf:REPO/PATH`, against a stand-in for the hub's client."""

import types

import numpy as np
import onnx
import pytest

from graphcheck.errors import InputError
from graphcheck.loading import hub_files

hub = pytest.importorskip("huggingface_hub")

SEQ2SEQ = "encoder_model decoder_model decoder_with_past_model encoder_model_int8 decoder_model_q4"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """The client's cache holds symbolic links, as the real one does."""
    repo, fetched = tmp_path / "repo", []

    def download(_, name):
        fetched.append(name)
        (link := tmp_path / f"link{len(fetched)}").symlink_to(repo / name)
        return str(link)

    def info(_):
        names = [path.relative_to(repo).as_posix() for path in repo.rglob("*.*")]
        return types.SimpleNamespace(sha="c0", siblings=[types.SimpleNamespace(rfilename=n) for n in names])

    def publish(stems):
        (repo / "onnx").mkdir(parents=True)
        (repo / "config.json").write_text("{}")
        for stem in stems.split():
            text = (
                '<ir_version: 9, opset_import: ["" : 18]> g (float[999] x) => (float[999] y) {y = Add(x, w)}'
            )
            model = onnx.parser.parse_model(text)
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(999, np.float32), "w"))
            onnx.save(model, repo / f"onnx/{stem}.onnx", save_as_external_data=True, location=f"{stem}.data")
        return fetched

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "model_info", info)
    monkeypatch.setattr(hub, "is_offline_mode", lambda: False)
    monkeypatch.setenv("GRAPHCHECK_CACHE_DIR", str(tmp_path / "cache"))
    return publish


@pytest.mark.parametrize("path", ["", "/onnx/"])
@pytest.mark.parametrize(
    ("stems", "taken"),
    [
        ("model model_fp16 model_q4", "model"),
        (SEQ2SEQ, "decoder_model decoder_with_past_model encoder_model"),
        (f"{SEQ2SEQ} decoder_model_merged", "decoder_model_merged encoder_model"),
        ("voice", "voice"),
    ],
)
def test_a_folder_gives_the_plain_graph_of_each_role(publish, path, stems, taken):
    fetched = publish(stems)
    folder = hub_files.local(f"hf:owner/name{path}")
    expected = {"config.json", *(stem + suffix for stem in taken.split() for suffix in (".onnx", ".data"))}
    assert {file.name for file in folder.iterdir()} == expected and len(fetched) == len(expected)


def test_a_genai_folder_gives_the_graphs_that_it_names(publish, tmp_path):
    publish("decoder decoder_fp16")
    (tmp_path / "repo/onnx/genai_config.json").write_text(
        '{"model": {"decoder": {"filename": "decoder.onnx"}}}'
    )
    names = sorted(file.name for file in hub_files.local("hf:owner/name").iterdir())
    assert names == ["config.json", "decoder.data", "decoder.onnx", "genai_config.json"]


def test_a_file_loads_with_its_external_data_and_stays_out_of_the_folder(publish):
    publish("model model_q4")
    assert onnx.load(hub_files.local("hf:owner/name/onnx/model_q4.onnx")).graph.initializer[0].raw_data
    assert [file.name for file in hub_files.local("hf:owner/name/onnx").glob("*.onnx")] == ["model.onnx"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("hf:owner/name/config.json", "is not an ONNX file"),
        ("hf:name", "OWNER/NAME/PATH"),
        ("hf:owner/name/onnx/model_q5.onnx", "no ONNX file(.|\n)*onnx/model_q4.onnx"),
        ("hf:owner/name", "no plain one(.|\n)*onnx/model_q4.onnx"),
    ],
)
def test_a_wrong_path_gets_the_right_ones(publish, spec, message):
    publish("model_q4 model_q8")
    with pytest.raises(InputError, match=message):
        hub_files.local(spec)


def test_a_plain_path_comes_back_as_it_is(tmp_path):
    assert hub_files.local(str(tmp_path / "m.onnx")) == tmp_path / "m.onnx"
