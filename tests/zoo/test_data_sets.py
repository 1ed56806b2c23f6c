"""A zoo's keys for packages, folders and metrics."""

import json

import numpy as np
import pytest

from graphcheck.errors import InputError
from graphcheck.results import Comparison, Metric
from graphcheck.zoo import baseline, changes, job, shipping
from graphcheck.zoo.journal import Journal
from graphcheck.zoo.plan import Key, ZooJob, make_plan

NETS = """
import torch
from helper import WIDTH
EXPORT_OPTIONS = {"dynamo": False}
def make(outputs, sizes): return torch.nn.Linear(WIDTH, outputs * sizes[0]).eval()
"""
MANIFEST = """
[defaults]
arg = { outputs = 2 }

[[models]]
model = "mine.nets:make"
arg = { sizes = [2, 3] }
inputs = "data/set"
samples = 2
metric = "top1>=0.9"
"""


@pytest.fixture
def project(tmp_path):
    for folder in ("mine", "data/set/a"):
        (tmp_path / folder).mkdir(parents=True)
    for name, text in {"mine/nets.py": NETS, "helper.py": "WIDTH = 3", "zoo.toml": MANIFEST}.items():
        (tmp_path / name).write_text(text)
    for number in range(3):
        np.save(tmp_path / f"data/set/a/{number}.npy", np.full((1, 3), number, np.float32))
    return tmp_path


def only_job(project, text=None):
    if text:
        (project / "zoo.toml").write_text(f'[[models]]\nmodel = "timm:resnet18"\n{text}')
    (found,) = make_plan(project / "zoo.toml", {}).selected
    return found


@pytest.mark.parametrize("shipped", [False, True])
def test_a_job_imports_its_package_and_reads_its_folder(project, shipped):
    planned = only_job(project)
    parcel = shipping.pack(planned) if shipped else None
    if shipped:
        for name in ("mine", "data", "helper.py"):
            (project / name).rename(project / f"gone-{name}")
    payload = {"model": planned.model, "options": planned.options, "parcel": parcel, "folder": planned.folder}
    summary = job.check(json.loads(json.dumps(payload)))["summary"]
    assert (summary["verdict"], summary["error"]) == ("pass", None)
    assert [metric["name"] for metric in summary["metrics"]] == ["top1"]


def test_a_folder_alone_is_shipped_under_its_own_name(project):
    parcel = shipping.pack(only_job(project, 'inputs = "data/set"\nonnx = "hf:owner/name/onnx"'))
    assert sorted(parcel["contents"]) == [f"set/a/{number}.npy" for number in range(3)]


def test_an_index_is_shipped_with_its_shards(project):
    (project / "model.safetensors.index.json").write_text('{"weight_map": {"w": "first.safetensors"}}')
    (project / "first.safetensors").touch()
    parcel = shipping.pack(only_job(project, 'weights = "model.safetensors.index.json"'))
    assert sorted(parcel["contents"]) == ["first.safetensors", "model.safetensors.index.json"]


def test_a_numbered_shard_is_shipped_with_the_others(project):
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for name in names:
        (project / name).touch()
    assert sorted(shipping.pack(only_job(project, f'weights = "{names[0]}"'))["contents"]) == names


@pytest.mark.parametrize(
    ("name", "text"),
    [("data/set/a/new.npy", ""), ("mine/nets.py", ""), ("zoo.toml", MANIFEST.replace("= 2 }", "= 3 }"))],
)
def test_a_changed_folder_package_or_argument_is_not_resumed(project, name, text):
    planned = only_job(project)
    journal = Journal([planned], None)
    journal.recall(planned)
    journal.save(planned, {"summary": {"verdict": "pass"}, "read": {}, "written": []})
    assert Journal([planned], None).recall(planned)
    (project / name).write_text(text)
    planned = only_job(project)
    assert Journal([planned], None).recall(planned) is None


def test_the_other_keys_reach_the_options(project):
    options = only_job(project, 'onnx = "hf:owner/name/onnx"\nmodule = "encoder"\nsteps = 3').options
    assert [options[key] for key in ("onnx", "module", "steps")] == ["hf:owner/name/onnx", "encoder", 3]


@pytest.mark.parametrize("text", ["steps = 0", "samples = 1.5", "arg = 3", "arg = { day = 2020-01-01 }"])
def test_a_wrong_value_is_refused(project, text):
    with pytest.raises(InputError, match=f"{text.split()[0]} cannot be"):
        only_job(project, text)


def scored(top1, top5):
    values = {"top1": top1, "top5": top5}
    metrics = [Metric(name, "logits", value, 0.9, value >= 0.9) for name, value in values.items()]
    return job.summarize(Comparison("pass" if min(top1, top5) >= 0.9 else "mismatch", metrics=metrics))


@pytest.mark.parametrize(
    ("before", "now", "change", "reason"),
    [
        ((1, 1), (0.8, 1), "regressed", "top1 of logits is 0.8"),
        ((0.8, 1), (0.8, 0.85), "regressed", "top5 of logits is 0.85"),
        ((0.8, 1), (0.8, 1), "same", "top1 of logits is 0.8"),
        ((0.8, 1), (1, 1), "fixed", "passes again"),
    ],
)
def test_a_bound_that_newly_fails_is_a_regression(tmp_path, before, now, change, reason):
    key = Key("net", "CPUExecutionProvider")
    baseline.update(tmp_path / "b.json", lambda _: {key: baseline.entry_of(key, scored(*before), "zoo")})
    row = changes.judge(ZooJob(key, "net.py", {}), scored(*now), baseline.read(tmp_path / "b.json")[key])
    assert row.change == change and [reason in line for line in row.reasons] == [True]
