"""What an operator would return, from its meta kernel.

Many of those kernels are in Python, and take a millisecond. A model's layers are alike, so answers are kept.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

_META = torch.device("meta")
_ANSWERS_KEPT = 20_000


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    @property
    def size(self) -> int:
        """In bytes."""
        return int(torch.Size(self.shape).numel() * self.dtype.itemsize)


class Given(NamedTuple):
    """A result that is one of the operator's own tensors, by its place among them."""

    place: int


class Outline(NamedTuple):
    # The operator's result, with a `Form` or a `Given` in place of each tensor.
    result: Any
    new: list[Form]
    # The tensors that it resizes, as it may its `out`, by their places.
    resized: dict[int, Form]


def tensors_in(values: Iterable[Any]) -> list[Any]:
    """An operator's arguments are never nested deeper than a list."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [each for each in value if isinstance(each, torch.Tensor)]
    return found


def outline_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> Outline:
    """It raises what the operator would for these shapes, and also if it cannot tell without data."""
    # An optimiser's factors are new in every step, and decide no shape.
    ignores_floats = torch.Tag.pointwise in operator.tags or operator.name().startswith("aten::_foreach")
    question = _Question(operator, args, kwargs)
    question.key = (
        operator,
        torch.get_default_dtype(),
        _key_of(args, ignores_floats),
        *((name, _key_of(value, ignores_floats)) for name, value in kwargs.items()),
    )
    try:
        return _answer(question)
    finally:
        # The cache keeps the question, and must not keep its tensors alive.
        question.args = ()
        question.kwargs = {}


class _Question:
    key: Hashable = None

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Question) and self.key == other.key


def _key_of(value: Any, ignores_floats: bool) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(_key_of(each, ignores_floats) for each in value)
    if isinstance(value, torch.Generator) or (ignores_floats and isinstance(value, float)):
        return type(value)
    # Python takes 1, 1.0 and True for the same key, and they make results of different types.
    return type(value), value


def _form_of(tensor: Any) -> Form:
    if tensor.layout != torch.strided:
        raise NotImplementedError(f"its result is {tensor.layout}")
    return Form(tuple(tensor.shape), tensor.stride(), tensor.dtype)


@functools.lru_cache(maxsize=_ANSWERS_KEPT)
def _answer(question: _Question) -> Outline:
    def on_meta(tensor: Any) -> Any:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)

    args, kwargs = tree_map_only(torch.Tensor, on_meta, (question.args, question.kwargs))
    if any(each.name == "device" and each.kwarg_only for each in question.operator._schema.arguments):
        kwargs["device"] = _META
    if "pin_memory" in kwargs:
        kwargs["pin_memory"] = False
    given = tensors_in([*args, *kwargs.values()])
    before = [each.shape for each in given]
    places = {id(each): place for place, each in enumerate(given)}
    new: list[Form] = []

    def described(tensor: Any) -> Form | Given:
        if id(tensor) in places:
            return Given(places[id(tensor)])
        new.append(_form_of(tensor))
        return new[-1]

    result = tree_map_only(torch.Tensor, described, question.operator(*args, **kwargs))
    resized = {place: _form_of(each) for place, each in enumerate(given) if each.shape != before[place]}
    return Outline(result, new, resized)
