"""What PyTorch's operators read and write, from their schemas; and the reads that pass by the dispatcher."""

from __future__ import annotations

import functools
import numbers
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fabriclab.pytorch.modes import RealWorkMode
from fabriclab.pytorch.races.checker import Checker, Use
from fabriclab.pytorch.races.regions import Region, with_memory
from fabriclab.pytorch.races.sites import here

# These take only the shape and the type of their first argument.
_SHAPE_ONLY = {
    *(f"{start}_like" for start in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{end}" for end in ("empty", "empty_strided", "zeros", "ones", "full")),
}
# These do the same with their second.
_LIKE_THE_SECOND = "to", "type_as", "view_as", "reshape_as", "expand_as"
_TOUCH_NOTHING = {
    *("empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "unsafe_split", "record_stream"),
    *("is_same_size", "is_set_to", "is_pinned", "result_type", "_has_compatible_shallow_copy_type"),
    *("size", "stride", "numel", "dim", "sym_size", "sym_stride", "sym_numel", "sym_storage_offset"),
}
# A collective's operator starts a call or waits for one, and that is seen in the group. These first copy.
_COPYING_COLLECTIVES = "all_reduce", "all_reduce_coalesced", "broadcast"
# Their schemas do not say that they update the running statistics while they train.
_BATCH_NORMS = "native_batch_norm", "batch_norm"
# Each of these touches only the elements of its first argument that a reading operator would pick, given so
# many of the arguments that follow.
_PICKING = {
    **dict.fromkeys(("index", "index_put_", "_index_put_impl_"), ("index", 1)),
    **dict.fromkeys(("index_select", "index_add_", "index_copy_", "index_fill_"), ("index_select", 2)),
    **dict.fromkeys(("gather", "scatter_", "scatter_add_", "scatter_reduce_"), ("gather", 2)),
    **dict.fromkeys(("masked_select", "masked_fill_", "masked_scatter_"), ("masked_select", 1)),
    **dict.fromkeys(("take", "put_"), ("take", 1)),
    "embedding": ("embedding", 1),
}
# On a GPU the host stands still for these, since it needs their result or its shape.
_STOP_THE_HOST = "_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"
_READERS = "tolist", "numpy", "__repr__", "__reduce_ex__", "__dlpack__", "__float__", "__int__", "__index__"


class _Argument(NamedTuple):
    position: int
    name: str
    is_written: bool
    # The operator may return a view of it, and then has not read it.
    may_be_viewed: bool


@functools.cache
def _touched_by(operator: Any) -> list[_Argument] | None:
    """None if it does not even fill a result."""
    name = operator._opname
    if "c10d" in operator.namespace and not (operator.namespace != "c10d" and name in _COPYING_COLLECTIVES):
        return None
    if name in _TOUCH_NOTHING or torch.Tag.inplace_view in operator.tags or operator.namespace == "prim":
        return None
    # Only inference mode lets a composite operator get here. Its schema need not say that it gives a view.
    is_composite = operator._can_decompose()
    untouched = 0 if name in _SHAPE_ONLY else 1 if name in _LIKE_THE_SECOND else None
    arguments = []
    for position, each in enumerate(operator._schema.arguments):
        if "Tensor" in str(each.type) and position != untouched:
            is_written = bool(each.alias_info and each.alias_info.is_write)
            may_be_viewed = (bool(each.alias_info) or is_composite) and not operator._schema.is_mutable
            arguments.append(_Argument(position, each.name, is_written, may_be_viewed))
    return arguments


def _picked_bytes(name: str, args: Any) -> Any:
    """The byte at which each picked element begins: the same pick, made from a tensor of those bytes."""
    reader, count = _PICKING[name]
    tensor = args[0]
    with _disable_current_modes():
        region = Region.of(tensor)
        starts = torch.arange(region.start, region.end, region.item).as_strided(tensor.shape, tensor.stride())
        return getattr(torch.ops.aten, reader)(starts, *args[1 : 1 + count]).numpy()


class Watching(RealWorkMode):
    """It is the outermost mode, so it sees the operators in the order in which the script gives them."""

    def __init__(self, checker: Checker) -> None:
        super().__init__()
        self._checker = checker

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Checking must not keep `torch.compile` from compiling, since that could change results."""
        return True

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = _touched_by(operator)
        if arguments is None or self._checker.is_hidden:
            return operator(*args, **kwargs)
        if "c10d" in operator.namespace:
            self._note([Use(args[0], writes=False)])
            return operator(*args, **kwargs)
        result = None
        try:
            result = operator(*args, **kwargs)
        finally:
            # An operator may have failed just because it read what had not arrived.
            self._note(self._uses(operator._opname, arguments, args, kwargs, result))
        if operator._opname in _STOP_THE_HOST:
            self._checker.stop_the_host()
        return result

    def _note(self, uses: list[Use]) -> None:
        if uses:
            self._checker.note(self._checker.lane_of(), uses, here())

    def _uses(self, name: str, arguments: list[_Argument], args: Any, kwargs: Any, result: Any) -> list[Use]:
        uses = []
        is_result_new = True
        for each in arguments:
            value = args[each.position] if each.position < len(args) else kwargs.get(each.name)
            if each.may_be_viewed and _is_view(result, value):
                return []
            is_updated = name in _BATCH_NORMS and each.name.startswith("running_") and args[5]
            picks = None
            if each.position == 0 and name in _PICKING and result is not None and self._has_indexes():
                picks = functools.cache(functools.partial(_picked_bytes, name, args))
            uses.append(Use(value, writes=each.is_written or is_updated, picks=picks))
            is_result_new = is_result_new and not each.is_written
        return [*uses, Use(result, writes=True)] if is_result_new else uses

    def _has_indexes(self) -> bool:
        """On a side stream they may not have been computed yet."""
        return self._checker.lane_of() is self._checker.order.default


def _is_view(result: Any, of: Any) -> bool:
    if isinstance(result, numbers.Number):
        return False
    storages = [each.untyped_storage() for each in with_memory(of)]
    return all(each.untyped_storage() in storages for each in with_memory(result))


def watch_readers(checker: Checker) -> None:
    """Printing, saving and leaving PyTorch read a tensor's memory without any operator."""

    def watched(read: Any) -> Any:
        @functools.wraps(read)
        def note_and_read(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if not checker.is_hidden:
                checker.note(checker.lane_of(), [Use(tensor, writes=False)], here())
                checker.stop_the_host()
            return read(tensor, *args, **kwargs)

        return note_and_read

    for name in _READERS:
        setattr(torch.Tensor, name, watched(getattr(torch.Tensor, name)))

    resize = torch.UntypedStorage.resize_

    def resize_and_note(storage: Any, size: int) -> Any:
        # FSDP frees a storage so, and later gives it new memory.
        if not torch.compiler.is_compiling() and not size:
            checker.free(storage, here())
        return resize(storage, size)

    torch.UntypedStorage.resize_ = resize_and_note
