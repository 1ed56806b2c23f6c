"""A graph whose tensors exceed the disk's budget gives the report that it gives with all of them on disk."""

import copy
import errno
import functools
import os
import random
import shutil
import tempfile
from dataclasses import dataclass

import deployments
import generation_faults as faults
import numpy as np
import onnx
import peaks
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import graphcheck
from graphcheck import disk, pipeline
from graphcheck.candidates.onnx.loaded import LoadedGraph
from graphcheck.cli import main
from graphcheck.graph.file import Graph
from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.runtime import providers
from graphcheck.runtime.client import Session

MEGABYTE = 1 << 20
TOKENS = 128
ROWS = torch.randn(256, 64, generator=torch.Generator().manual_seed(0))  # a sixteenth of a megabyte


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up = nn.Linear(64, 128)
        self.down = nn.Linear(128, 64)
        self.dropout = dropout

    def forward(self, x):
        y = self.down(self.up(x).tanh())
        return x + (nn.functional.dropout(y, self.dropout) if self.dropout else y)


def blocks(count, dropout=0.0):
    return nn.Sequential(*(Block(dropout) for _ in range(count))).eval()


@dataclass
class Usage:
    peak: int = 0
    runs: int = 0


@pytest.fixture
def usage(monkeypatch):
    """Counts the worker's runs, and measures the folder of tensors after each, with its deleted files."""
    usage, write = Usage(), Session.write

    def measuring(session, files):
        results = write(session, files)
        folder = os.path.dirname(next(iter(files)))
        taken = peaks.bytes_below(folder, leaving_out=r"\.onnx$")
        usage.peak = max(usage.peak, taken + peaks.deleted_but_mapped([os.getpid()], folder))
        usage.runs += 1
        return results

    monkeypatch.setattr(Session, "write", measuring)
    return usage


@pytest.fixture
def budget(monkeypatch, usage):
    def budget(megabytes):
        monkeypatch.setenv("GRAPHCHECK_TEMP_MB", str(megabytes))
        usage.peak = usage.runs = 0

    return budget


@pytest.fixture
def loaded(save, workers, tmp_path):
    def loaded(graph, **saving):
        scratch = tmp_path / "scratch"
        scratch.mkdir()
        worker = workers.get(providers.resolve("cpu"))
        return LoadedGraph(Graph(save(graph, **saving), scratch), worker, scratch)

    return loaded


def tapped(loaded, rows=ROWS):
    """Return the computed tensors of a graph of blocks."""
    trace = loaded.tap({loaded.graph.inputs[0].name: rows.numpy()}, [rows.nbytes] * 1000)
    return [tensor for tensor in trace.tensors if tensor.role == "result"]


@pytest.mark.parametrize("faulty", [None, 0, 11], ids=["healthy", "early-fault", "late-fault"])
def test_the_report_is_the_same_within_a_small_budget(check, exported, budget, usage, faulty):
    model = blocks(12)
    graph = exported(model, ROWS)
    if faulty is not None:
        model[faulty].down.weight.data *= 1.1
    whole = check(model, ROWS, graph)
    assert usage.peak > 4 * MEGABYTE

    budget(1)
    report = check(model, ROWS, graph)
    assert usage.peak <= MEGABYTE
    assert [finding.modules[0] for finding in report.findings] == [f"{faulty}.down"] * (faulty is not None)
    assert (report.findings, report.layers, report.outputs) == (whole.findings, whole.layers, whole.outputs)


def test_the_outputs_and_caches_of_all_steps_keep_to_the_budget_too(tmp_path, workers, budget, usage):
    source = deployments.llama(tmp_path / "llama", num_hidden_layers=6, max_position_embeddings=2 * TOKENS)
    path = deployments.by_genai(source, tmp_path / "fp32", "fp32") / "model.onnx"
    file = faults.File.load(path, TOKENS)
    truth = faults.GENAI["window: ends after the prompt"](file, 4)
    onnx.save(file.model, path)
    (tmp_path / "prompt.txt").write_text(
        " ".join(random.Random(0).choices(deployments.WORDS.split(), k=TOKENS))
    )
    options = Options(onnx=path, inputs=tmp_path / "prompt.txt", steps=5)

    budget(1)
    report = pipeline.compare(models.load(f"hf:{source}", options), options, workers=workers)
    assert truth.met_by(report) and report.findings[0].step == truth.step
    assert usage.peak <= MEGABYTE


def test_reading_in_order_costs_one_run_and_reading_backwards_a_few(exported, loaded, budget, usage):
    budget(2)
    tensors = tapped(loaded(exported(blocks(48), ROWS)))
    one_run = usage.runs
    forwards = [tensor.read() for tensor in tensors]
    assert one_run < usage.runs <= 2 * one_run

    usage.runs = 0
    for tensor, before in zip(reversed(tensors), reversed(forwards), strict=True):
        np.testing.assert_array_equal(tensor.read(), before)
    assert usage.runs < 5 * one_run  # from the graph's inputs each time, it would be over ten
    assert usage.peak <= 2 * MEGABYTE


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="deleted files are found in /proc")
def test_arrays_that_a_reader_holds_on_to_do_not_fill_the_disk(exported, loaded, budget, usage):
    rows = ROWS.repeat(16, 1)  # large enough to be mapped
    budget(12)
    held = [tensor.read() for tensor in tapped(loaded(exported(blocks(6), rows)), rows)]
    assert sum(array.nbytes for array in held) > 30 * MEGABYTE
    assert usage.peak <= 12 * MEGABYTE


