"""A blank array has the shapes that numpy's would have, and no elements."""

import numpy as np
import pytest

from fabriclab.core.payload import joined
from fabriclab.numerics.blank_array import blank_array
from fabriclab.numerics.dtypes import elements_of, snapshot

OPERATIONS = [
    lambda x: x[1:9:2],
    lambda x: x[2, ...],
    lambda x: x[[3, 0], 1:4],
    lambda x: x[np.arange(4) > 1],
    lambda x: x[0][None],
    lambda x: x.reshape(2, -1, 3).swapaxes(0, 2).flatten(),
    lambda x: x.astype(np.int8),
    lambda x: np.array_split(x.reshape(-1), 5)[3],
    lambda x: np.array_split(x.reshape(-1), 5)[4],
    lambda x: np.concatenate([x, x[:1]]),
    lambda x: np.stack(list(x)),
    lambda x: np.roll(x, 3, axis=0),
    lambda x: np.zeros_like(x, shape=7),
    lambda x: np.broadcast_to(x, (2, 4, 6)),
]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_shapes_are_those_of_numpy(operation):
    real = operation(np.zeros((4, 6), np.float32))
    blank = operation(blank_array((4, 6), np.float32))
    assert (blank.shape, blank.dtype, blank.nbytes) == (real.shape, real.dtype, real.nbytes)


def test_nothing_can_read_an_element():
    blank = blank_array((4,), np.float32)
    for read in (np.asarray, np.sum, lambda x: np.zeros(4).__setitem__(slice(None), x)):
        with pytest.raises(TypeError):
            read(blank)


def test_a_value_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="broadcast"):
        blank_array((4,), np.int8)[:2] = blank_array((3,), np.int8)


def test_labels_stay_with_their_rows_when_a_payload_is_cut_up():
    sent = snapshot(blank_array((3, 1000), np.uint8, labels=b"aabbcc")[[2, 0]])
    arrived = joined([sent[at : at + 300] for at in range(0, len(sent), 300)])
    assert [row.labels for row in elements_of(arrived, np.uint8).reshape(2, 1000)] == [b"cc", b"aa"]
