"""Runs each operator of a script, or skips it and gives blanks of the right shapes.

An operator runs if it reads no blank and no weight, and its results are small. So the loss of a toy is as
blank as that of a real model, and a script behaves alike at both sizes.
"""

from __future__ import annotations

import functools
import os
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fabriclab.pytorch.blank import memory
from fabriclab.pytorch.blank.memory import NoData, is_blank, make_blank, may_keep_data, new_blank
from fabriclab.pytorch.blank.reading import REMEDY, made_up, read_element
from fabriclab.pytorch.blank.shapes import Form, Given, Outline, outline_of, tensors_in
from fabriclab.pytorch.blank.stand_ins import CHOICES, indices_in_turn, stand_in_after
from fabriclab.pytorch.modes import has_wrappers, with_tensors_for_numbers

_aten = torch.ops.aten
# PyTorch's operators in these are made of other operators and of calls to a group.
_MADE_OF_OTHERS = {"_c10d_functional", "_c10d_functional_autograd", "c10d", "_dtensor", "fsdp"}
_ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# They give views, though their schemas do not say so.
_UNMARKED_VIEWS = {_aten._unsafe_view, _aten.unsafe_split, _aten.unsafe_split_with_sizes, _aten.set_}
_UNINITIALISED = {
    _aten.empty,
    _aten.empty_like,
    _aten.empty_strided,
    _aten.empty_permuted,
    _aten.new_empty,
    _aten.new_empty_strided,
}
_ZEROS = {_aten.zeros, _aten.zeros_like, _aten.new_zeros, *_UNINITIALISED}
# These write all of their first argument, whatever it held.
_OVERWRITING = {_aten.copy_, _aten.fill_, _aten.zero_, _aten.random_, _aten.uniform_, _aten.normal_}
_COMPARISONS = {_aten.equal, _aten.allclose}


class _Traits(NamedTuple):
    # It reads and writes no element.
    is_harmless: bool
    ignores_first: bool
    # The places and names of the arguments that it writes.
    written: list[tuple[int, str]]


@functools.cache
def _traits_of(operator: Any) -> _Traits:
    family = operator.overloadpacket
    schema = operator._schema
    written = [(place, each.name) for place, each in enumerate(schema.arguments) if each.is_write]
    if family is _aten._amp_foreach_non_finite_check_and_unscale_:
        # No blank is infinite, so a GradScaler's flag stays as it is, and the optimiser steps.
        written = written[:1]
    gives_tensors = any("Tensor" in str(each.type) for each in schema.returns)
    is_a_question = not (gives_tensors or written or torch.Tag.data_dependent_output in operator.tags)
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or family in _UNMARKED_VIEWS
    name = family.__name__
    return _Traits(
        is_harmless=(is_view or is_a_question) and family not in (_aten.resize_, _aten.resize_as_),
        ignores_first=family in _OVERWRITING or name.endswith("_like") or name.startswith("new_"),
        written=written,
    )


