"""The plan of a rollout, and its rehearsal on paper, by which a plan that would do harm is refused."""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.wording import some
from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.firmware.compatibility import Ruling
from fabriclab.orchestrator.topology.firmware.fleet import Fleet, Versions
from fabriclab.orchestrator.topology.keys.firmware import satisfies
from fabriclab.orchestrator.topology.keys.firmware_keys import LatencyTarget, Signature

# They are primes, so that the batches of one group seldom all stand in for each other.
_STRIDES = (2, 3, 7, 17)
_CANARY = "the canary"


class RolloutOutcome(enum.StrEnum):
    DONE = "done"
    # It ran to its end, but had to pass over devices that were dead.
    PARTIAL = "partial"
    ROLLED_BACK = "rolled back"
    # It went no further, and undid nothing.
    STOPPED = "stopped"
    # The job ended first.
    UNFINISHED = "unfinished"


class Batch(NamedTuple):
    # Such as 'batch 2 (spine2, spine3)'.
    name: str
    addresses: list[int]
    is_canary: bool


@dataclass(frozen=True, kw_only=True)
class RolloutPlan:
    firmware: str
    # In the order in which they are upgraded.
    addresses: list[int]
    # How many devices go first, or their addresses. It is 0 if there is no canary.
    canary: int | list[int]
    batch_size: int
    reboot: int
    drains: bool
    target: LatencyTarget | None
    image: Signature | str | None

    @property
    def may_roll_back(self) -> bool:
        return bool(self.canary or self.target)

    def completion(self, skipped: list[str]) -> tuple[RolloutOutcome, str]:
        """How a rollout ends that has been through every batch, and has passed over these dead devices."""
        running = f"{len(self.addresses) - len(skipped):,} of {len(self.addresses):,} run it"
        if skipped:
            return RolloutOutcome.PARTIAL, f"{running}; the dead were passed over ({some(skipped)})"
        return RolloutOutcome.DONE, running

    def batches(self, wiring: Wiring, versions: Versions) -> list[Batch]:
        """They leave out the devices that run the version already."""
        due = [each for each in self.addresses if not satisfies(versions.get(each), self.firmware)]
        if isinstance(self.canary, int):
            canaries = due[: self.canary]
        else:
            canaries = [address for address in due if address in self.canary]
        rest = [address for address in due if address not in canaries]
        groups = {_CANARY: canaries} if canaries else {}
        for number, start in enumerate(range(0, len(rest), self.batch_size), 1):
            groups[f"batch {number}"] = rest[start : start + self.batch_size]
        return [
            Batch(f"{title} ({some([wiring.names[each] for each in group])})", group, title == _CANARY)
            for title, group in groups.items()
        ]


class Rehearsal(NamedTuple):
    # Those that the plan leaves, if no batch misses a target.
    versions: Versions
    batches: list[Batch]
    # If the matrix quarantines a device after the last of those batches, a sentence that says so.
    quarantine: str | None


def rehearse(
    plan: RolloutPlan,
    fleet: Fleet,
    versions: Versions,
    *,
    out: Collection[int] = (),
    dead: Collection[int] = (),
    has_job: bool = True,
) -> Rehearsal:
    """Raises `ConfigError`, naming the batch, if some two xPUs would lose their last path.

    `out` are the channels that are down or drained already, and `dead` the addresses of dead devices. With no
    job, a plan that does not drain may cut the fabric, since that is the only way to upgrade an only switch.
    """
    wiring = fleet.trained.wiring
    batches = plan.batches(wiring, versions)
    paths = _Paths(fleet, versions, batches, out=fleet.channels_at(dead).union(out))
    must_stay_whole = has_job or plan.drains
    # A NIC that has rebooted has lost its connections, and takes no more part in the job.
    lost_nics: list[int] = []
    for number, batch in enumerate(batches):
        living = [address for address in batch.addresses if address not in dead]
        if batch.is_canary and not living:
            raise ConfigError(f"{batch.name} is dead, so it can prove nothing; restart it, or name another")
        if must_stay_whole and not paths.can_surely_spare(number):
            paths.require_whole(batch, versions, [*living, *lost_nics], why=_remedy(batch, paths.has_outages))
        if plan.target and number == 0 and living and all(map(wiring.is_nic, living)):
            raise ConfigError(
                f"{batch.name} could never be held to slo, since a NIC that has rebooted carries no more of "
                "the job's traffic; leave slo out"
            )
        lost_nics += filter(wiring.is_nic, living if has_job else ())
        earlier, versions = versions, {**versions, **dict.fromkeys(living, plan.firmware)}
        nearby = fleet.ruling_around(living, versions)
        if not (nearby.quarantined or nearby.nic_limits):
            continue
        before = fleet.ruling(earlier)
        if has_job:
            _require_no_new_nic_limits(batch, before, nearby, wiring, lost_nics)
        if quarantine := quarantine_after(living, before, nearby, wiring):
            if must_stay_whole:
                why = f", since {quarantine}; upgrade them in another order"
                paths.require_whole(batch, versions, lost_nics, why)
            return Rehearsal(versions, batches[: number + 1], quarantine)
    return Rehearsal(versions, batches, None)


