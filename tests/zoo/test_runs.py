"""Whole runs, with real jobs, real Dask workers and a real pytest."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from graphcheck.cli import main
from graphcheck.jobs import Runner
from graphcheck.zoo import running
from graphcheck.zoo.journal import Journal
from graphcheck.zoo.plan import make_plan

MODELS = Path(__file__).parents[2] / "models"

HELPER = """
import torch

class Act(torch.nn.Module):
    def __init__(self, wrong):
        super().__init__()
        self.wrong = wrong

    def forward(self, x):
        return x.tanh() * (1.01 if self.wrong and torch.onnx.is_in_onnx_export() else 1.02)

def net(wrong):
    return torch.nn.Sequential(torch.nn.Linear(4, 8), Act(wrong), torch.nn.Linear(8, 2)).eval()
"""
MODEL = """
import os, pathlib, signal, time, torch
from _helper import net
EXPORT_OPTIONS = {{"dynamo": False}}
{first}
def get_model(): return net({wrong})
def get_inputs(): return torch.randn(3, 4)
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHCHECK_CACHE_DIR", str(cache := tmp_path_factory.mktemp("cache")))
        yield cache


@pytest.fixture(scope="module")
def warm_runner(cache):
    with running.make_runner(make_plan(MODELS, {}, only=["lstm", "unet"]).selected) as runner:
        yield runner


@pytest.fixture
def folder(tmp_path, monkeypatch, cache, warm_runner):
    """An empty zoo. Starting a runner takes longer than all its tiny jobs, so the tests share one."""

    def make_runner(_, *, parallel=1, scheduler=None):
        if scheduler:
            return Runner(scheduler=scheduler, preload=["graphcheck.pipeline"])
        list(warm_runner.results())  # what an interrupted run left
        return contextlib.nullcontext(warm_runner)

    monkeypatch.setattr(running, "make_runner", make_runner)
    monkeypatch.setenv("GRAPHCHECK_CACHE_DIR", str(cache))
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "zoo").mkdir()
    (folder / "_helper.py").write_text(HELPER)
    return folder


def add(folder, name, wrong=False, first=""):
    (folder / f"{name}.py").write_text(MODEL.format(wrong=wrong, first=first))


def zoo(*arguments):
    done = CliRunner().invoke(main, ["zoo", *map(str, arguments), "--json", "-"])
    report = json.loads(done.stdout)
    return done.exit_code, {model["name"]: model for model in report.get("models", ())}, done.stderr


def column(models, field):
    return {name: model[field] for name, model in models.items()}


def test_a_crash_or_hang_costs_one_job(folder):
    add(folder, "crashes", first="os.kill(os.getpid(), signal.SIGKILL)")
    add(folder, "hangs", first="time.sleep(600)")
    add(folder, "raises", first="1 / 0")
    add(folder, "sound")
    (folder / "zoo.toml").write_text(
        'models = [{model = "crashes.py"}, {model = "hangs.py", timeout = 1}, '
        '{model = "raises.py"}, {model = "sound.py"}]'
    )
    status, models, _ = zoo(folder / "zoo.toml")
    assert status == 3 and list(column(models, "verdict").values()) == ["error", "error", "error", "pass"]
    assert "SIGKILL" in models["crashes"]["error"] and "raises.py:5" in models["raises"]["error"]


def test_life_of_a_baseline(folder):
    for name, wrong in {"breaks": False, "heals": True, "known": True, "leaves": False}.items():
        add(folder, name, wrong)
    call = (folder, "--baseline", "b.json")
    assert zoo(*call)[0] == 2
    assert zoo(*call, "--update-baseline", "--reason", "planted")[0] == 0
    written = Path("b.json").read_text()
    status, models, _ = zoo(*call, "--update-baseline", "--shard", "2/2")
    assert column(models, "change") == {"heals": "same", "leaves": "same"}
    assert all(column(models, "cached").values()) and Path("b.json").read_text() == written

    for name, wrong in {"breaks": True, "heals": False, "joins": False}.items():
        add(folder, name, wrong)
    (folder / "leaves.py").unlink()
    status, models, text = zoo(*call, "--junit", "j.xml", "--markdown", "s.md", "--html", "i.html")
    assert (status, column(models, "change")) == (
        1,
        {"breaks": "regressed", "heals": "fixed", "joins": "new", "known": "same", "leaves": "missing"},
    )
    assert "new finding: module 1 (" in text and "waived: planted" in Path("s.md").read_text()
    suite = ElementTree.parse("j.xml").find("testsuite")
    assert [suite.get(kind) for kind in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "1"]
    assert sum(page.name in Path("i.html").read_text() for page in Path("i_models").iterdir()) == 4
    assert Path("b.json").read_text() == written


