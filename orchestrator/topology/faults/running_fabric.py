"""What a fault can do to a run. `fabriclab.orchestrator.faults`, a layer above, implements these.

Each fault is handed objects of its own, so `release` and `undo_changes` take back only what that same fault
did, and faults can overlap.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Protocol

from fabriclab.model.management import FaultCommand
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.firmware.rollout_plan import RolloutPlan

Action = Callable[[], None]


class RunningFabric(Protocol):
    """Devices are given by their device numbers."""

    wiring: Wiring
    # The fault's index in the topology. A device that is to report the fault as fired is told this.
    fault_number: int

    @property
    def schedule(self) -> Schedule: ...

    def hold_down(self, channels: Iterable[int]) -> None:
        """Their receivers lose the light, until every fault that holds them down has released them.

        Here and below, channels may be those of host links too. Such a link stalls while it is held down.
        """

    def release(self, channels: Iterable[int]) -> None: ...

    def apply_changes(self, channels: Iterable[int]) -> None:
        """Lays the fault's `changes` over the channels' settings. Planning has allowed for no others."""

    def undo_changes(self, channels: Iterable[int]) -> None: ...

    def repair(self, channels: Iterable[int]) -> None:
        """Releases them for every fault, and undoes the changes of the faults that are `is_ended_by_up`."""

    def degrade(self, device: int, changes: Mapping[str, Any]) -> None:
        """Lays switch keys over a switch's settings, or gives an xPU its `speed`."""

    def undo_degrading(self, devices: Iterable[int]) -> None: ...

    def kill_manager(self) -> None: ...

    def restart_manager(self) -> None: ...

    def kill(self, devices: Collection[int]) -> None: ...

    def restart(self, devices: Collection[int]) -> None:
        """Starts afresh those of them that are dead."""

    def why_not_drain(self, channels: Iterable[int], devices: Iterable[int]) -> str | None:
        """Says how draining them now would cut the fabric apart, given all other drains and failures."""

    def drain(
        self, channels: Iterable[int], devices: Iterable[int], when_empty: Action | None = None
    ) -> None:
        """Has the manager move all traffic off these cables, NICs and switches, with no frame lost.

        Ask `why_not_drain` first. `when_empty` is called once they can be cut or killed at no cost, unless
        they are undrained before that. They stay drained through a kill and a restart.
        """

    def is_any_drained(self, channels: Iterable[int], devices: Iterable[int]) -> bool:
        """A part counts from the request, although traffic may not have left it yet."""

    def undrain(self, channels: Iterable[int], devices: Iterable[int], *, for_all: bool = False) -> None:
        """They carry traffic again once no fault keeps them drained. `for_all` ends all their drains."""

    def roll_out(self, plan: RolloutPlan) -> None:
        """Begins the rollout once every earlier one has ended. It goes on by itself."""

    def order(self, device: int, command: FaultCommand) -> None:
        """Sends a command that takes effect at once. A dead device gets none."""


class Schedule(Protocol):
    """For a fault that plans actions of its own. Times are virtual, in picoseconds."""

    seed: int

    @property
    def now(self) -> int: ...

    @property
    def armed_at(self) -> int:
        """When the fault's time or step first came."""

    @property
    def is_job_over(self) -> bool: ...

    @property
    def is_cancelled(self) -> bool:
        """Whether the fault must begin nothing more, because it was stopped or the job is over."""

    def quiet_until(self) -> int:
        """A time before which no change to a link can matter to any frame, as far as is known now."""

    def note_fired(self, what: str) -> None:
        """Records that the fault has fired, and puts `what` in the timeline."""

    def note_refused(self, problem: str) -> None:
        """Records why the fault has not fired, for the timeline and for the run's warning."""

    def begin_at(self, time: int, begin: Action, plan_again: Action | None) -> None:
        """If `time` relies on `quiet_until`, pass `plan_again`, which replaces this if the quiet ends."""

    def end_at(self, time: int, what: str, undo: Action) -> None:
        """At that time, the timeline says that `what` is over, and `undo` is called."""

    def in_next_round(self, action: Action) -> None:
        """Calls it at this same time, but after any crash that has come to light has been dealt with."""
