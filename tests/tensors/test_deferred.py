"""A deferred tensor gives what the ordinary one gives, and reads no more than a tile at once."""

import copy

import pytest
import torch
from torch.nn import functional

from graphcheck.tensors.deferred import Deferred, ordinary, tiles
from graphcheck.tensors.deferred.sources import Pieces

ROWS, COLUMNS = 330, 256
TILE = 10_000  # which divides neither a row nor the whole


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE", TILE)


@pytest.fixture
def narrow():
    return torch.randn(ROWS, COLUMNS).bfloat16()


@pytest.fixture
def lengths_read(monkeypatch):
    lengths, read = [], Pieces.read

    def counted(source, start, stop):
        lengths.append(stop - start)
        return read(source, start, stop)

    monkeypatch.setattr(Pieces, "read", counted)
    return lengths


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def experts(weight):
    """Three experts, each a gate and a value, joined as transformers joins them."""
    gates = torch.stack([weight, weight, weight])
    return torch.cat([gates, gates], 1)


TILED = {
    "linear": lambda w: functional.linear(drawn(2, 3, COLUMNS), w),
    "linear with a bias": lambda w: functional.linear(drawn(3, COLUMNS), w, drawn(ROWS)),
    "GPT-2's Conv1D": lambda w: torch.addmm(drawn(COLUMNS), drawn(3, ROWS), w),
    "a part of a fused weight": lambda w: drawn(3, COLUMNS) @ w.chunk(3)[1].T,
    "some columns": lambda w: drawn(3, 100) @ w[:, 50:150].T,
    "no tokens": lambda w: functional.linear(drawn(0, COLUMNS), w),
    "float64": lambda w: drawn(3, COLUMNS).double() @ w.double().T,
    "embedding": lambda w: functional.embedding(torch.tensor([[5, 329, 5], [0, 1, 2]]), w),
    "rows by index": lambda w: w[torch.tensor([-1, 7])],
    "chosen experts": lambda w: experts(w)[torch.tensor([2, 0])],
    "grouped experts": lambda w: torch._grouped_mm(
        drawn(8, COLUMNS), experts(w).mT, torch.tensor([4, 4, 8], dtype=torch.int32)
    ),
    "a sample": lambda w: w.T[::50, ::7].clone(),
}
OTHERS = {
    "scaled product": lambda w: torch.addmm(drawn(ROWS), drawn(3, COLUMNS), w.T, beta=2, alpha=3),
    "on the left": lambda w: w @ drawn(COLUMNS, 2),
    "mask": lambda w: w[drawn(ROWS) > 0],
    "two indices": lambda w: w[torch.tensor([1, 2]), torch.tensor([3, 4])],
    "expanded": lambda w: w.expand(2, -1, -1).sum(0),
    "joined along rows": lambda w: torch.cat([w, w], 1),
    "joined with an ordinary one": lambda w: torch.cat([w, drawn(2, COLUMNS)]),
    "cast": lambda w: w.half(),
    "bits": lambda w: w.view(torch.int32),
    "numpy": lambda w: torch.from_numpy(w.T.numpy(force=True)),
    "list": lambda w: torch.tensor(w[3].tolist()),
    "deep copy": copy.deepcopy,
}


@pytest.mark.parametrize("use", [*TILED, *OTHERS])
def test_an_op_gives_what_it_gives_for_the_ordinary_tensor(narrow, use):
    function = (TILED | OTHERS)[use]
    actual = ordinary(function(Deferred.widening(narrow)))
    torch.testing.assert_close(actual, function(narrow.float()), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("use", TILED)
def test_products_and_lookups_never_make_a_whole_copy(narrow, use, lengths_read, monkeypatch):
    made = []
    whole = Deferred.ordinary
    monkeypatch.setattr(Deferred, "ordinary", lambda tensor: made.append(tensor.numel()) or whole(tensor))
    TILED[use](Deferred.widening(narrow))
    assert max(made, default=0) < TILE
    assert max(lengths_read) <= TILE


def test_experts_that_are_joined_keep_their_order():
    gates, values = torch.randn(2, 3, ROWS, COLUMNS).half()
    joined = torch.cat([torch.stack([*map(Deferred.widening, part)]) for part in (gates, values)], 1)
    assert isinstance(joined, Deferred)
    assert torch.equal(joined.ordinary(), torch.cat([gates, values], 1).float())


def test_a_view_of_float64_has_its_offset(narrow):
    assert torch.equal(Deferred.widening(narrow)[5:].double().ordinary(), narrow[5:].double())


@pytest.mark.parametrize("index", [-1, ROWS])
def test_an_index_past_the_table_is_refused(narrow, index):
    with pytest.raises(IndexError):
        functional.embedding(torch.tensor([index]), Deferred.widening(narrow))


def test_a_write_reaches_the_views_but_not_the_checkpoint(narrow):
    before, expected = narrow.clone(), narrow.float()
    weight = Deferred.widening(narrow)
    transposed, snapshot = weight.T, weight.snapshot()
    for tensor in (weight, expected):
        assert tensor.div_(3) is tensor
        tensor[2].zero_()
    assert torch.equal(transposed.ordinary(), expected.T)
    assert torch.equal(snapshot.ordinary(), before.float())
    assert torch.equal(narrow, before)