def test_a_window_whose_sizes_were_guessed_too_low_is_cut_again(exported, loaded, budget, usage):
    budget(1)
    graph = loaded(exported(blocks(12), ROWS))
    graph.tap({graph.graph.inputs[0].name: ROWS.numpy()}, sizes=())
    assert 0 < usage.peak <= MEGABYTE


def test_a_random_draw_is_never_made_again(exported, loaded, budget):
    budget(1)
    tensors = tapped(loaded(exported(blocks(12, dropout=0.5), ROWS)))
    draws = [tensor for tensor in tensors if tensor.op == "Dropout"]
    assert draws
    first = [tensor.read() for tensor in tensors]
    for tensor, before in zip(tensors, first, strict=True):
        np.testing.assert_array_equal(tensor.read(), before)


def test_a_provider_whose_values_vary_is_judged_on_one_run(check, exported, budget, monkeypatch):
    model = blocks(12)
    graph = exported(model, ROWS)
    compute, noise = Session.compute, np.random.default_rng(0)

    def unsteady(session, feeds, *rest):
        """Rounds its inputs otherwise each time, as a kernel's sums do if its threads race."""
        shaken = dict(feeds)
        for name, array in feeds.items():
            if isinstance(array, np.ndarray):
                shaken[name] = np.nextafter(array, noise.choice(np.float32([-9, 9]), array.shape))
        return compute(session, shaken, *rest)

    monkeypatch.setattr(Session, "compute", unsteady)
    budget(1)
    report = check(model, ROWS, graph)
    assert (report.verdict, report.findings) == ("pass", [])
    assert any("other values when it ran again" in notice for notice in report.notices)


def test_a_report_gives_dropped_tensors_until_the_file_changes(exported, save, budget, usage):
    model = blocks(12)
    faulty = copy.deepcopy(model)
    faulty[2].down.weight.data *= 1.5
    path = save(exported(faulty, ROWS), save_as_external_data=True, location="weights")
    budget(1)
    report = graphcheck.compare(model, ROWS, path)

    usage.runs = 0
    report.tensors("2.down", own=True)
    assert usage.runs == 0  # those of a finding have stayed
    with torch.no_grad():
        np.testing.assert_allclose(report.tensors("6")[1], faulty[:7](ROWS), atol=1e-4)
    assert usage.runs > 0
    assert all(layer.picture for layer in report.layers)

    weights = path.with_name("weights")
    weights.write_bytes(bytes(weights.stat().st_size))
    with pytest.raises(graphcheck.GraphcheckError, match="changed since the check"):
        report.tensors("0.up")


def test_the_optimized_graph_gets_no_copy_of_large_weights(exported, loaded, budget):
    model = blocks(12)
    budget(1)
    graph = loaded(exported(model, ROWS), save_as_external_data=True, location="weights")
    trace = graph.tap_optimized({graph.graph.inputs[0].name: ROWS.numpy()})
    (output,) = trace.results().values()
    with torch.no_grad():
        np.testing.assert_allclose(output.read(), model(ROWS), atol=1e-4)
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    assert peaks.bytes_below(graph.scratch, leaving_out=r"\.out$") < weight_bytes / 10


def test_too_little_free_space_is_said_before_anything_runs(check, usage, monkeypatch):
    disk_usage = shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk_usage(path)._replace(free=2_000_000))
    with pytest.raises(disk.DiskFull, match=r"(?s)needs \d\.\d MB in .* has 2\.0 MB free.*TMPDIR") as caught:
        check(blocks(12), ROWS)
    assert tempfile.gettempdir() in str(caught.value)
    assert usage.runs == 0
    assert check(blocks(1), ROWS, exporter="legacy").verdict == "pass"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs a device that is always full")
def test_a_disk_that_fills_under_the_worker_is_no_fault_of_the_graph(check, exported, monkeypatch):
    model, write = blocks(1), Session.write
    monkeypatch.setattr(
        Session, "write", lambda session, files: write(session, {"/dev/full": next(iter(files.values()))})
    )
    with pytest.raises(disk.DiskFull, match=r"(?s)ran out of space.*TMPDIR"):
        check(model, ROWS, exported(model, ROWS))


@pytest.mark.parametrize("writer", ["graphcheck.runtime.client.to_record", "torch.onnx.export"])
def test_a_disk_that_fills_in_this_process_gets_the_same_message(check, monkeypatch, writer):
    @functools.wraps(torch.onnx.export)  # whose keywords are looked up
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(writer, full)
    with pytest.raises(disk.DiskFull, match=r"(?s)ran out of space.*TMPDIR"):
        check(blocks(1), ROWS, exporter="legacy")


@pytest.mark.parametrize("given", ["0", "1.5", "lots"])
def test_a_budget_that_is_no_whole_number_is_refused(check, budget, given):
    budget(given)
    with pytest.raises(graphcheck.GraphcheckError, match=f"GRAPHCHECK_TEMP_MB is '{given}'"):
        check(blocks(1), ROWS, exporter="legacy")


@pytest.mark.parametrize(
    "line", ["fix {0}/m.py --out {0}/fixed.onnx", "dump {0}/m.py --side onnx --out {0}/dump"]
)
def test_a_disk_that_fills_under_fix_or_dump_gets_it_too(tmp_path, monkeypatch, line):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = "import torch\ndef get_model(): return torch.nn.Tanh()\ndef get_inputs(): return torch.ones(2)"
    (tmp_path / "m.py").write_text(model)
    monkeypatch.setattr("graphcheck.runtime.client.to_record", full)
    done = CliRunner().invoke(main, [*(word.format(tmp_path) for word in line.split()), "--exporter=legacy"])
    assert (done.exit_code, "set TMPDIR" in done.stderr) == (3, True), done.stderr
