"""Puts off the operators of a side stream whose data is not there yet.

An operator that touches nothing unfinished runs at once, whatever its stream, and only its time is queued.
One that does gets empty outputs now, with shapes from the meta device, and runs when its data has come. If it
cannot be put off, or is on the default stream, the script waits for that data.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from fabriclab.pytorch.blank.shapes import tensors_in
from fabriclab.pytorch.modes import has_wrappers, with_tensors_for_numbers
from fabriclab.pytorch.streams.accesses import is_plain, is_watched, storage_key
from fabriclab.pytorch.streams.indices import guard_indices
from fabriclab.pytorch.streams.scheduler import Scheduler
from fabriclab.pytorch.streams.threads import guard_new_threads
from fabriclab.pytorch.timeline import Lane, Task

_aten = torch.ops.aten
# The modes of these modules do an operator's work or charge for it, so a deferred operator goes through them.
_INNER_MODES = "fabriclab.pytorch.counting", "fabriclab.pytorch.blank"
_TOUCH_NO_DATA = {
    "aten::_unsafe_view",
    "aten::empty_like",
    "aten::new_empty",
    "aten::new_empty_strided",
    "aten::is_pinned",
    "aten::record_stream",
    "_c10d_functional::_wrap_tensor_autograd",
}
# On the CPU, operators with these in their names give other types, shapes or strides than on the meta device.
_UNLIKE_ON_META = "layer_norm", "group_norm", "embedding_bag", "rnn_layer", "svd"
_BARE_WAIT = "_c10d_functional::wait_tensor"


class _Traits(NamedTuple):
    touches_data: bool
    # Whether the host needs the values, for the result or for its shape.
    needs_values: bool
    can_be_deferred: bool
    # The places and names of the arguments that it writes, or None if it may write any.
    written: list[tuple[int, str]] | None


@functools.cache
def _traits_of(operator: Any) -> _Traits:
    schema = operator._schema
    tags = set(operator.tags)
    # Other libraries' operators, FSDP's among them, and batch norms write to more than they declare.
    is_declared = operator.namespace == "aten" and "batch_norm" not in schema.name
    written = [
        (place, argument.name)
        for place, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    # In inference mode `to`, `reshape` and their like arrive whole. They are declared as views, but may copy.
    is_composite = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    is_view = is_declared and operator.is_view and not is_composite
    # Random numbers must be drawn in the script's order, and a new shape is needed at once.
    is_urgent = bool(tags & {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view})
    # An operator with no result is a check, as of a factorisation. It must raise before the script goes on.
    is_check = not schema.returns and not written
    is_foreseen = not any(word in schema.name for word in _UNLIKE_ON_META)
    return _Traits(
        touches_data=not is_view and schema.name not in _TOUCH_NO_DATA,
        needs_values=bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}),
        can_be_deferred=is_declared and is_foreseen and not is_urgent and not is_check,
        written=written if is_declared else None,
    )


def _is_lookup(operator: Any, args: Any) -> bool:
    """Indexing by integers has a known shape. Only a mask makes it depend on the data."""
    masks = torch.bool, torch.uint8
    return operator is _aten.index.Tensor and all(each.dtype not in masks for each in tensors_in(args[1]))


class Deferring(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._timeline = scheduler.timeline

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """It must not keep `torch.compile` from compiling. Streams are turned off when that happens."""
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = with_tensors_for_numbers(operator, args)
        kwargs = kwargs or {}
        scheduler = self._scheduler
        if self._timeline.is_catching_up or not scheduler.is_on:
            return operator(*args, **kwargs)
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*args, **kwargs)
        if isinstance(operator, torch._ops.HigherOrderOperator):
            scheduler.wait(scheduler.accesses.all())
            return operator(*args, **kwargs)
        if has_wrappers(types):
            return NotImplemented
        self._timeline.launches += 1
        traits = _traits_of(operator)
        needs_values = traits.needs_values and not _is_lookup(operator, args)
        if operator._schema.name == _BARE_WAIT:
            return self._wait_bare(operator, args)
        if not needs_values and not (traits.touches_data and scheduler.accesses):
            return operator(*args, **kwargs)
        reads = writes = tensors_in([*args, *kwargs.values()])
        if traits.written is not None:
            writes = tensors_in(
                args[place] if place < len(args) else kwargs.get(name) for place, name in traits.written
            )
        if needs_values:
            scheduler.wait_for_values(reads, writes)
        elif earlier := scheduler.accesses.before(reads, writes):
            side = scheduler.side
            is_blocked = any(task.end_ps is None for task in earlier)
            if side and is_blocked and traits.can_be_deferred and all(map(is_watched, reads)):
                with contextlib.suppress(_CannotDefer):
                    return self._defer(side, earlier, _Operation(operator, args, kwargs), reads, writes)
            scheduler.wait(earlier)
        return operator(*args, **kwargs)

    def _wait_bare(self, operator: Any, args: Any) -> Any:
        self._scheduler.is_in_bare_wait = True
        try:
            return operator(*args)
        finally:
            self._scheduler.is_in_bare_wait = False

    def _defer(
        self, side: Lane, earlier: list[Task], operation: _Operation, reads: list[Any], writes: list[Any]
    ) -> Any:
        timeline = self._timeline
        result = operation.prepare()

        def run(task: Task) -> int:
            if task.error is None:
                try:
                    operation.run()
                except Exception as error:
                    task.error = error
            return timeline.compute(task.start_ps, timeline.take_computing())

        with timeline.lock:
            timeline.charge()
            task = timeline.append(side, earlier, run)
            self._scheduler.accesses.add(task, reads, [*writes, *operation.new_outputs])
        return result


class _CannotDefer(Exception):
    pass


class _Operation:
    """An operator with its arguments, to be run later as it would have been now."""

    def __init__(self, operator: Any, args: Any, kwargs: Any) -> None:
        self.new_outputs: list[Any] = []
        self._operator = operator
        self._arguments = (args, kwargs)
        # Where the new outputs are among all that it returns.
        self._places: list[int] = []
        self._modes = _get_current_dispatch_mode_stack()
        self._keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    def prepare(self) -> Any:
        """Gives what the operator will return, with nothing in its new tensors yet."""
        shapes, originals = self._on_meta()
        leaves = tree_leaves(shapes)
        if not all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in leaves):
            raise _CannotDefer
        storages = {storage_key(twin) for twin, _ in originals.values()}
        outputs = {key: original for key, (_, original) in originals.items()}
        for place, leaf in enumerate(leaves):
            if leaf is None or id(leaf) in outputs:
                continue
            if not is_plain(leaf) or storage_key(leaf) in storages or leaf.is_conj():
                raise _CannotDefer
            outputs[id(leaf)] = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="cpu")
            self.new_outputs.append(_aten.alias(outputs[id(leaf)]))
            self._places.append(place)
        # The aliases keep the data alive, and keep their shapes whatever the script does to its tensors.
        self._arguments = tree_map_only(torch.Tensor, _aten.alias, self._arguments)
        return tree_map_only(torch.Tensor, lambda leaf: outputs[id(leaf)], shapes)

    def _on_meta(self) -> tuple[Any, dict[int, tuple[Any, Any]]]:
        """The result's shapes; and by the id of each argument's twin, that twin and the argument."""
        originals = {}

        def twin_of(tensor: Any) -> Any:
            twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            originals[id(twin)] = (twin, tensor)
            return twin

        with _disable_current_modes(), torch._C.DisableTorchFunction():
            args, kwargs = tree_map_only(torch.Tensor, twin_of, self._arguments)
            if kwargs.get("device") is not None:
                if kwargs["device"].type != "cpu":
                    raise _CannotDefer
                kwargs["device"] = torch.device("meta")
            try:
                shapes = self._operator(*args, **kwargs)
            except Exception as error:
                # It has no meta kernel, or its arguments are wrong, which the real kernel will say.
                raise _CannotDefer from error
        if any(twin.shape != tensor.shape or tensor.is_meta for twin, tensor in originals.values()):
            raise _CannotDefer
        return shapes, originals

    def run(self) -> None:
        args, kwargs = self._arguments
        with (
            _only_modes(self._modes),
            torch._C._ForceDispatchKeyGuard(*self._keys),
            torch._C.DisableTorchFunction(),
            torch.no_grad(),
        ):
            leaves = tree_leaves(self._operator(*args, **kwargs))
            for place, output in zip(self._places, self.new_outputs, strict=True):
                if (leaves[place].shape, leaves[place].dtype) != (output.shape, output.dtype):
                    raise RuntimeError(
                        f"{self._operator} cannot run on a side stream that is waiting; "
                        "synchronize the stream before it"
                    )
                output.copy_(leaves[place])


@contextlib.contextmanager
def _only_modes(modes: list[Any]) -> Iterator[None]:
    with _disable_current_modes():
        for mode in modes:
            _push_mode(mode)
        try:
            yield
        finally:
            for _ in modes:
                _pop_mode()


def _lift_modes_above(is_floor: Any) -> list[Any]:
    lifted = []
    while (mode := _get_current_dispatch_mode()) and not mode.is_infra_mode() and not is_floor(mode):
        lifted.append(_pop_mode())
    return lifted[::-1]


def start_deferring(scheduler: Scheduler) -> None:
    """Slips the mode in under the script's own. A script with no side stream never pays for it."""
    # A backward pass puts the modes back as they were after each of its nodes.
    if scheduler.mode or not scheduler.has_side_streams or torch._C._current_graph_task_id() != -1:
        return
    scheduler.mode = Deferring(scheduler)
    outer = _lift_modes_above(lambda mode: type(mode).__module__.startswith(_INNER_MODES))
    for mode in [scheduler.mode, *outer]:
        _push_mode(mode)
    guard_indices(scheduler)
    guard_new_threads(scheduler)
    if not scheduler.xpu.launch.counts_operations:
        # Compiled kernels read memory unseen. While operations are counted, nothing is compiled.
        from torch._dynamo import callback_handler, utils

        callback_handler.register_start_callback(lambda _: scheduler.turn_off())
        if utils.counters["stats"]["unique_graphs"]:
            scheduler.turn_off()


def stop_deferring(scheduler: Scheduler) -> None:
    scheduler.is_on = False
    if scheduler.mode in _get_current_dispatch_mode_stack():
        outer = _lift_modes_above(lambda mode: mode is scheduler.mode)
        _pop_mode()
        for mode in outer:
            _push_mode(mode)
