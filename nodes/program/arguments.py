"""Checks what a program passes to the fabric, and brings it into the form that the services take."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from fabriclab.core.errors import AccessError, ConfigError, FabricError
from fabriclab.nodes.collectives.moe import NO_EXPERT, Dispatched
from fabriclab.nodes.races import hooks
from fabriclab.numerics.blank_array import BlankArray
from fabriclab.numerics.dtypes import Array, DType, as_array, name_of


def whole_number(value: Any, what: str, error: type[FabricError] = ConfigError) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise error(f"{what} must be an integer, not {value!r}") from None
    if not 0 <= number < 2**63:
        raise error(f"{what} must be from 0 to 2**63 - 1, not {number}")
    return number


def rank_in(size: int, value: Any, error: type[FabricError] = ConfigError) -> int:
    rank = whole_number(value, "a rank", error)
    if rank >= size:
        raise error(f"there is no rank {rank}; the ranks are 0 to {size - 1}")
    return rank


def movable(value: Any) -> Array:
    """`value` as an array that can be sent. It is copied only if it is no array yet."""
    try:
        array = as_array(value)
    except ValueError:
        raise ConfigError(f"expected an array, or lists of equal length, not {value!r:.80}") from None
    # This refuses a type that cannot cross the fabric, such as Python objects.
    name_of(array.dtype)
    return array


def own_copy(value: Any) -> Array:
    copy = np.copy(movable(value), order="C")
    hooks.passed(value)
    return copy


def one_part_each(value: Any, size: int, call: str) -> Array:
    array = own_copy(value)
    if array.shape[:1] != (size,):
        raise ConfigError(
            f"{call} takes an array of the shape ({size}, ...), a part for each rank, not {array.shape}"
        )
    return array


def exposable(array: Any) -> Array:
    is_contiguous = isinstance(array, np.ndarray) and array.flags.c_contiguous
    if not (is_contiguous or isinstance(array, BlankArray)):
        raise ConfigError("a window needs a contiguous numpy array; make one with np.ascontiguousarray")
    return movable(array)


def pairs(batch: Any, form: str) -> list[tuple[Any, Any]]:
    try:
        return [(first, second) for first, second in batch]
    except (TypeError, ValueError):
        raise ConfigError(f"a batch is a list of {form} pairs") from None


def routed_tokens(tokens: Any, experts: Any, num_experts: Any) -> tuple[Array, Array, int]:
    tokens = own_copy(tokens)
    experts = own_copy(experts)
    count = whole_number(num_experts, "num_experts")
    if tokens.ndim != 2 or experts.ndim != 2 or len(tokens) != len(experts):
        raise ConfigError(
            f"dispatch takes tokens (n, hidden) and experts (n, k), not {tokens.shape} and {experts.shape}"
        )
    if not 0 < count < 2**31:
        raise ConfigError(f"num_experts must be from 1 to 2**31 - 1, not {count}")
    if experts.size and (
        experts.dtype.kind not in "iu" or experts.min() < NO_EXPERT or experts.max() >= count
    ):
        raise ConfigError(f"experts are integers from 0 to {count - 1}, or -1 for none")
    return tokens, experts.astype(np.int64), count


def weighted_outputs(outputs: Any, got: Any, weights: Any, members: Sequence[int]) -> tuple[Array, Array]:
    outputs = own_copy(outputs)
    weights = own_copy(weights)
    # A user's dispatch may return a class of its own, of which only `tokens` is known.
    is_of_another_group = isinstance(got, Dispatched) and list(got._members) != list(members)
    if is_of_another_group or not hasattr(got, "tokens"):
        raise ConfigError("combine takes what this group's dispatch returned")
    if outputs.ndim != 2 or len(outputs) != len(got.tokens) or not _is_real(outputs.dtype):
        raise ConfigError(
            f"combine takes real outputs of the shape ({len(got.tokens)}, hidden), not {outputs.shape}"
        )
    if isinstance(got, Dispatched) and weights.shape != got._expert_ranks.shape:
        raise ConfigError(
            f"combine takes weights of the experts' shape, {got._expert_ranks.shape}, not {weights.shape}"
        )
    if not _is_real(weights.dtype):
        raise ConfigError(f"combine takes real weights, not {name_of(weights.dtype)}")
    return outputs, weights


def _is_real(dtype: DType) -> bool:
    # ml_dtypes' types have the kind V.
    return dtype.kind in "biufV" and not dtype.names


def as_elements(value: Any, dtype: DType) -> Array:
    """`value` in a window's type. Floats are rounded; anything else that would change is refused."""
    hooks.passed(value)
    if isinstance(value, np.ndarray | BlankArray) and value.dtype == dtype:
        return cast(Array, value)
    try:
        return _converted(value, dtype)
    except (ValueError, TypeError, OverflowError):
        raise AccessError(f"a window of {name_of(dtype)} cannot hold {value!r:.80}") from None


def _converted(value: Any, dtype: DType) -> Array:
    given = np.asarray(value)
    may_round = dtype.kind == "c" or "float" in dtype.name
    if given.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError("the imaginary part would be lost")
    if may_round and given.dtype.kind in "OSU":
        raise ValueError("numpy would parse text as a number")
    with np.errstate(all="ignore"):
        elements = np.asarray(value, dtype)
        if may_round or dtype.names:
            return elements
        # The two are compared in both types, since either conversion alone can hide a change.
        is_unchanged = (elements.astype(given.dtype) == given) & (elements == given)
    if not is_unchanged.all():
        raise ValueError("a value would change")
    return elements


def one_element(value: Any, dtype: DType) -> bytes:
    elements = as_elements(value, dtype)
    if elements.size != 1:
        raise AccessError(f"this call takes one value, not {elements.size}")
    return elements.tobytes()


def addend(value: Any, dtype: DType) -> bytes:
    """What an atomic adds. On an unsigned type, a negative value wraps, and so subtracts."""
    if dtype.kind in "SUMm" or dtype.names is not None:
        raise AccessError(f"elements of {name_of(dtype)} cannot be added")
    if dtype.kind == "u" and isinstance(value, int) and value < 0:
        value += 256**dtype.itemsize
    return one_element(value, dtype)