class Blanking(TorchDispatchMode):
    """It must be the innermost mode, since no other sees the operators that it skips."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = with_tensors_for_numbers(operator, args)
        kwargs = kwargs or {}
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*args, **kwargs)
        given = tensors_in([*args, *kwargs.values()])
        if isinstance(operator, torch._ops.HigherOrderOperator):
            return _run_on_data(operator, args, kwargs, given, "it runs a graph of its own")
        if has_wrappers(types):
            return NotImplemented
        # A data loader's worker hands its tensors over in shared memory, where no mark would follow them.
        if os.getpid() != self._pid:
            return operator(*args, **kwargs)
        if operator.namespace in _MADE_OF_OTHERS:
            with self:
                return operator.redispatch(_ON_THE_CPU, *args, **kwargs)
        if torch.is_inference_mode_enabled():
            # In inference mode, `to` and its like arrive whole, and only their parts show what they copy.
            with self:
                decomposed = operator.decompose(*args, **kwargs)
            if decomposed is not NotImplemented:
                return decomposed
        if _traits_of(operator).is_harmless or _is_for_meta(given, kwargs):
            return operator(*args, **kwargs)
        if any(each.layout != torch.strided or each.is_nested for each in given):
            return _run_on_data(operator, args, kwargs, given, "a sparse or nested tensor cannot be blank")
        return _run_or_skip(operator, args, kwargs, given)


def _is_for_meta(given: list[Any], kwargs: dict[str, Any]) -> bool:
    if (device := kwargs.get("device")) is not None:
        return bool(device.type != "cpu")
    return any(each.is_meta for each in given)


def _run_on_data(operator: Any, args: Any, kwargs: dict[str, Any], given: list[Any], why: str) -> Any:
    if any(map(is_blank, given)):
        raise _refusal(operator, why)
    return operator(*args, **kwargs)


def _refusal(operator: Any, why: str) -> NoData:
    return NoData(f"{operator.name()} cannot take a tensor without data, since {why}; {REMEDY}")


def _run_or_skip(operator: Any, args: Any, kwargs: dict[str, Any], given: list[Any]) -> Any:
    traits = _traits_of(operator)
    family = operator.overloadpacket
    read = given[1:] if traits.ignores_first else given
    reads_blank = any(map(is_blank, read))
    if reads_blank and _keeps_other_data(family, args):
        # Trainers sum a loss and a count of tokens in one tensor, and the count must stay right.
        return operator(*tree_map_only(torch.Tensor, made_up, args), **kwargs)
    if family is _aten._local_scalar_dense:
        return read_element(args[0]) if reads_blank else operator(*args)
    if family in _COMPARISONS and reads_blank:
        return args[0].shape == args[1].shape
    if any(each.is_meta for each in read):
        return operator(*args, **kwargs)
    if reads_blank and family in (_aten.index, _aten.masked_select):
        operator, args = _without_masks(operator, args)
        given = tensors_in(args)
    try:
        outline = outline_of(operator, args, kwargs)
    except Exception as error:
        if not reads_blank:
            # Either only the data decides the shapes, or the operator now raises its own error.
            return operator(*args, **kwargs)
        if torch.Tag.dynamic_output_shape in operator.tags and family is not _aten.index:
            raise _refusal(operator, "the data decides the shape of its result") from None
        if isinstance(error, NotImplementedError) or operator.namespace != "aten":
            raise _refusal(operator, f"PyTorch cannot tell its result's shape ({error!s:.200})") from None
        raise
    written = tensors_in(
        args[place] if place < len(args) else kwargs.get(name) for place, name in traits.written
    )
    forms = [*outline.new, *outline.resized.values()]
    if (
        reads_blank
        or any(each.requires_grad for each in read)
        or not all(may_keep_data(form.size, form.dtype) for form in forms)
        or any(map(_stays_blank, written))
    ):
        return _skip(operator, args, kwargs, given, written, outline)
    for tensor in written:
        memory.make_real(tensor)
    result = operator(*args, **kwargs)
    if family in _ZEROS and not written:
        # What the allocator left there would differ from run to run.
        memory.release_zeros(result.zero_())
    return result


def _keeps_other_data(family: Any, args: Any) -> bool:
    """Whether the operator puts single blank values into a tensor that has data in its other elements."""
    if family in (_aten.cat, _aten.stack):
        blanks = [each for each in args[0] if is_blank(each)]
        has_data = any(each.numel() and not (is_blank(each) or each.requires_grad) for each in args[0])
        return has_data and all(each.numel() == 1 for each in blanks)
    if family in (_aten.add_, _aten.copy_, _aten.fill_):
        target = args[0]
        is_one_of_many = target.numel() == 1 and not memory.is_whole(target)
        return is_one_of_many and not (is_blank(target) or target.requires_grad)
    return False


def _stays_blank(tensor: Any) -> bool:
    """Whether a tensor is blank even after it has been overwritten with real data."""
    return is_blank(tensor) and not (memory.is_whole(tensor) and may_keep_data(tensor.nbytes, tensor.dtype))


def _without_masks(operator: Any, args: Any) -> tuple[Any, Any]:
    """The same selection by indices, whose shapes say how much it selects."""
    source, keys = args
    if operator.overloadpacket is _aten.masked_select:
        source, mask = torch.broadcast_tensors(source, keys)
        keys = [mask]
    indices = []
    for key in keys:
        if key is None or key.dtype not in (torch.bool, torch.uint8):
            indices.append(key)
        elif is_blank(key):
            raise _refusal(operator, "the mask's data decides the shape of its result")
        else:
            indices += key.nonzero().unbind(1)
    return _aten.index.Tensor, (source, indices)


def _skip(
    operator: Any, args: Any, kwargs: dict[str, Any], given: list[Any], written: list[Any], outline: Outline
) -> Any:
    def made(part: Any) -> Any:
        if isinstance(part, Given):
            return given[part.place]
        if not isinstance(part, Form):
            return type(part)(map(made, part)) if isinstance(part, list | tuple) else part
        is_a_choice = operator in CHOICES and memory.holds_values(args[0].dtype) and part.dtype == torch.int64
        if is_a_choice and may_keep_data(part.size, part.dtype):
            return indices_in_turn(operator, args, kwargs, part.shape)
        return new_blank(*part, stand_in_after(operator, args, kwargs, part.dtype))

    for tensor in written:
        make_blank(tensor, stand_in_after(operator, args, kwargs, tensor.dtype))
    for place, form in outline.resized.items():
        given[place].set_(new_blank(*form, stand_in_after(operator, args, kwargs, form.dtype)))
    return made(outline.result)
