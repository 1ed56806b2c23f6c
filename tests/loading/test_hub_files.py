"""`--onnx hf:REPO/PATH`, with the hub's real client and a hub on loopback."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import graphcheck
from graphcheck.errors import InputError, RunError
from graphcheck.graph.file import Graph
from graphcheck.loading import hub_files
from graphcheck.options import Options

hub = pytest.importorskip("huggingface_hub")

SEQ2SEQ = "encoder_model decoder_model decoder_with_past_model encoder_model_int8 decoder_model_q4"
VISION = "decoder_model_merged embed_tokens vision_encoder"


@pytest.fixture
def publish(mock_hub):
    """The first graph adds a number, which is in its external data, and each other one more."""

    def publish(stems, revision="main", adds=1):
        repo = mock_hub.folder(revision)
        (repo / "onnx").mkdir()
        (repo / "config.json").write_text("{}")
        for number, stem in enumerate(stems.split()):
            text = (
                '<ir_version: 9, opset_import: ["" : 18]> g (float[999] x) => (float[999] y) {y = Add(x, w)}'
            )
            model = onnx.parser.parse_model(text)
            values = np.full(999, adds + number, np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, "w"))
            onnx.save(model, repo / f"onnx/{stem}.onnx", save_as_external_data=True, location=f"{stem}.data")
        return repo

    return publish


def added_by(path):
    file = path / "model.onnx" if path.is_dir() else path
    return onnx.numpy_helper.to_array(onnx.load(file).graph.initializer[0])[0]


def cached(*names):
    """Download files as another program would, and return the first."""
    return next(iter([Path(hub.hf_hub_download("owner/name", f"onnx/{name}")) for name in names]))


@pytest.mark.parametrize("path", ["", "/onnx/"])
@pytest.mark.parametrize(
    ("stems", "taken"),
    [
        ("model model_fp16 model_q4", "model"),
        (SEQ2SEQ, "decoder_model decoder_with_past_model encoder_model"),
        (f"{SEQ2SEQ} decoder_model_merged", "decoder_model_merged encoder_model"),
        ("voice", "voice"),
        (f"{VISION} embed_tokens_fp16 vision_encoder_q4", VISION),
    ],
)
def test_a_folder_gives_the_plain_graph_of_each_role(mock_hub, publish, path, stems, taken):
    publish(stems)
    folder = hub_files.local(f"hf:owner/name{path}")
    expected = {"config.json", *(stem + suffix for stem in taken.split() for suffix in (".onnx", ".data"))}
    assert {file.name for file in folder.iterdir()} == expected
    assert len(mock_hub.downloads) == len(expected)


def test_a_genai_folder_gives_the_graphs_that_it_names(publish):
    (publish("decoder decoder_fp16") / "onnx/genai_config.json").write_text(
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
        ("hf:owner/name/onnx@", "OWNER/NAME/PATH"),
        ("hf:owner/name@v9/onnx", "no such revision"),
        ("hf:owner/other", "no repository(.|\n)*HF_TOKEN"),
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


@pytest.mark.parametrize(
    ("spec", "adds"),
    [
        ("hf:owner/name/onnx/model.onnx", 1),
        ("hf:owner/name/onnx/twice@2x.onnx", 2),
        ("hf:owner/name@v2", 2),
        ("hf:owner/name@v2/onnx/model.onnx", 2),
        ("hf:owner/name/onnx/model.onnx@v2", 2),
        ("hf:owner/name@refs/pr/1", 3),
        ("hf:owner/name@refs/pr/1/onnx", 3),
        ("hf:owner/name/onnx@refs/pr/1", 3),
        ("hf:owner/name@release/old/onnx/model.onnx", 4),
        ("hf:owner/name@release%2Fold/onnx", 4),
    ],
)
def test_a_revision_is_fetched_and_later_found_in_the_cache(mock_hub, publish, spec, adds):
    for number, revision in enumerate(["main", "v2", "refs/pr/1", "release/old"], 1):
        publish("model twice@2x", revision, adds=number)
    assert added_by(hub_files.local(spec)) == adds
    mock_hub.state = "hanging-up"
    assert added_by(hub_files.local(spec)) == adds


@pytest.mark.parametrize("state", ["busy", "hanging-up", "silent", "offline"])
def test_a_hub_that_does_not_answer_is_asked_once(mock_hub, publish, monkeypatch, tmp_path, state):
    publish("model model_q4")
    hub_files.local("hf:owner/name", (notices := []).append)
    assert not notices
    shutil.rmtree(tmp_path / "cache")  # the hub's own cache is enough
    mock_hub.state, mock_hub.requests = state, []
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", state == "offline")
    monkeypatch.setattr(hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    assert added_by(hub_files.local("hf:owner/name", notices.append)) == 1
    assert "in the hub's cache" in notices[0] and len(mock_hub.requests) <= 1
    with pytest.raises(RunError, match="not cached"):
        hub_files.local("hf:owner/name@v2/onnx/model.onnx")
    assert len(mock_hub.requests) <= 2


@pytest.mark.parametrize(
    ("stems", "held", "is_listed", "message"),
    [
        ("model model_q4", "model_q4.onnx model_q4.data", False, "it has onnx/model_q4.onnx"),
        ("model model_q4", "model_q4.onnx model_q4.data", True, "lacks onnx/model.onnx"),
        ("model", "model.onnx", False, "lacks onnx/model.data"),
        (SEQ2SEQ, "decoder_model.onnx", True, "lacks onnx/encoder_model.onnx"),
    ],
)
def test_a_part_of_a_folder_does_not_stand_in_for_it(mock_hub, publish, stems, held, is_listed, message):
    publish(stems)
    first = cached(*held.split())
    if is_listed:
        hub_files.local(f"hf:owner/name/onnx/{first.name}")
    mock_hub.state = "busy"
    with pytest.raises(RunError, match=message):
        hub_files.local("hf:owner/name")


def test_a_gated_repository_is_called_so(mock_hub, publish):
    publish("model")
    mock_hub.state = "gated"
    with pytest.raises(InputError, match=r"gated(.|\n)*licence"):
        hub_files.local("hf:owner/name")


@pytest.mark.parametrize(
    ("against", "is_onnx"),
    [
        ("hf:owner/name/model.onnx@refs/pr/1", True),
        ("hf:owner/name@v2/model.onnx", True),
        ("hf:owner/name/int4@v2", True),
        ("hf:owner/name@v2/onnx", True),
        ("hf:owner/name@refs/pr/1", False),
        (f"hf:{Path(__file__).parent}", False),
    ],
)
def test_against_tells_a_file_on_the_hub_from_a_model(against, is_onnx):
    assert (Options(against=against).onnx == against) == is_onnx


def add_one(x):
    return x + 1


def test_a_report_says_that_the_cache_stood_in(mock_hub, publish):
    publish("model", "v2")
    hub_files.local("hf:owner/name@v2")
    mock_hub.state = "busy"
    report = graphcheck.compare(add_one, torch.randn(999), against="hf:owner/name/onnx@v2")
    assert report.verdict == "pass" and any("in the hub's cache" in text for text in report.notices)


@pytest.mark.parametrize("link", ["symbolic", "shared", "hard"])
def test_a_file_in_the_hubs_cache_is_checked_through_its_links(publish, tmp_path, link):
    publish("model", adds=2)
    graph = cached("model.onnx", "model.data")
    data = graph.with_suffix(".data")
    blob = data.resolve()
    if link == "shared":  # as the client keeps a file that came through Xet
        (store := tmp_path / "hub-cache/blobs/ab").mkdir(parents=True)
        blob.symlink_to(blob.rename(store / "abcd"))
    if link == "hard":
        data.unlink()
        os.link(blob, data)
    assert Graph(graph, tmp_path).weight("w")[0] == 2
    if link == "shared":
        assert graphcheck.compare(str(graph), torch.randn(999), onnx=graph).verdict == "pass"
        report = graphcheck.compare(add_one, torch.randn(999), onnx=graph)
        assert report.verdict == "mismatch" and len(report.findings) == 1


def test_fix_takes_a_linked_file_and_never_writes_over_it(publish, tmp_path):
    publish("model")
    graph = cached("model.onnx", "model.data")
    graphcheck.fix(add_one, torch.randn(999), onnx=graph.parent, out=tmp_path / "fixed")
    assert added_by(tmp_path / "fixed") == 1
    with pytest.raises(InputError):
        graphcheck.fix(add_one, torch.randn(999), onnx=graph, out=graph)


def test_a_link_that_leads_elsewhere_is_not_followed(publish, tmp_path):
    data = publish("model") / "onnx/model.data"
    data.symlink_to(data.rename(tmp_path / "private"))
    with pytest.raises(InputError, match=r"link to .*private, outside"):
        Graph(data.with_suffix(".onnx"), tmp_path)