def test_an_interrupted_run_resumes_and_repeats_what_changed(folder, cache, monkeypatch):
    for name in "abc":
        add(folder, name, first=f"pathlib.Path(__file__).with_name('{name}.ran').touch()")
    save = Journal.save

    def save_then_interrupt(journal, job, result):
        save(journal, job, result)
        if job.key.name == "b":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "save", save_then_interrupt)
        assert CliRunner().invoke(main, ["zoo", str(folder)]).exit_code != 0
    (folder / "a.ran").unlink()
    add(folder, "b", wrong=True)
    status, models, _ = zoo(folder)
    assert (status, column(models, "verdict")) == (1, {"a": "pass", "b": "mismatch", "c": "pass"})
    assert not (folder / "a.ran").exists() and models["a"]["resumed"]
    assert not list((cache / "zoo").iterdir())


def test_a_result_is_resumed_only_while_all_that_it_read_is_unchanged(folder, tmp_path, monkeypatch):
    (outside := tmp_path / "settings").mkdir()
    safetensors = pytest.importorskip("safetensors.numpy")
    weights = outside / "hub" / "model.safetensors"
    weights.parent.mkdir()
    safetensors.save_file({}, weights)
    for name in ("config.json", "steady.txt", "hub/config.json"):
        (outside / name).write_text("1")
    reading = {
        "config": "(at / 'config.json').read_text()",
        "listed": "list(at.glob('*.yaml'))",
        "missed": "with __import__('contextlib').suppress(OSError): open(at / 'local.ini')",
        "looked_for": "pathlib.Path(__file__).with_name('override.txt').exists()",
        "native": "(at / 'hub' / 'config.json').read_text()",
        "variable": "os.environ.get('NET_WIDTH')",
        "steady": "(at / 'steady.txt').read_text(); print(1, file=open(at.parent / 'log', 'a'))",
        "dynamo": "EXPORT_OPTIONS = {}",
    }
    for name, line in reading.items():
        add(folder, name, first=f"at = pathlib.Path({str(outside)!r})\n{line}")
    jobs = make_plan(folder, {}).selected
    journal = Journal(jobs, None)
    assert not any(map(journal.recall, jobs))
    with running.make_runner(jobs) as runner:
        for job, result in running.run(runner, jobs):
            journal.save(job, result)

    def resumed():
        return {job.key.name for job in jobs if Journal(jobs, None).recall(job)}

    assert resumed() == set(reading)
    for file in (outside / "config.json", outside / "a.yaml", outside / "local.ini", folder / "override.txt"):
        file.write_text("2")
    safetensors.save_file({}, weights, {"epoch": "2"})
    monkeypatch.setenv("NET_WIDTH", "16")
    assert resumed() == {"steady", "dynamo"}
    journal.discard()


def test_a_cluster_that_loses_a_worker_gives_the_serial_results(folder, tmp_path):
    distributed = pytest.importorskip("distributed")
    # The first worker to meet this model is killed; each run notes where its files were.
    lethal = f"""
print(__file__, file=open({str(tmp_path / "places")!r}, "a"), flush=True)
fuse = pathlib.Path({str(tmp_path / "fuse")!r})
if fuse.exists():
    import psutil
    workers = set(map(int, fuse.read_text().split()))
    fuse.unlink()
    os.kill(next(p.pid for p in psutil.Process().parents() if p.pid in workers), signal.SIGKILL)
    time.sleep(60)
"""
    add(folder, "lethal", first=lethal)
    add(folder, "wrong", wrong=True)
    add(folder, "raises", first="1 / 0")
    serial = zoo(folder, "--no-cache")
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        (tmp_path / "fuse").write_text(" ".join(str(nanny.pid) for nanny in cluster.workers.values()))
        spread = zoo(folder, "--scheduler", cluster.scheduler_address)
    assert serial[0] == spread[0] == 1
    for field in ("verdict", "findings", "coverage", "error"):
        assert column(spread[1], field) == column(serial[1], field)
    places = (tmp_path / "places").read_text().split()
    assert [place.startswith(str(folder)) for place in places] == [True, False, False]


def test_the_pytest_plugin(folder, tmp_path):
    add(folder, "sound")
    add(folder, "wrong", wrong=True)
    (tmp_path / "pytest.ini").write_text("[pytest]\n")
    (tmp_path / "test_own.py").write_text(
        "import sys\ndef test_nothing_heavy_is_imported(request):\n"
        "    assert request.config.pluginmanager.has_plugin('graphcheck')\n"
        "    assert not {'torch', 'numpy', 'click', 'rich', 'graphcheck.zoo'} & set(sys.modules)\n"
    )

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout

    assert "1 passed" in run()
    printed = run("--graphcheck-zoo=zoo", "-m", "graphcheck")
    assert (
        "1 failed, 1 passed" in printed and "FAILED zoo::wrong-cpu" in printed and "_helper.py:10" in printed
    )


def test_the_projects_small_models_hold_their_baseline(cache):
    for package in ("timm", "torchvision", "transformers"):
        pytest.importorskip(package)
    command = [sys.executable, "-m", "graphcheck", "zoo", MODELS / "zoo.toml", "--tag", "small", "--strict"]
    done = subprocess.run(
        [*command, "--baseline", MODELS / "baseline.json", "--json", "-"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    models = json.loads(done.stdout)["models"]
    assert len(models) >= 20
    assert {model["name"] for model in models if model["verdict"] != "pass"} <= {"keyword_spotter"}
