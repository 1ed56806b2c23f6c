"""No index past a table reaches a kernel, where on a GPU it would spoil the process."""

import pytest
import torch
import torch.nn.functional as F
from small_models import Lambda
from torch.utils._python_dispatch import TorchDispatchMode

from graphcheck.errors import InputError
from graphcheck.reference import bounds

TABLE = torch.arange(12.0).view(4, 3)
LOOKUPS = {
    "embedding": lambda i: F.embedding(i, TABLE),
    "bag": lambda i: F.embedding_bag(i[None], TABLE),
    "index": lambda i: TABLE[i],
    "second-axis": lambda i: TABLE.T[:, i],
    "after-a-mask": lambda i: TABLE.T[torch.tensor([True, False, True]), i],
    "select": lambda i: TABLE.index_select(0, i),
    "gather": lambda i: TABLE.gather(0, i[:, None]),
    "scatter": lambda i: TABLE.scatter(0, i[:, None], 1.0),
    "put": lambda i: TABLE.index_put((i,), torch.tensor(1.0)),
    "add": lambda i: TABLE.index_add(0, i, TABLE[:2]),
    "take": lambda i: TABLE[:, 0].take(i),
    "loss": lambda i: F.nll_loss(TABLE.T[:2], i),
}


class Device(TorchDispatchMode):
    """Stands in for a GPU, and counts the kernels that meet a bad index."""

    spoiled = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        try:
            return op(*args, **(kwargs or {}))
        except (IndexError, RuntimeError):
            self.spoiled += 1
            raise


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_bad_index_is_refused_before_the_kernel(name):
    lookup, inside, past = LOOKUPS[name], torch.tensor([0, 3]), torch.tensor([0, 4])
    with Device() as bare, pytest.raises((IndexError, RuntimeError)):
        lookup(past)
    with Device() as device, bounds.guarded():
        assert torch.equal(lookup(inside), lookup(inside))
        with pytest.raises(bounds.OutOfRange):
            lookup(past)
    assert (bare.spoiled, device.spoiled) == (1, 0)


def test_a_recorded_run_is_refused_so_too(record):
    with Device() as device, pytest.raises(InputError, match="index out of range"):
        record(Lambda(LOOKUPS["embedding"]), torch.tensor([4]))
    assert device.spoiled == 0


def test_a_negative_index_fits_only_where_torch_takes_one():
    with bounds.guarded():
        assert torch.equal(TABLE[torch.tensor([-4])], TABLE[:1])
        with pytest.raises(bounds.OutOfRange):
            F.embedding(torch.tensor([-1]), TABLE)


@pytest.mark.parametrize("values", [3, 7])
def test_attention_is_refused_other_than_one_value_for_each_key(values):
    queries, keys = torch.randn(1, 2, 1, 8), torch.randn(1, 2, 5, 8)
    with bounds.guarded():
        torch.nn.functional.scaled_dot_product_attention(queries, keys, keys)
        with pytest.raises(bounds.OutOfRange, match=f"5 keys and {values} values"):
            torch.nn.functional.scaled_dot_product_attention(queries, keys, torch.randn(1, 2, values, 8))
