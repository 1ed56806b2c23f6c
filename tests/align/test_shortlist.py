"""The search for partners finds what a scan of every tensor would, with work that grows as the graph does."""

import collections
import math

import long_graphs
import numpy as np
import pytest
import torch

from graphcheck.align.match import ranking, shortlist
from graphcheck.align.match.sample_table import FEW_ROWS, SampleTable, Sought
from graphcheck.reference import sampling

ROWS = 3 * FEW_ROWS


def _clouds():
    rng = np.random.default_rng(0)
    unrelated = rng.standard_normal((ROWS, 96))
    return {
        "unrelated": unrelated,
        "a slow walk": unrelated[0] + np.cumsum(1e-7 * unrelated, axis=0),
        "all magnitudes": unrelated[0] * 10.0 ** rng.uniform(-30, 29, (ROWS, 1)),
        "repeats and zeros": unrelated[rng.integers(0, 5, ROWS)] * rng.integers(-1, 2, (ROWS, 1)),
        "single numbers": unrelated[:, :1],
        "empty": unrelated[:, :0],
    }


@pytest.mark.parametrize("cloud", _clouds())
@pytest.mark.parametrize("masked", [False, True])
def test_a_table_finds_every_sample_within_a_distance_and_no_other(cloud, masked):
    samples = _clouds()[cloud]
    table = SampleTable(dict(enumerate(samples)))
    allowed = np.arange(ROWS) % 3 > 0 if masked else np.ones(ROWS, bool)
    for sought in samples[::97]:
        gaps = [math.dist(row, sought) / (math.hypot(*sought) or 1.0) for row in samples.tolist()]
        just_over_some = [gap * (1 + 1e-13) for gap in sorted(gaps)[1::150]]
        for within in (0.0, 1e-3, 0.6, *just_over_some):
            groups = table.near(Sought(sought), within, allowed if masked else None)
            found = {index for group in groups for index in group.indices.tolist()}
            certain = {row for row, gap in enumerate(gaps) if allowed[row] and gap <= within * (1 - 1e-14)}
            possible = {row for row, gap in enumerate(gaps) if allowed[row] and gap <= within * (1 + 1e-14)}
            assert certain <= found <= possible


@pytest.fixture
def check_long(check, tmp_path):
    def check_long(shape, nodes, *, faulty=False, dtype=torch.float32):
        model = long_graphs.model_of(shape, nodes).to(dtype)
        path = tmp_path / f"{shape}{nodes}.onnx"
        long_graphs.write(model, path, faulty=faulty)
        report = check(model, long_graphs.sample().to(dtype), path, depth="layers", probe=False)
        blamed = [finding.modules[0].partition(".")[0] for finding in report.findings]
        assert blamed == ([long_graphs.faulty_block(model)] if faulty else [])

    return check_long


@pytest.mark.parametrize(
    ("shape", "faulty", "dtype"),
    [
        ("residual", True, torch.float32),
        ("residual", False, torch.float16),
        ("weights", True, torch.float32),
        ("weights", False, torch.float16),
        ("equal", False, torch.float32),
        ("equal", False, torch.float16),
    ],
)
def test_in_a_crowd_each_shortcut_agrees_with_the_ranking_of_all(
    check_long, monkeypatch, shape, faulty, dtype
):
    taken = collections.Counter()

    def compared(self):
        whole, leaders, nearest = self.whole(), self.leaders(), self.nearest()
        assert leaders == whole[: len(leaders)]
        assert nearest in (None, whole)
        taken.update(leaders=bool(leaders), nearest=bool(nearest))
        return iter(whole)

    monkeypatch.setattr(shortlist.Shortlist, "__iter__", compared)
    check_long(shape, 150, faulty=faulty, dtype=dtype)
    assert taken["leaders"] > 100
    assert taken["nearest"] > 100


@pytest.mark.parametrize("shape", long_graphs.BLOCKS)
def test_the_work_for_each_result_does_not_grow_with_the_graph(check_long, monkeypatch, shape):
    work = collections.Counter()
    distances, turn_of = sampling.distances, ranking.Turns.of

    def measured(table, sample):
        work["rows"] += len(table)
        return distances(table, sample)

    def asked(turns, index):
        work["turns"] += 1
        return turn_of(turns, index)

    monkeypatch.setattr(sampling, "distances", measured)
    monkeypatch.setattr(ranking.Turns, "of", asked)
    nodes = 600
    check_long(shape, nodes)
    # A scan measures a row for each node, and asks each look-alike for its turn.
    assert work["rows"] / nodes < nodes / 4
    assert work["turns"] / nodes < nodes / 6
