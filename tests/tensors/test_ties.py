"""Two orders are the same if only ties tell them apart."""

import numpy as np

from graphcheck.tensors import ties


def test_only_equal_keys_may_change_places():
    keys, order = np.array([0.9, 0.5, 0.5, 0.1]), np.array([7, 3, 5, 2])
    assert ties.same_but_for_ties(keys, order, np.array([7, 5, 3, 2]))
    assert not ties.same_but_for_ties(keys, order, np.array([3, 7, 5, 2]))
    assert not ties.same_but_for_ties(keys, order, np.array([7, 3, 3, 2]))
