"""Pacing the garbage collector leaves it as it was, and still frees cycles."""

import gc
import itertools

import pytest

from graphcheck import collector


def test_a_full_collection_is_followed_by_a_rest_that_ends(monkeypatch):
    usual, now = gc.get_threshold(), 0.0
    ticks = itertools.count(step=1e-3)
    monkeypatch.setattr(collector.time, "monotonic", lambda: now + next(ticks))
    with collector.paced():
        gc.collect()
        assert gc.get_threshold()[2] > usual[2]
        now = 60.0
        gc.collect(0)
        assert gc.get_threshold() == usual


def test_the_collector_is_put_back_after_nested_blocks_and_an_error():
    before = gc.get_threshold(), list(gc.callbacks)

    def fail():
        with collector.paced(), collector.seldom(), collector.paced():
            gc.collect()
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert (gc.get_threshold(), gc.callbacks) == before
