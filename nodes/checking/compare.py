"""Compares what a rank got with what it should have got, bit for bit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fabriclab.core.errors import WrongResult
from fabriclab.numerics.blank_array import BlankArray
from fabriclab.numerics.dtypes import Array

# Puts what a call returned into the form of the expected array.
Normaliser = Callable[[Any], Any]


class Difference(NamedTuple):
    wrong_elements: int
    # The end of a sentence whose subject is the result.
    problem: str


def difference(got: object, expected: Array | None, normalise: Normaliser | None = None) -> Difference | None:
    """None if the two have the same bits, so -0.0 does not pass for 0. Blank arrays have only a form."""
    if normalise:
        got = _normalised(got, normalise)
    if expected is None:
        return None if got is None else Difference(1, "is not None, though this rank gets nothing")
    if not isinstance(got, np.ndarray | BlankArray) or (got.shape, got.dtype) != (
        expected.shape,
        expected.dtype,
    ):
        kind = f"{got.dtype}{got.shape}" if isinstance(got, np.ndarray | BlankArray) else type(got).__name__
        return Difference(expected.size or 1, f"is {kind}, but should be {expected.dtype}{expected.shape}")
    if isinstance(expected, BlankArray):
        return None
    got = np.asarray(got).reshape(-1)
    expected = expected.reshape(-1)
    bits = f"u{got.itemsize}"
    wrong = np.flatnonzero(got.view(bits) != expected.view(bits))
    if not wrong.size:
        return None
    first = f"element {wrong[0]} is {got[wrong[0]]}, but should be {expected[wrong[0]]}"
    return Difference(wrong.size, f"is wrong in {wrong.size} of {got.size} elements: {first}")


def require_equal(got: object, expected: Array, subject: str, normalise: Normaliser | None = None) -> None:
    """`subject` names the result in the error, as in "rank 3's gradient in step 0"."""
    if found := difference(got, expected, normalise):
        raise WrongResult(f"{subject} {found.problem}")


def _normalised(got: object, normalise: Normaliser) -> object:
    """None if a user's algorithm returned something of another form altogether."""
    try:
        return normalise(got)
    except (TypeError, ValueError, AttributeError):
        return None