class _Paths:
    """Whether the xPUs that are joined as a rollout begins stay so. Each search covers the whole fabric."""

    def __init__(self, fleet: Fleet, versions: Versions, batches: list[Batch], out: set[int]) -> None:
        ruling = fleet.ruling(versions)
        self.has_outages = bool(out or ruling.quarantined)
        self._fleet = fleet
        self._wiring = fleet.trained.wiring
        self._batches = batches
        self._out = out
        self._dark_at_first = fleet.shut_channels(ruling) | out
        self._at_first = Reach(self._wiring, self._dark_at_first)
        self._spares_all: dict[tuple[int, int], bool] = {}

    def require_whole(self, batch: Batch, versions: Versions, without: list[int], why: str) -> None:
        fleet = self._fleet
        dark = fleet.shut_channels(fleet.ruling(versions)) | fleet.channels_at(without) | self._out
        if pair := self._at_first.pair_parted_in(Reach(self._wiring, dark)):
            raise ConfigError(f"{batch.name} would leave xpu{pair[0]} no path to xpu{pair[1]}{why}")

    def can_surely_spare(self, number: int) -> bool:
        """A fabric that can do without every nth batch at once can spare each, and one search shows it."""
        strides = (stride for stride in _STRIDES if 2 * stride <= len(self._batches))
        return any(self._can_spare_every(stride, number % stride) for stride in strides)

    def _can_spare_every(self, stride: int, first: int) -> bool:
        if (stride, first) not in self._spares_all:
            addresses = [each for batch in self._batches[first::stride] for each in batch.addresses]
            addresses += [
                each for batch in self._batches for each in batch.addresses if self._wiring.is_nic(each)
            ]
            without = Reach(self._wiring, self._dark_at_first | self._fleet.channels_at(addresses))
            self._spares_all[stride, first] = self._at_first.pair_parted_in(without) is None
        return self._spares_all[stride, first]


def quarantine_after(upgraded: Collection[int], before: Ruling, after: Ruling, wiring: Wiring) -> str | None:
    """Says which device the matrix keeps out because of this batch, if it keeps any out."""
    for address, why in after.quarantined.items():
        if address in upgraded or address not in before.quarantined:
            return f"{wiring.names[address]} is quarantined for {why}"
    return None


def _remedy(batch: Batch, has_outages: bool) -> str:
    if has_outages:
        return " while other parts are out of service; bring those back first, or use smaller batches"
    if len(batch.addresses) > 1:
        return "; use smaller batches"
    return "; leave it out, or upgrade it with 'drain: false' on a standing cluster that has no job"


def _require_no_new_nic_limits(
    batch: Batch, before: Ruling, after: Ruling, wiring: Wiring, lost_nics: Collection[int]
) -> None:
    for nic, feature in sorted(after.nic_limits - before.nic_limits):
        if nic not in lost_nics:
            raise ConfigError(
                f"{batch.name} would leave {wiring.names[nic]} without {feature}, which its open connections "
                "cannot give up; upgrade it on a standing cluster that has no job"
            )
